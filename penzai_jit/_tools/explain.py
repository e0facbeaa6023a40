"""Says whether a call would trace, and why."""

import dataclasses

from .._base import settings
from .._base.aliases import Args
from .._base.exports import pickled, public
from .._base.tables import Table, Tabular, change_first
from .._layers.wrapper import Wrapper
from .._signature.call import ROOT
from .._trace import cache, history
from .._tree import paths
from .._tree.flatten import Mode
from .refresh import outdated
from .request import Keywords, capture_request


@pickled
@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    """What a call would do.

    Attributes:
        will_trace: Whether it would trace. Only a trace can lead to a new program.
        reasons: What differs from the most similar call that was traced lately, and
            which layers are of a class that has since been defined again.
    """

    will_trace: bool
    reasons: tuple[str, ...] = ()

    def _table(self) -> Table:
        verdict = f"This call will {'trace' if self.will_trace else 'not trace'}"
        title = verdict + (":" if self.reasons else ".")
        return Table(title, ["reason"], [[change_first(x)] for x in self.reasons])

    def __repr__(self) -> str:
        return "\n  ".join([self._table().title, *self.reasons])


@public
def explain(layer: Wrapper, /, args: Args, kwargs: Keywords = None) -> Explanation:
    """Says whether `layer(*args, **kwargs)` would trace, and why. It runs nothing.

    A `jax.ShapeDtypeStruct` may stand for any array. Whether a trace leads to a compile
    is known only after it, so ask `lower` about that.

    Examples:
        >>> assert pj.explain(pj.Jitted(mlp), (x,)).reasons == ("first call",)
    """
    call = capture_request("explain", layer, args, kwargs, Mode.ABSTRACT)
    if settings.runs_eagerly():
        return Explanation(False, ("jitting is turned off, so the body runs eagerly",))
    roots = paths.roots_of_call(ROOT, layer.body, call.args, call.kwargs)
    notes = tuple(
        f"{place.path}: its class {type(place.node).__name__} has been defined again, "
        "so call `pj.refresh`"
        for root in roots
        for place in outdated(root.node, root.path)
    )
    if cache.search(call):
        return Explanation(False, notes)
    return Explanation(True, history.cause_of(call, ROOT).reasons() + notes)

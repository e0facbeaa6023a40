"""Says whether a call would trace, why, and which of its pieces would run."""

import dataclasses
from typing import cast

from .._base import kept, settings
from .._base.aliases import Args
from .._base.events import PieceRun, stretches
from .._base.exports import pickled, public
from .._base.tables import Table, Tabular, change_first
from .._call.steps import INSPECTING, PreparedCall, TracedCall
from .._signature.call import ROOT
from .._trace import history
from .._tree import paths
from .._wrappers.wrapper import Wrapper
from .._xla.executor import Xla
from .._xla.reuse import Schedule
from .refresh import outdated
from .request import Keywords, prepare_request


@pickled
@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    """What a call would do.

    Attributes:
        will_trace: Whether it would trace. Only a trace can lead to a new program.
        reasons: What differs from the most similar call that was traced lately, and
            which layers are of a class that has since been defined again.
        pieces: With `reuse=True`, the call's pieces in order. Each has a `path`, and
            `runs`, which is False if it would be skipped. It is empty if the call would
            trace, as the pieces are known only then.
    """

    will_trace: bool
    reasons: tuple[str, ...] = ()
    pieces: tuple[PieceRun, ...] = ()

    def _lines(self) -> list[str]:
        pieces = stretches(self.pieces, ("skip", "run"))
        return [*self.reasons, *(f"It will {verb} {what}" for verb, what in pieces)]

    def _table(self) -> Table:
        verdict = f"This call will {'trace' if self.will_trace else 'not trace'}"
        title = verdict + (":" if self.reasons else ".")
        return Table(title, ["reason"], [[change_first(x)] for x in self._lines()])

    def __repr__(self) -> str:
        return "\n  ".join([self._table().title, *self._lines()])


@public
def explain(layer: Wrapper, /, args: Args = (), kwargs: Keywords = None) -> Explanation:
    """Says whether `layer(*args, **kwargs)` would trace, and why. It runs nothing.

    A `jax.ShapeDtypeStruct` may stand for any array. Whether a trace leads to a compile
    is known only after it, so ask `lower` about that.

    Examples:
        >>> assert pj.explain(pj.Jitted(mlp), (x,)).reasons == ("first call",)
    """
    prepared = prepare_request("explain", layer, args, kwargs, purpose=INSPECTING)
    captured = prepared.capture()
    if settings.runs_eagerly():
        reason = "jitting is turned off, so the body runs eagerly"
        return Explanation(will_trace=False, reasons=(reason,))
    notes = _outdated_classes(prepared)
    traced = captured.cached_trace()
    if isinstance(traced, history.Cause):
        return Explanation(will_trace=True, reasons=traced.reasons() + notes)
    return Explanation(will_trace=False, reasons=notes, pieces=_pieces_of(traced))


def _outdated_classes(prepared: PreparedCall) -> tuple[str, ...]:
    body = prepared.wrapper.body
    return tuple(
        f"{place.path}: its class {type(place.node).__name__} has been defined again, "
        "so call `pj.refresh`"
        for root in paths.roots_of_call(ROOT, body, prepared.args, prepared.kwargs)
        for place in outdated(root.node, root.path)
    )


def _pieces_of(traced: TracedCall) -> tuple[PieceRun, ...]:
    """Which pieces would run and which be skipped, if the wrapper reuses any."""
    if not traced.executor.reuses:
        return ()
    on_xla = traced.on_backend()
    linked = cast(Xla, on_xla.executor).linked(on_xla.trace)
    return Schedule(linked, on_xla.inputs, kept.shared).pieces()

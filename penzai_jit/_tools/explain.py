"""Says whether a call would trace, why, and which of its pieces would run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import cast

from .._base import events, kept, settings
from .._base.aliases import Args
from .._base.events import PieceRun, stretches
from .._base.exports import pickled, public
from .._base.tables import Summary, Table, Tabular, change_first
from .._call.steps import INSPECTING, PreparedCall, TracedCall
from .._signature.call import ROOT, Call
from .._trace import history, regions
from .._tree import paths
from .._tree.place_names import is_within
from .._wrappers.wrapper import Wrapper
from .._xla.executor import Xla
from .._xla.reuse import Schedule
from .refresh import outdated
from .request import Keywords, prepare_request

_MAX_SHOWN_REGIONS = 4


@pickled
@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Tabular):
    """What a call would do. Displayed, it names each place by block and site or module.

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
    # Each line of the display, with its places' names and then with their paths.
    _shown: tuple[tuple[str, str], ...] = dataclasses.field(default=(), compare=False)

    def _lines(self) -> Sequence[tuple[str, str]]:
        if self._shown:
            return self._shown
        # A pickle from an older release has no names.
        return [*_unnamed(self.reasons), *_lines_of(self.pieces, names={})]

    def _table(self) -> Table:
        verdict = f"This call will {'trace' if self.will_trace else 'not trace'}"
        title = verdict + (":" if self.reasons else ".")
        rows = [
            [Summary(change_first(line), detail=change_first(detail))]
            for line, detail in self._lines()
        ]
        return Table(title, ["reason"], rows)

    def __repr__(self) -> str:
        return "\n  ".join([self._table().title, *(line for line, _ in self._lines())])


def _unnamed(lines: Sequence[str]) -> list[tuple[str, str]]:
    return [(line, line) for line in lines]


def _lines_of(
    pieces: Sequence[PieceRun], names: Mapping[str, str]
) -> list[tuple[str, str]]:
    return [
        (f"It will {verb} {what}", f"It will {verb} {what.detail or what}")
        for verb, what in stretches(pieces, ("skip", "run"), names)
    ]


@public
def explain(layer: Wrapper, /, args: Args = (), kwargs: Keywords = None) -> Explanation:
    """Says whether `layer(*args, **kwargs)` would trace, and why. It runs nothing.

    A `jax.ShapeDtypeStruct` may stand for any array. After an edit it also shows which
    regions will compile, unless they have equal programs. That is known only after a
    trace, so ask `lower` to be sure.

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
        compiles = _what_compiles(traced, captured.call)
        return Explanation(
            will_trace=True,
            reasons=traced.reasons() + notes,
            _shown=(*traced.summaries(), *_unnamed(notes), *compiles),
        )
    pieces = _pieces_of(traced)
    names = events.names_of(pieces, history.namer_of(traced.call, ROOT))
    return Explanation(
        will_trace=False,
        reasons=notes,
        pieces=pieces,
        _shown=(*_unnamed(notes), *_lines_of(pieces, names)),
    )


def _what_compiles(cause: history.Cause, call: Call) -> list[tuple[str, str]]:
    """A line on the regions that some edits are in, if all the changes are edits."""
    changes = cause.changes
    if not changes or not all(is_within(change.path, ROOT) for change in changes):
        return []
    region_paths = [
        ROOT + place.path
        for place in regions.choose(call.body.tree, call.body.regions, wrappers=True)
    ]
    if not region_paths:
        return []
    # What has lost a layer is edited too. One that has gone with it is not there.
    edits = [x.holder or x.path for x in changes if x.holder or not x.name]
    edited = [x for x in region_paths if any(is_within(edit, x) for edit in edits)]
    is_glue_edited = not all(any(is_within(x, y) for y in edited) for x in edits)

    def line(places: list[str]) -> str:
        shown = places[:_MAX_SHOWN_REGIONS]
        if len(places) > len(shown):
            shown.append(f"{len(places) - len(shown)} more regions")
        if is_glue_edited:
            shown.append("the code between the regions")
        return f"It will compile, unless it has equal programs: {'; '.join(shown)}"

    if not (edited or is_glue_edited):
        return []
    return [(line([cause.name_of(x) or x for x in edited]), line(edited))]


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

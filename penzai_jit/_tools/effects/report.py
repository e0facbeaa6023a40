"""Lists a tree's effects, and the state in its jitted regions."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Literal, overload

from penzai import pz

from ..._base.exports import pickled, public
from ..._base.internals import IMPL_TAG
from ..._base.tables import Table, Tabular
from ..._trace import regions
from ..._tree import effects, nodes
from ..._tree.places import Place, naming_cycles
from ..._wrappers.wrapper import BackendWrapper
from .survey import handler_of, is_reference, survey, wrappers_above

Status = Literal["contained", "crossing", "unhandled", "broken", "refused"]

_MAX_ROWS = 10
_HEADER = ("path", "effect", "tag", "handler", "status")
_URGENCY = {"broken": 0, "refused": 1, "unhandled": 2, "crossing": 3, "contained": 4}
_WIDTH = 80
_FIXES = {
    "broken": "its handler is not around it. Call `pj.connect_effects(model)`.",
    "refused": "it cannot cross its wrapper. Call `pj.enclose_handlers(model)`, or "
    '`pj.register_effect` and use `effects="carry"`.',
    "unhandled": "call `pj.connect_effects(model)`. If no handler around it can take "
    "it, add one with that handler's `.handling(model)`.",
}


@pickled
@dataclasses.dataclass(frozen=True)
class Entry:
    """One use of an effect.

    Attributes:
        path: Where it is, to be pasted after the tree's name.
        kind: "request", "reference", "implementation", "state variable" or
            "random stream".
        effect: The effect's protocol, or `pz.StateVariable` or `pz.RandomStream`.
        tag: Its tag, state name or label, or None.
        handler: The id of its handler, or None.
        status: "contained" if no wrapper lies between it and its handler, "crossing" if
            one does, "unhandled" for a request, "broken" if its handler is missing,
            "refused" if it crosses a wrapper that will raise `EffectBoundaryError`.
        crosses: The paths of the wrappers that it crosses, outermost first.
        region: The path of the innermost region or wrapper that holds it, or None.
    """

    path: str
    kind: str
    effect: type
    tag: object
    handler: str | None
    status: Status
    crosses: tuple[str, ...]
    region: str | None

    def _cells(self) -> tuple[str, ...]:
        crossed = ", ".join(f"Jitted at {path or 'the root'}" for path in self.crosses)
        return (
            self.path,
            self.effect.__name__,
            "" if self.tag is None else repr(self.tag),
            self.handler or "",
            f"{self.status} {crossed}".strip(),
        )


@pickled
@dataclasses.dataclass(frozen=True, repr=False)
class EffectReport(Sequence[Entry], Tabular):
    """A sequence of entries in tree order. Printed, it shows the problems first."""

    entries: tuple[Entry, ...]

    def __len__(self) -> int:
        return len(self.entries)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self.entries[index]

    def _summary(self) -> str:
        statuses = [entry.status for entry in self.entries]
        counts = [f"{statuses.count(s)} {s}" for s in _URGENCY if s in statuses]
        return f"Effects: {', '.join(counts) or 'none'}"

    def _by_urgency(self) -> list[Entry]:
        return sorted(self.entries, key=lambda entry: _URGENCY[entry.status])

    def _fixes(self) -> list[str]:
        statuses = {entry.status for entry in self.entries}
        return [f"If {x}, {fix}" for x, fix in _FIXES.items() if x in statuses]

    def _table(self) -> Table:
        rows = [entry._cells() for entry in self._by_urgency()]
        sentences = [f"{self._summary()}.", *self._fixes()]
        return Table(" ".join(sentences), _HEADER, rows)

    def __repr__(self) -> str:
        """Paths are too long for a table in a terminal, so each has its own lines."""
        lines = [self._summary()]
        for entry in self._by_urgency()[:_MAX_ROWS]:
            path, effect, tag, handler, status = entry._cells()
            words = effect, tag, handler and f"of {handler}"
            lines += _wrapped(f"{' '.join(filter(None, words))}: {status}", "  ")
            lines += _wrapped(path, "    ")
        hidden = len(self) - _MAX_ROWS
        if hidden > 0:
            lines.append(f"  and {hidden} more")
        for fix in self._fixes():
            lines += _wrapped(fix, "")
        return "\n".join(lines)


def _wrapped(text: str, indent: str) -> list[str]:
    """Lines that break after a space, or between the steps of a path."""
    lines = [indent]
    room = _WIDTH - len(indent) - 2
    for part in re.split(r"(?<= )|(?<!pj)(?=\.\w)", text):
        for start in range(0, len(part), room):
            piece = part[start : start + room]
            if len(lines[-1] + piece.rstrip()) > _WIDTH:
                lines.append(indent + "  ")
            lines[-1] += piece
    return [line.rstrip() for line in lines]


@public
@naming_cycles
def effect_report(tree: object) -> EffectReport:
    """Lists the effects in `tree`, and which of them cross a `Jitted`. It runs nothing.

    It lists every V1 request, reference and runtime implementation, and the state
    variables and random streams that are inside a `Jitted`.

    Examples:
        >>> assert pj.effect_report(handled)[0].status == "crossing"
    """
    return EffectReport(tuple(_entries(tree)))


def _entries(tree: object) -> Iterator[Entry]:
    region_paths: set[str] = set()
    for place in survey(tree):
        node = place.node
        if isinstance(node, BackendWrapper):
            sites = regions.choose(node.body, node.regions)
            region_paths |= {place.path, *(f"{place.path}.body{s.path}" for s in sites)}
        elif entry := _entry(place):
            above = (x.path for x in place.lineage()[-2::-1] if x.path in region_paths)
            yield dataclasses.replace(entry, region=next(above, None))


def _entry(place: Place) -> Entry | None:
    """The entry of a place, but for its region, or None if it needs none."""
    if isinstance(place.node, (pz.StateVariable, pz.RandomStream)):
        return _state_entry(place)
    node = place.node
    crosses: tuple[str, ...] = ()
    handler_id = None
    status: Status
    if isinstance(node, nodes.v1_class("EffectRequest")):
        kind = "request"
        status = "unhandled"
    elif is_reference(node):
        kind = "reference"
        handler_id = node.handler_id
        if handler := handler_of(place):
            crosses = wrappers_above(place, handler)
            can_cross = effects.may_cross(node.effect_protocol())
            status = _status(place, crosses, can_cross=can_cross)
        else:
            status = "broken"
    elif nodes.is_effect_type(type(node)):
        # Its handler is running, and so is outside the tree that we see.
        kind = "implementation"
        handler_id = node.handler_id()
        crosses = wrappers_above(place)
        can_cross = bool(effects.kind_of(node)) or effects.is_plain_data(node)
        status = _status(place, crosses, can_cross=can_cross)
    else:
        return None
    return Entry(
        path=place.path,
        kind=kind,
        effect=place.node.effect_protocol(),
        tag=_tag(node),
        handler=handler_id,
        status=status,
        crosses=crosses,
        region=None,
    )


def _status(place: Place, crosses: tuple[str, ...], *, can_cross: bool) -> Status:
    """The status of an effect that has a handler."""
    if not crosses:
        return "contained"
    wrappers = (x.node for x in place.lineage() if x.path in crosses)
    if not can_cross or any(x.effects == "error" for x in wrappers):
        return "refused"
    return "crossing"


def _state_entry(place: Place) -> Entry | None:
    """The entry of a state variable or a random stream, if it is inside a wrapper."""
    crosses = wrappers_above(place)
    if not crosses or isinstance(place.lineage()[-2].node, pz.RandomStream):
        return None
    is_stream = isinstance(place.node, pz.RandomStream)
    variable = place.node.offset if is_stream else place.node
    return Entry(
        path=place.path,
        kind="random stream" if is_stream else "state variable",
        effect=pz.RandomStream if is_stream else pz.StateVariable,
        tag=variable.label,
        handler=None,
        status="crossing",
        crosses=crosses,
        region=None,
    )


def _tag(node: object) -> object:
    tags = map(getattr(node, "__dict__", {}).get, ("tag", "name", IMPL_TAG))
    return next((tag for tag in tags if tag is not None), None)

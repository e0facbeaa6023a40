"""Lists a tree's effects, and the state in its jitted regions."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal, overload

from penzai import pz

from ..._base.exports import public, stored
from ..._base.internals import IMPL_TAG
from ..._base.tables import Table, Tabular
from ..._layers.wrapper import Wrapper
from ..._trace import regions
from .survey import V1, Place, survey, v1

_MAX_ROWS = 20
_HEADER = ("path", "effect", "tag", "handler", "status")
_URGENCY = {"broken": 0, "unhandled": 1, "crossing": 2, "contained": 3}


@stored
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
            one does, "unhandled" for a request, "broken" if its handler is missing.
        crosses: The paths of the wrappers that it crosses, outermost first.
        region: The path of the innermost region or wrapper that holds it, or None.
    """

    path: str
    kind: str
    effect: type
    tag: Any
    handler: str | None
    status: Literal["contained", "crossing", "unhandled", "broken"]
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


@stored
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

    def _table(self) -> Table:
        entries = sorted(self.entries, key=lambda entry: _URGENCY[entry.status])
        return Table(self._summary(), _HEADER, [entry._cells() for entry in entries])

    def __repr__(self) -> str:
        return self._table().text(_MAX_ROWS)


@public
def effect_report(tree: Any) -> EffectReport:
    """Lists the effects in `tree`, and which of them cross a `Jitted`. It runs nothing.

    It lists every V1 request, reference and runtime implementation, and the state
    variables and random streams that are inside a `Jitted`.
    """
    return EffectReport(tuple(_entries(tree)))


def _entries(tree: Any) -> Iterator[Entry]:
    classes = v1()
    region_paths: set[str] = set()
    streams: set[Any] = set()
    for place in survey(tree):
        node = place.node
        if isinstance(node, Wrapper):
            sites = regions.choose(node.body, node.regions)
            region_paths |= {place.path, *(f"{place.path}.body{s.path}" for s in sites)}
        elif isinstance(node, pz.RandomStream):
            streams.add(place.keypath)
        if not (isinstance(node, pz.StateVariable) and place.keypath[:-1] in streams):
            if fields := _describe(place, classes):
                region = _innermost(place, region_paths)
                yield Entry(place.path, *fields, region=region)  # type: ignore[misc]


def _innermost(place: Place, region_paths: set[str]) -> str | None:
    prefixes = ["".join(map(str, place.keypath[:n])) for n in range(len(place.keypath))]
    return next((path for path in reversed(prefixes) if path in region_paths), None)


def _describe(place: Place, classes: V1) -> tuple[Any, ...] | None:
    """An entry's fields from `kind` to `crosses`, or None if the node needs none."""
    node = place.node
    if isinstance(node, (pz.StateVariable, pz.RandomStream)) and place.wrappers:
        if isinstance(node, pz.StateVariable):
            what = ("state variable", pz.StateVariable, node.label)
        else:
            what = ("random stream", pz.RandomStream, node.offset.label)
        return *what, None, "crossing", place.wrappers
    if isinstance(node, classes.request):
        return "request", node.effect_protocol(), _tag(node), None, "unhandled", ()
    if isinstance(node, classes.reference):
        kind, handler_id = "reference", node.handler_id
    elif isinstance(node, classes.implementation):
        kind, handler_id = "implementation", node.handler_id()
    else:
        return None
    # An implementation's handler is running, so it is outside the tree that we see.
    handler = place.handlers.get(handler_id) if kind == "reference" else None
    if kind == "reference" and handler is None:
        return kind, node.effect_protocol(), _tag(node), handler_id, "broken", ()
    crosses = place.wrappers_below(handler)
    status = "crossing" if crosses else "contained"
    return kind, node.effect_protocol(), _tag(node), handler_id, status, crosses


def _tag(node: Any) -> Any:
    fields = getattr(node, "__dict__", {})
    return next(
        (fields[n] for n in ("tag", "name", IMPL_TAG) if fields.get(n) is not None),
        None,
    )

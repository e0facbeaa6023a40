"""The edits of one site, sorted into groups that differ only in their arrays."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from ..._signature.call import Call
from ..._signature.snapshot import Snapshot
from ..._tree import variables
from ..._tree.flatten import Flattener
from ..._tree.places import Place, Route
from ..._tree.specs import ArraySpec, NodeSpec, Spec
from .executor import MEMORY_BUDGET


def place_of(tree: object, keypath: Sequence[object]) -> Place:
    """The place that one of a selection's key paths leads to."""
    place = Place(tree)
    for key in map(str, keypath):
        child = next((x for x in place.children() if x.step == key), None)
        if child is None:
            raise ValueError(
                f"pj.sweep cannot follow the step {key} into a "
                f"{type(place.node).__name__}.\nSelect a node that holds it."
            )
        place = child
    return place


@dataclasses.dataclass
class Group:
    """Edits that share a trace.

    Attributes:
        node: The first of them.
        spec: Its spec, in which the model's own variables are aliases.
        indices: The position of each among the values.
        arrays: The arrays of each.
    """

    node: Any
    spec: Spec
    indices: list[int] = dataclasses.field(default_factory=list)
    arrays: list[list[Any]] = dataclasses.field(default_factory=list)

    def columns(self, call: Call, route: Route) -> dict[int, list[Any]]:
        """Each of the edits' arrays, by position among those of a call with `node`."""
        spec, start = call.body.spec, 0
        for index in route:
            siblings = cast(NodeSpec, spec).children
            start += sum(map(_array_count, siblings[:index]))
            spec = siblings[index]
        columns = map(list, zip(*self.arrays, strict=True))
        return dict(zip(_positions(self.spec, spec, start), columns, strict=True))


def varies(column: Sequence[Any]) -> bool:
    return not all(_is_same(x, column[0]) for x in column)


def _is_same(a: Any, b: Any) -> bool:
    is_numpy = isinstance(a, np.ndarray) and isinstance(b, np.ndarray)
    return a is b or (is_numpy and a.tobytes() == b.tobytes())


def _array_count(spec: Spec) -> int:
    if isinstance(spec, NodeSpec):
        return sum(map(_array_count, spec.children))
    return isinstance(spec, ArraySpec)


def _positions(own: Spec, whole: Spec, start: int) -> Iterator[int]:
    """Where the arrays of `own` are in a call, given its spec and start there."""
    if isinstance(own, NodeSpec):
        counterparts = cast(NodeSpec, whole).children
        for part, counterpart in zip(own.children, counterparts, strict=True):
            yield from _positions(part, counterpart, start)
            start += _array_count(counterpart)
    elif isinstance(own, ArraySpec):
        yield start


def groups_of(
    node: Any, edit: Callable[[Any, Any], Any], values: Sequence[Any], base: Call
) -> Iterator[Group]:
    """Makes each edit, with the value as it was given."""
    known = {id(var): index for index, var in enumerate(base.variables())}
    guard, own = _Guard(node), set(map(id, base.arrays))
    groups: dict[Hashable, Group] = {}
    held = 0
    for index, value in enumerate(values):
        try:
            edited = edit(node, value)
        finally:
            was_changed = guard.restore()
        if was_changed or (edited is None and node is not None):
            raise ValueError(
                "edit must return the new node and leave the one that it is given as "
                "it is.\nBuild a copy, with `pz.select` or `dataclasses.replace`."
            )
        flat = Flattener(known, len(known))
        spec = flat.tree(edited)
        statics = Snapshot(flat.statics, (), known, None)
        key = (spec, tuple(flat.labels), statics.key, *map(id, flat.effects))
        group = groups.setdefault(key, Group(edited, spec))
        group.indices.append(index)
        group.arrays.append(flat.arrays)
        # An edit may make a whole new weight, so only so many are kept waiting.
        held += sum(x.nbytes for x in flat.arrays if id(x) not in own)
        if held > MEMORY_BUDGET:
            yield from groups.values()
            groups, held = {}, 0
    yield from groups.values()


class _Guard:
    """Undoes what an edit did in place to a node's variables, lists and dicts."""

    def __init__(self, node: Any) -> None:
        found = [place.node for place in Place(node).walk()]
        self._variables = [
            (var, kind, kind.read(var))
            for var in found
            if isinstance(var, variables.Variable) and variables.is_standard(var)
            for kind in [variables.kind_of(var)]
        ]
        self._containers = [(x, x.copy()) for x in found if isinstance(x, (list, dict))]

    def restore(self) -> bool:
        was_changed = False
        for var, kind, value in self._variables:
            if kind.read(var) is not value:
                was_changed = True
                kind.write(var, value)
        for container, old in self._containers:
            if _ids(container) != _ids(old):
                was_changed = True
                container.clear()
                (container.extend if isinstance(old, list) else container.update)(old)  # type: ignore[union-attr]
        return was_changed


def _ids(container: Any) -> list[int]:
    is_dict = isinstance(container, dict)
    return list(map(id, [*container, *container.values()] if is_dict else container))

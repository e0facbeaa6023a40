"""The edits of one site, sorted into groups that differ only in their arrays."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator
from typing import cast

import jax
import numpy as np

from ..._base.aliases import Arrays
from ..._base.internals import RAW_VALUE
from ..._signature.call import Call
from ..._signature.guard import Guard
from ..._signature.snapshot import Snapshot
from ..._signature.stamps import Buffer
from ..._signature.traced_code import NO_CODE
from ..._tree.build import numbered, repeats_in
from ..._tree.flatten import BadLeafError, Flattener
from ..._tree.places import Place, Route
from ..._tree.specs import ArraySpec, NodeSpec, Spec
from ..._tree.variables import Variable, is_standard, is_variable, kind_of
from .batches import MEMORY_BUDGET, Columns

Edit = Callable[..., object]


@dataclasses.dataclass
class Group:
    """Edits that share a trace, with the index and the arrays of each."""

    node: object  # The first of them.
    spec: Spec  # Its spec, in which the model's own variables are aliases.
    indices: list[int] = dataclasses.field(default_factory=list)
    arrays: list[list[jax.Array]] = dataclasses.field(default_factory=list)

    def columns(self, call: Call, route: Route) -> Columns:
        """Each of the edits' arrays, by position among those of a call with `node`."""
        spec = call.body.spec
        start = 0
        for index in route:
            siblings = cast(NodeSpec, spec).children
            start += sum(map(_array_count, siblings[:index]))
            spec = siblings[index]
        columns = map(list, zip(*self.arrays, strict=True))
        return dict(zip(_positions(self.spec, spec, start), columns, strict=True))


def varies(column: Arrays) -> bool:
    """Each edit's NumPy arrays are copies, so those are compared by content."""
    keys = {Buffer.of(x) if isinstance(x, np.ndarray) else id(x) for x in column}
    return len(keys) > 1


def _array_count(spec: Spec) -> int:
    if isinstance(spec, NodeSpec):
        return sum(map(_array_count, spec.children))
    return isinstance(spec, ArraySpec)


def _positions(edit_spec: Spec, whole: Spec, start: int) -> Iterator[int]:
    """Where the arrays of an edit are in a call, given its spec and start there."""
    if isinstance(edit_spec, NodeSpec):
        counterparts = cast(NodeSpec, whole).children
        for part, counterpart in zip(edit_spec.children, counterparts, strict=True):
            yield from _positions(part, counterpart, start)
            start += _array_count(counterpart)
    elif isinstance(edit_spec, ArraySpec):
        yield start


def groups_of(
    node: object, edit: Edit, values: list[object], base: Call
) -> Iterator[Group]:
    """Makes each edit, with the value as it was given."""
    known = {id(var): index for index, var in enumerate(base.variables())}
    saved = _SavedState(node)
    model_arrays = set(map(id, base.arrays))
    objects = base.objects()
    numbers = numbered(objects)
    groups: dict[Hashable, Group] = {}
    held = 0
    for index, value in enumerate(values):
        try:
            edited = edit(node, value)
        finally:
            was_changed = saved.restore()
        if was_changed or (edited is None and node is not None):
            raise ValueError(
                "edit must return the new node and leave the one that it is given as "
                "it is.\nBuild a copy, with `pz.select` or `dataclasses.replace`."
            )
        flat = Flattener(known, len(known))
        try:
            spec = flat.tree(edited)
        except BadLeafError as bad:
            raise bad.explain("the result of edit") from None
        statics = Snapshot(flat.statics, (), known, NO_CODE)
        # Arrays that are one object in the first edit are traced as one for all.
        repeats = repeats_in(flat.objects, numbers, len(objects))
        # A run writes the first edit's variables, and `measure` may read an edit's own.
        state = [
            var for var in flat.variables if is_variable(var) and kind_of(var).is_state
        ]
        owners = map(id, [*flat.effects, *state])
        key = (spec, tuple(flat.labels), statics.key, repeats, *owners)
        group = groups.setdefault(key, Group(edited, spec))
        group.indices.append(index)
        group.arrays.append(flat.arrays)
        # An edit may make a whole new weight, so only so many are kept waiting.
        held += sum(x.nbytes for x in flat.arrays if id(x) not in model_arrays)
        if held > MEMORY_BUDGET:
            yield from groups.values()
            groups = {}
            held = 0
    yield from groups.values()


class _SavedState:
    """Undoes what an edit did in place to a node's variables, lists and dicts."""

    def __init__(self, node: object) -> None:
        guard = self._guard = Guard()
        parts = [place.node for place in Place(node).walk()]
        self._values = [
            (var, guard.attribute(var, RAW_VALUE))
            for var in parts
            if isinstance(var, Variable) and is_standard(var)
        ]
        self._lists = [(x, guard.items(x)) for x in parts if isinstance(x, list)]
        self._dicts = [(x, guard.mapping(x)) for x in parts if isinstance(x, dict)]

    def restore(self) -> bool:
        if self._guard.is_intact():
            return False
        for var, value in self._values:
            setattr(var, RAW_VALUE, value)
        for items, old in self._lists:
            items[:] = old
        for mapping, columns in self._dicts:
            mapping.clear()
            mapping.update(zip(*columns, strict=True))
        return True

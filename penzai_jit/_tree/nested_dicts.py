"""Flattens nested dicts of arrays, as Linen's and Haiku's weights are, level by level.

Each check covers a whole level in one `map`, so no Python code runs for a node. That
matters because a call cannot start before its arguments are flat.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Self, cast

from .._base.sequences import picker
from . import nodes
from .specs import ArraySpec, Atom, NodeSpec, Spec

_FEW_ARRAYS = 16  # For fewer, the closures are as quick.
_DICT = {dict}
_STR = {str}

_Picker = Callable[[Sequence[Any]], tuple[Any, ...]]


class _Level(NamedTuple):
    """The dicts at one depth."""

    pick: _Picker  # Takes them from the nodes that have been found so far.
    lengths: list[int]
    keys: list[object]


class Leaves(NamedTuple):
    """What a flattener would collect, in its order."""

    arrays: tuple[object, ...]
    objects: tuple[object, ...]


def _is_plain(spec: Spec) -> bool:
    """Whether it has only dicts with strings for keys, and arrays without names."""
    if type(spec) is ArraySpec:
        return spec.axes is None and spec.view is None
    return (
        type(spec) is NodeSpec
        and spec.kind is nodes.DICT
        and all(type(key) is Atom and key.cls is str for key in spec.statics)
        and all(map(_is_plain, spec.children))
    )


class NestedDicts:
    """The layout of one spec. Its nodes are numbered by depth, then from the left."""

    @classmethod
    def of(cls, spec: NodeSpec) -> Self | None:
        """The layout, or None if the spec is of another sort or is small."""
        layout = cls(spec) if _is_plain(spec) else None
        return layout if layout and len(layout.avals) >= _FEW_ARRAYS else None

    def __init__(self, root: NodeSpec) -> None:
        specs: list[Spec] = [root]
        children: dict[int, range] = {}  # By the number of each dict.
        self._levels: list[_Level] = []
        dicts = {0: root}
        while dicts:
            start = len(specs)
            for number, spec in dicts.items():
                children[number] = range(len(specs), len(specs) + len(spec.children))
                specs += spec.children
            keys = chain.from_iterable(spec.statics for spec in dicts.values())
            level = _Level(
                pick=picker(list(dicts)),
                lengths=[len(spec.children) for spec in dicts.values()],
                keys=[content for _, content in cast(Iterator[Atom], keys)],
            )
            self._levels.append(level)
            found = enumerate(specs[start:], start)
            dicts = {number: x for number, x in found if type(x) is NodeSpec}

        def parts_first(number: int) -> Iterator[int]:
            for child in children.get(number, ()):
                yield from parts_first(child)
            yield number

        order = list(parts_first(0))
        arrays = [number for number in order if number not in children]
        self._pick_objects = picker(order)
        self._pick_arrays = picker(arrays)
        self.avals = [cast(ArraySpec, specs[number]).aval for number in arrays]

    def leaves_of(self, tree: object) -> Leaves | None:
        """What is in the arrays' places, or None if the tree has other dicts."""
        found = [tree]
        for level in self._levels:
            dicts = level.pick(found)
            if set(map(type, dicts)) != _DICT or list(map(len, dicts)) != level.lengths:
                return None
            keys = list(chain.from_iterable(dicts))
            if not _STR.issuperset(map(type, keys)) or keys != level.keys:
                return None
            found += chain.from_iterable(map(dict.values, dicts))
        return Leaves(self._pick_arrays(found), self._pick_objects(found))

"""Notices in-place changes to the objects that a capture has read."""

import operator
import types
from collections.abc import Callable, Collection, Mapping
from itertools import chain, repeat
from typing import Any

from .._base.aliases import Args
from . import code
from .stamps import Buffer, Origin

MISSING = object()

_PYTHONS_OWN = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Cover:
    """Base of what stands in a class for one of its methods, while a trace runs."""

    method: Any


def members_of(cls: type) -> dict[str, object]:
    """What a class defines, without what Python keeps there for itself."""
    return {
        name: value.method if isinstance(value, Cover) else value
        for name, value in vars(cls).copy().items()
        if not isinstance(value, _PYTHONS_OWN)
        and name != "_abc_impl"
        and (not name.startswith("__") or hasattr(type(value), "__get__"))
    }


class Tripwire:
    """A record of mutable objects, which can say whether all are as they were.

    The check runs on every call over thousands of items, so they are stored in columns
    and compared by identity in `map` pipelines that never enter the interpreter.
    """

    minds_stores = False  # Whether it wants the places that code only writes, too.
    origin: Origin = ""  # What is being read now.

    def __init__(self) -> None:
        self._sized: list[Collection[object]] = []
        self._lengths: list[int] = []
        self._iterables: list[Collection[object]] = []
        self._items: list[object] = []
        self._namespaces: list[dict[str, object]] = []
        self._keys: list[str] = []
        self._bound: list[object] = []
        self._owners: list[object] = []
        self._names: list[str] = []
        self._attributes: list[object] = []
        self._probes: list[Callable[[], bool]] = []

    def length(self, container: Collection[object]) -> None:
        self._sized.append(container)
        self._lengths.append(len(container))

    def items(self, container: Collection[object]) -> Args:
        """Records a list, set or deque, and returns what it holds now."""
        items = tuple(container)
        self._sized.append(container)
        self._lengths.append(len(items))
        if items:
            self._iterables.append(container)
            self._items += items
        return items

    def mapping(self, mapping: Mapping[Any, object]) -> tuple[tuple[Any, ...], Args]:
        """Records a mapping, order included, and returns its keys and values."""
        # Not `items()`: that allocates, and a collection could then edit a weak dict.
        keys, values = tuple(mapping), tuple(mapping.values())
        self._sized.append(mapping)
        self._lengths.append(len(keys))
        if keys:
            self._iterables += (mapping, mapping.values())
            self._items += keys + values
        return keys, values

    def binding(self, namespace: dict[str, object], key: str) -> Any:
        """Records one entry of a dict, and returns it or `MISSING`."""
        value = namespace.get(key, MISSING)
        self._namespaces.append(namespace)
        self._keys.append(key)
        self._bound.append(value)
        return value

    def attribute(self, owner: object, name: str) -> Any:
        """Records one attribute, and returns it or `MISSING`."""
        value = getattr(owner, name, MISSING)
        self._owners.append(owner)
        self._names.append(name)
        self._attributes.append(value)
        return value

    def cell(self, cell: types.CellType) -> Any:
        """Records a closure's cell, and returns its content or `MISSING`."""
        if not code.is_empty(cell):
            return self.attribute(cell, "cell_contents")
        self.probe(lambda: code.is_empty(cell))
        return MISSING

    def members(self, cls: type) -> dict[str, object]:
        self.mapping(vars(cls))
        return members_of(cls)

    def buffer(self, value: object) -> Buffer:
        stamp = Buffer.of(value)
        self.probe(lambda: Buffer.of(value) == stamp)
        return stamp

    def memo(self, function: object) -> None:
        """Is shown each `functools.lru_cache`, whose content no trace is keyed by."""

    def probe(self, still_holds: Callable[[], bool]) -> None:
        self._probes.append(still_holds)

    def is_intact(self) -> bool:
        if self._sized:
            if list(map(len, self._sized)) != self._lengths:
                return False
            items = chain.from_iterable(self._iterables)
            if any(map(operator.is_not, items, self._items)):
                return False
        if self._keys:
            bound = map(dict.get, self._namespaces, self._keys, repeat(MISSING))
            if any(map(operator.is_not, bound, self._bound)):
                return False
        if self._names:
            attributes = map(getattr, self._owners, self._names, repeat(MISSING))
            try:
                if any(map(operator.is_not, attributes, self._attributes)):
                    return False
            except ValueError:  # A closure cell was emptied by `del`.
                return False
        return not self._probes or all(map(operator.call, self._probes))

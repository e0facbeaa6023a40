"""Notices in-place changes to the objects that a capture has read."""

import operator
from collections.abc import Callable, Collection, Mapping
from itertools import chain, repeat
from typing import Any

from .._base.aliases import Args

MISSING = object()


class Tripwire:
    """A record of mutable objects, which can say whether all are as they were.

    The check runs on every call over thousands of items, so they are stored in columns
    and compared by identity in `map` pipelines that never enter the interpreter.
    """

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

"""Notices in-place changes to the objects that a capture or a snapshot has read."""

import functools
import operator
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from itertools import chain, repeat
from typing import Any, TypeVar

from .._base.aliases import Args
from . import reach
from .stamps import Origin

Key = TypeVar("Key")

MISSING = object()
"""What a guard reads in a place that holds nothing."""
DELETED = object()
"""In `Guard.places`, the key that stands for the removal of any entry."""

_PYTHONS_OWN = (types.MemberDescriptorType, types.GetSetDescriptorType)


class Interceptor:
    """Base of the descriptor that replaces a class's `method` while a trace runs."""

    method: Any


def members_of(cls: type) -> dict[str, object]:
    """What a class defines, without Python's bookkeeping and our interceptors."""
    return {
        name: value.method if isinstance(value, Interceptor) else value
        for name, value in vars(cls).copy().items()
        if not isinstance(value, _PYTHONS_OWN)
        and name != "_abc_impl"
        and (not name.startswith("__") or hasattr(type(value), "__get__"))
    }


class Guard:
    """A record of mutable objects, which can say whether all are as they were.

    Each method reads a place, remembers what it held, and returns that. `is_intact`
    runs on every call over thousands of items. So they are stored in columns, and
    compared by identity in `map` pipelines that never enter the interpreter.
    """

    origin: Origin = ""  # What is being read now. Only a `ChangeLog` keeps it.

    def __init__(self) -> None:
        # Each group has some columns of places, and then one of what they held.
        self._sized: list[Collection[object]] = []
        self._lengths: list[int] = []

        self._iterables: list[Collection[object]] = []
        self._items: list[object] = []

        self._states: list[dict[str, object]] = []
        self._field_views: list[Collection[object]] = []
        self._fields: list[object] = []

        self._namespaces: list[dict[Hashable, object]] = []
        self._keys: list[Hashable] = []
        self._bound: list[object] = []

        self._owners: list[object] = []
        self._names: list[str] = []
        self._attributes: list[object] = []

        self._probes: list[Callable[[], bool]] = []
        self.other_reads: list[tuple[int, Hashable]] = []
        """Places that were read and have no column: an owner's id, and a key."""

    def length(self, container: Collection[object]) -> None:
        self._sized.append(container)
        self._lengths.append(len(container))

    def items(self, container: Collection[object]) -> Args:
        """Reads a list, set or deque."""
        items = tuple(container)
        self._sized.append(container)
        self._lengths.append(len(items))
        if items:
            self._iterables.append(container)
            self._items += items
        return items

    def mapping(self, mapping: Mapping[Key, object]) -> tuple[tuple[Key, ...], Args]:
        """Reads a mapping's keys and values, in order."""
        # Not `items()`: that allocates, and a collection could then edit a weak dict.
        keys = tuple(mapping)
        values = tuple(mapping.values())
        self._sized.append(mapping)
        self._lengths.append(len(keys))
        if keys:
            self._iterables += (mapping, mapping.values())
            self._items += keys + values
        return keys, values

    def fields(self, state: dict[str, object]) -> None:
        """Reads the values in a frozen layer's `__dict__`, without their names.

        A model has a thousand such layers, and `mapping` would take twice as long.
        """
        self._states.append(state)
        self._field_views.append(state.values())
        self._fields += state.values()

    def binding(self, namespace: dict[Any, object], key: Hashable) -> object:
        """Reads one entry of a dict, which may be `MISSING`."""
        value = namespace.get(key, MISSING)
        self._namespaces.append(namespace)
        self._keys.append(key)
        self._bound.append(value)
        return value

    def attribute(self, owner: object, name: str) -> object:
        """Reads one attribute, which may be `MISSING`."""
        value = getattr(owner, name, MISSING)
        self._owners.append(owner)
        self._names.append(name)
        self._attributes.append(value)
        return value

    def cell(self, cell: types.CellType) -> object:
        """Reads a closure's cell, which may be `MISSING`."""
        if not reach.is_empty(cell):
            return self.attribute(cell, "cell_contents")
        self.probe(cell, lambda: reach.is_empty(cell))
        return MISSING

    def members(self, cls: type) -> dict[str, object]:
        """Reads what a class defines."""
        self.mapping(vars(cls))
        return members_of(cls)

    def probe(self, owner: object, still_holds: Callable[[], bool]) -> None:
        """Adds a check of `owner` that the columns cannot express."""
        self._probes.append(still_holds)
        self.other_reads.append((id(owner), MISSING))

    def include(self, other: "Guard") -> None:
        """Adds all that another guard has read."""
        for name, column in vars(other).items():
            if column and type(column) is list:
                getattr(self, name).extend(column)

    def generator(self, value: object) -> None:
        """Is shown each random generator and iterator. No key depends on its state."""

    def places(self) -> set[tuple[int, Hashable]]:
        """Each owner's id with a key that was read, or with `MISSING` for all keys."""
        return {
            *zip(map(id, self._sized), repeat(MISSING)),
            *zip(map(id, self._namespaces), self._keys, strict=True),
            *zip(map(id, self._owners), self._names, strict=True),
            *self.other_reads,
        }

    @functools.cached_property
    def _objects(self) -> tuple[object, ...]:
        """The objects that a check touches."""
        return (
            *self._sized,
            *self._iterables,
            *self._items,
            *self._bound,
            *self._states,
            *self._field_views,
            *self._fields,
        )

    def is_intact(self) -> bool:
        # A model's run has pushed these objects out of the processor's cache, and the
        # loops below would wait for one after another. Making a list of them fetches
        # many at once, which halves the time of the whole check.
        list(self._objects)
        if self._sized:
            if list(map(len, self._sized)) != self._lengths:
                return False
            items = chain.from_iterable(self._iterables)
            if any(map(operator.is_not, items, self._items)):
                return False
        if self._field_views:
            # The marker comes next only if there are as many fields as before.
            fields = chain.from_iterable(chain(self._field_views, [[MISSING]]))
            if any(map(operator.is_not, self._fields, fields)):
                return False
            if next(fields, None) is not MISSING:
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
            except ValueError:  # `del` has emptied a cell, or a signal has raised it.
                cells = (x for x in self._owners if type(x) is types.CellType)
                if not any(map(reach.is_empty, cells)):
                    raise
                return False
        return not self._probes or all(map(operator.call, self._probes))

"""Says which of the objects that were read before some code ran have changed since."""

import collections
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

from .._base.aliases import Args
from .._tree.specs import is_same
from . import reach
from .foreign_state import generator_state
from .guard import DELETED, MISSING, Guard, Key, members_of
from .stamps import Origin

Contents = dict[Hashable, object]
"""An object's items by index or key, or some of its attributes by name."""


class Mutation(NamedTuple):
    """One object that has changed."""

    origin: Origin
    owner: Any
    old: Contents
    new: Contents

    def keys(self) -> list[Hashable]:
        """The keys whose value is another object than before, or is new or gone."""
        return [
            key
            for key in self.new | self.old
            if not is_same(self.old.get(key, MISSING), self.new.get(key, MISSING))
        ]

    def is_in_call(self) -> bool:
        """Whether it is to a container or object in the model or in an argument."""
        is_indexed = isinstance(self.owner, (list, dict, collections.deque))
        return is_indexed and isinstance(self.origin, int)

    def is_among(self, places: set[tuple[int, Hashable]]) -> bool:
        """Whether it changed one of a guard's `places`."""
        keys = [MISSING, *self.keys()]
        if self.old.keys() - self.new:
            keys.append(DELETED)
        return any((id(self.owner), key) in places for key in keys)


class ChangeLog(Guard):
    """A guard that lists the changes. It is slower, and is checked once for a trace."""

    def __init__(self) -> None:
        # For each read: its origin, the object, what that held, and how to read again.
        self._reads: list[tuple[Origin, object, Contents, Callable[[], Contents]]] = []
        self.other_reads = []

    def _read(
        self, owner: object, read: Callable[[], dict[Any, object]]
    ) -> dict[Any, object]:
        contents = read()
        self._reads.append((self.origin, owner, contents, read))
        return contents

    def length(self, container: Collection[object]) -> None:
        """A global that the code may add is read by name, as `MISSING`."""

    def items(self, container: Collection[object]) -> Args:
        contents = self._read(container, lambda: dict(enumerate(tuple(container))))
        return tuple(contents.values())

    def mapping(self, mapping: Mapping[Key, object]) -> tuple[tuple[Key, ...], Args]:
        contents = self._read(mapping, lambda: dict(mapping))
        return tuple(contents), tuple(contents.values())

    def binding(self, namespace: dict[Any, object], key: Hashable) -> object:
        contents = self._read(namespace, lambda: {key: namespace.get(key, MISSING)})
        return contents[key]

    def attribute(self, owner: object, name: str) -> object:
        contents = self._read(owner, lambda: {name: getattr(owner, name, MISSING)})
        return contents[name]

    def cell(self, cell: types.CellType) -> object:
        name = "cell_contents"
        contents = self._read(cell, lambda: {name: reach.value_in(cell, MISSING)})
        return contents[name]

    def members(self, cls: type) -> dict[str, object]:
        return self._read(cls, lambda: members_of(cls))

    def probe(self, owner: object, still_holds: Callable[[], bool]) -> None:
        self._reads.append(
            (self.origin, owner, {"": True}, lambda: {"": still_holds()})
        )

    def generator(self, value: object) -> None:
        self._read(value, lambda: {"": generator_state(value)})

    def changes(self) -> list[Mutation]:
        """Reads every place again, and lists those with other content or order."""
        mutations = []
        for origin, owner, old, read in self._reads:
            mutation = Mutation(origin, owner, old, read())
            if mutation.keys() or list(old) != list(mutation.new):
                mutations.append(mutation)
        return mutations

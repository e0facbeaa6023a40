"""Says which of the objects that were read before some code ran have changed since."""

import collections
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

from .._base.aliases import Args
from .._tree.specs import is_same
from . import code
from .foreign_state import generator_state
from .guard import DELETED, MISSING, Guard, members_of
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
        """Those whose value is another object than before, or is gone."""
        old, new = self.old, self.new
        pairs = ((x, old.get(x, MISSING), new.get(x, MISSING)) for x in new | old)
        return [key for key, before, after in pairs if not is_same(before, after)]

    def is_in_call(self) -> bool:
        """Whether it is to a container or object in the model or in an argument."""
        is_indexed = isinstance(self.owner, (list, dict, collections.deque))
        return is_indexed and isinstance(self.origin, int)

    def is_among(self, places: set[tuple[int, Hashable]]) -> bool:
        """Whether it changed one of a guard's `places`."""
        keys = [MISSING, *self.keys(), *[DELETED] * bool(self.old.keys() - self.new)]
        return any((id(self.owner), key) in places for key in keys)


class ChangeLog(Guard):
    """A guard that lists the changes. It is slower, and is checked once for a trace."""

    def __init__(self) -> None:
        self._reads: list[tuple[Origin, object, Contents, Callable[[], Contents]]] = []
        self.other_reads = []

    def _read(self, owner: object, read: Callable[[], Any]) -> dict[Any, Any]:
        self._reads.append((self.origin, owner, contents := read(), read))
        return contents

    def length(self, container: Collection[object]) -> None:
        """A global that the code may add is read by name, as `MISSING`."""

    def items(self, container: Collection[object]) -> Args:
        found = self._read(container, lambda: dict(enumerate(tuple(container))))
        return tuple(found.values())

    def mapping(self, mapping: Mapping[Any, object]) -> tuple[tuple[Any, ...], Args]:
        found = self._read(mapping, lambda: dict(mapping))
        return tuple(found), tuple(found.values())

    def binding(self, namespace: dict[Any, object], key: Hashable) -> Any:
        return self._read(namespace, lambda: {key: namespace.get(key, MISSING)})[key]

    def attribute(self, owner: object, name: str) -> Any:
        return self._read(owner, lambda: {name: getattr(owner, name, MISSING)})[name]

    def cell(self, cell: types.CellType) -> Any:
        def read() -> Contents:
            value = MISSING if code.is_empty(cell) else cell.cell_contents
            return {"cell_contents": value}

        return self._read(cell, read)["cell_contents"]

    def members(self, cls: type) -> dict[str, object]:
        return self._read(cls, lambda: members_of(cls))

    def probe(self, owner: object, still_holds: Callable[[], bool]) -> None:
        self._reads.append(
            (self.origin, owner, {"": True}, lambda: {"": still_holds()})
        )

    def generator(self, value: object) -> None:
        self._read(value, lambda: {"": generator_state(value)})

    def changes(self) -> list[Mutation]:
        found = (Mutation(x, owner, old, read()) for x, owner, old, read in self._reads)
        return [x for x in found if x.keys() or list(x.old) != list(x.new)]

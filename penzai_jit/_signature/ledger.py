"""Says which objects have changed since they were read, and puts them back."""

import contextlib
import gc
import types
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._base.aliases import Args
from .._base.sequences import are_identical
from . import code
from .snapshot import holds_tracer
from .stamps import Buffer, Origin
from .tripwire import MISSING, Tripwire, members_of


class Reading(NamedTuple):
    """One object, or one slot of it, and what it held."""

    origin: Origin
    owner: Any
    slot: str
    old: Args
    read: Callable[[], Args]
    undo: Callable[[], object]

    @property
    def place(self) -> Hashable:
        return id(self.owner), self.slot

    def gained_tracer(self) -> bool:
        known = set(map(id, self.old))
        return holds_tracer([x for x in self.read() if id(x) not in known])


def _set(owner: object, name: str, value: object) -> None:
    if value is MISSING:
        delattr(owner, name)
    else:
        (setattr if isinstance(owner, type) else object.__setattr__)(owner, name, value)


class Ledger(Tripwire):
    """A tripwire that is checked once, entry by entry."""

    minds_stores = True

    def __init__(self) -> None:
        self.entries: list[Reading] = []
        self._memos: list[tuple[Origin, Any]] = []

    def _add(
        self,
        owner: object,
        slot: str,
        read: Callable[[], Args],
        undo: Callable[..., Any],
    ) -> Any:
        old = read()
        self.entries.append(
            Reading(self.origin, owner, slot, old, read, lambda: undo(*old))
        )
        return old

    def length(self, container: Collection[object]) -> None:
        """The names that code sets have entries of their own."""

    def items(self, container: Any) -> Args:
        def undo(*old: object) -> None:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(old)

        return self._add(container, "", lambda: tuple(container), undo)

    def mapping(self, mapping: Mapping[Any, object]) -> tuple[tuple[Any, ...], Args]:
        def undo(*old: object) -> None:
            if isinstance(mapping, dict):
                mapping.clear()
                for key, value in zip(keys, values, strict=True):
                    mapping[key] = value  # A `Counter` has its own idea of `update`.

        both = self._add(mapping, "", lambda: (*mapping, *mapping.values()), undo)
        keys, values = both[: len(both) // 2], both[len(both) // 2 :]
        return keys, values

    def binding(self, namespace: dict[str, object], key: str) -> Any:
        def undo(old: object) -> object:
            return (
                namespace.pop(key) if old is MISSING else namespace.update({key: old})
            )

        return self._add(namespace, key, lambda: (namespace.get(key, MISSING),), undo)[
            0
        ]

    def attribute(self, owner: object, name: str) -> Any:
        def read() -> Args:
            return (getattr(owner, name, MISSING),)

        return self._add(owner, name, read, lambda old: _set(owner, name, old))[0]

    def cell(self, cell: types.CellType) -> Any:
        def read() -> Args:
            return (MISSING if code.is_empty(cell) else cell.cell_contents,)

        return self._add(cell, "", read, lambda x: _set(cell, "cell_contents", x))[0]

    def members(self, cls: type) -> dict[str, object]:
        old = members_of(cls)

        def undo(*_: object) -> None:
            now = members_of(cls)
            for name in now | old:
                if now.get(name, MISSING) is not old.get(name, MISSING):
                    _set(cls, name, old.get(name, MISSING))

        self._add(cls, "", lambda: tuple(members_of(cls).values()), undo)
        return old

    def buffer(self, value: Any) -> Buffer:
        old = np.array(value)  # Quicker than a digest, and it can be put back.

        def undo() -> None:
            np.asarray(value)[...] = old

        self._probe(value, lambda: np.asarray(value).tobytes() == old.tobytes(), undo)
        return Buffer(b"", old.dtype, old.shape)

    def probe(self, still_holds: Callable[[], bool]) -> None:
        self._probe(still_holds, still_holds, lambda: None)

    def _probe(
        self, owner: object, holds: Callable[[], bool], undo: Callable[[], object]
    ) -> None:
        entry = Reading(self.origin, owner, "", (True,), lambda: (holds(),), undo)
        self.entries.append(entry)

    def memo(self, function: object) -> None:
        if not _memo_holds_tracer(function):
            self._memos.append((self.origin, function))

    def changes(self) -> list[Reading]:
        return [x for x in self.entries if not are_identical(x.read(), x.old)]

    def empty_leaky_memos(self) -> list[Origin]:
        """Clears each `lru_cache` that has gained a tracer, which nothing could use."""
        found = [pair for pair in self._memos if _memo_holds_tracer(pair[1])]
        for _, function in found:
            function.cache_clear()
        return [origin for origin, _ in found]

    def undo(self) -> None:
        for entry in reversed(self.entries):
            if not are_identical(entry.read(), entry.old):
                with contextlib.suppress(AttributeError, TypeError, ValueError):
                    entry.undo()  # It fails for a view of what has its own entry.
        self.empty_leaky_memos()


def _memo_holds_tracer(function: Any) -> bool:
    own = vars(function), function.__wrapped__
    parts = gc.get_referents(function)  # Nothing else shows what it has kept.
    return holds_tracer([x for x in parts if not any(x is y for y in own)])

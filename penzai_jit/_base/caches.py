"""Caches that have a size limit, or are tied to their keys' lives."""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

_clock = itertools.count()


@dataclasses.dataclass(slots=True)
class _CacheEntry(Generic[V]):
    value: V
    last_used: int


class BoundedCache(Generic[K, V]):
    """Keeps the `maxsize` most recently used values.

    It takes no lock, because a finalizer may remove an entry at any moment, on any
    thread. So each operation on the dict is one step, and loops run over a `copy()`.
    `list(items())` is not one step: it allocates, which can start a collection.
    """

    def __init__(self, maxsize: int) -> None:
        self.maxsize = maxsize
        self.version = 0  # Takes a new value whenever the entries change.
        self._entries: dict[K, _CacheEntry[V]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: K) -> V | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.last_used = next(_clock)
        return entry.value

    def put(self, key: K, value: V) -> V:
        self.version = next(_clock)
        self._entries[key] = _CacheEntry(value, self.version)
        if len(self._entries) > self.maxsize:
            entries = self._entries.copy().items()
            oldest_key, _ = min(entries, key=lambda item: item[1].last_used)
            self.remove(oldest_key)
        return value

    def remove(self, key: K) -> None:
        self._entries.pop(key, None)
        self.version = next(_clock)

    def items(self) -> list[tuple[K, V]]:
        return [(key, entry.value) for key, entry in self._entries.copy().items()]

    def clear(self) -> None:
        self._entries.clear()
        self.version = next(_clock)


class ByIdentity(Generic[V]):
    """Keeps a value for an object while that lives, so it must not refer to the object.

    Unlike a `WeakKeyDictionary`, it never hashes or compares the object.
    """

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], V]] = {}

    def get(self, owner: object) -> V | None:
        entry = self._entries.get(id(owner))
        return entry[1] if entry else None

    def put(self, owner: object, value: V) -> None:
        forget = functools.partial(self._entries.pop, id(owner))
        self._entries[id(owner)] = weakref.ref(owner, forget), value

    def take(self, owner: object) -> V | None:
        """Removes a value, so that of two threads only one gets it."""
        entry = self._entries.pop(id(owner), None)
        return entry[1] if entry else None

    def clear(self) -> None:
        self._entries.clear()


def per_object(function: Callable[[K], V]) -> Callable[[K], V]:
    """Keeps each result while its argument lives, so it must not refer to that."""
    results = weakref.WeakKeyDictionary[K, V]()

    def cached(key: K) -> V:
        result = results.get(key)
        if result is None:
            return results.setdefault(key, function(key))
        return result

    return cached

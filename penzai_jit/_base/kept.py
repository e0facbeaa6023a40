"""Keeps the outputs of pieces that have run, within a number of bytes."""

import collections
import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from .aliases import Arrays

# What an entry counts for at least, so that tiny ones cannot pile up without end.
_SMALLEST_BYTES = 256


class _Outputs(NamedTuple):
    """One entry of a store.

    Attributes:
        arrays: The outputs of a piece.
        size: The bytes that they count for.
        sources: The large inputs that they were computed from.
    """

    arrays: Arrays
    size: int
    sources: list[weakref.ref[object]]


class OutputStore:
    """Keeps the outputs of pieces, each under the recipe that produced them.

    The entry that was used longest ago goes first. An entry also goes when one of its
    sources dies, as no call can ask for it again.
    """

    def __init__(self) -> None:
        self.size = 0  # In bytes.
        self._entries = collections.OrderedDict[bytes, _Outputs]()
        self._orphans = collections.deque[bytes]()  # The keys whose sources have died.
        self._lock = threading.Lock()

    def get(self, key: bytes, *, is_use: bool = True) -> Arrays | None:
        """The arrays under a key. If this `is_use`, they become the last to go."""
        with self._locked():
            entry = self._entries.get(key)
            if entry and is_use:
                self._entries.move_to_end(key)
        return entry.arrays if entry else None

    def put(
        self, key: bytes, arrays: Arrays, *, sources: Iterable[object], limit: int
    ) -> None:
        """Keeps arrays while their `sources` live and `limit` bytes allow it."""
        # A cycle would keep a dropped store's arrays alive.
        weak_store = weakref.ref(self)

        def orphan(_: object) -> None:
            if store := weak_store():
                store._orphans.append(key)
                store._remove_orphans()

        weak_sources = [weakref.ref(source, orphan) for source in sources]
        entry = _Outputs(arrays, size_of(arrays), weak_sources)
        with self._locked():
            self._remove(key)
            self._entries[key] = entry
            self.size += entry.size
        self.trim(limit)

    def trim(self, limit: int) -> None:
        with self._locked():
            while self._entries and self.size > limit:
                self._remove(next(iter(self._entries)))

    def keep_only(self, keys: Iterable[bytes | None]) -> None:
        with self._locked():
            for key in self._entries.keys() - keys:
                self._remove(key)

    def clear(self) -> None:
        self.keep_only(())

    def _remove(self, key: bytes) -> None:
        if entry := self._entries.pop(key, None):
            self.size -= entry.size

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with self._lock:
            yield
        self._remove_orphans()

    def _remove_orphans(self) -> None:
        """A source may die while this thread holds the lock, so never wait for it."""
        while self._orphans and self._lock.acquire(blocking=False):
            try:
                while self._orphans:
                    self._remove(self._orphans.popleft())
            finally:
                self._lock.release()


def size_of(arrays: Arrays) -> int:
    return max(sum(x.size * x.dtype.itemsize for x in arrays), _SMALLEST_BYTES)


shared = OutputStore()
"""What all the wrappers with `reuse=True` have kept."""

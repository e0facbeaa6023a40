"""State that each thread has to itself."""

import contextlib
import threading
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(threading.local, Generic[T]):
    """A `value` that starts the same on every thread, so never change it in place."""

    def __init__(self, value: T) -> None:
        self.value = value

    def holding(self, value: T) -> contextlib.AbstractContextManager[None]:
        """Sets this thread's value inside a `with` block."""
        return _Holding(self, value)


class _Holding(Generic[T]):
    """The context manager of `PerThread.holding`.

    It is not a generator: if Ctrl-C abandons one, it cleans up at some later time.
    """

    def __init__(self, owner: PerThread[T], value: T) -> None:
        self._owner = owner
        self._value = value

    def __enter__(self) -> None:
        self._outer = self._owner.value
        self._owner.value = self._value

    def __exit__(self, *_: object) -> None:
        self._owner.value = self._outer

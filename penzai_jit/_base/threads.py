"""State that each thread has to itself."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(threading.local, Generic[T]):
    """A `value` that starts the same on every thread, so never change it in place."""

    def __init__(self, value: T) -> None:
        self.value = value

    @contextlib.contextmanager
    def holding(self, value: T) -> Iterator[None]:
        outer = self.value
        try:
            self.value = value
            yield
        finally:
            self.value = outer

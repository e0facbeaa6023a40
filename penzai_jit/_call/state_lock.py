"""Makes threads take turns in a wrapper whose calls write state."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from .steps import PreparedCall, TracedCall

Protect = Callable[[TracedCall], AbstractContextManager[TracedCall]]
"""Gives a context in which a traced call may run and write, and the call to run."""


class StateLock:
    """Keeps two threads from reading the same state, which would lose an update.

    A wrapper that only reads takes no lock. That a call writes is known once it has
    been traced, so the first such call takes the lock late, and later ones at once.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._is_needed = False

    def around(
        self, run: Callable[[PreparedCall, Protect], object], prepared: PreparedCall
    ) -> object:
        if self._is_needed:
            with self._lock:
                return run(prepared, contextlib.nullcontext)
        return run(prepared, functools.partial(self._protect, prepared))

    def _protect(
        self, prepared: PreparedCall, traced: TracedCall
    ) -> AbstractContextManager[TracedCall]:
        if traced.trace.results.writes:
            return self._lock_late(prepared, traced)
        return contextlib.nullcontext(traced)

    @contextlib.contextmanager
    def _lock_late(
        self, prepared: PreparedCall, traced: TracedCall
    ) -> Iterator[TracedCall]:
        """The variables were read without the lock, so it reads them again."""
        self._is_needed = True
        with self._lock:
            fresh = prepared.capture()
            if traced.trace.is_reusable:
                yield fresh.trace()
                return
            # A second trace would repeat this one's side effects.
            old = traced.call
            new = fresh.call
            if new.body.key == old.body.key and new.arguments == old.arguments:
                old.arrays = new.arrays
            yield traced

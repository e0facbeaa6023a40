"""Keeps the code that Python runs at any moment from passing for the model's.

Or else its writes would count as a block's side effects, and be undone.
"""

import functools
import gc
import signal
import threading
import types

_SIGNALS = signal.valid_signals()
_PLAIN = types.FunctionType, types.MethodType


class _NoCollection:
    """Puts off the garbage collector, and so finalizers, while any thread is inside."""

    def __init__(self) -> None:
        self._users, self._was_enabled, self._lock = 0, False, threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._was_enabled = gc.isenabled()
                gc.disable()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._was_enabled:
                gc.enable()


no_collection = _NoCollection()


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if not isinstance(handler, _PLAIN):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def handles_signal(frame: types.FrameType) -> bool:
    """Whether a frame that is starting is a signal's call of its handler."""
    handlers = filter(callable, map(signal.getsignal, _SIGNALS))
    if not any(frame.f_code is _code_of(x) for x in handlers):
        return False
    # The model may share that code. A signal passes the frame that it interrupts.
    given = (x if type(x) is tuple else (x,) for x in frame.f_locals.values())
    return any(x is frame.f_back for group in given for x in group)

"""Tells a trace of each function that starts, apart from those of known libraries.

Python 3.12 does this at no cost, by `sys.monitoring`. Before that it takes the hook of
a debugger or a profiler, whichever is free.
"""

import abc
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .._signature import code
from . import interruptions

T = TypeVar("T")

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_IMPORTER = "<frozen importlib._bootstrap>"
_HOOKS = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
_monitoring: Any = getattr(sys, "monitoring", None)


class Listener(abc.ABC):
    def __init__(self) -> None:
        self.heard: dict[tuple[int, int], object] = {}  # The values keep the ids taken.

    @abc.abstractmethod
    def hear(self, body: types.CodeType, namespace: dict[str, Any]) -> None:
        """Is called before some code first runs."""

    @abc.abstractmethod
    def miss(self) -> None:
        """Is called if code may run unheard."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Follows those two once no other listener's function is running. May raise."""


class _State(threading.local):
    listeners: tuple[Listener, ...] = ()  # The innermost comes last.
    is_on = False
    has_answered = False
    handler: types.FrameType | None = None  # That of the last signal in this trace.


_state = _State()
_ignored: dict[int, object] = {}  # The globals of known libraries' modules.
_ping = types.FunctionType((lambda: None).__code__, {})


def listeners() -> tuple[Listener, ...]:
    return _state.listeners


def _notice(frame: types.FrameType) -> None:
    body, namespace, everyone = frame.f_code, frame.f_globals, _state.listeners
    key, name = (id(body), id(namespace)), namespace.get("__name__")
    if namespace is _ping.__globals__:
        _state.has_answered = True
    elif name in _POOLS or name == "threading":
        if _state.is_on and (name in _POOLS or body.co_qualname == "Thread.start"):
            _miss()
    elif _state.is_on and key in everyone[-1].heard:
        pass
    elif code.is_stock_namespace(namespace):
        if len(_ignored) < 4096:  # A library may make namespaces as it goes.
            _ignored[id(namespace)] = namespace
    elif _state.is_on and interruptions.handles_signal(frame):
        _state.handler = frame
    elif _state.is_on and not _is_incidental(frame):
        for listener in everyone:
            if key not in listener.heard:
                listener.heard[key] = body, namespace
                listener.hear(body, namespace)
        everyone[-1].settle()


def _miss() -> None:
    for listener in _state.listeners:
        listener.miss()


def _is_incidental(frame: types.FrameType | None) -> bool:
    """No trace depends on what a signal runs, or an import, which runs it once."""
    while frame and frame.f_code is not record.__code__:
        if frame is _state.handler or frame.f_code.co_filename == _IMPORTER:
            return True
        frame = frame.f_back
    return False


def _hook(frame: types.FrameType, event: str, _: object) -> None:
    if id(frame.f_globals) not in _ignored and event == "call":
        _notice(frame)


def _monitor(body: types.CodeType, offset: int) -> object:
    frame = sys._getframe(1)
    if id(frame.f_globals) in _ignored:
        return _monitoring.DISABLE
    _notice(frame)
    return None


class _Tool:
    """Our place among the tools of `sys.monitoring`, held while any thread records."""

    def __init__(self) -> None:
        self.number: int | None = None
        self._users, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1 and _monitoring:
                # The other numbers are meant for debuggers, profilers and the like.
                free = (x for x in (4, 3) if _monitoring.get_tool(x) is None)
                self.number = next(free, None)
                if self.number:
                    _monitoring.use_tool_id(self.number, "penzai_jit")
                    self._listen(_monitor)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self.number:
                self._listen(None)
                _monitoring.free_tool_id(self.number)
                self.number = None

    def _listen(self, callback: Callable[..., object] | None) -> None:
        start, resume = _monitoring.events.PY_START, _monitoring.events.PY_RESUME
        for event in (start, resume):
            _monitoring.register_callback(self.number, event, callback)
        _monitoring.set_events(self.number, start | resume if callback else 0)


_tool = _Tool()


def _turn(is_on: bool) -> None:
    was_on, _state.is_on = _state.is_on, is_on
    if was_on and not is_on:
        _state.has_answered = False
        _ping()
        for get, put in _HOOKS:
            if get() is _hook:
                put(None)
        if not _state.has_answered:  # A debugger has taken the hook.
            _miss()
    elif is_on and not was_on:
        free = [put for get, put in _HOOKS if get() is None]
        if free and not _tool.number:
            free[0](_hook)
        _state.has_answered = False
        _ping()
        if not _state.has_answered:
            _miss()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """For our own work, and for users' code that a program will run on every call."""
    was_on = _state.is_on
    try:
        _turn(False)
        yield
    finally:
        _turn(was_on)
    if was_on:
        _state.listeners[-1].settle()


def record(listener: Listener, function: Callable[[], T]) -> T:
    """Calls `function`. The listeners of the calls around it hear of its code too."""
    outer, handler = _state.listeners, _state.handler
    with paused(), _tool, interruptions.no_collection:
        try:
            _state.listeners = (*outer, listener)
            _turn(True)
            listener.settle()
            return function()
        finally:
            _turn(False)
            _state.listeners, _state.handler = outer, handler

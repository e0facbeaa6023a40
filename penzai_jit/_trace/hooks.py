"""Tells a trace of each function that starts, apart from stock code.

Python 3.12 does this at no cost, through `sys.monitoring`. Python 3.11 needs the hook
of a debugger or of a profiler, so we take whichever is free.
"""

import abc
import inspect
import os
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from .._base import internals
from .._signature import code
from .._signature.bytecode import updates_in
from . import outside_reads
from .restoring import on_exit, restoring, set_until_exit

T = TypeVar("T")

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_IMPORTER = "<frozen importlib._bootstrap>"
_REPORTERS = ("logging", "warnings", "_py_warnings")
_ENVIRONMENT_HELPERS = ("os", "collections", "pathlib", "posixpath", "ntpath")
_ENVIRONMENT_TYPE = type(os.environ)
_monitoring: Any = getattr(sys, "monitoring", None)


class Listener(abc.ABC):
    """The base class of objects that are told what their thread runs in `record`."""

    def __init__(self) -> None:
        # By the ids of each code and its globals. The values keep those ids in use.
        self.heard: dict[tuple[int, int], object] = {}

    @abc.abstractmethod
    def hear(self, body: types.CodeType, namespace: dict[str, object]) -> None:
        """Is called before some code first runs."""

    @abc.abstractmethod
    def miss(self) -> None:
        """Is called if code may run unheard, as it does on another thread."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Follows `hear` and `miss`, for the innermost listener alone. It may raise."""

    @abc.abstractmethod
    def note_rule(self, rule: object) -> None:
        """Is called where eager JAX would run a derivative rule."""

    @abc.abstractmethod
    def note_update(self, target: object, operands: list[object]) -> None:
        """Is called for `target += ...` on a tracer, with what the statement reads."""

    @abc.abstractmethod
    def note_entropy(self) -> None:
        """Is called when a generator is seeded by the operating system."""

    @abc.abstractmethod
    def follows(self, namespace: dict[str, object]) -> bool:
        """Whether code with these globals counts as the body's own."""

    @abc.abstractmethod
    def note_environment(self, name: str | None) -> None:
        """Is called before the body reads an environment variable, or None for all."""

    @abc.abstractmethod
    def note_outside_read(self, what: str) -> None:
        """Is called before the body reads the clock or a file, with words for that."""


class _State(threading.local):
    """What one thread is recording."""

    listeners: tuple[Listener, ...] = ()  # The innermost comes last.
    is_on = False
    has_answered = False  # Whether the hook has reported `_ping`.
    interruption: types.FrameType | None = None  # The latest in this trace.

    def __init__(self) -> None:
        self.suspect_lines: dict[int, outside_reads.Lines] = {}
        """The lines to watch, by the id of their code, which listeners keep alive."""


_state = _State()
_ignored: dict[int, object] = {}  # The globals of stock modules, by id.
_MAX_IGNORED = 4096  # A library may make namespaces as it goes.
_ping = types.FunctionType((lambda: None).__code__, {})
"""A function with globals of its own, which is called to see that the hook works."""


def listeners() -> tuple[Listener, ...]:
    return _state.listeners


def _on_rule(frame: types.FrameType, listener: Listener) -> None:
    listener.note_rule(internals.forward_rule_in(frame))


def _on_operator(frame: types.FrameType, listener: Listener) -> None:
    caller = frame.f_back
    if not caller or id(caller.f_globals) in _ignored:
        return
    names = updates_in(caller.f_code).get(caller.f_lasti)
    if names is None:
        return
    if operands := internals.operands_in(frame):
        target, other = operands
        read = [caller.f_locals.get(name) for name in names]
        listener.note_update(target, [other])
        listener.note_update(target, read)  # For `x -= x.mean()`.


def _on_entropy(frame: types.FrameType, listener: Listener) -> None:
    caller = frame.f_back or frame
    if frame.f_locals.get("a") is not None:  # `random.Random` was given a seed.
        return
    # NumPy takes entropy and discards it in `RandomState(0)`, and to copy a generator.
    names = caller.f_code.co_names
    has_arguments = caller.f_code.co_code[caller.f_lasti + 1]  # The call's own count.
    values = [*caller.f_locals.values(), *map(caller.f_globals.get, names)]
    is_legacy = "RandomState" in names or any(
        x is np.random.RandomState for x in values
    )
    is_numpys = code.package_of(caller.f_globals.get("__name__")) == "numpy"
    if not (is_numpys or (is_legacy and has_arguments)):
        listener.note_entropy()


def _callers(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """A frame and those that have called it, since the innermost recording began."""
    while frame and frame.f_code is not record.__code__:
        yield frame
        frame = frame.f_back


def _package_of(frame: types.FrameType) -> str:
    return code.package_of(frame.f_globals.get("__name__"))


def _is_reporting(frame: types.FrameType) -> bool:
    """Whether a frame, such as a user's handler, runs for a log, warning or compile."""
    return any(
        _package_of(caller) in _REPORTERS or internals.is_jaxs_bookkeeping(caller)
        for caller in _callers(frame)
    )


def _on_environment(frame: types.FrameType, listener: Listener) -> None:
    readers = (x for x in _callers(frame) if _package_of(x) not in _ENVIRONMENT_HELPERS)
    reader = next(readers, None)
    if not (reader and listener.follows(reader.f_globals)) or _is_reporting(reader):
        return
    if frame.f_code.co_argcount == 1:  # It is `__iter__`.
        listener.note_environment(None)
        return
    name = frame.f_locals[frame.f_code.co_varnames[1]]
    if isinstance(name, (str, bytes)):
        listener.note_environment(os.fsdecode(name))


def _on_line(frame: types.FrameType) -> None:
    """Tells the listeners if the line that a frame is at reads the clock or a file."""
    names = _state.suspect_lines.get(id(frame.f_code), {}).get(frame.f_lineno)
    if not (names and _state.is_on) or _is_incidental(frame) or _is_reporting(frame):
        return
    source = outside_reads.source_read(frame, names)
    if not source:
        return
    # A library's read counts if the body has asked for it, and not if JAX has.
    for caller in _callers(frame):
        if _is_followed(caller):
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            for listener in _state.listeners:
                listener.note_outside_read(f"{source} at {place}")
            return
        if _package_of(caller) in ("jax", "penzai_jit"):
            return


def _is_followed(frame: types.FrameType) -> bool:
    return any(listener.follows(frame.f_globals) for listener in _state.listeners)


def _watch_lines(frame: types.FrameType) -> None:
    """Asks for events from the lines of a new function that may read outside state."""
    body = frame.f_code
    lines = outside_reads.suspect_lines(frame, is_users=_is_followed(frame))
    if not lines:
        return
    _state.suspect_lines[id(body)] = _state.suspect_lines.get(id(body), {}) | lines
    with _tool_lock:
        if number := _tool_number(__package__):
            _code_with_line_events.append(body)
            _monitoring.set_local_events(number, body, _monitoring.events.LINE)


# The few stock functions whose calls say something about the user's code.
_WATCHED: dict[Any, Callable[[types.FrameType, Listener], None]] = {
    inspect.unwrap(jax.custom_jvp.__call__): _on_rule,
    inspect.unwrap(jax.custom_vjp.__call__): _on_rule,
    jax.core.Tracer.__add__: _on_operator,  # All operators share its code.
    random.SystemRandom.getrandbits: _on_entropy,
    random.Random.seed: _on_entropy,
    _ENVIRONMENT_TYPE.__getitem__: _on_environment,  # `get` and `in` call it too.
    _ENVIRONMENT_TYPE.__iter__: _on_environment,
}
_handlers = {id(function.__code__): handler for function, handler in _WATCHED.items()}
_watched_modules = {id(function.__globals__) for function in _WATCHED}


def _notice(frame: types.FrameType) -> None:
    """Handles the start of a function, from whichever hook has reported it."""
    body = frame.f_code
    namespace = frame.f_globals
    listeners = _state.listeners
    key = (id(body), id(namespace))
    module_name = namespace.get("__name__")
    if namespace is _ping.__globals__:
        _state.has_answered = True
    elif id(namespace) in _watched_modules:
        if _state.is_on and id(body) in _handlers and not _is_incidental(frame):
            for listener in listeners:
                _handlers[id(body)](frame, listener)
    elif module_name in _POOLS or module_name == "threading":
        if _state.is_on and (
            module_name in _POOLS or body.co_qualname == "Thread.start"
        ):
            _miss()
    elif _state.is_on and key in listeners[-1].heard:
        pass  # The outer listeners have then heard of it too.
    elif code.is_stock_namespace(namespace):
        if len(_ignored) < _MAX_IGNORED:
            _ignored[id(namespace)] = namespace
    elif _state.is_on and _is_interruption(frame):
        _state.interruption = frame
    elif _state.is_on and not _is_incidental(frame):
        for listener in listeners:
            if key not in listener.heard:
                listener.heard[key] = body, namespace
                listener.hear(body, namespace)
        _watch_lines(frame)
        listeners[-1].settle()


def _miss() -> None:
    for listener in _state.listeners:
        listener.miss()


def _is_interruption(frame: types.FrameType) -> bool:
    """Whether a frame is a finalizer, a signal handler or the collector's callback.

    Python runs those at any moment. Taken for a block's code, they would make its trace
    depend on unrelated objects. They are known by what Python passes to them.
    """
    if frame.f_code.co_name == "__del__":
        return True
    for value in frame.f_locals.values():
        arguments = value if type(value) is tuple else [value]  # It may be `*args`.
        for argument in arguments:
            if argument is frame.f_back:  # A signal handler gets the frame it stopped.
                return True
            if type(argument) is dict and "uncollectable" in argument:
                return True
    return False


def _is_incidental(frame: types.FrameType) -> bool:
    """Whether a frame runs for an interruption, or for an import, which runs once."""
    return any(
        caller is _state.interruption or caller.f_code.co_filename == _IMPORTER
        for caller in _callers(frame)
    )


def _trace_hook(frame: types.FrameType, event: str, _: object) -> object:
    """The hook for `sys.settrace`. What it returns is called for each line."""
    if id(frame.f_globals) in _ignored:
        return None
    if event == "call":
        _notice(frame)
    elif event == "line":
        _on_line(frame)
    return _trace_hook if id(frame.f_code) in _state.suspect_lines else None


def _profile_hook(frame: types.FrameType, event: str, _: object) -> None:
    """The hook for `sys.setprofile`, which is told of no lines, but of their calls."""
    if event == "call" and id(frame.f_globals) not in _ignored:
        _notice(frame)
    if _state.suspect_lines and event in ("call", "c_call"):
        _on_line(frame if event == "c_call" else frame.f_back or frame)


_HOOKS: list[tuple[Callable[[], object], Callable[[Any], None], object]] = [
    (sys.gettrace, sys.settrace, _trace_hook),
    (sys.getprofile, sys.setprofile, _profile_hook),
]


def _monitor(body: types.CodeType, offset: int) -> object:
    """The callback for `sys.monitoring`, for a function that starts or resumes."""
    frame = sys._getframe(1)
    if id(frame.f_globals) in _ignored:
        return _monitoring.DISABLE
    _notice(frame)
    return None


def _monitor_line(body: types.CodeType, line: int) -> None:
    _on_line(sys._getframe(1))


_code_with_line_events: list[types.CodeType] = []
_tool_users: set[object] = set()  # Each recording, on any thread.
_tool_lock = threading.RLock()


def _tool_number(name: str | None) -> int | None:
    """The number of the monitoring tool with this name. None asks for a free one."""
    # The other numbers are meant for debuggers, profilers and the like.
    numbers = (4, 3) if _monitoring else ()
    return next((x for x in numbers if _monitoring.get_tool(x) == name), None)


def _use_tool(user: object, *, is_used: bool) -> None:
    """Holds a place among the tools of `sys.monitoring` while any thread records."""
    with _tool_lock:
        if is_used:
            _tool_users.add(user)
        else:
            _tool_users.discard(user)
        number = _tool_number(__package__)
        if is_used and not number:
            number = _tool_number(None)
            if number:
                _monitoring.use_tool_id(number, __package__)
        if not number:
            return
        if _tool_users:
            _start_tool(number)
        else:
            _free_tool(number)


def _start_tool(number: int) -> None:
    events = _monitoring.events
    _monitoring.register_callback(number, events.PY_START, _monitor)
    _monitoring.register_callback(number, events.PY_RESUME, _monitor)
    _monitoring.set_events(number, events.PY_START | events.PY_RESUME)
    _monitoring.register_callback(number, events.LINE, _monitor_line)


def _free_tool(number: int) -> None:
    events = _monitoring.events
    _monitoring.register_callback(number, events.PY_START, None)
    _monitoring.register_callback(number, events.PY_RESUME, None)
    _monitoring.set_events(number, events.NO_EVENTS)
    _monitoring.register_callback(number, events.LINE, None)
    for body in _code_with_line_events:
        _monitoring.set_local_events(number, body, events.NO_EVENTS)
    _code_with_line_events.clear()
    _monitoring.free_tool_id(number)


def _check_hook() -> None:
    """Tells the listeners if functions are starting without our hook's knowledge."""
    _state.has_answered = False
    _ping()
    if not _state.has_answered:  # A debugger and a profiler have both hooks.
        _miss()


def _set_recording(*, is_on: bool) -> None:
    """Turns this thread's reports on or off, with the hook that Python 3.11 needs."""
    if _state.is_on:
        _check_hook()
    _state.is_on = is_on
    for get_hook, set_hook, hook in _HOOKS:
        if get_hook() is hook:
            set_hook(None)
    if not is_on:
        return
    if not _tool_number(__package__):
        for get_hook, set_hook, hook in _HOOKS:
            if get_hook() is None:
                set_hook(hook)
                break
    _check_hook()


class paused:
    """Stops the reports inside a `with` block.

    It is for our own work, and for users' code that a program will run on every call.
    """

    def __enter__(self) -> None:
        self._was_on = _state.is_on
        if self._was_on:
            _set_recording(is_on=False)

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._was_on:
            _set_recording(is_on=True)
            if error_type is None:
                _state.listeners[-1].settle()


def record(listener: Listener, function: Callable[[], T]) -> T:
    """Calls `function`. The listeners of the calls around it hear of its code too."""

    def run() -> T:
        on_exit(_set_recording, is_on=_state.is_on)
        if not _state.listeners:
            set_until_exit(_state, "suspect_lines", {})
        set_until_exit(_state, "listeners", (*_state.listeners, listener))
        set_until_exit(_state, "interruption", None)
        on_exit(_use_tool, listener, is_used=False)
        _use_tool(listener, is_used=True)
        on_exit(_set_recording, is_on=False)
        _set_recording(is_on=True)
        listener.settle()
        return function()

    return restoring(run)

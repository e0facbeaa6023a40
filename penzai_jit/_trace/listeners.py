"""Works out what the start of a function or a line means, and tells the listeners.

`hooks.py` has Python report these events.
"""

import abc
import inspect
import os
import random
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np

from .._base import internals
from .._signature import code
from .._signature.bytecode import updates_in
from . import monitoring, outside_reads

T = TypeVar("T")

_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_IMPORTER = "<frozen importlib._bootstrap>"
_REPORTERS = ("logging", "warnings", "_py_warnings")
_ENVIRONMENT_HELPERS = ("os", "collections", "pathlib", "posixpath", "ntpath")
_ENVIRONMENT_TYPE = type(os.environ)


class Listener(abc.ABC):
    """The base class of objects that hear what their thread runs in a recording."""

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
    has_answered = False  # Whether the hook has reported `ping`.
    interruption: types.FrameType | None = None  # The latest in this trace.

    def __init__(self) -> None:
        self.suspect_lines: dict[int, outside_reads.Lines] = {}
        """The lines to watch, by the id of their code, which listeners keep alive."""


state = _State()
ignored: dict[int, object] = {}  # The globals of stock modules, by id.
_MAX_IGNORED = 4096  # A library may make namespaces as it goes.
ping = types.FunctionType((lambda: None).__code__, {})
"""A function with globals of its own, which is called to see that the hook works."""


def listeners() -> tuple[Listener, ...]:
    return state.listeners


def recorded(function: Callable[[], T]) -> T:
    """Calls a function. Its frame marks where the innermost recording began."""
    return function()


def _on_rule(frame: types.FrameType, listener: Listener) -> None:
    listener.note_rule(internals.forward_rule_in(frame))


def _on_operator(frame: types.FrameType, listener: Listener) -> None:
    caller = frame.f_back
    if not caller or id(caller.f_globals) in ignored:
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
    while frame and frame.f_code is not recorded.__code__:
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


def on_line(frame: types.FrameType) -> None:
    """Tells the listeners if the line that a frame is at reads the clock or a file."""
    names = state.suspect_lines.get(id(frame.f_code), {}).get(frame.f_lineno)
    if not (names and state.is_on) or _is_incidental(frame) or _is_reporting(frame):
        return
    source = outside_reads.source_read(frame, names)
    if not source:
        return
    # A library's read counts if the body has asked for it, and not if JAX has.
    for caller in _callers(frame):
        if _is_followed(caller):
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            for listener in state.listeners:
                listener.note_outside_read(f"{source} at {place}")
            return
        if _package_of(caller) in ("jax", "penzai_jit"):
            return


def _is_followed(frame: types.FrameType) -> bool:
    return any(listener.follows(frame.f_globals) for listener in state.listeners)


def _watch_lines(frame: types.FrameType) -> None:
    """Asks for events from the lines of a new function that may read outside state."""
    body = frame.f_code
    lines = outside_reads.suspect_lines(frame, is_users=_is_followed(frame))
    if not lines:
        return
    state.suspect_lines[id(body)] = state.suspect_lines.get(id(body), {}) | lines
    monitoring.watch_lines(body)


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


def on_start(frame: types.FrameType) -> None:
    """Handles the start of a function, from whichever hook has reported it."""
    body = frame.f_code
    namespace = frame.f_globals
    listeners = state.listeners
    key = (id(body), id(namespace))
    module_name = namespace.get("__name__")
    if namespace is ping.__globals__:
        state.has_answered = True
    elif id(namespace) in _watched_modules:
        if state.is_on and id(body) in _handlers and not _is_incidental(frame):
            for listener in listeners:
                _handlers[id(body)](frame, listener)
    elif module_name in _POOLS or module_name == "threading":
        if state.is_on and (
            module_name in _POOLS or body.co_qualname == "Thread.start"
        ):
            report_miss()
    elif state.is_on and key in listeners[-1].heard:
        pass  # The outer listeners have then heard of it too.
    elif code.is_stock_namespace(namespace):
        if len(ignored) < _MAX_IGNORED:
            ignored[id(namespace)] = namespace
    elif state.is_on and _is_interruption(frame):
        state.interruption = frame
    elif state.is_on and not _is_incidental(frame):
        for listener in listeners:
            if key not in listener.heard:
                listener.heard[key] = body, namespace
                listener.hear(body, namespace)
        _watch_lines(frame)
        listeners[-1].settle()


def report_miss() -> None:
    for listener in state.listeners:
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
        caller is state.interruption or caller.f_code.co_filename == _IMPORTER
        for caller in _callers(frame)
    )

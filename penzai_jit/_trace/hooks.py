"""Tells a trace of each function that starts, apart from stock code.

Python 3.12 does this at no cost, through `sys.monitoring`. Python 3.11 needs the hook
of a debugger or of a profiler, so we take whichever is free.
"""

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from . import monitoring
from .listeners import (
    Listener,
    ignored,
    on_line,
    on_start,
    ping,
    recorded,
    report_miss,
    state,
)
from .restoring import on_exit, restoring, set_until_exit

T = TypeVar("T")


def _trace_hook(frame: types.FrameType, event: str, _: object) -> object:
    """The hook for `sys.settrace`. What it returns is called for each line."""
    if id(frame.f_globals) in ignored:
        return None
    if event == "call":
        on_start(frame)
    elif event == "line":
        on_line(frame)
    return _trace_hook if id(frame.f_code) in state.suspect_lines else None


def _profile_hook(frame: types.FrameType, event: str, _: object) -> None:
    """The hook for `sys.setprofile`, which is told of no lines, but of their calls."""
    if event == "call" and id(frame.f_globals) not in ignored:
        on_start(frame)
    if state.suspect_lines and event in ("call", "c_call"):
        on_line(frame if event == "c_call" else frame.f_back or frame)


_HOOKS: list[tuple[Callable[[], object], Callable[[Any], None], object]] = [
    (sys.gettrace, sys.settrace, _trace_hook),
    (sys.getprofile, sys.setprofile, _profile_hook),
]


def _monitor(body: types.CodeType, offset: int) -> object:
    """The callback for `sys.monitoring`, for a function that starts or resumes."""
    frame = sys._getframe(1)
    if id(frame.f_globals) in ignored:
        return monitoring.DISABLE
    on_start(frame)
    return None


def _monitor_line(body: types.CodeType, line: int) -> None:
    on_line(sys._getframe(1))


_CALLBACKS = monitoring.Callbacks(_monitor, _monitor_line)


def _check_hook() -> None:
    """Tells the listeners if functions are starting without our hook's knowledge."""
    state.has_answered = False
    ping()
    if not state.has_answered:  # A debugger and a profiler have both hooks.
        report_miss()


def _set_recording(*, is_on: bool) -> None:
    """Turns this thread's reports on or off, with the hook that Python 3.11 needs."""
    if state.is_on:
        _check_hook()
    state.is_on = is_on
    for get_hook, set_hook, hook in _HOOKS:
        if get_hook() is hook:
            set_hook(None)
    if not is_on:
        return
    if not monitoring.own_number():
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
        self._was_on = state.is_on
        if self._was_on:
            _set_recording(is_on=False)

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._was_on:
            _set_recording(is_on=True)
            if error_type is None:
                state.listeners[-1].settle()


def record(listener: Listener, function: Callable[[], T]) -> T:
    """Calls `function`. The listeners of the calls around it hear of its code too."""

    def run() -> T:
        on_exit(_set_recording, is_on=state.is_on)
        if not state.listeners:
            set_until_exit(state, "suspect_lines", {})
        set_until_exit(state, "listeners", (*state.listeners, listener))
        set_until_exit(state, "interruption", None)
        on_exit(monitoring.use_tool, listener, _CALLBACKS, is_used=False)
        monitoring.use_tool(listener, _CALLBACKS, is_used=True)
        on_exit(_set_recording, is_on=False)
        _set_recording(is_on=True)
        listener.settle()
        return recorded(function)

    return restoring(run)

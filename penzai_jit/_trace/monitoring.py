"""Holds one of the tools of `sys.monitoring`, which Python has from 3.12 on."""

import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

_monitoring: Any = getattr(sys, "monitoring", None)

DISABLE: object = getattr(_monitoring, "DISABLE", None)
"""What a callback returns to get no more events from that place."""


class Callbacks(NamedTuple):
    """What is called as a function starts or resumes, and at a watched line."""

    on_start: Callable[[types.CodeType, int], object]
    on_line: Callable[[types.CodeType, int], object]


_code_with_line_events: list[types.CodeType] = []
_tool_users: set[object] = set()  # Each recording, on any thread.
_tool_lock = threading.RLock()


def _tool_number(name: str | None) -> int | None:
    """The number of the monitoring tool with this name. None asks for a free one."""
    # The other numbers are meant for debuggers, profilers and the like.
    numbers = (4, 3) if _monitoring else ()
    return next((x for x in numbers if _monitoring.get_tool(x) == name), None)


def own_number() -> int | None:
    """Our tool's number, or None if we have none now, as on Python 3.11."""
    return _tool_number(__package__)


def watch_lines(body: types.CodeType) -> None:
    """Asks for an event at each line of some code, for as long as we have the tool."""
    with _tool_lock:
        if number := own_number():
            _code_with_line_events.append(body)
            _monitoring.set_local_events(number, body, _monitoring.events.LINE)


def use_tool(user: object, callbacks: Callbacks, *, is_used: bool) -> None:
    """Holds a place among the tools of `sys.monitoring` while any thread records."""
    with _tool_lock:
        if is_used:
            _tool_users.add(user)
        else:
            _tool_users.discard(user)
        number = own_number()
        if is_used and not number:
            number = _tool_number(None)
            if number:
                _monitoring.use_tool_id(number, __package__)
        if not number:
            return
        if _tool_users:
            _start_tool(number, callbacks)
        else:
            _free_tool(number)


def _start_tool(number: int, callbacks: Callbacks) -> None:
    events = _monitoring.events
    _monitoring.register_callback(number, events.PY_START, callbacks.on_start)
    _monitoring.register_callback(number, events.PY_RESUME, callbacks.on_start)
    _monitoring.set_events(number, events.PY_START | events.PY_RESUME)
    _monitoring.register_callback(number, events.LINE, callbacks.on_line)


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

"""Points errors and warnings at the user's code, and not at ours."""

import functools
import sys
import warnings
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import ParamSpec, TypeVar

import jax

from .caches import BoundedCache
from .internals import error_behind

P = ParamSpec("P")
T = TypeVar("T")

RAISED_IN = "Raised in the layer at "

warned = BoundedCache[str, bool](64)
"""The topics that have had their one warning."""


def hiding_frames(function: Callable[P, T]) -> Callable[P, T]:
    """Takes our frames out of the tracebacks of a function that runs users' layers."""

    @functools.wraps(function)
    def entry(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            hide_frames(error)
            raise  # A bare `raise` does not add this frame again.

    return entry


def hide_frames(error: Exception) -> None:
    """Takes our frames out of an error's traceback, before it is raised again."""
    if original := error_behind(error):
        raise original from None
    if jax.config.values["jax_traceback_filtering"] != "off":
        error.with_traceback(_filtered(error.__traceback__, has_path=has_path(error)))


def has_path(error: Exception) -> bool:
    """Whether an error has a note that names the layer which raised it."""
    return any(note.startswith(RAISED_IN) for note in getattr(error, "__notes__", ()))


def _filtered(entry: TracebackType | None, *, has_path: bool) -> TracebackType | None:
    """A traceback without our frames.

    Penzai's outer layers go too if a path shows how they passed the call on.
    """
    entries = []
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    shown = None
    is_outer = False  # Whether we have passed the innermost layer's `__call__`.
    for entry in reversed(entries):
        frame = entry.tb_frame
        if _is_in("penzai_jit", frame) or (is_outer and _is_in("penzai", frame)):
            continue
        shown = TracebackType(shown, frame, entry.tb_lasti, entry.tb_lineno or 0)
        if has_path and frame.f_code.co_name == "__call__":
            is_outer = True
    return shown


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns in the name of the nearest caller outside this package."""
    level = 1
    frame = sys._getframe()
    while frame.f_back and _is_in("penzai_jit", frame):
        level = level + 1
        frame = frame.f_back
    warnings.warn(message, category, level)


def warn_once(message: str, *, topic: str | None = None) -> None:
    """Warns, unless there has been a warning on this topic since `clear_cache`.

    The topic is the message itself by default.
    """
    topic = topic or message
    if not warned.get(topic):
        warned.put(topic, True)
        warn(message)


def _is_in(package: str, frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(f"{package}.")

"""A progress bar for work that turns out to be slow, if someone is watching."""

import contextlib
import importlib
import sys
import threading
import time
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

from .errors import require
from .threads import PerThread
from .tracebacks import warn_once

if TYPE_CHECKING:
    import tqdm

DELAY = 2.0
"""The seconds that work must take before it gets a bar."""
_REFRESH_SECONDS = 0.25


def is_interactive() -> bool:
    """Whether this is a notebook, a Python prompt or a program run from a terminal."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    is_terminal = getattr(sys.stderr, "isatty", lambda: False)()
    return is_terminal or hasattr(sys, "ps1") or get_ipython() is not None


def _import_tqdm() -> ModuleType | None:
    try:
        return importlib.import_module("tqdm")
    except ImportError:
        warn_once('A progress bar needs tqdm: `pip install "penzai-jit[notebook]"`.')
        return None


class Progress:
    """The count that a bar shows. Whoever does the work adds to `done`."""

    done = 0


_is_showing = PerThread(False)


@contextlib.contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Progress]:
    """Shows a bar after `DELAY` seconds. One inside another shows none of its own."""
    state = Progress()
    if _is_showing.value or not is_interactive():
        yield state
        return
    finished = threading.Event()
    started = time.time()

    # A thread of its own, because a compile cannot be asked to report.
    def draw() -> None:
        if finished.wait(DELAY):
            return
        module = _import_tqdm()
        if module is None:
            return
        with module.tqdm(desc=title, total=total, unit=unit, leave=False) as bar:
            bar.start_t = started
            while not finished.is_set():
                bar.n = state.done
                bar.refresh()
                finished.wait(_REFRESH_SECONDS)

    thread = threading.Thread(target=draw, name="penzai_jit_progress", daemon=True)
    thread.start()
    try:
        with _is_showing.holding(True):
            yield state
    finally:
        finished.set()
        thread.join()


def counter(title: str, total: int | None, unit: str) -> "tqdm.tqdm":
    """A bar for a generator. It moves only on `update`, so it can be abandoned."""
    is_hidden = _is_showing.value or not is_interactive()
    return require("tqdm", "lm").tqdm(
        desc=title, total=total, unit=unit, leave=False, delay=DELAY, disable=is_hidden
    )

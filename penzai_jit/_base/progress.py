"""A progress bar for work that turns out to be slow, if someone is watching."""

import contextlib
import functools
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from typing import Any

DELAY = 2.0
_REFRESH = 0.25


def is_interactive() -> bool:
    """Whether this is a notebook, a Python prompt or a program run from a terminal."""
    get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)
    is_terminal = getattr(sys.stderr, "isatty", lambda: False)()
    return is_terminal or hasattr(sys, "ps1") or get_ipython() is not None


@functools.cache
def _tqdm() -> Any:
    try:
        from tqdm import tqdm
    except ImportError:
        warnings.warn(
            'A progress bar needs tqdm: `pip install "penzai-jit[notebook]"`.',
            stacklevel=1,
        )
        return None
    return tqdm


class Progress:
    """Whoever does the work adds to `done`."""

    done = 0


class _Showing(threading.local):
    is_active = False


_showing = _Showing()


@contextlib.contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Progress]:
    """Shows a bar after `DELAY` seconds. One inside another shows none of its own."""
    state = Progress()
    if _showing.is_active or not is_interactive():
        yield state
        return
    finished, started = threading.Event(), time.time()

    # A thread of its own, because a compile cannot be asked to report.
    def draw() -> None:
        if finished.wait(DELAY) or (tqdm := _tqdm()) is None:
            return
        with tqdm(desc=title, total=total, unit=unit, leave=False) as bar:
            bar.start_t = started
            while not finished.is_set():
                bar.n = state.done
                bar.refresh()
                finished.wait(_REFRESH)

    thread = threading.Thread(target=draw, name="penzai_jit_progress", daemon=True)
    thread.start()
    try:
        _showing.is_active = True
        yield state
    finally:
        _showing.is_active = False
        finished.set()
        thread.join()

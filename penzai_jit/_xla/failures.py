"""Carries an exception from a host call, through XLA, to whoever ran the program."""

import collections
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .._graph.graph import Graph

# XLA keeps only an exception's text, so the text holds a ticket for the exception.
# Under a plain `jax.jit` nobody comes for it, so few are kept.
_waiting: collections.deque[tuple[str, BaseException]] = collections.deque(maxlen=16)
_numbers = itertools.count(1)
_lock = threading.Lock()


@contextlib.contextmanager
def ticketed() -> Iterator[None]:
    """For the code that XLA calls."""
    try:
        yield
    except BaseException as error:
        ticket = f"[host call failure {next(_numbers)}]"
        with _lock:
            _waiting.append((ticket, error))
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        raise RuntimeError(f"{type(error).__name__}: {text} {ticket}") from None


def _claim(text: str) -> BaseException | None:
    with _lock:
        for entry in _waiting:
            if entry[0] in text:
                _waiting.remove(entry)
                return entry[1]
    return None


@functools.cache
def _harmless_effect() -> Callable[[], None]:
    return jax.jit(lambda: jax.debug.callback(lambda: None))


def waiting(
    function: Callable[..., list[Any]], graph: Graph
) -> Callable[..., list[Any]]:
    """Makes a graph's program wait for its host calls, and raise what they raised."""
    has_effects = any(eqn.effects for eqn in graph.eqns)

    def run(*args: Any) -> list[Any]:
        try:
            results = jax.block_until_ready(function(*args))
            if has_effects:
                jax.effects_barrier()
            return results
        except Exception as error:
            original = _claim(str(error))
            if original is None:
                raise
        _harmless_effect()()  # Until the next effect, every barrier would raise again.
        raise original

    return run

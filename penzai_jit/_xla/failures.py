"""Carries an exception from a host call, through XLA, to whoever ran the program."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import jax

from .._base.aliases import Arrays
from .._base.caches import BoundedCache

# XLA keeps only an exception's text, so the text holds a ticket for the exception.
# Under a plain `jax.jit` nobody comes for it, so few are kept.
_waiting = BoundedCache[str, BaseException](16)
_numbers = itertools.count(1)


@contextlib.contextmanager
def ticketed() -> Iterator[None]:
    """For the code that XLA calls."""
    try:
        yield
    except BaseException as error:
        ticket = f"[host call failure {next(_numbers)}]"
        _waiting.put(ticket, error)
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        raise RuntimeError(f"{type(error).__name__}: {text} {ticket}") from None


def _claim(text: str) -> BaseException | None:
    for ticket, error in _waiting.items():
        if ticket in text:
            _waiting.remove(ticket)
            return error
    return None


@functools.cache
def _harmless_effect() -> Callable[[], None]:
    return jax.jit(lambda: jax.debug.callback(lambda: None))


def waiting(
    function: Callable[..., Arrays], has_effects: bool
) -> Callable[..., Arrays]:
    """Makes a program wait for its host calls, and raise what they raised."""

    def run(*args: jax.Array) -> Arrays:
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

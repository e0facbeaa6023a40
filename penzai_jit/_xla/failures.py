"""Carries an exception from a host call, through XLA, to whoever ran the program."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import jax

from .._base.aliases import Arrays
from .._base.caches import BoundedCache
from .._base.internals import forget_failed_tokens
from . import tickets

# XLA keeps only an exception's text, so the text holds the exception's number.
# Under a plain `jax.jit` nobody comes for it, so few are kept.
_unclaimed = BoundedCache[str, BaseException](16)
_numbers = itertools.count(1)


@contextlib.contextmanager
def numbered() -> Iterator[None]:
    """Goes around code that XLA calls, and keeps its exception for `waiting`."""
    try:
        yield
    except BaseException as error:
        forget_failed_tokens()
        marker = f"[host call failure {next(_numbers)}]"
        _unclaimed.put(marker, error)
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        raise RuntimeError(f"{type(error).__name__}: {text} {marker}") from None


def _claim(text: str) -> BaseException | None:
    """Takes the kept exception whose marker is in the text of XLA's error."""
    for marker, error in _unclaimed.items():
        if marker in text:
            _unclaimed.remove(marker)
            return error
    return None


@functools.cache
def _harmless_effect() -> Callable[[], None]:
    return jax.jit(lambda: jax.debug.callback(lambda: None))


def waiting(
    function: Callable[..., Arrays], *, has_effects: bool
) -> Callable[..., Arrays]:
    """Makes a program wait for its host calls, and raise what they raised."""

    def run(*args: jax.Array) -> Arrays:
        try:
            results = jax.block_until_ready(function(*args))
            if has_effects:
                jax.effects_barrier()
            tickets.tie_to(results)
            return results
        except Exception as error:
            original = _claim(str(error))
            if original is None:
                raise
        _harmless_effect()()  # Until the next effect, every barrier would raise again.
        raise original

    return run

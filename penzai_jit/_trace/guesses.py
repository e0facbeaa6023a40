"""Makes a call again if it was traced with a wrong guess about foreign code.

A trace needs the types of a foreign layer's result, and the weights that it writes.
Only running the layer shows those, and it must run once, on real values. So the layer
guesses, and raises `WrongGuessError` when it finds out better. The call then starts
again. A journal replays the foreign code's results up to that point, so that none of
that code runs twice.
"""

import collections
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from .._base.context import is_transformed
from .._base.internals import transformations
from .._base.threads import PerThread
from .._tree.places import Place
from .._tree.variables import split_with_values
from . import cache, scope
from .trace import Trace

T = TypeVar("T")

_STEP_BY_STEP = frozenset({"BatchTrace", "JVPTrace", "LinearizeTrace"})
# What code raises about a wrong shape. A signal handler raises none of these.
_SHAPE_ERRORS = (AssertionError, AttributeError, LookupError, TypeError, ValueError)
_MAX_CORRECTIONS, _MAX_TRIES = 8, 100  # For one guess, and for all.
_SAMPLE_SIZE = 1021


class WrongGuessError(TypeError, ValueError):
    """Foreign code did not do what was expected, and `guess` is now corrected."""

    guess: object


class _JournalEntry(NamedTuple):
    key: Hashable
    samples: list[np.ndarray]  # Of the inputs, which tell threads' calls apart.
    result: Any


class _Journal:
    def __init__(self) -> None:
        self.entries: list[_JournalEntry] = []
        self.replays: list[_JournalEntry] = []
        self.guesses: list[Any] = []  # The unconfirmed ones that tracing has used.
        self.corrections = collections.Counter[object]()

    def rewind(self) -> None:
        self.entries, self.replays = [], self.entries + self.replays
        self.guesses = []

    def take(self, key: Hashable, samples: list[np.ndarray]) -> _JournalEntry | None:
        for index, entry in enumerate(self.replays):
            if entry.key == key and all(map(are_close, entry.samples, samples)):
                return self.replays.pop(index)
        return None


_current: PerThread[_Journal | None] = PerThread(None)
_recording: set[_Journal] = set()  # XLA may call foreign code on any thread.


def _has_real_values() -> bool:
    return not is_transformed() or transformations() <= _STEP_BY_STEP


def can_be_corrected() -> bool:
    """Whether a wrong guess that is made now would lead to another try."""
    # JAX would keep its trace of an inner `jit` or `scan`, with the wrong guess.
    return bool(_current.value) and scope.transformations_inside() <= _STEP_BY_STEP


def note_guess(guess: Any) -> None:
    if (journal := _current.value) and not guess.is_confirmed:
        journal.guesses.append(guess)


def before_running(trace: Trace | None = None) -> None:
    """Ends the tracing of a wrapper, or starts the eager call of a foreign layer."""
    journal, calls = _current.value, trace.graph.traits.host_calls if trace else []
    if scope.active.value is not None:
        return
    if journal:
        journal.guesses = journal.guesses if trace is None else []
        if trace is None or any(call.has_guess for call in calls):
            _recording.add(journal)
    elif calls:  # An outer `jit` may outlive the layers.
        for call in calls:
            call.hold_code()


def correcting(function: Callable[[], T], call: Sequence[Any] | None = None) -> T:
    """Calls `function` until its guesses are right, if it has real values.

    A wrong guess may also make a trace fail. Then `call`, which is a body with its
    arguments, runs eagerly on copies, as far as the layer that corrects itself.
    """
    if _current.value or scope.active.value or not _has_real_values():
        return function()
    journal = _Journal()
    try:
        with _current.holding(journal):
            while True:
                try:
                    return function()
                except _SHAPE_ERRORS as error:
                    found = _correction(journal, error, call)
                    counts = journal.corrections
                    is_stuck = counts[found] > _MAX_CORRECTIONS
                    if found is None or is_stuck or counts.total() > _MAX_TRIES:
                        raise
                counts[found] += 1
                journal.rewind()
    finally:
        _recording.discard(journal)


def _correction(
    journal: _Journal, error: Exception, call: Sequence[Any] | None
) -> object:
    """The guess that caused an error and has been corrected, if there is one."""
    if journal.guesses and call and not isinstance(error, WrongGuessError):
        guesses = journal.guesses
        copy = Place(call, split=split_with_values).rebuild(lambda _, x: x, fresh=True)
        body, args, kwargs = copy
        try:
            with jax.disable_jit():
                body(*args, **kwargs)
        except _SHAPE_ERRORS as eager_error:
            error = eager_error
            is_settled = all(guess.is_confirmed for guess in guesses)
            if not (is_settled or isinstance(error, WrongGuessError)):
                raise
    if not isinstance(error, WrongGuessError):
        return None
    cache.forget_guesses()
    return error.guess if journal in _recording else None


def once(key: Hashable, arrays: Sequence[Any], run: Callable[[], T]) -> T:
    """What `run` gives, or what it gave for these arrays in an earlier try."""
    journals, entry = _recording.copy(), None
    samples = [_sample(x) for x in arrays] if journals else []
    for journal in journals:
        entry = entry or journal.take(key, samples)
    if entry is None:
        with _current.holding(None):  # The code may call wrappers of its own.
            entry = _JournalEntry(key, samples, run())
    for journal in journals:
        journal.entries.append(entry)
    return entry.result


def _sample(x: Any) -> np.ndarray:
    step = math.prod(x.shape) // _SAMPLE_SIZE | 1
    return np.array(x.reshape(-1)[::step].tolist())


def are_close(a: np.ndarray, b: np.ndarray, tolerance: float = 0.01) -> bool:
    """Whether two arrays differ by no more than two programs' rounding may."""
    if a.shape != b.shape or a.dtype.kind in "biu":
        return np.array_equal(a, b)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, 0, tolerance * scale, equal_nan=True)

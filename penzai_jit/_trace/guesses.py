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
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import numpy as np

from .._base.aliases import Args, Kwargs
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
_MAX_CORRECTIONS = 8  # For one guess.
_MAX_TRIES = 100  # For all the guesses of a call.
_SAMPLE_SIZE = 1021

_EagerCall = tuple[Callable[..., object], Args, Kwargs]
"""A body with its arguments."""


class _Guess(Protocol):
    """What a foreign layer expects its code to return and to write."""

    is_confirmed: bool  # Whether a real call has agreed with it.


class WrongGuessError(TypeError, ValueError):
    """Foreign code did not do what was expected, and `guess` is now corrected."""

    guess: object


class _JournalEntry(NamedTuple):
    """One run of foreign code, with its result."""

    key: Hashable
    samples: list[np.ndarray]  # Of the inputs, which tell threads' calls apart.
    result: Any


class _Journal:
    """The runs of foreign code in all the tries of one call.

    Attributes:
        entries: The runs of this try.
        replays: The runs of earlier tries that this one has not reached yet.
        guesses: The unconfirmed guesses that tracing has used.
        corrections: How often each guess has been corrected.
    """

    def __init__(self) -> None:
        self.entries: list[_JournalEntry] = []
        self.replays: list[_JournalEntry] = []
        self.guesses: list[_Guess] = []
        self.corrections = collections.Counter[object]()

    def rewind(self) -> None:
        """Starts another try."""
        self.replays = self.entries + self.replays
        self.entries = []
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


def note_guess(guess: _Guess) -> None:
    """Notes that tracing depends on a guess, which may be why it fails."""
    journal = _current.value
    if journal and not guess.is_confirmed:
        journal.guesses.append(guess)


def before_running(trace: Trace | None = None) -> None:
    """Ends the tracing of a wrapper, or starts the eager call of a foreign layer."""
    journal = _current.value
    host_calls = trace.graph.traits.host_calls if trace else []
    if scope.active.value is not None:
        return
    if journal:
        if trace is not None:
            journal.guesses = []
        if trace is None or any(call.has_guess for call in host_calls):
            _recording.add(journal)
    else:  # An outer `jit` may outlive the layers.
        for call in host_calls:
            call.hold_code()


def correcting(function: Callable[[], T], call: _EagerCall | None = None) -> T:
    """Calls `function` until its guesses are right, if it has real values.

    A wrong guess may also make a trace fail. Then `call`, which is a body with its
    arguments, runs eagerly on copies, as far as the layer that corrects itself.
    """
    if _current.value or scope.active.value or not _has_real_values():
        return function()
    journal = _Journal()
    # Not `_current.holding`, whose `__exit__` Ctrl-C could skip. With a journal left
    # behind, no later call on this thread would correct a guess.
    try:
        _current.value = journal
        while True:
            try:
                return function()
            except _SHAPE_ERRORS as error:
                guess = _correction(journal, error, call)
                counts = journal.corrections
                is_stuck = counts[guess] > _MAX_CORRECTIONS
                if guess is None or is_stuck or counts.total() > _MAX_TRIES:
                    raise
            counts[guess] += 1
            journal.rewind()
    finally:
        _current.value = None
        _recording.discard(journal)


def _correction(journal: _Journal, error: Exception, call: _EagerCall | None) -> object:
    """The guess that caused an error and has been corrected, if there is one."""
    if journal.guesses and call and not isinstance(error, WrongGuessError):
        guesses = journal.guesses
        root = Place(call, split=split_with_values)
        body, args, kwargs = root.rebuild(lambda _, node: node, fresh=True)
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


def once(key: Hashable, arrays: Sequence[object], run: Callable[[], T]) -> T:
    """What `run` gives, or what it gave for these arrays in an earlier try."""
    journals = _recording.copy()
    entry = None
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
    """Evenly spaced entries of an array of any library."""
    step = (math.prod(x.shape) // _SAMPLE_SIZE) | 1
    return np.array(x.reshape(-1)[::step].tolist())


def are_close(a: np.ndarray, b: np.ndarray, tolerance: float = 0.01) -> bool:
    """Whether two arrays differ by no more than two programs' rounding may."""
    if a.shape != b.shape or a.dtype.kind in "biu":
        return np.array_equal(a, b)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)

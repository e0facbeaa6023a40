"""The user's function or module, and what we expect a call of it to do."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from .._base.caches import BoundedCache
from .._base.context import is_transformed
from .._signature.stamps import Identity, Sealed
from .._trace import hooks, scope
from .._trace.guesses import WrongGuessError, can_be_corrected, note_guess
from .outputs import OutputSpec


@contextlib.contextmanager
def blamed_on(title: str) -> Iterator[None]:
    """Adds the layer's name to an exception's message, keeping its type."""
    try:
        with hooks.paused():  # Foreign code runs on every call, and is never stale.
            yield
    except Exception as error:
        if title not in str(error):
            note = f"Raised in {title}."
            if error.args == (str(error),):
                error.args = (f"{error}\n{note}",)
            else:
                error.add_note(note)
        raise


class Guess:
    """What some code returns and writes, for arguments of one type.

    Traces refer to the code only through this, and weakly where they can. Otherwise the
    caches would keep each hook of a loop alive, with all that it has collected.
    """

    spec: OutputSpec
    written: frozenset[str] = frozenset()  # The weights that some call has changed.
    is_confirmed = False  # Whether a real call has agreed with it.
    is_from_trial = False
    may_change = False  # Whether a later call may write other weights.
    read_only: frozenset[str] = frozenset()  # Those that are sure not to be written.
    revision = 0

    def __init__(self, code: object, family: Hashable) -> None:
        self.code: Callable[[], Any] = Identity(code).get
        self.family = family
        """Equal for code that is made anew in each trace, and often returns alike."""

    def hold_code(self) -> None:
        self._held = self.code()

    def revise(self, spec: OutputSpec, written: set[str]) -> None:
        """Takes another spec, and adds to the weights that are known to be written."""
        if spec != self.spec or not written <= self.written:
            self.spec = spec
            self.written = self.written | written
            self.revision += 1

    def corrected(self, spec: OutputSpec, written: set[str], why: str) -> Exception:
        """Takes over what a call really did. Gives the error that ends that call."""
        self.revise(_hints.put(self.family, spec), written)
        error = WrongGuessError(why)
        error.guess = self
        return error


# Layers with the same code share programs, so they must share what those have learned.
_guesses = weakref.WeakValueDictionary[Hashable, Guess]()
# The last correction for each `family`, which is the next guess's starting point.
_hints = BoundedCache[Hashable, OutputSpec](256)


class ForeignCode(Sealed):
    """A function or a module of the user's, with the guesses about its calls."""

    def __init__(self, content: object) -> None:
        super().__init__(content)
        self.is_from_trace = is_transformed()
        self._recent = BoundedCache[Hashable, Guess](64)

    def guess_for(self, key: Hashable, begin: Callable[[Guess], object]) -> Guess:
        """The guess for calls with this key. `begin` fills in a new one."""
        full_key = Identity(self.identity), key
        guess = _guesses.get(full_key)
        if guess is None:
            content = self.__wrapped__
            source: object = getattr(content, "__code__", type(content))
            guess = Guess(self.identity, family=(source, key))
            begin(guess)
            guess = _guesses.setdefault(full_key, guess)
        is_blind = not (guess.is_confirmed or guess.revision or guess.is_from_trial)
        if is_blind and can_be_corrected():
            if hint := _hints.get(guess.family):
                guess.revise(hint, set())
        # A wrapper's trace is dropped with the code in its signature. No other is.
        if is_transformed() and (self.is_from_trace or not scope.active.value):
            guess.hold_code()
        note_guess(guess)
        return self._recent.put(key, guess)

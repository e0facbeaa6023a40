"""Keeps a foreign layer's backward pass on the host until JAX no longer needs it.

JAX's residuals are arrays, so an autograd graph cannot be one. The forward call gives a
ticket in its place: a small array with a serial number, which the backward call
redeems. Nothing frees a pullback explicitly. It lives as long as one of these does:

- an array that holds its ticket, such as the residual inside the result of `jax.vjp`;
- the `PullbackStore` of a running XLA program, whose buffers Python cannot see.
"""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

from .._base.aliases import Aval
from .._base.threads import PerThread

Results = TypeVar("Results", bound=Iterable[object])

# An unusual width and a mark tell tickets from the user's arrays.
TICKET = Aval((13,), np.dtype(np.int32))
_MARK = 0x5EED71C7
_LOST = """\
The backward pass of this call is gone. It was freed because its residuals had left \
the arrays that JAX first gave them, or had been used before in a compiled loop.
Call the pullback that `jax.vjp` returned, and keep it for as long as you need it."""


class KeptPullback:
    """One call's pullback, which lives while an array or a store refers to this.

    Attributes:
        pullback: The function that a ticket is redeemed for.
        was_redeemed: Whether a backward call has asked for it.
        store: The store that holds it until an array does, if there is one.
    """

    def __init__(self, pullback: Callable[..., object]) -> None:
        self.pullback = pullback
        self.was_redeemed = False
        self.store: weakref.ref[PullbackStore] | None = None


_kept = weakref.WeakValueDictionary[int, KeptPullback]()
_serials = itertools.count()
_collected: PerThread[list[KeptPullback] | None] = PerThread(None)


def issue(pullback: Callable[..., object]) -> np.ndarray:
    """Makes a ticket. Call it inside `collecting`, or nothing holds the pullback."""
    serial = next(_serials) % 2**31
    kept = KeptPullback(pullback)
    _kept[serial] = kept
    assert _collected.value is not None
    _collected.value.append(kept)
    return np.resize(np.array([_MARK, serial], np.int32), TICKET.shape)


def redeem(ticket: object) -> Callable[..., Any]:
    """The pullback that a ticket was issued for."""
    pullbacks = _pullbacks_in(ticket)
    if not pullbacks:
        raise RuntimeError(_LOST)
    kept = pullbacks[0]
    kept.was_redeemed = True
    return kept.pullback


def is_like_tickets(x: Any) -> bool:
    """Whether an array of any library, or its type, could be one or more tickets."""
    is_as_wide = tuple(getattr(x, "shape", ())[-1:]) == TICKET.shape
    return is_as_wide and str(x.dtype).endswith("int32")


def _pullbacks_in(array: Any) -> list[KeptPullback]:
    """The live pullbacks whose tickets are in an array of any library."""
    rows = np.reshape(array.tolist(), (-1, *TICKET.shape))
    candidates = (_kept.get(int(row[1])) for row in rows if row[0] == _MARK)
    return [kept for kept in candidates if kept]


def tie_to(arrays: Iterable[object]) -> None:
    """Makes each array that holds tickets keep their pullbacks alive."""
    for array in filter(is_like_tickets, arrays):
        pullbacks = _pullbacks_in(array)
        if not pullbacks:
            continue
        # The finalizer holds the list, and so the pullbacks, until the array dies.
        finalizer = weakref.finalize(array, pullbacks.clear)
        finalizer.atexit = False
        for kept in pullbacks:
            store = kept.store() if kept.store else None
            if store:
                with _lock:
                    store.kept.pop(kept, None)


def collecting(function: Callable[..., Results]) -> Callable[..., Results]:
    """Holds the pullbacks that a function makes, and then ties them to its results."""

    def run(*arrays: object) -> Results:
        outer = _collected.value
        issued: list[KeptPullback] = []
        with _collected.holding(issued):
            results = function(*arrays)
        if issued:
            tie_to(results)
            if outer is not None:
                outer += issued
        return results

    return run


@dataclasses.dataclass(eq=False)
class TicketUse:
    """What an XLA program does with tickets."""

    capacity: int  # How many its outputs can hold.
    redeems: bool = False  # Whether it has a backward call of its own.


_stores = weakref.WeakKeyDictionary[
    "PullbackStore", None
]()  # The most recently used is last.
_lock = threading.RLock()


class PullbackStore:
    """Stores the pullbacks from one call in an XLA program, until an array holds them.

    We are not told when a program ends. So each forward call drops what earlier runs
    have left, and until then the last run's pullbacks stay.

    Attributes:
        kept: The pullbacks, as an ordered set with the oldest first.
    """

    def __init__(self, program: TicketUse) -> None:
        self.kept: dict[KeptPullback, None] = {}
        self._program = program
        self._added = 0  # How many have come since it was last tidied.

    def add(self, arrays: Iterable[object]) -> None:
        """Stores the pullbacks whose tickets are among a forward call's results."""
        with _lock:
            for array in filter(is_like_tickets, arrays):
                for kept in _pullbacks_in(array):
                    self.kept[kept] = None
                    kept.store = weakref.ref(self)
                    self._added += 1
            _stores.pop(self, None)
            _stores[self] = None

    def make_room(self) -> None:
        """Before a forward call, drops what earlier runs have left in any store."""
        with _lock:
            threads = threading.active_count()
            program = self._program
            others = [
                store
                for store in _stores
                if store.kept and store._program is not program
            ]
            if self._added >= program.capacity:  # So another run has begun.
                # The newest may belong to runs that other threads have not finished.
                self._tidy(spared=program.capacity * threads)
            latest_first = dict.fromkeys(store._program for store in reversed(others))
            may_be_running = list(latest_first)[:threads]
            for store in others:
                spared = len(store.kept) if store._program in may_be_running else 0
                store._tidy(spared=spared)

    def _tidy(self, *, spared: int) -> None:
        """Hands pullbacks over to the arrays that hold their tickets, and drops others.

        Those that were redeemed go. If the program redeems none itself, only the newest
        `spared` stay.
        """
        if self._program.capacity and self._added and self.kept:
            arrays = filter(is_like_tickets, jax.live_arrays())
            tie_to(x for x in arrays if x.is_fully_addressable and x.is_ready())
        self._added = 0
        oldest = next(iter(self.kept), None)
        newest = next(reversed(self.kept), None)
        if any(kept and kept.was_redeemed for kept in (oldest, newest)):
            self.kept = {kept: None for kept in self.kept if not kept.was_redeemed}
        excess = len(self.kept) - spared
        if not self._program.redeems and excess > 0:
            self.kept = dict.fromkeys(list(self.kept)[excess:])

"""Keeps a foreign layer's backward pass on the host until JAX no longer needs it.

JAX's residuals are arrays, so an autograd graph cannot be one. The forward call gives a
ticket in its place: a small array with a serial number, which the backward call
redeems. Nothing frees a pullback explicitly. It lives as long as one of these does:

- an array that holds its ticket, such as the residual inside the result of `jax.vjp`;
- the `Shelf` of a running XLA program, whose buffers Python cannot see.
"""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from .._base.aliases import Aval
from .._base.threads import PerThread

# An unusual width and a mark tell tickets from the user's arrays.
TICKET = Aval((13,), np.dtype(np.int32))
_MARK = 0x5EED71C7
_LOST = """\
The backward pass of this call is gone. It was freed because its residuals had left \
the arrays that JAX first gave them, or had been used before in a compiled loop.
Call the pullback that `jax.vjp` returned, and keep it for as long as you need it."""


class KeptPullback:
    """One call's pullback."""

    def __init__(self, pullback: Callable[..., Any]) -> None:
        self.pullback, self.was_redeemed = pullback, False
        self.shelf: weakref.ref[Shelf] | None = None


_kept = weakref.WeakValueDictionary[int, KeptPullback]()
_serials = itertools.count()
_collected: PerThread[list[KeptPullback] | None] = PerThread(None)


def issue(pullback: Callable[..., Any]) -> np.ndarray:
    """A ticket. It must be made inside `collecting`, or nothing would hold it."""
    serial = next(_serials) % 2**31
    _kept[serial] = kept = KeptPullback(pullback)
    assert _collected.value is not None
    _collected.value.append(kept)
    return np.resize(np.array([_MARK, serial], np.int32), TICKET.shape)


def redeem(ticket: Any) -> Callable[..., Any]:
    for kept in _found_in(ticket):
        kept.was_redeemed = True
        return kept.pullback
    raise RuntimeError(_LOST)


def is_like_tickets(x: Any) -> bool:
    """Whether an array of any library, or its type, could be one or more tickets."""
    is_as_wide = tuple(getattr(x, "shape", ())[-1:]) == TICKET.shape
    return is_as_wide and str(x.dtype).endswith("int32")


def _found_in(array: Any) -> list[KeptPullback]:
    rows = np.reshape(array.tolist(), (-1, *TICKET.shape))
    found = (_kept.get(int(row[1])) for row in rows if row[0] == _MARK)
    return [kept for kept in found if kept]


def tie_to(arrays: Iterable[Any]) -> None:
    """Makes each array that holds tickets keep their pullbacks alive."""
    for array in filter(is_like_tickets, arrays):
        if found := _found_in(array):
            weakref.finalize(array, found.clear).atexit = False
            for kept in found:
                if shelf := kept.shelf and kept.shelf():
                    with _lock:
                        shelf.kept.pop(kept, None)


def collecting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Holds the pullbacks that a function makes, and then ties them to its results."""

    def run(*arrays: object) -> Any:
        outer, made = _collected.value, list[KeptPullback]()
        with _collected.holding(made):
            results = function(*arrays)
        if made:
            tie_to(results)
            if outer is not None:
                outer += made
        return results

    return run


@dataclasses.dataclass(eq=False)
class TicketUse:
    """What an XLA program does with tickets."""

    capacity: int  # How many its outputs can hold.
    redeems: bool = False


_shelves = weakref.WeakKeyDictionary["Shelf", None]()  # The most recently used is last.
_lock = threading.RLock()


class Shelf:
    """The pullbacks from one call in an XLA program, until an array holds them.

    We are not told when a program ends. So each forward call drops what earlier runs
    have left, and until then the last run's pullbacks stay.
    """

    def __init__(self, program: TicketUse) -> None:
        self.kept: dict[KeptPullback, None] = {}
        self._program, self._added = program, 0

    def add(self, arrays: Iterable[Any]) -> None:
        with _lock:
            for array in filter(is_like_tickets, arrays):
                for kept in _found_in(array):
                    self.kept[kept], kept.shelf = None, weakref.ref(self)
                    self._added += 1
            _shelves.pop(self, None)
            _shelves[self] = None

    def make_room(self) -> None:
        with _lock:
            threads, program = threading.active_count(), self._program
            others = [x for x in _shelves if x.kept and x._program is not program]
            if self._added >= program.capacity:  # So another run has begun.
                # The newest may belong to runs that other threads have not finished.
                self._tidy(program.capacity * threads)
            recent = [*dict.fromkeys(x._program for x in reversed(others))][:threads]
            for other in others:
                other._tidy(len(other.kept) if other._program in recent else 0)

    def _tidy(self, spared: int) -> None:
        if self._program.capacity and self._added and self.kept:
            arrays = filter(is_like_tickets, jax.live_arrays())
            tie_to(x for x in arrays if x.is_fully_addressable and x.is_ready())
        self._added = 0
        ends = (next(order(self.kept), None) for order in (iter, reversed))
        if any(kept and kept.was_redeemed for kept in ends):
            self.kept = {kept: None for kept in self.kept if not kept.was_redeemed}
        if not self._program.redeems and len(self.kept) > spared:
            self.kept = dict.fromkeys([*self.kept][len(self.kept) - spared :])

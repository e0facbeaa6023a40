"""Recent signatures, kept to say why a new one is new."""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from .._signature import diff
from .._signature.call import Call, Signature
from .._signature.search import Callbacks

_MAX_FAMILIES = 64
_MAX_PER_FAMILY = 8


@dataclasses.dataclass(frozen=True)
class Streak:
    """How many traces in a row were caused by a change at one path."""

    path: str = ""
    length: int = 0


@dataclasses.dataclass(frozen=True)
class Cause:
    """How a call differs from the most similar one that was traced.

    Attributes:
        changes: The differences. Empty if nothing similar is known.
        is_first: Whether no body of this class or function is known.
    """

    changes: tuple[diff.Change, ...] = ()
    is_first: bool = True
    streak: Streak = Streak()

    def reasons(self) -> tuple[str, ...]:
        if self.is_first:
            return ("first call",)
        evicted = (
            "its earlier trace was evicted, or closed over tracers and was not kept"
        )
        return tuple(map(str, self.changes)) or (evicted,)

    def __str__(self) -> str:
        reasons = self.reasons()
        more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return "; ".join(reasons[:3]) + more


@dataclasses.dataclass(frozen=True)
class Entry:
    signature: Signature
    callbacks: Callbacks | None
    streak: Streak


_families: collections.OrderedDict[
    Hashable, collections.deque[Callable[[], Entry | None]]
]
_families = collections.OrderedDict()
_lock = threading.Lock()


def _family(body: Any) -> Hashable:
    """By name, so that a class or function that was redefined stays in its family."""
    while isinstance(body, functools.partial):
        body = body.func
    named = body if hasattr(body, "__qualname__") else type(body)
    return getattr(named, "__module__", None), named.__qualname__


def cause_of(call: Call, path: str, candidates: int = _MAX_PER_FAMILY) -> Cause:
    """Compares a call with the last few that were traced for such a body."""
    call.context.note_settings()
    with _lock:
        known = list(_families.get(_family(call.body.tree), ()))
    best: tuple[list[diff.Change], Streak] | None = None
    for old in filter(None, [get() for get in reversed(known[-candidates:])]):
        if old.callbacks != call.body_snapshot.callbacks:
            call.snapshot(old.callbacks)
        signature = call.signature(with_labels=call.runs_user_code())
        changes = diff.changes(old.signature, signature, path)
        if best is None or len(changes) < len(best[0]):
            best = changes, old.streak
        if len(changes) <= 1:
            break
    if call.body_snapshot.callbacks:
        call.snapshot(None)
    if best is None:
        return Cause()
    changes, streak = best
    if changes and all(change.about in ("static", "float") for change in changes):
        first = changes[0].path
        streak = Streak(first, streak.length + 1 if streak.path == first else 1)
    else:
        streak = Streak()
    return Cause(tuple(changes), False, streak)


def remember(call: Call, streak: Streak) -> Entry:
    """Notes a traced call. Its trace must keep the entry that this returns."""
    call.context.note_settings()
    signature = call.signature(with_labels=call.runs_user_code())
    entry = Entry(signature, call.body_snapshot.callbacks, streak)
    # With callbacks a signature holds lists and dicts themselves, and so perhaps
    # weights. Such an entry lasts no longer than its trace.
    get = weakref.ref(entry) if entry.callbacks else lambda: entry
    family = _family(call.body.tree)
    with _lock:
        entries = _families.setdefault(
            family, collections.deque(maxlen=_MAX_PER_FAMILY)
        )
        entries.append(get)
        _families.move_to_end(family)
        if len(_families) > _MAX_FAMILIES:
            _families.popitem(last=False)
    return entry


def clear() -> None:
    with _lock:
        _families.clear()

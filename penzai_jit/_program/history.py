"""Recent signatures, kept to say why a new one is new."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Hashable
from typing import Any

from .._capture import diff
from .._capture.call import Call, Signature
from .._capture.snapshot import Callbacks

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


Entry = tuple[Signature, Callbacks | None, Streak]

_families: collections.OrderedDict[Hashable, collections.deque[Entry]]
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
    for old, callbacks, streak in reversed(known[-candidates:]):
        if callbacks != call.body_snapshot.callbacks:
            call.snapshot(callbacks)
        signature = call.signature(with_labels=call.runs_user_code())
        changes = diff.changes(old, signature, path)
        if best is None or len(changes) < len(best[0]):
            best = changes, streak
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


def remember(call: Call, streak: Streak) -> None:
    call.context.note_settings()
    signature = call.signature(with_labels=call.runs_user_code())
    family = _family(call.body.tree)
    with _lock:
        entries = _families.setdefault(
            family, collections.deque(maxlen=_MAX_PER_FAMILY)
        )
        entries.append((signature, call.body_snapshot.callbacks, streak))
        _families.move_to_end(family)
        if len(_families) > _MAX_FAMILIES:
            _families.popitem(last=False)


def clear() -> None:
    with _lock:
        _families.clear()

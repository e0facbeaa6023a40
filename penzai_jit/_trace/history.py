"""Recent signatures, kept to say why a new one is new."""

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from .._base.caches import BoundedCache
from .._base.threads import PerThread
from .._signature import diff
from .._signature.call import Call, Signature

_MAX_PER_FAMILY = 8
_NOT_KEPT = "its earlier trace was evicted, or closed over tracers and was not kept"


bucketing = PerThread(False)
"""True while the lengths of this thread's calls are already chosen from a few."""


class Streak(NamedTuple):
    """How many traces in a row were caused by a change at one path."""

    path: str = ""
    length: int = 0


class Cause(NamedTuple):
    """How a call differs from the most similar one that was traced."""

    changes: tuple[diff.Change, ...] = ()
    is_first: bool = True  # Whether no body of this class or function is known.
    streak: Streak = Streak()

    def reasons(self) -> tuple[str, ...]:
        if self.is_first:
            return ("first call",)
        return tuple(map(str, self.changes)) or (_NOT_KEPT,)

    def __str__(self) -> str:
        reasons = self.reasons()
        more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return "; ".join(reasons[:3]) + more


@dataclasses.dataclass(frozen=True)
class Memento:
    """What is remembered of one traced call."""

    signature: Signature
    streak: Streak


families = BoundedCache[Hashable, tuple[Callable[[], Memento | None], ...]](64)


def _family(body: Any) -> Hashable:
    """By name, so that a class or function that was redefined stays in its family."""
    while isinstance(body, functools.partial):
        body = body.func
    if getattr(body, "__name__", None) == "<lambda>":  # That name says nothing.
        return getattr(inspect.unwrap(body), "__code__", None)
    named = body if hasattr(body, "__qualname__") else type(body)
    return getattr(named, "__module__", None), named.__qualname__


def cause_of(call: Call, path: str, candidates: int = _MAX_PER_FAMILY) -> Cause:
    """Compares a call with the last few that were traced for such a body."""
    call.context.note_settings()
    known = families.get(_family(call.body.tree)) or ()
    best: tuple[list[diff.Change], Streak] | None = None
    for old in filter(None, [get() for get in reversed(known[-candidates:])]):
        call.snapshot(old.signature.focus)
        signature = call.signature(with_labels=call.runs_user_code())
        changes = diff.changes(old.signature, signature, path)
        if best is None or len(changes) < len(best[0]):
            best = changes, old.streak
        if len(changes) <= 1:
            break
    if best is None:
        return Cause()
    changes, streak = best
    topics = {change.about for change in changes}
    is_length = topics == {"length"} and not bucketing.value
    if is_length or (changes and topics <= {"static", "float"}):
        first = changes[0].path + changes[0].text.partition(":")[0] * is_length
        streak = Streak(first, streak.length + 1 if streak.path == first else 1)
    else:
        streak = Streak()
    return Cause(tuple(changes), False, streak)


def remember(call: Call, streak: Streak) -> Memento:
    """Notes a traced call. Its trace must keep the memento that this returns."""
    call.context.note_settings()
    signature = call.signature(with_labels=call.runs_user_code())
    memento = Memento(signature, streak)
    # With callbacks a signature holds lists and dicts themselves, and so perhaps
    # weights. Such a memento lasts no longer than its trace.
    get = (lambda: memento) if signature.focus.sinks is None else weakref.ref(memento)
    family = _family(call.body.tree)
    families.put(family, (*(families.get(family) or ()), get)[-_MAX_PER_FAMILY:])
    return memento

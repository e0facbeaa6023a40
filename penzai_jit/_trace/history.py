"""Recent signatures, kept to say why a call had to be traced again."""

import collections
import dataclasses
import functools
import inspect
import time
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

from .._base import events
from .._base.caches import BoundedCache
from .._base.threads import PerThread
from .._signature import diff
from .._signature.call import Call, Signature

_MAX_PER_FAMILY = 8
_EVICTED = (
    "its earlier trace was evicted, or closed over an outer transformation's tracers"
)

counts = collections.Counter[Literal["hits", "misses"]]()
bucketing = PerThread(False)
"""True under `Bucketed`, whose new lengths must not get the advice to use it."""


class Streak(NamedTuple):
    """How many traces in a row were caused by a change at one path."""

    path: str = ""
    length: int = 0


class Cause(NamedTuple):
    """How a call differs from the most similar one that was traced."""

    changes: tuple[diff.Change, ...] = ()
    is_first: bool = True  # Whether no body of this class or function is known.
    streak: Streak = Streak()
    why_not_kept: str | None = None  # The reason to give if nothing differs.

    def reasons(self) -> tuple[str, ...]:
        if self.is_first:
            return ("first call",)
        return tuple(map(str, self.changes)) or (self.why_not_kept or _EVICTED,)

    def __str__(self) -> str:
        reasons = self.reasons()
        more = f"; and {len(reasons) - 3} more" if len(reasons) > 3 else ""
        return "; ".join(reasons[:3]) + more


@dataclasses.dataclass
class Record:
    """What is remembered of one traced call."""

    signature: Signature
    arrays: list[int]  # The ids of its arrays, which tell equal blocks apart.
    streak: Streak
    why_not_kept: str | None
    unkept_in_a_row: int


families = BoundedCache[Hashable, tuple[Callable[[], Record | None], ...]](64)
"""The last few records for each class or function."""


def _family(body: Any) -> Hashable:
    """What the calls that are compared with one another have in common.

    It is the body's name, so that a class or function that was redefined is compared
    with its earlier self.
    """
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
    best: tuple[int, list[diff.Change], Record] | None = None
    for old in filter(None, [get() for get in reversed(known[-candidates:])]):
        call.snapshot(old.signature.traced)
        signature = call.signature(with_labels=call.runs_user_code())
        arrays = old.arrays, list(map(id, call.arrays))
        changes = diff.changes(old.signature, signature, path, arrays)
        distance = sum(change.size for change in changes)
        if best is None or distance < best[0]:
            best = distance, changes, old
        if distance <= 1:
            break
    if best is None:
        return Cause()
    _, changes, old = best
    streak = old.streak
    topics = {change.about for change in changes}
    is_length = topics == {"length"} and not bucketing.value
    if is_length or (changes and topics <= {"static", "float"}):
        first = changes[0].path + changes[0].text.partition(":")[0] * is_length
        streak = Streak(first, streak.length + 1 if streak.path == first else 1)
    else:
        streak = Streak()
    return Cause(tuple(changes), False, streak, old.why_not_kept)


def log_trace(
    call: Call,
    path: str,
    cause: Cause | None,
    start: float,
    is_tool: bool,
    why_not_kept: str | None = None,
) -> Record | None:
    """Logs a trace that began at `start`. The caller must keep the record alive."""
    cause = cause or Cause()
    counts["misses"] += 1
    events.record("trace", path, str(cause), time.perf_counter() - start)
    if is_tool:  # Its edits would be mistaken for the user's, and push those out.
        return None
    call.context.note_settings()
    family = _family(call.body.tree)
    known = families.get(family) or ()
    last = known[-1]() if known else None
    record = Record(
        call.signature(with_labels=call.runs_user_code()),
        list(map(id, call.arrays)),
        cause.streak,
        why_not_kept and f"its last trace was not kept, as it {why_not_kept}",
        (last.unkept_in_a_row + 1 if last else 1) if why_not_kept else 0,
    )
    get: Callable[[], Record | None] = lambda: record  # noqa: E731
    # With callbacks a signature holds lists and dicts themselves, and so perhaps
    # weights. Such a record must not outlive its trace.
    if record.signature.traced.sinks is not None and not why_not_kept:
        get = weakref.ref(record)
    families.put(family, (*known, get)[-_MAX_PER_FAMILY:])
    return record

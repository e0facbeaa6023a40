"""Recent signatures, kept to say why a call had to be traced again."""

import collections
import dataclasses
import functools
import inspect
import math
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple

from .._base import events
from .._base.caches import BoundedCache
from .._base.threads import PerThread
from .._signature import diff
from .._signature.call import ROOT, Call, Signature
from .._tree.layer_roles import Landmark, model_class
from .._tree.place_names import PlaceNames

_MAX_PER_FAMILY = 8
_MAX_SHOWN_REASONS = 3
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
    name_of: events.Namer = events.no_name

    def reasons(self) -> tuple[str, ...]:
        if self.is_first:
            return ("first call",)
        return tuple(map(str, self.changes)) or (self.why_not_kept or _EVICTED,)

    def summaries(self, limit: int | None = None) -> list[tuple[str, str]]:
        """The user's own changes, each with its place's name and then with its path."""
        edits = [change for change in self.changes if change.size] or self.changes
        if not edits:
            return [(reason, reason) for reason in self.reasons()]
        summaries = [(x.named(self.name_of), str(x)) for x in edits[:limit]]
        if hidden := len(edits) - len(summaries):
            summaries.append((f"and {hidden} more",) * 2)
        return summaries

    def __str__(self) -> str:
        return "; ".join(named for named, _ in self.summaries(_MAX_SHOWN_REASONS))

    def with_paths(self) -> str:
        reasons = self.reasons()
        text = "; ".join(reasons[:_MAX_SHOWN_REASONS])
        if len(reasons) > _MAX_SHOWN_REASONS:
            text += f"; and {len(reasons) - _MAX_SHOWN_REASONS} more"
        return text


@dataclasses.dataclass
class Record:
    """What is remembered of one traced call."""

    signature: Signature
    arrays: list[int]  # The ids of its arrays, which tell equal blocks apart.
    streak: Streak
    why_not_kept: str | None = None
    unkept_in_a_row: int = 0  # How many of its family's latest traces were not kept.


families = BoundedCache[Hashable, tuple[Callable[[], Record | None], ...]](64)
"""The last few records for each class or function, each behind a getter."""


def _family(body: Any) -> Hashable:
    """What the calls that are compared with one another have in common.

    It is the body's name, so that a class or function that was redefined is compared
    with its earlier self.
    """
    while isinstance(body, functools.partial):
        body = body.func
    if getattr(body, "__name__", None) == "<lambda>":  # That name says nothing.
        return getattr(inspect.unwrap(body), "__code__", None)
    if issubclass(type(body), Landmark):  # Each has edits of its own.
        return body._place_name(vars(body), block=None, blocks_before=0)
    named = body if hasattr(body, "__qualname__") else model_class(type(body))
    return getattr(named, "__module__", None), named.__qualname__


def namer_of(call: Call, path: str) -> events.Namer:
    """What names the places in the outermost model, of which a call may be a part."""
    if path == ROOT:
        return PlaceNames(call.body.spec, ROOT).name_of
    return events.namer.value


def brief_cause_of(call: Call, path: str) -> Cause:
    """Compares a call with the last that was traced, as far as a warning needs to.

    An edit to the structure ends any streak, so nothing more is looked for after one.
    """
    getters = families.get(_family(call.body.tree))
    if record := getters and getters[-1]():
        if change := diff.first_structural_change(record.signature, call.body, path):
            return Cause(changes=(change,), is_first=False)
    return cause_of(call, path, candidates=1)


def cause_of(call: Call, path: str, candidates: int = _MAX_PER_FAMILY) -> Cause:
    """Compares a call with the last few that were traced for such a body."""
    call.context.note_settings()
    getters = families.get(_family(call.body.tree)) or ()
    records = [get() for get in reversed(getters[-candidates:])]
    nearest: Record | None = None
    nearest_changes: list[diff.Change] = []
    least_distance = math.inf
    for record in filter(None, records):
        call.snapshot(record.signature.traced)
        signature = call.signature(with_labels=call.runs_user_code())
        array_ids = (record.arrays, list(map(id, call.arrays)))
        changes = diff.changes(record.signature, signature, path, array_ids)
        distance = sum(change.size for change in changes)
        if distance < least_distance:
            nearest = record
            nearest_changes = changes
            least_distance = distance
        if distance <= 1:
            break
    if nearest is None:
        return Cause()
    return Cause(
        changes=tuple(nearest_changes),
        is_first=False,
        streak=_next_streak(nearest.streak, nearest_changes),
        why_not_kept=nearest.why_not_kept,
        name_of=namer_of(call, path),
    )


def _next_streak(streak: Streak, changes: Sequence[diff.Change]) -> Streak:
    """Extends or restarts a streak. Only new lengths and new statics make one."""
    topics = {change.about for change in changes}
    if topics == {"length"} and not bucketing.value:
        axis, _, _ = changes[0].text.partition(":")
        path = changes[0].path + axis
    elif changes and topics <= {"static", "float"}:
        path = changes[0].path
    else:
        return Streak()
    return Streak(path, streak.length + 1 if streak.path == path else 1)


def log_trace(
    call: Call,
    path: str,
    cause: Cause | None,
    *,
    start: float,
    is_tool: bool,
    why_not_kept: str | None = None,
) -> Record | None:
    """Logs a trace that began at `start`. The caller must keep the record alive."""
    cause = cause or Cause()
    counts["misses"] += 1
    if events.logs:
        seconds = time.perf_counter() - start
        events.record("trace", path, cause.with_paths(), seconds, summary=str(cause))
    if is_tool:  # Its edits would be mistaken for the user's, and push those out.
        return None
    call.context.note_settings()
    family = _family(call.body.tree)
    getters = families.get(family) or ()
    record = Record(
        signature=call.signature(with_labels=call.runs_user_code()),
        arrays=list(map(id, call.arrays)),
        streak=cause.streak,
    )
    if why_not_kept:
        last = getters[-1]() if getters else None
        record.why_not_kept = f"its last trace was not kept, as it {why_not_kept}"
        record.unkept_in_a_row = last.unkept_in_a_row + 1 if last else 1
    families.put(family, (*getters, _getter_of(record))[-_MAX_PER_FAMILY:])
    return record


def _getter_of(record: Record) -> Callable[[], Record | None]:
    # With callbacks a signature holds lists and dicts themselves, and so perhaps
    # weights. Such a record must not outlive its trace.
    if record.signature.traced.sinks is not None and not record.why_not_kept:
        return weakref.ref(record)
    return lambda: record

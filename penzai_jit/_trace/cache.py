"""The bounded cache from signature to trace."""

import contextlib
import dataclasses
import itertools
import threading
import weakref
from collections.abc import Hashable, MutableMapping
from typing import Any

from .._base.exports import public, stored
from .._signature.call import Call, Signature
from .._signature.search import Callbacks
from .._signature.snapshot import SnapshotKey
from .._xla import executable
from . import history
from .trace import Trace

MAX_TRACES = 512


@stored
@dataclasses.dataclass(frozen=True)
class CacheInfo:
    """The state of the cache.

    Attributes:
        hits: Lookups that found a trace, of wrappers and regions alike.
        misses: Lookups that had to make one.
        maxsize: The most traces that are kept.
        currsize: The traces that are kept now.
        programs: The distinct programs that are kept now.
    """

    hits: int
    misses: int
    maxsize: int
    currsize: int
    programs: int


class _Counts:
    hits = 0
    misses = 0


# Reads take no lock, and the garbage collector may remove an entry at any moment, so
# every operation on this dict is a single step and every loop runs over a `copy()`.
# `list(items())` is not one step: it allocates, which can start a collection.
_traces: dict[Signature, Trace] = {}
_clock = itertools.count(1)
_counts = _Counts()

program_stores: list[MutableMapping[Any, Any]] = []
"""Where other backends keep their programs."""


def _lookup(call: Call) -> Trace | None:
    found = None
    if not call.runs_user_code():
        found = _traces.get(call.signature(with_labels=False))
    if found is None:
        found = _traces.get(call.signature(with_labels=True))
    # A trace with callbacks has identities in its key, unless there was nothing to pin.
    return found if found and found.callbacks == call.body_snapshot.callbacks else None


def holds(trace: Trace) -> bool:
    return trace in _traces.copy().values()


def note_hit(trace: Trace) -> None:
    trace.last_used = next(_clock)
    _counts.hits += 1


def find(call: Call) -> Trace | None:
    """The trace for a call, looked up as the body's last one was."""
    kept = call.body.snapshot
    call.snapshot(kept.callbacks if kept else None)
    return _lookup(call)


def search(call: Call) -> Trace | None:
    """As `find`, but tries every set of callbacks that such a body is known to have.

    After a miss, the call's snapshot leaves nothing out.
    """
    known: dict[Callbacks | None, None] = {
        trace.callbacks: None
        for signature, trace in _traces.copy().items()
        if trace.callbacks and signature.body is call.body.key
    }
    for callbacks in [*known, None]:
        call.snapshot(callbacks)
        if found := _lookup(call):
            return found
    return None


class _Gate:
    def __init__(self) -> None:
        self.lock = threading.RLock()

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *_: object) -> None:
        self.lock.release()


_gates: "weakref.WeakValueDictionary[Hashable, _Gate]" = weakref.WeakValueDictionary()
_gates_lock = threading.Lock()


def gate(call: Call) -> contextlib.AbstractContextManager[None]:
    """Lets one thread at a time trace calls of this shape."""
    with _gates_lock:
        return _gates.setdefault((call.body.key, call.arguments), _Gate())


def add(call: Call, trace: Trace, statics_before: SnapshotKey) -> None:
    _counts.misses += 1
    if not trace.is_reusable:
        return
    with_labels = call.runs_user_code() or bool(trace.results.labels)
    signature = call.signature(with_labels)
    if trace.side_effects:
        _follow_side_effects(trace, statics_before, signature.body_statics)
    trace.last_used = next(_clock)
    _traces[signature] = trace

    # No call can match this trace again once an object that it is keyed by has died.
    weak_trace = weakref.ref(trace)

    def forget(_: object) -> None:
        for key, value in _traces.copy().items():
            if value is weak_trace():
                _traces.pop(key, None)

    for snapshot in call.snapshots():
        for item in snapshot.by_identity:
            with contextlib.suppress(TypeError):
                trace.keepsakes.append(weakref.ref(item, forget))

    if len(_traces) > MAX_TRACES:
        oldest, _ = min(_traces.copy().items(), key=lambda item: item[1].last_used)
        _traces.pop(oldest, None)


def _follow_side_effects(new: Trace, before: SnapshotKey, after: SnapshotKey) -> None:
    """Keeps valid the traces that have the same side effects as a new one.

    A body that counts its traces in a global would otherwise undo the trace for one
    shape with the trace for another, for ever.
    """
    for signature, old in _traces.copy().items():
        if signature.body_statics is not before:
            continue
        used = {x.origin for x in old.borrowed + old.results.locations}
        if new.side_effects <= old.side_effects and new.side_effects.isdisjoint(used):
            _traces.pop(signature, None)
            _traces[signature._replace(body_statics=after)] = old


@public
def cache_info() -> CacheInfo:
    """How full the cache is, and how often it has helped since it was last cleared."""
    programs = executable.count() + sum(map(len, program_stores))
    return CacheInfo(_counts.hits, _counts.misses, MAX_TRACES, len(_traces), programs)


@public
def clear_cache() -> None:
    """Forgets every trace and compiled program. The disk cache is left alone."""
    _traces.clear()
    executable.clear()
    history.clear()
    for store in program_stores:
        store.clear()
    _counts.hits = _counts.misses = 0

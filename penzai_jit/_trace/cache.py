"""The bounded cache from signature to trace."""

import collections
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Hashable
from typing import Literal

from .._base.caches import BoundedCache
from .._base.exports import pickled, public
from .._graph import programs
from .._signature.call import Call, Signature
from .._signature.search import Callbacks
from .._signature.snapshot import SnapshotKey
from . import history
from .trace import Trace


@pickled
@dataclasses.dataclass(frozen=True)
class CacheInfo:
    """The state of the cache.

    Attributes:
        hits: Lookups that found a trace, of wrappers and regions alike.
        misses: Lookups that had to make one.
        maxsize: The most traces that are kept.
        currsize: The traces that are kept now.
        programs: The distinct programs of all backends that are kept now.
    """

    hits: int
    misses: int
    maxsize: int
    currsize: int
    programs: int


traces = BoundedCache[Signature, Trace](512)
counts = collections.Counter[Literal["hits", "misses"]]()


def _lookup(call: Call) -> Trace | None:
    found = None
    if not call.runs_user_code():
        found = traces.get(call.signature(with_labels=False))
    if found is None:
        found = traces.get(call.signature(with_labels=True))
    # A trace with callbacks has identities in its key, unless there was nothing to pin.
    return found if found and found.callbacks == call.body_snapshot.callbacks else None


def holds(trace: Trace) -> bool:
    return any(kept is trace for _, kept in traces.items())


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
        for signature, trace in traces.items()
        if trace.callbacks and signature.body is call.body.key
    }
    for callbacks in [*known, None]:
        call.snapshot(callbacks)
        if found := _lookup(call):
            return found
    return None


_gates = weakref.WeakValueDictionary[Hashable, contextlib.AbstractContextManager]()
_gates_lock = threading.Lock()


def gate(call: Call) -> contextlib.AbstractContextManager[object]:
    """Lets one thread at a time trace calls of this shape."""
    with _gates_lock:
        return _gates.setdefault((call.body.key, call.arguments), threading.RLock())


def add(call: Call, trace: Trace, statics_before: SnapshotKey) -> None:
    counts["misses"] += 1
    if not trace.is_reusable:
        return
    with_labels = call.runs_user_code() or bool(trace.results.labels)
    signature = call.signature(with_labels)
    if trace.side_effects:
        _follow_side_effects(trace, statics_before, signature.body_statics)
    traces.put(signature, trace)

    # No call can match this trace again once an object that it is keyed by has died.
    weak_trace = weakref.ref(trace)

    def forget(_: object) -> None:
        for key, value in traces.items():
            if value is weak_trace():
                traces.remove(key)

    for snapshot in call.snapshots():
        for item in snapshot.by_identity:
            with contextlib.suppress(TypeError):
                trace.keepsakes.append(weakref.ref(item, forget))


def _follow_side_effects(new: Trace, before: SnapshotKey, after: SnapshotKey) -> None:
    """Keeps valid the traces that have the same side effects as a new one.

    A body that counts its traces in a global would otherwise undo the trace for one
    shape with the trace for another, for ever.
    """
    for signature, old in traces.items():
        if signature.body_statics is not before:
            continue
        used = {x.origin for x in old.borrowed + old.results.locations}
        if new.side_effects <= old.side_effects and new.side_effects.isdisjoint(used):
            traces.remove(signature)
            traces.put(signature._replace(body_statics=after), old)


@public
def cache_info() -> CacheInfo:
    """How full the cache is, and how often it has helped since it was last cleared.

    It holds the 512 most recently used traces, their programs, and the 128 most recent
    programs besides. It holds no weights, unless a callback or derivative rule of yours
    closes over them.

    Examples:
        >>> y = pj.Jitted(mlp)(x)
        >>> pj.cache_info()
        CacheInfo(hits=0, misses=1, maxsize=512, currsize=1, programs=1)
    """
    hits, misses = counts["hits"], counts["misses"]
    return CacheInfo(hits, misses, traces.maxsize, len(traces), programs.count())


@public
def clear_cache() -> None:
    """Forgets every trace and program. The disk cache is left alone.

    Examples:
        >>> pj.clear_cache()
    """
    for cache in (traces, programs, history.families, counts):
        cache.clear()

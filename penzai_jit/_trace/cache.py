"""The bounded cache from signature to trace."""

import collections
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple

from .._base.caches import BoundedCache
from .._base.exports import pickled, public
from .._graph import programs
from .._signature.body import outline_of
from .._signature.call import Call, Signature
from .._signature.focus import NO_CODE, Focus
from .._signature.snapshot import SnapshotKey
from .._tree.patterns import block_pattern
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
_glue = BoundedCache[Signature, Trace](256)
"""Those of basic layers, which are many and must not push out the others."""
counts = collections.Counter[Literal["hits", "misses"]]()
_focuses = BoundedCache[Hashable, tuple[weakref.ref[Focus], ...]](512)
"""Those of the traces for calls with one outline, the latest first."""

_MAX_UNANCHORED_BYTES = 1024


def _lookup(call: Call, kept: BoundedCache[Signature, Trace] = traces) -> Trace | None:
    found = None
    if not call.runs_user_code():
        found = kept.get(call.signature(with_labels=False))
    if found is None:
        found = kept.get(call.signature(with_labels=True))
    return found


def signature_of(trace: Trace) -> Signature | None:
    """None if it is not in the cache."""
    return next((key for key, kept in traces.items() if kept is trace), None)


def _outline(call: Call) -> Hashable:
    return call.body.outline, call.arguments, outline_of(call.flat.statics)


def _known_focuses(call: Call) -> list[Focus]:
    return [focus for ref in _focuses.get(_outline(call)) or () if (focus := ref())]


def likely_focus(call: Call) -> Focus:
    """Which code a call runs is known only from its trace, so a lookup must guess."""
    body = call.body
    if body.focus is None:
        body.focus = next(iter(_known_focuses(call)), NO_CODE)
    return body.focus


def find(call: Call) -> Trace | None:
    """The trace for a call, if it has the likely focus."""
    call.snapshot(call.body.focus or likely_focus(call))
    return _lookup(call)


def search(call: Call) -> Trace | None:
    """As `find`, but tries every focus that such a call is known to have."""
    for focus in dict.fromkeys([*_known_focuses(call), NO_CODE]):
        call.snapshot(focus)
        if found := _lookup(call):
            call.body.focus = focus
            return found
    return None


_gates = weakref.WeakValueDictionary[Hashable, contextlib.AbstractContextManager]()
_gates_lock = threading.Lock()


def gate(call: Call) -> contextlib.AbstractContextManager[object]:
    """Lets one thread at a time trace calls of this shape."""
    with _gates_lock:
        return _gates.setdefault((call.body.key, call.arguments), threading.RLock())


class Sibling(NamedTuple):
    """A trace of the same body that had side effects, and is valid as things stand."""

    signature: Signature
    trace: Trace


def with_side_effects(call: Call) -> list[Sibling]:
    found = []
    for signature, trace in traces.items():
        if trace.side_effects and signature.body is call.body.key:
            if call.body.current_snapshot(trace.focus).key is signature.body_statics:
                found.append(Sibling(signature, trace))
    return found


def add(call: Call, trace: Trace, siblings: Sequence[Sibling]) -> None:
    counts["misses"] += 1
    if not trace.is_reusable:
        return
    with_labels = call.runs_user_code() or bool(trace.results.labels)
    for sibling in siblings if trace.side_effects else ():
        _follow_side_effects(
            trace, sibling, call.body.current_snapshot(sibling.trace.focus).key
        )
    traces.put(call.signature(with_labels), trace)
    call.body.focus = trace.focus
    if trace.focus is not NO_CODE:
        known = dict.fromkeys([trace.focus, *_known_focuses(call)])
        _focuses.put(_outline(call), tuple(map(weakref.ref, known)))
    _anchor(call, trace, traces)


def find_glue(call: Call) -> Trace | None:
    return _lookup(call, _glue)


def add_glue(call: Call, trace: Trace) -> None:
    if trace.is_reusable:
        _glue.put(call.signature(with_labels=bool(trace.results.labels)), trace)
        _anchor(call, trace, _glue)


def _anchor(call: Call, trace: Trace, kept: BoundedCache[Signature, Trace]) -> None:
    """Drops a trace when an object that it is keyed by dies, as no call can match it.

    An equal NumPy array could, but the trace's copy of it must not outlive the model.
    """
    weak_trace = weakref.ref(trace)

    def forget(_: object) -> None:
        for key, value in kept.items():
            if value is weak_trace():
                kept.remove(key)

    for snapshot in call.snapshots():
        sizes = [(x, getattr(x, "nbytes", 0)) for x in snapshot.buffers]
        large = [x for x, size in sizes if size > _MAX_UNANCHORED_BYTES]
        for item in snapshot.by_identity + large:
            with contextlib.suppress(TypeError):
                trace.keepsakes.append(weakref.ref(item, forget))


def _follow_side_effects(new: Trace, sibling: Sibling, after: SnapshotKey) -> None:
    """Keeps valid a trace that has the same side effects as a new one.

    A body that counts its traces in a global would otherwise undo the trace for one
    shape with the trace for another, for ever.
    """
    signature, old = sibling
    used = {x.origin for x in old.borrowed + old.results.locations}
    changed = {
        origin for origin, _ in set(signature.body_statics.value) - set(after.value)
    }
    if new.side_effects <= old.side_effects and used.isdisjoint(changed):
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
    for cache in (traces, _glue, _focuses, programs, history.families, counts):
        cache.clear()
    block_pattern.cache_clear()

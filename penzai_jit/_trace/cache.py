"""The bounded cache from signature to trace.

A signature depends on which code runs, and that is known only from a trace. So a lookup
tries the code of the traces of similar calls, starting with the last that it used.
"""

import contextlib
import dataclasses
import sys
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from .._base import kept
from .._base.caches import BoundedCache
from .._base.exports import pickled, public
from .._base.tracebacks import warned
from .._graph import programs
from .._signature import closed
from .._signature.body import outline_of
from .._signature.call import Call, Signature
from .._signature.stock import stock_snapshots
from .._signature.traced_code import NO_CODE, TracedCode
from .._tree import patterns
from . import history
from .history import Record, counts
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
        reuse_bytes: The size of the arrays that `reuse=True` has kept.
    """

    hits: int
    misses: int
    maxsize: int
    currsize: int
    programs: int
    reuse_bytes: int = 0


class Link(NamedTuple):
    """Leads from a closed block's call to its trace, without building the block."""

    signature: Signature
    axis_order: tuple[str, ...] | None  # What its argument's axes are first put in.


_Traces = BoundedCache[Signature, Trace]

traces = _Traces(512)
"""The traces of wrappers and regions."""
_glue = _Traces(256)
"""The traces of basic layers, which are many and must not push out the others."""
_pure = BoundedCache[Signature, tuple[Record | None]](512)
"""The signatures of blocks that ran in their parents' traces and had no side effect.

Each keeps its record alive. That is in a tuple, because a None would read as a miss.
"""
_codes = BoundedCache[Hashable, tuple[weakref.ref[TracedCode], ...]](512)
"""The code that calls with one outline have run, the latest first."""
links = BoundedCache[Hashable, Link](256)
"""The link for each kind of closed block, with each form of arguments."""

_MAX_UNANCHORED_BYTES = 1024
_WRONG_GUESS = "its last trace had guessed what a foreign layer returns or writes"


def _lookup(call: Call, cache: _Traces = traces) -> Trace | None:
    """The valid trace for a call's current snapshot, if there is one."""
    trace = None
    if not call.runs_user_code():  # Stock blocks share a trace whatever their labels.
        trace = cache.get(call.signature(with_labels=False))
    if trace is None:
        trace = cache.get(call.signature(with_labels=True))
    if trace is None or not trace.rules:
        return trace
    if change := trace.rules.change():
        if trace.record:
            trace.record.why_not_kept = f"a derivative rule of its trace reads {change}"
        return None
    return trace


def signature_of(trace: Trace) -> Signature | None:
    """The key of a trace, or None if it is not in the cache."""
    return next((key for key, cached in traces.items() if cached is trace), None)


def _outline(call: Call) -> Hashable:
    """A cheap key that calls which run the same code have in common, as a rule."""
    return call.body.outline, call.arguments, outline_of(call.flat.statics)


def _known_codes(call: Call) -> list[TracedCode]:
    """The code that calls with this one's outline have run, the latest first."""
    codes = [weak_code() for weak_code in _codes.get(_outline(call)) or ()]
    return [traced for traced in codes if traced]


def _each_snapshot(call: Call) -> Iterator[TracedCode]:
    """Gives the call the snapshot for each code that it might run, one at a time."""
    for traced in dict.fromkeys([*_known_codes(call), NO_CODE]):
        call.snapshot(traced)
        yield traced


def find(call: Call) -> Trace | None:
    """The trace for a call, if it runs the same code as the body's last call did."""
    body = call.body
    if body.traced is None:
        body.traced = next(iter(_known_codes(call)), NO_CODE)
    call.snapshot(body.traced)
    return _lookup(call)


def search(call: Call) -> Trace | None:
    """As `find`, but tries all the code that such calls are known to run."""
    for traced in _each_snapshot(call):
        if trace := _lookup(call):
            call.body.traced = traced
            return trace
    return None


def find_for_any_labels(call: Call) -> Trace | None:
    """A trace that `add_for_any_labels` has kept."""
    for _ in _each_snapshot(call):
        trace = traces.get(call.signature(with_labels=False))
        if trace is not None:
            return trace
    return None


def add_for_any_labels(call: Call, trace: Trace) -> None:
    """Lets a trace serve variables with other labels, if its code reads none."""
    has_labels = trace.traced.may_read("label") or trace.results.labels
    if trace.is_reusable and not (has_labels or trace.rules):
        traces.put(call.signature(with_labels=False), trace)


def is_known_pure(call: Call) -> bool:
    """Whether an equal block has run in its parent's trace without a side effect."""
    return any(
        _pure.get(call.signature(with_labels=True)) for _ in _each_snapshot(call)
    )


_gates = weakref.WeakValueDictionary[Hashable, contextlib.AbstractContextManager]()
_gates_lock = threading.Lock()


def gate(call: Call) -> contextlib.AbstractContextManager[object]:
    """Lets one thread at a time trace calls of this shape."""
    with _gates_lock:
        return _gates.setdefault((call.body.key, call.arguments), threading.RLock())


def add(call: Call, trace: Trace) -> None:
    """Keeps a trace, if it can serve another call."""
    if trace.is_reusable:
        with_labels = call.runs_user_code() or bool(trace.results.labels)
        traces.put(call.signature(with_labels=with_labels), trace)
        _note_code(call)
        _anchor(call, trace, traces)


def add_pure(call: Call, record: Record | None) -> None:
    """Notes that a block has run in its parent's trace without a side effect."""
    _pure.put(call.signature(with_labels=True), (record,))
    _note_code(call)


def _note_code(call: Call) -> None:
    """Remembers the code that a call has run, for the lookups of similar calls."""
    traced = call.body_snapshot.traced
    call.body.traced = traced
    if traced is not NO_CODE:
        known = dict.fromkeys([traced, *_known_codes(call)])
        _codes.put(_outline(call), tuple(map(weakref.ref, known)))


def find_glue(call: Call) -> Trace | None:
    return _lookup(call, _glue)


def add_glue(call: Call, trace: Trace) -> None:
    if trace.is_reusable:
        _glue.put(call.signature(with_labels=bool(trace.results.labels)), trace)
        _anchor(call, trace, _glue)


def forget_guesses() -> None:
    """Drops the traces whose guess about a foreign layer may be wrong."""
    for cache in traces, _glue:
        for key, trace in cache.items():
            if any(call.has_guess for call in trace.graph.traits.host_calls):
                if trace.record:
                    trace.record.why_not_kept = _WRONG_GUESS
                cache.remove(key)


def _anchor(call: Call, trace: Trace, cache: _Traces) -> None:
    """Drops a trace when an object that it is keyed by dies, as no call can match it.

    A large NumPy array counts too. An equal one could match, but the trace holds a copy
    of it, which must not outlive the model.
    """
    weak_trace = weakref.ref(trace)
    is_exiting = sys.is_finalizing

    def forget(_: object) -> None:
        # As Python exits it empties the modules that hashing a signature needs.
        if is_exiting():
            return
        for key, cached in cache.items():
            if cached is weak_trace():
                cache.remove(key)

    for snapshot in call.snapshots():
        large = [
            buffer
            for buffer, _ in snapshot.buffers
            if getattr(buffer, "nbytes", 0) > _MAX_UNANCHORED_BYTES
        ]
        for item in snapshot.by_identity + large:
            with contextlib.suppress(TypeError):
                trace.keep_alive.append(weakref.ref(item, forget))


@public
def cache_info() -> CacheInfo:
    """How full the cache is, and how often it has helped since it was last cleared.

    It holds the 512 most recently used traces, their programs, and the 128 most recent
    programs besides. It holds no weights, unless a callback or derivative rule of yours
    closes over them.

    Examples:
        >>> y = pj.Jitted(mlp)(x)
        >>> pj.cache_info()
        CacheInfo(hits=0, misses=1, maxsize=512, currsize=1, programs=1, reuse_bytes=0)
    """
    return CacheInfo(
        hits=counts["hits"],
        misses=counts["misses"],
        maxsize=traces.maxsize,
        currsize=len(traces),
        programs=programs.count(),
        reuse_bytes=kept.shared.size,
    )


@public
def clear_cache() -> None:
    """Forgets every trace, program and kept array. The disk cache is left alone.

    Examples:
        >>> pj.clear_cache()
    """
    traces.clear()
    _glue.clear()
    _pure.clear()
    _codes.clear()
    stock_snapshots.clear()
    closed.forget_blocks()
    links.clear()
    patterns.recent.clear()
    kept.shared.clear()
    programs.clear()
    history.families.clear()
    warned.clear()
    counts.clear()

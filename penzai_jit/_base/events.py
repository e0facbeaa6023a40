"""The log of calls, traces and compiles."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Literal

import jax

from .exports import pickled, public
from .tables import Table, Tabular, change_first
from .threads import PerThread

PROGRAM_PREFIX = "penzai_jit_"
"""Starts the name of every function that we hand to `jax.jit`."""

Work = Literal["trace", "compile", "load", "fuse", "lower"]

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_DISK_HIT_EVENT = "/jax/compilation_cache/cache_retrieval_time_sec"


@pickled
@dataclasses.dataclass(frozen=True)
class Event:
    """One piece of slow work.

    Attributes:
        kind: "trace" for a wrapper or region; "compile" if XLA or `torch.compile`
            compiled one of our programs, which an outer `jax.jit`'s is not; "load" for
            a program from the disk cache; "lower" for one written for an adapter's
            library; "fuse" for a block that must be traced with its parent, as it has
            side effects. Equal blocks of your own code get one "trace" between them,
            though two of them run.
        path: The layer concerned, to be pasted after the outermost wrapper's name.
        reason: Why the work was needed. A call is compared with the most similar of the
            last 8 traces of the same class or function.
        seconds: How long it took. A trace includes the traces inside it.
    """

    kind: Work
    path: str
    reason: str
    seconds: float
    _ended: float = dataclasses.field(
        default_factory=time.perf_counter, init=False, repr=False, compare=False
    )

    def __str__(self) -> str:
        return f"{self.kind:<7} {self.seconds:7.3f} s  {self.path}  {self.reason}"


@pickled
class Log(Tabular):
    """What happened inside a `watch` block, on any thread. Print it.

    Attributes:
        calls: How often a wrapper was called, not counting calls inside another.
        events: The slow work, in the order in which it ended.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.events: list[Event] = []

    @property
    def traces(self) -> int:
        return sum(event.kind == "trace" for event in self.events)

    @property
    def compiles(self) -> int:
        return sum(event.kind == "compile" for event in self.events)

    def _totals(self) -> str:
        return f"calls: {self.calls}, traces: {self.traces}, compiles: {self.compiles}"

    def __repr__(self) -> str:
        return "\n".join([self._totals(), *(f"  {event}" for event in self.events)])

    def _table(self) -> Table:
        events = sorted(self.events, key=lambda event: event._ended - event.seconds)
        times = [(event._ended - event.seconds, event._ended) for event in events]
        first = times[0][0] if times else 0
        length = max((end - first for _, end in times), default=0) or 1
        rows = [
            (e.kind, f"{e.seconds:.3f}", e.path, change_first(e.reason)) for e in events
        ]
        spans = [((a - first) / length, (b - first) / length) for a, b in times]
        return Table(self._totals(), ("kind", "seconds", "path", "reason"), rows, spans)


logs: list[Log] = []
_lock = threading.Lock()
# By default, JAX is compiling on its own as it runs a function that we traced before.
_subject = PerThread((".body", "new devices, shardings or outer transformation"))
_is_from_disk = PerThread(False)


def count_call() -> None:
    with _lock:
        for log in logs:
            log.calls += 1


def record(kind: Work, path: str, reason: str, seconds: float) -> None:
    event = Event(kind, path, reason, seconds)
    with _lock:
        for log in logs:
            log.events.append(event)


def compiling(path: str, reason: str) -> contextlib.AbstractContextManager[None]:
    """Says what this thread's compiles are for."""
    return _subject.holding((path, reason))


def _on_jax_event(event: str, duration_secs: float, **details: str | int) -> None:
    # Compiles are taken from JAX's own reports, so the log cannot miss or invent one.
    if event == _DISK_HIT_EVENT:
        _is_from_disk.value = True
    elif event == _COMPILE_EVENT:
        kind: Work = "load" if _is_from_disk.value else "compile"
        _is_from_disk.value = False
        if PROGRAM_PREFIX in str(details.get("fun_name")):
            record(kind, *_subject.value, duration_secs)


@public
@contextlib.contextmanager
def watch() -> Iterator[Log]:
    """Records what every wrapper does inside a `with` block.

    With or without a log, a static that causes 5 traces in a row gets one warning.
    A float gets it only if it keeps causing compiles.

    Examples:
        >>> with pj.watch() as log:
        ...     y, again = pj.Jitted(mlp)(x), pj.Jitted(mlp)(x)
        >>> log.calls, log.traces, log.compiles
        (2, 1, 1)
    """
    log = Log()
    with _lock:
        if not logs:
            jax.monitoring.register_event_duration_secs_listener(_on_jax_event)
        logs.append(log)
    try:
        yield log
    finally:
        with _lock:
            logs.remove(log)
            if not logs:
                jax.monitoring.unregister_event_duration_listener(_on_jax_event)

"""The log of calls, traces and compiles."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Iterator
from typing import Any, Literal

import jax

from .exports import public, stored
from .tables import Table, Tabular, change_first

PROGRAM_PREFIX = "penzai_jit_"
"""Starts the name of every function that we hand to `jax.jit`."""

Kind = Literal["trace", "compile", "load", "fuse", "lower"]

_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"
_DISK_HIT_EVENT = "/jax/compilation_cache/cache_retrieval_time_sec"


@stored
@dataclasses.dataclass(frozen=True)
class Event:
    """One piece of slow work.

    Attributes:
        kind: "trace", "compile", "load" for a program read from the disk cache,
            "fuse" for regions that had to be given up, or "lower" for a program
            written for another array library.
        path: The layer concerned, starting from the outermost wrapper.
        reason: Why the work was needed.
        seconds: How long it took. A trace includes the traces inside it.
    """

    kind: Kind
    path: str
    reason: str
    seconds: float
    _ended: float = dataclasses.field(
        default_factory=time.perf_counter, init=False, repr=False, compare=False
    )

    def __str__(self) -> str:
        return f"{self.kind:<7} {self.seconds:7.3f} s  {self.path}  {self.reason}"


@stored
class Log(Tabular):
    """What happened inside a `watch` block, on any thread."""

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
        return Table(
            self._totals(),
            ("kind", "seconds", "path", "reason"),
            [
                (e.kind, f"{e.seconds:.3f}", e.path, change_first(e.reason))
                for e in events
            ],
            [
                ((start - first) / length, (end - first) / length)
                for start, end in times
            ],
        )


class _Compiling(threading.local):
    # What JAX compiles on its own, as it runs a function that we have traced before.
    subject = (".body", "new devices, shardings or outer transformation")
    from_disk = False


logs: list[Log] = []
_lock = threading.Lock()
_compiling = _Compiling()


def count_call() -> None:
    with _lock:
        for log in logs:
            log.calls += 1


def record(event: Event) -> None:
    with _lock:
        for log in logs:
            log.events.append(event)


@contextlib.contextmanager
def compiling(path: str, reason: str) -> Iterator[None]:
    """Says what this thread's compiles are for."""
    _compiling.subject = (path, reason)
    try:
        yield
    finally:
        del _compiling.subject


def _on_jax_event(event: str, duration_secs: float, **details: Any) -> None:
    # Compiles are taken from JAX's own reports, so the log cannot miss or invent one.
    if event == _DISK_HIT_EVENT:
        _compiling.from_disk = True
    elif event == _COMPILE_EVENT:
        kind: Kind = "load" if _compiling.from_disk else "compile"
        _compiling.from_disk = False
        if PROGRAM_PREFIX in details.get("fun_name", ""):
            record(Event(kind, *_compiling.subject, duration_secs))


@public
@contextlib.contextmanager
def watch() -> Iterator[Log]:
    """Records what every wrapper does inside a `with` block.

    Yields:
        A log with the integers `calls`, `traces` and `compiles`, and a list `events`
        whose items have a `kind`, a `path`, a `reason` and `seconds`. Print it.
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

"""The log of calls, traces and compiles."""

import contextlib
import dataclasses
import itertools
import operator
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import jax

from .exports import pickled, public
from .tables import Span, Summary, Table, Tabular, change_first
from .threads import PerThread

PROGRAM_PREFIX = "penzai_jit_"
"""Starts the name of every function that we hand to `jax.jit`."""

Work = Literal["trace", "compile", "load", "fuse", "lower", "eager"]
Namer = Callable[[str], str]
"""Gives the name of the place at a path, or "" if it has none."""

_MAX_SHOWN_RUNS = 10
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
            side effects; "eager" for a tool's `measure` that cannot be compiled with
            the model. Equal blocks of your own code get one "trace" between them,
            though two of them run.
        path: The layer concerned, to be pasted after the outermost wrapper's name.
        reason: Why the work was needed. A call is compared with the most similar of the
            last 8 traces of the same class or function.
        seconds: How long it took. A trace includes the traces inside it.
        place: `path` as a user would say it, such as "block 9, resid_post" or
            "encoder.layer.3". It is the path itself if the place has no such name.
        summary: `reason`, with such names in place of paths.
    """

    kind: Work
    path: str
    reason: str
    seconds: float
    _name: str = dataclasses.field(default="", repr=False, compare=False)
    _summary: str = dataclasses.field(default="", repr=False, compare=False)
    _ended: float = dataclasses.field(
        default_factory=time.perf_counter, init=False, repr=False, compare=False
    )

    @property
    def place(self) -> str:
        return self._name or self.path

    @property
    def summary(self) -> str:
        return self._summary or self.reason

    def __str__(self) -> str:
        return f"{self.kind:<7} {self.seconds:7.3f} s  {self.place}  {self.summary}"

    def _cells(self) -> tuple[str, ...]:
        reason = change_first(self.reason)
        return (
            self.kind,
            f"{self.seconds:.3f}",
            Summary(self.place, detail=self.path),
            Summary(change_first(self.summary), detail=reason),
        )


@pickled
class PieceRun(NamedTuple):
    """A region, or the code between two, and whether a call runs it or skips it."""

    path: str
    runs: bool


def stretches(
    pieces: Sequence[PieceRun], verbs: tuple[str, str], names: Mapping[str, str]
) -> list[tuple[str, Summary]]:
    """Sums up neighbours that fare alike, as `("ran", "3 pieces, .a to .c")`.

    `verbs` has the word for a piece that is skipped, and then for one that runs.
    `names` has the pieces' names by their paths.
    """
    summaries = []
    for runs, neighbours in itertools.groupby(pieces, operator.attrgetter("runs")):
        paths = [piece.path for piece in neighbours]
        # The code between the body's regions has the body's path, which says little.
        named = [path for path in paths if path != ".body"] or paths
        noun = "pieces" if len(paths) > 1 else "piece"
        ends = dict.fromkeys([named[0], named[-1]])
        count = f"{len(paths)} {noun}, "
        summary = count + " to ".join(names.get(path) or path for path in ends)
        detail = count + " to ".join(ends)
        summaries.append((verbs[runs], Summary(summary, detail=detail)))
    return summaries


def names_of(pieces: Sequence[PieceRun], name_of: Namer) -> dict[str, str]:
    return {piece.path: name_of(piece.path) for piece in pieces}


def _timeline(events: Sequence[Event]) -> list[Span]:
    """Where each event's bar lies between 0 and 1, for events in order of starting."""
    if not events:
        return []
    origin = _start_of(events[0])
    length = max(event._ended - origin for event in events) or 1
    return [
        ((_start_of(event) - origin) / length, (event._ended - origin) / length)
        for event in events
    ]


def _start_of(event: Event) -> float:
    return event._ended - event.seconds


@pickled
class Log(Tabular):
    """What happened inside a `watch` block, on any thread. Print it.

    Attributes:
        calls: How often a wrapper was called, not counting calls inside another.
        other_compiles: How many programs XLA compiled meanwhile that are not ours: for
            eager operations, and for other `jax.jit`s. `to_numpy` and `pad_to` spare
            your own lines those that a new length causes.
        events: The slow work, in the order in which it ended.
        runs: For each call with `reuse=True` and each batch of a sweep, its pieces in
            order. Each has a `path`, and `runs`, which is False if it was skipped.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.other_compiles = 0
        self.events: list[Event] = []
        self.runs: list[tuple[PieceRun, ...]] = []
        self._piece_names: dict[int, dict[str, str]] = {}  # By the index of their run.

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__init__()  # type: ignore[misc]  # An old one lacks some attributes.
        vars(self).update(state)

    @property
    def reused(self) -> int:
        """How many pieces were skipped."""
        return sum(not piece.runs for run in self.runs for piece in run)

    @property
    def traces(self) -> int:
        return sum(event.kind == "trace" for event in self.events)

    @property
    def compiles(self) -> int:
        return sum(event.kind == "compile" for event in self.events)

    def _totals(self) -> str:
        text = f"calls: {self.calls}, traces: {self.traces}, compiles: {self.compiles}"
        if self.other_compiles:
            text += f", other compiles: {self.other_compiles}"
        if self.runs:
            text += f", reused: {self.reused}"
        return text

    def _run_rows(self) -> list[tuple[str, str, str]]:
        first = max(len(self.runs) - _MAX_SHOWN_RUNS, 0)
        return [
            (verb, f"run {index + 1}", what)
            for index, run in enumerate(self.runs[first:], first)
            for verb, what in stretches(
                run, ("skipped", "ran"), self._piece_names.get(index, {})
            )
        ]

    def __repr__(self) -> str:
        runs = [f"{verb:<7} {run:>9}  {what}" for verb, run, what in self._run_rows()]
        return "\n  ".join([self._totals(), *map(str, self.events), *runs])

    def _table(self) -> Table:
        events = sorted(self.events, key=_start_of)
        rows = [event._cells() for event in events]
        run_rows = [(verb, "", run, what) for verb, run, what in self._run_rows()]
        return Table(
            title=self._totals(),
            header=("kind", "seconds", "place", "reason"),
            rows=[*rows, *run_rows],
            spans=_timeline(events) + [None] * len(run_rows),
        )


logs: list[Log] = []
"""The log of each `watch` block that is open."""
_lock = threading.Lock()
# By default, JAX is compiling on its own as it runs a function that we traced before.
_subject = PerThread((".body", "new devices, shardings or outer transformation"))
_is_from_disk = PerThread(False)


def no_name(path: str) -> str:
    return ""


namer = PerThread[Namer](no_name)
"""Names the places in the model that this thread is working on."""


def count_call() -> None:
    with _lock:
        for log in logs:
            log.calls += 1


def record(
    kind: Work, path: str, reason: str, seconds: float, *, summary: str = ""
) -> None:
    if not logs:
        return
    event = Event(
        kind, path, reason, seconds, _name=namer.value(path), _summary=summary
    )
    with _lock:
        for log in logs:
            log.events.append(event)


def record_run(pieces: tuple[PieceRun, ...]) -> None:
    names = names_of(pieces, namer.value)
    with _lock:
        for log in logs:
            log._piece_names[len(log.runs)] = names
            log.runs.append(pieces)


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
            path, reason = _subject.value
            record(kind, path, reason, duration_secs)
        elif kind == "compile":
            with _lock:
                for log in logs:
                    log.other_compiles += 1


@public
@contextlib.contextmanager
def watch() -> Iterator[Log]:
    """Records what every wrapper does inside a `with` block.

    With or without a log, a static that causes 5 traces in a row gets one warning.
    A float gets it only if it keeps causing compiles.

    Examples:
        >>> with pj.watch() as log:
        ...     y = pj.Jitted(mlp)(x)
        ...     again = pj.Jitted(mlp)(x)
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

"""Timing, fresh processes, tables, and the limits that figures are checked against.

A figure can have two limits. Its *ceiling* bounds the time or memory that we take. It
holds today, so a run that breaks it has found a regression, and fails. Its *goal* is a
stricter limit that is not yet met on every processor, and is only reported.
"""

import json
import operator
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax

Result = TypeVar("Result")

Call = Callable[[], object]
"""Work to be measured. It returns the arrays that have to be waited for."""

Figures = dict[str, float]
"""Measurements, by the name of what was measured."""

# What the section that is running has missed so far.
_broken_ceilings: list[str] = []
_missed_goals: list[str] = []


def seconds(call: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(calls: Mapping[str, Call], *, rounds: int, burst: int) -> Figures:
    """Median seconds per call. Peers take turns, so a noisy spell hits them all.

    Each turn is one untimed call, which refills the processor's caches as a loop would
    find them, and then `burst` timed ones.
    """
    for call in calls.values():
        for _ in range(3):
            seconds(call)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            seconds(call)
            samples[name] += [seconds(call) for _ in range(burst)]
    return {name: statistics.median(values) for name, values in samples.items()}


def mean_times(calls: Mapping[str, Call], *, rounds: int) -> Figures:
    """Mean seconds for calls that take long. They take turns, once each is warm."""
    for call in calls.values():
        seconds(call)
    turns = [
        {name: seconds(call) for name, call in calls.items()} for _ in range(rounds)
    ]
    return {name: statistics.mean(turn[name] for turn in turns) for name in calls}


def in_fresh_process(
    function: Callable[..., Result], *args: object, **kwargs: object
) -> Result:
    """Calls a module's function in a new Python. Arguments and result go as JSON."""
    program = (
        f"import json, sys, {function.__module__} as module\n"
        "args, kwargs = json.loads(sys.argv[1])\n"
        f"print(json.dumps(module.{function.__name__}(*args, **kwargs)))"
    )
    arguments = json.dumps([args, kwargs])
    command = [sys.executable, "-c", program, arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(
            f"{function.__name__} failed on {arguments}:\n{done.stderr[-3000:]}"
        )
    return json.loads(done.stdout.splitlines()[-1])


def medians(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def duration(value: float) -> str:
    if value >= 1:
        return f"{value:.2f} s"
    if value >= 1e-3:
        return f"{value * 1e3:.3g} ms"
    return f"{value * 1e6:.0f} µs"


def heading(title: str) -> None:
    print(f"\n### {title}\n")


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [list(header), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    heading(title)
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    print(flush=True)


def duration_table(title: str, column: str, times: Figures) -> None:
    """Prints a table with one column of times."""
    rows = [(name, duration(value)) for name, value in times.items()]
    table(title, ("", column), rows)


def timing_table(title: str, times: Figures) -> None:
    """Prints times per call, and their ratios to that of "floor"."""
    rows = [
        (name, duration(value), f"{value / times['floor']:.2f}x")
        for name, value in times.items()
    ]
    table(title, ("", "per call", "of the floor"), rows)


def at_most(
    what: str, value: float, *, ceiling: float, goal: float | None = None
) -> None:
    """Checks a cost, such as a time or a share of a peer's time."""
    _check(what, value, "at most", ceiling=ceiling, goal=goal)


def at_least(
    what: str, value: float, *, ceiling: float, goal: float | None = None
) -> None:
    """Checks a speed-up over a peer. The least that is allowed caps our own time."""
    _check(what, value, "at least", ceiling=ceiling, goal=goal)


def _check(
    what: str, value: float, relation: str, *, ceiling: float, goal: float | None
) -> None:
    # Both comparisons are false for NaN, which therefore meets no limit.
    meets = operator.le if relation == "at most" else operator.ge
    if meets(value, ceiling):
        verdict = f"ceiling of {relation} {ceiling:g}: holds"
    else:
        verdict = f"ceiling of {relation} {ceiling:g}: BROKEN"
        _broken_ceilings.append(what)
    if goal is not None:
        if meets(value, goal):
            verdict += f"; goal of {goal:g}: met"
        else:
            verdict += f"; goal of {goal:g}: not met"
            _missed_goals.append(what)
    print(f"- {what}: {value:.3g} ({verdict})", flush=True)


def run_sections(sections: Mapping[str, Call]) -> int:
    """Runs each section, and lists what was missed.

    Returns:
        The exit status: 1 if a ceiling was broken, and otherwise 0.
    """
    broken_ceilings: list[str] = []
    missed_goals: list[str] = []
    for name, section in sections.items():
        _broken_ceilings.clear()
        _missed_goals.clear()
        section()
        broken_ceilings += [f"- {name}: {what}" for what in _broken_ceilings]
        missed_goals += [f"- {name}: {what}" for what in _missed_goals]
    if missed_goals:
        heading("Goals that are not met")
        print("\n".join(missed_goals))
    if broken_ceilings:
        heading("Broken ceilings")
        print("\n".join(broken_ceilings))
        return 1
    return 0

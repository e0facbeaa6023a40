"""Timing, fresh processes and tables."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

Figures = dict[str, float]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def interleaved(
    calls: dict[str, Callable[[], Any]], rounds: int, burst: int
) -> Figures:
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


def in_fresh_process(
    function: Callable[..., Figures], *args: Any, cwd: os.PathLike[str] | None = None
) -> Figures:
    program = (
        f"import json, sys, {function.__module__} as module\n"
        f"print(json.dumps(module.{function.__name__}(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", program, json.dumps(args)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, cwd=cwd)
    if done.returncode:
        raise RuntimeError(f"{function.__name__}{args} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def medians(runs: Sequence[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def duration(value: float) -> str:
    if value >= 1:
        return f"{value:.2f} s"
    return f"{value * 1e3:.3g} ms" if value >= 1e-3 else f"{value * 1e6:.0f} µs"


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [list(header), *map(list, rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n### {title}\n")
    for line in lines:
        print("| " + " | ".join(map(str.ljust, line, widths)) + " |")
    print(flush=True)


def timing_table(title: str, times: Figures) -> None:
    rows = [
        (name, duration(value), f"{value / times['floor']:.2f}x")
        for name, value in times.items()
    ]
    table(title, ("", "per call", "of the floor"), rows)


missed: list[str] = []


def at_most(what: str, value: float, limit: float) -> None:
    _target(what, value, f"at most {limit:g}", value <= limit)


def at_least(what: str, value: float, limit: float) -> None:
    _target(what, value, f"at least {limit:g}", value >= limit)


def _target(what: str, value: float, goal: str, met: bool) -> None:
    print(f"- {what}: {value:.3g} ({goal}: {'met' if met else 'MISSED'})", flush=True)
    if not met:
        missed.append(what)

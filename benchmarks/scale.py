"""Ten times the blocks, and the cost of importing."""

import compileall
import functools
import pathlib
import statistics
import subprocess
import sys

import jax
from penzai import pz

import penzai_jit as pj
from penzai_jit.demo._models import build_transformer

from . import memory, models
from .harness import (
    Call,
    Figures,
    at_most,
    duration,
    duration_table,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)

DEPTHS = (24, 240)
MEMORY = "MiB kept by the first call"
MOVED = "moved edit, less a warm call"
PENZAI_IMPORT = "from penzai import pz"
BOTH_IMPORTS = "and import penzai_jit"
_TIMED_IMPORTS = """
import time
start = time.perf_counter()
from penzai import pz
print(time.perf_counter() - start)
import penzai_jit
print(time.perf_counter() - start)
"""


def cold_at(blocks: int) -> Figures:
    model = build_transformer(blocks)
    x = models.tokens(16)
    jax.block_until_ready(pz.freeze_variables(model))
    jitted = pj.Jitted(model)
    resident_before = memory.resident()
    first = seconds(lambda: jitted(x))
    kept = memory.resident() - resident_before

    def edit_and_call(block: int) -> object:
        return models.without_a_head(jitted, block)(x)

    moves = []
    warm_calls = []
    for block in range(24):
        moves.append(seconds(functools.partial(edit_and_call, block)))
        warm_calls.append(seconds(lambda: jitted(x)))
    # The first few compile. A mean, unlike a median, counts garbage collections.
    extra = statistics.mean(moves[4:]) - statistics.mean(warm_calls[4:])
    return {"first call": first, MOVED: extra, MEMORY: kept}


@pz.pytree_dataclass
class _Idle(pz.nn.Layer):
    """A layer with a model to capture and check, and next to nothing to compute."""

    model: pz.nn.Layer

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def _warm_at_both_depths() -> dict[int, Figures]:
    x = models.tokens(16)
    calls: dict[str, Call] = {}
    idle_calls: dict[int, Call] = {}
    for blocks in DEPTHS:
        model = build_transformer(blocks)
        calls[f"floor {blocks}"] = models.floor(model, x)
        calls[f"warm call {blocks}"] = functools.partial(pj.Jitted(model), x)
        idle_calls[blocks] = functools.partial(pj.Jitted(_Idle(model)), x)
    times = interleaved(calls, rounds=20, burst=5)

    # Running the model first leaves the processor's caches as a real call finds them.
    overheads: dict[int, list[float]] = {blocks: [] for blocks in DEPTHS}
    for _ in range(100):
        for blocks in DEPTHS:
            seconds(idle_calls[blocks])
            seconds(calls[f"floor {blocks}"])
            overheads[blocks].append(seconds(idle_calls[blocks]))
    return {
        blocks: {
            "floor": times[f"floor {blocks}"],
            "warm call": times[f"warm call {blocks}"],
            "overhead": statistics.median(overheads[blocks]),
        }
        for blocks in DEPTHS
    }


def depth() -> None:
    figures = _warm_at_both_depths()
    runs = [
        {blocks: in_fresh_process(cold_at, blocks) for blocks in DEPTHS}
        for _ in range(3)
    ]
    for blocks in DEPTHS:
        figures[blocks] |= medians([run[blocks] for run in runs])
    shallow, deep = figures.values()
    growth = {name: deep[name] / shallow[name] for name in deep}

    rows = []
    for name, value in deep.items():
        shown = f"{value:.0f}" if name == MEMORY else duration(value)
        rows.append((name, shown, f"{growth[name]:.1f}x"))
    table("Small model by depth", ("", "240 blocks", "growth from 24 blocks"), rows)
    for name in ("overhead", "first call", MEMORY):
        at_most(f"Growth of the {name}", growth[name], ceiling=10)
    at_most("Growth of the moved edit", growth[MOVED], ceiling=7, goal=3)
    # Ten times the weights do not fit in the caches, which slows the floor too.
    ratio = deep["warm call"] / deep["floor"]
    at_most("Warm call at 240, times the floor", ratio, ceiling=1.6, goal=1.25)


def import_times(folder: pathlib.Path | None = None) -> Figures:
    """The seconds until each import has ended, in a process that starts in `folder`."""
    output = subprocess.check_output([sys.executable, "-c", _TIMED_IMPORTS], cwd=folder)
    penzai, both = map(float, output.split())
    return {PENZAI_IMPORT: penzai, BOTH_IMPORTS: both}


def imports() -> None:
    compileall.compile_dir(pj.__path__[0], quiet=1)  # As pip did for Penzai.
    runs = [import_times() for _ in range(15)]
    duration_table("Import", "time so far", medians(runs))
    ratio = statistics.median(run[BOTH_IMPORTS] / run[PENZAI_IMPORT] for run in runs)
    at_most("Times Penzai's import", ratio, ceiling=1.15, goal=1.1)

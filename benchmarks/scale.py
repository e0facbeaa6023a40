"""Ten times the blocks, and the cost of importing."""

import compileall
import functools
import statistics
import subprocess
import sys

import jax
from penzai import pz

import penzai_jit as pj
from penzai_jit.demo._models import build_transformer, knock_out_head

from . import memory, models
from .harness import (
    Figures,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)

DEPTHS = (24, 240)
MEMORY = "MiB kept by the first call"


def cold_at(blocks: int) -> Figures:
    model, x = build_transformer(blocks), models.tokens(16)
    jax.block_until_ready(pz.freeze_variables(model))
    jitted, before = pj.Jitted(model), memory.resident()
    first = seconds(lambda: jitted(x))
    held = memory.resident() - before
    edits = [knock_out_head(jitted, block, head=0) for block in range(4, 21)]
    times = [seconds(lambda edited=edited: edited(x)) for edited in edits]
    return {
        "first call": first,
        "moved edit": statistics.mean(
            times[1:]
        ),  # The mean counts garbage collections.
        MEMORY: held,
    }


@pz.pytree_dataclass
class _Idle(pz.nn.Layer):
    """Has a model to capture and check, and next to nothing to compute."""

    model: pz.nn.Layer

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def _warm_at_both_depths() -> dict[int, Figures]:
    x, calls, idle = models.tokens(16), {}, {}
    for blocks in DEPTHS:
        model = build_transformer(blocks)
        calls[f"floor {blocks}"] = models.floor(model, x)
        calls[f"warm call {blocks}"] = functools.partial(pj.Jitted(model), x)
        idle[blocks] = functools.partial(pj.Jitted(_Idle(model)), x)
    times = interleaved(calls, rounds=20, burst=5)

    # Running the model first leaves the processor's caches as a real call finds them.
    overheads: dict[int, list[float]] = {blocks: [] for blocks in DEPTHS}
    for _ in range(100):
        for blocks in DEPTHS:
            seconds(idle[blocks])
            seconds(calls[f"floor {blocks}"])
            overheads[blocks].append(seconds(idle[blocks]))
    return {
        blocks: {name: times[f"{name} {blocks}"] for name in ("floor", "warm call")}
        | {"overhead": statistics.median(overheads[blocks])}
        for blocks in DEPTHS
    }


def depth() -> None:
    warm = _warm_at_both_depths()
    runs = [{n: in_fresh_process(cold_at, n) for n in DEPTHS} for _ in range(3)]
    few, many = (warm[n] | medians([run[n] for run in runs]) for n in DEPTHS)
    growth = {name: many[name] / few[name] for name in few}

    def show(name: str, value: float) -> str:
        return f"{value:.0f}" if name == MEMORY else duration(value)

    rows = [
        (name, show(name, few[name]), show(name, many[name]), f"{growth[name]:.1f}x")
        for name in few
    ]
    table("Small model by depth", ("", "24 blocks", "240 blocks", "growth"), rows)
    for name, limit in {
        "overhead": 10,
        "first call": 10,
        "moved edit": 4,
        MEMORY: 10,
    }.items():
        at_most(f"Growth of the {name}", growth[name], limit)
    # Ten times the weights no longer fit in the caches, which slows the floor too.
    at_most(
        "Warm call at 240, times the floor", many["warm call"] / many["floor"], 1.25
    )


TIMED_IMPORTS = """
import time
start = time.perf_counter()
from penzai import pz
print(time.perf_counter() - start)
import penzai_jit
print(time.perf_counter() - start)
"""


def imports() -> None:
    compileall.compile_dir(pj.__path__[0], quiet=1)  # As pip did for Penzai.
    command = [sys.executable, "-c", TIMED_IMPORTS]
    runs = [[*map(float, subprocess.check_output(command).split())] for _ in range(15)]
    times = [duration(statistics.median(column)) for column in zip(*runs, strict=True)]
    rows = zip(("from penzai import pz", "and import penzai_jit"), times, strict=True)
    table("Import", ("", "time so far"), rows)
    ratio = statistics.median(both / penzai for penzai, both in runs)
    at_most("Times Penzai's import", ratio, 1.1)

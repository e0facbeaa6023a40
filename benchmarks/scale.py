"""Ten times the blocks, and the cost of importing."""

import statistics
import subprocess
import sys
import time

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


def cold_at(blocks: int) -> Figures:
    model, x = build_transformer(blocks), models.tokens(16)
    jax.block_until_ready(pz.freeze_variables(model))
    jitted, before = pj.Jitted(model), memory.resident()
    first = seconds(lambda: jitted(x))
    held = memory.resident() - before
    edits = [knock_out_head(jitted, block, head=0) for block in (4, 9, 14, 19)]
    times = [seconds(lambda edited=edited: edited(x)) for edited in edits]
    return {
        "first call": first,
        "moved edit": statistics.median(times[1:]),
        "MiB": held,
    }


@pz.pytree_dataclass
class _Idle(pz.nn.Layer):
    """Has a model to capture and check, and next to nothing to compute."""

    model: pz.nn.Layer

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


def depth() -> None:
    x, calls = models.tokens(16), {}
    for blocks in (24, 240):
        model = build_transformer(blocks)
        calls[f"warm call {blocks}"] = lambda layer=pj.Jitted(model): layer(x)  # noqa: B008
        calls[f"overhead {blocks}"] = lambda layer=pj.Jitted(_Idle(model)): layer(x)  # noqa: B008
    warm = interleaved(calls, rounds=20, burst=10)
    runs = [{n: in_fresh_process(cold_at, n) for n in (24, 240)} for _ in range(3)]
    few, many = (
        medians([run[n] for run in runs])
        | {name: warm[f"{name} {n}"] for name in ("warm call", "overhead")}
        for n in (24, 240)
    )

    def show(name: str, value: float) -> str:
        return f"{value:.0f}" if name == "MiB" else duration(value)

    rows = [(name, show(name, few[name]), show(name, many[name])) for name in few]
    table("Small model by depth", ("", "24 blocks", "240 blocks"), rows)
    for name in few:
        at_most(f"Growth, {name}", many[name] / few[name], 10)


def imports() -> None:
    statements = ("from penzai import pz", "import penzai_jit")
    samples: dict[str, list[float]] = {statement: [] for statement in statements}
    for _ in range(15):
        for statement in statements:
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", statement], check=True)
            samples[statement].append(time.perf_counter() - start)
    base, ours = (statistics.median(times) for times in samples.values())
    rows = zip(statements, map(duration, (base, ours)), strict=True)
    table("Import", ("", "whole process"), rows)
    at_most("Times Penzai's import", ours / base, 1.1)

"""Work that is skipped: what an edit left alone, and what nobody reads."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.models.simple_mlp import MLP
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj

from . import models
from .harness import (
    Figures,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    seconds,
    table,
)
from .memory import peak_added

TARGETS = {
    "a new value of an edit at block 27": 0.45,
    "recording block 2, without the result": 0.2,
    "reuse=True, on new prompts": 1.1,
}


def real() -> None:
    model, random = pj.lm.load(models.REAL), np.random.default_rng(0)
    plain, reusing = pj.Jitted(model), pj.Jitted(model, reuse=True)
    scales, direction = itertools.count(1), pz.nx.ones({"embedding": 576}) / 100

    def prompts() -> Any:
        return pz.nx.wrap(random.integers(0, 49152, (8, 32), np.int32), "batch", "seq")

    def block(wrapper: Any, index: int) -> Any:
        blocks = pz.select(wrapper).at_instances_of(TransformerBlock)
        return blocks.pick_nth_selected(index)

    x, late, early = prompts(), block(reusing, 27), block(plain, 2)
    work: list[Callable[[], Any]] = [
        lambda: late.insert_after(pj.Steer(next(scales) * direction))(x),
        lambda: pj.record(early, args=(x,), result=False).values,
        lambda: reusing(prompts()),
    ]
    calls = {"plain call": lambda: plain(x), **dict(zip(TARGETS, work, strict=True))}
    times = interleaved(calls, rounds=8, burst=2)
    rows = [(how, duration(value)) for how, value in times.items()]
    table(f"{models.REAL}, 8 prompts of 32 tokens", ("", "warm"), rows)
    for how, limit in TARGETS.items():
        at_most(
            f"Share of a plain call, {how}", times[how] / times["plain call"], limit
        )


def long_sweep(count: int) -> Figures:
    model = MLP.from_config(
        name="mlp", init_base_rng=jax.random.key(0), feature_sizes=[8, 32, 2]
    )
    site = pz.select(model).at_instances_of(pz.nn.Elementwise)
    values = pz.nx.wrap(jnp.linspace(0, 1, count), "value")
    x, figures = pz.nx.ones({"features": 8}), {}

    def sweep() -> Any:
        return pj.sweep(
            site,
            lambda node, value: pz.nn.Sequential([node, pj.Steer(value)]),
            values=values,
            args=(x,),
            measure=lambda y: y[{"features": 0}],
        )

    peak = peak_added(lambda: figures.update(seconds=seconds(sweep)))
    return figures | {"peak": peak}


def many_values() -> None:
    runs = {count: in_fresh_process(long_sweep, count) for count in (300, 3000, 30000)}
    rows = [
        (str(n), duration(x["seconds"]), f"{x['peak']:.0f}") for n, x in runs.items()
    ]
    header = "values", "with compiling", "MiB added at the peak"
    table("A sweep on a tiny model", header, rows)
    at_most("Seconds for 3,000 values", runs[3000]["seconds"], 5)
    at_most("MiB for 3,000 values", runs[3000]["peak"], 300)

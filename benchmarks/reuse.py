"""Work that is skipped: what an edit left alone, and what nobody reads."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.models.simple_mlp import MLP
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj

from . import models
from .harness import Figures, at_most, duration, in_fresh_process, interleaved, table
from .memory import time_and_peak
from .models import NamedArray

PLAIN = "plain call"
LATE_EDIT = "`reuse=True`, a new value of an edit at block 27"
EARLY_RECORDING = "recording block 2, without the result"
NEW_PROMPTS = "`reuse=True` on new prompts, which reuses nothing"
# As shares of a plain call's time.
CEILINGS = {LATE_EDIT: 0.45, EARLY_RECORDING: 0.2, NEW_PROMPTS: 1.1}


def _block(wrapper: pj.Jitted, index: int) -> pz.Selection:
    blocks = pz.select(wrapper).at_instances_of(TransformerBlock)
    return blocks.pick_nth_selected(index)


def real() -> None:
    model = pj.lm.load(models.REAL)
    plain = pj.Jitted(model)
    reusing = pj.Jitted(model, reuse=True)
    random = np.random.default_rng(0)
    scales = itertools.count(1)
    direction = pz.nx.ones({"embedding": 576}) / 100

    def new_prompts() -> NamedArray:
        ids = random.integers(0, models.REAL_VOCABULARY, (8, 32), np.int32)
        return pz.nx.wrap(ids, "batch", "seq")

    x = new_prompts()
    late = _block(reusing, 27)
    early = _block(plain, 2)
    calls = {
        PLAIN: lambda: plain(x),
        LATE_EDIT: lambda: late.insert_after(pj.Steer(next(scales) * direction))(x),
        EARLY_RECORDING: lambda: pj.record(early, args=(x,), result=False).values,
        NEW_PROMPTS: lambda: reusing(new_prompts()),
    }
    times = interleaved(calls, rounds=8, burst=2)
    shares = {work: time / times[PLAIN] for work, time in times.items()}
    rows = [(work, duration(times[work]), f"{shares[work]:.2f}") for work in times]
    header = ("", "warm", "of a plain call")
    table(f"{models.REAL}, 8 prompts of 32 tokens", header, rows)
    for work, ceiling in CEILINGS.items():
        at_most(f"Share of a plain call, {work}", shares[work], ceiling=ceiling)


def long_sweep(count: int) -> Figures:
    model = MLP.from_config(
        name="mlp", init_base_rng=jax.random.key(0), feature_sizes=[8, 32, 2]
    )
    site = pz.select(model).at_instances_of(pz.nn.Elementwise)
    values = pz.nx.wrap(jnp.linspace(0, 1, count), "value")
    x = pz.nx.ones({"features": 8})

    def sweep() -> NamedArray:
        return pj.sweep(
            site,
            lambda node, value: pz.nn.Sequential([node, pj.Steer(value)]),
            values=values,
            args=(x,),
            measure=lambda y: y[{"features": 0}],
        )

    return time_and_peak(sweep)


def many_values() -> None:
    runs = {count: in_fresh_process(long_sweep, count) for count in (300, 3000, 30000)}
    rows = [
        (str(count), duration(run["time"]), f"{run['peak']:.0f}")
        for count, run in runs.items()
    ]
    header = ("values", "with compiling", "MiB added at the peak")
    table("A sweep on a tiny model", header, rows)
    at_most("Seconds for 3,000 values", runs[3000]["time"], ceiling=5)
    at_most("MiB for 3,000 values", runs[3000]["peak"], ceiling=300)

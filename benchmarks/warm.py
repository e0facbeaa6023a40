"""Calls that have been compiled before."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.models.transformer import sampling_mode
from penzai.toolshed import jit_wrapper

import penzai_jit as pj

from . import models
from .harness import Figures, at_least, at_most, interleaved, timing_table
from .models import FUSED, OURS, PENZAI


def small() -> None:
    times = interleaved(models.peers(*models.load("small")), rounds=40, burst=10)
    timing_table("Small model, warm call", times)
    at_most("Times the floor", times[OURS] / times["floor"], 1.25)
    at_least("Times faster than Penzai", times[PENZAI] / times[OURS], 8)
    at_least("Times faster than Equinox", times["eqx.filter_jit"] / times[OURS], 2)


def _functional_step(cached: Any, token: Any, how: str) -> Callable[[], Any]:
    """A decode step with the state threaded by hand, as a pure function needs it."""
    layer, state = pz.unbind_state_vars(pz.freeze_params(cached), freeze=True)

    def step(state: Any, layer: Any, token: Any) -> Any:
        return layer.stateless_call(state, token)

    state = jax.jit(step)(state, layer, token)[1]  # The layout settles after one step.
    fixed: Any = (layer, token)
    if how == "floor":
        state, state_def = jax.tree.flatten(state)
        leaves, treedef = jax.tree.flatten(fixed)
        fixed = (leaves,)

        @functools.partial(jax.jit, donate_argnums=0)
        def function(state: Any, leaves: Any) -> Any:
            out, new = step(state_def.unflatten(state), *treedef.unflatten(leaves))
            return out.data_array, jax.tree.leaves(new)

    elif how == "jax.jit":
        function = jax.jit(step, donate_argnums=0)
    else:
        function = eqx.filter_jit(step)

    def call() -> Any:
        nonlocal state
        out, state = function(state, *fixed)
        return out

    return call


def decode_times(name: str) -> Figures:
    # Past the end of the cache a step overwrites the last slot, at the same cost.
    model, token = models.load(name)[0], models.tokens(1)

    def cached() -> Any:
        return sampling_mode.KVCachingTransformerLM.from_uncached(model, 64, {})

    wrappers = {
        OURS: pj.Jitted(cached()),
        f"{OURS}, donate_state": pj.Jitted(cached(), donate_state=True),
        f"{FUSED}, donate_state": pj.Jitted(cached(), regions=None, donate_state=True),
        PENZAI: jit_wrapper.Jitted(cached()),
    }
    calls = {"floor": _functional_step(cached(), token, "floor")}
    calls |= {how: functools.partial(layer, token) for how, layer in wrappers.items()}
    for how in ("jax.jit", "eqx.filter_jit"):
        calls[how] = _functional_step(cached(), token, how)
    return interleaved(calls, rounds=40, burst=10)


def decode() -> None:
    times = decode_times("small")
    timing_table("Small model, decode step with a cache of 64", times)
    at_least("Times faster than Penzai", times[PENZAI] / times[OURS], 10)
    at_most("Times the floor", times[f"{OURS}, donate_state"] / times["floor"], 1.8)


def linear() -> None:
    layer = pz.nn.Linear.from_config("linear", jax.random.key(0), {"x": 8}, {"x": 8})
    calls = models.peers(layer, pz.nx.wrap(jnp.ones(8), "x"))
    del calls[FUSED]
    times = interleaved(calls, rounds=50, burst=100)
    timing_table("One Linear of 8 by 8, warm call", times)
    for name in (OURS, "jax.jit"):
        print(f"- {name} over the floor: {(times[name] - times['floor']) * 1e6:.0f} µs")
    at_most("Share of jax.jit's time", times[OURS] / times["jax.jit"], 1)


def real() -> None:
    model, x = models.load("real")
    calls = models.peers(model, x)
    calls["PyTorch eager"] = models.torch_model()[1]
    times = interleaved(calls, rounds=30, burst=2)
    timing_table(f"{models.REAL}, warm call", times)
    at_most("Times the floor", times[OURS] / times["floor"], 1.1)
    logits = calls[OURS]().unwrap("seq", "vocabulary")
    gap = np.abs(logits - calls["PyTorch eager"]()).max()
    at_most("Largest difference from Hugging Face's logits", gap, 1e-3)

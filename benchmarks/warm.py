"""Calls that have been compiled before."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.models.transformer import sampling_mode
from penzai.toolshed import jit_wrapper

import penzai_jit as pj

from . import models
from .harness import Call, Figures, at_least, at_most, interleaved, timing_table
from .models import FILTER_JIT, FUSED, OURS, PENZAI, NamedArray

_DONATING = f"{OURS}, donate_state"

State = tuple[pz.StateVariableValue, ...]


def small() -> None:
    model, x = models.load("small")
    times = interleaved(models.peers(model, x), rounds=40, burst=10)
    timing_table("Small model, warm call", times)
    at_most("Times the floor", times[OURS] / times["floor"], ceiling=1.25)
    at_least("Times faster than Penzai", times[PENZAI] / times[OURS], ceiling=8)
    at_least("Times faster than Equinox", times[FILTER_JIT] / times[OURS], ceiling=2)


def _functional_step(cached: pz.nn.Layer, token: NamedArray, way: str) -> Call:
    """A decode step with the state threaded by hand, as a pure function needs it."""
    layer, state = pz.unbind_state_vars(pz.freeze_params(cached), freeze=True)

    def step(
        state: State, layer: pz.nn.Layer, token: NamedArray
    ) -> tuple[NamedArray, State]:
        return layer.stateless_call(state, token)

    _, state = jax.jit(step)(state, layer, token)  # The layout settles after one step.
    if way == "floor":
        state_leaves, state_def = jax.tree.flatten(state)
        leaves, treedef = jax.tree.flatten((layer, token))

        @functools.partial(jax.jit, donate_argnums=0)
        def flat_step(
            state_leaves: list[jax.Array], leaves: list[jax.Array]
        ) -> tuple[jax.Array, list[jax.Array]]:
            layer, token = treedef.unflatten(leaves)
            logits, new_state = step(state_def.unflatten(state_leaves), layer, token)
            return logits.data_array, jax.tree.leaves(new_state)

        def flat_call() -> jax.Array:
            nonlocal state_leaves
            logits, state_leaves = flat_step(state_leaves, leaves)
            return logits

        return flat_call

    if way == "jax.jit":
        compiled_step = jax.jit(step, donate_argnums=0)
    else:
        compiled_step = eqx.filter_jit(step)

    def call() -> NamedArray:
        nonlocal state
        logits, state = compiled_step(state, layer, token)
        return logits

    return call


def decode_times(name: str) -> Figures:
    # Past the end of the cache a step overwrites the last slot, at the same cost.
    model, _ = models.load(name)
    token = models.tokens(1)

    def cached() -> pz.nn.Layer:
        return sampling_mode.KVCachingTransformerLM.from_uncached(
            model, cache_len=64, batch_axes={}
        )

    wrappers = {
        OURS: pj.Jitted(cached()),
        _DONATING: pj.Jitted(cached(), donate_state=True),
        f"{FUSED}, donate_state": pj.Jitted(cached(), regions=None, donate_state=True),
        PENZAI: jit_wrapper.Jitted(cached()),
    }
    calls = {"floor": _functional_step(cached(), token, "floor")}
    for way, wrapper in wrappers.items():
        calls[way] = functools.partial(wrapper, token)
    for way in ("jax.jit", FILTER_JIT):
        calls[way] = _functional_step(cached(), token, way)
    return interleaved(calls, rounds=40, burst=10)


def decode() -> None:
    times = decode_times("small")
    timing_table("Small model, decode step with a cache of 64", times)
    at_least(
        "Times faster than Penzai", times[PENZAI] / times[OURS], ceiling=8.5, goal=10
    )
    at_most("Times the floor", times[_DONATING] / times["floor"], ceiling=3, goal=1.8)


def linear() -> None:
    layer = pz.nn.Linear.from_config("linear", jax.random.key(0), {"x": 8}, {"x": 8})
    calls = models.peers(layer, pz.nx.wrap(jnp.ones(8), "x"))
    del calls[FUSED]
    times = interleaved(calls, rounds=50, burst=100)
    timing_table("One Linear of 8 by 8, warm call", times)
    for way in (OURS, "jax.jit"):
        print(f"- {way} over the floor: {(times[way] - times['floor']) * 1e6:.0f} µs")
    at_most("Share of jax.jit's time", times[OURS] / times["jax.jit"], ceiling=1)


def real() -> None:
    model, x = models.load("real")
    calls = models.peers(model, x)
    _, torch_logits = models.torch_model()
    times = interleaved(calls | {"PyTorch eager": torch_logits}, rounds=30, burst=2)
    timing_table(f"{models.REAL}, warm call", times)
    at_most("Times the floor", times[OURS] / times["floor"], ceiling=1.1)
    logits = pj.Jitted(model)(x).unwrap("seq", "vocabulary")
    error = np.abs(logits - torch_logits()).max()
    at_most("Largest difference from Hugging Face's logits", error, ceiling=1e-3)

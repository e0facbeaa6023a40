"""The parts of the GPU benchmark. Each takes the name of a model, and a title."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj

from . import cold, gradients, harness, long_prompts, models, warm
from .harness import (
    Figures,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    seconds,
    table,
    timing_table,
)
from .models import FUSED, OURS, PENZAI
from .sweeps import knock_out, last_logit

SWEEP = "pj.sweep"
_SWEPT_BLOCKS = 4


def sweep_time(name: str, how: str) -> Figures:
    """Each head of the last blocks knocked out in turn, compiles included."""
    model, x = models.load(name)
    axes = model.metadata.common_head_axes
    masks = [pz.nx.wrap(row, *axes) for row in ~jnp.eye(*axes.values(), dtype=bool)]
    masks = [mask.astype(model.metadata.activation_dtype) for mask in masks]
    body = pj.Jitted(model) if how == SWEEP else model
    every = pz.select(body).at_instances_of(pz.nn.Softmax)
    sites = every.pick_nth_selected(list(range(every.count())[-_SWEPT_BLOCKS:]))

    filtered = eqx.filter_jit(lambda layer, x: layer(x))

    def run() -> Any:
        if how == SWEEP:
            return pj.sweep(
                sites, knock_out, measure=last_logit, args=(x,), values=masks
            )
        each = map(sites.pick_nth_selected, range(sites.count()))
        edits = (site.set(knock_out(site.get(), m)) for site in each for m in masks)
        if how == PENZAI:
            return [last_logit(models.wrap(how, edit)(x)) for edit in edits]
        return [last_logit(filtered(pz.freeze_variables(edit), x)) for edit in edits]

    return {how: seconds(run)}


def _with_a_torch_mlp(model: Any) -> Any:
    import torch

    size, dtype = model.metadata.embedding_dim, model.metadata.activation_dtype
    parts = (
        torch.nn.Linear(size, 4 * size),
        torch.nn.GELU(),
        torch.nn.Linear(4 * size, size),
    )
    module = torch.nn.Sequential(*parts).to(getattr(torch, jnp.dtype(dtype).name))
    layer = pj.FromTorch.from_module(module.eval(), "mlp", axes=("seq", "embedding"))
    mlps = pz.select(model).at_instances_of(model_parts.TransformerFeedForward)
    return pj.Jitted(mlps.pick_nth_selected(12).set(layer))


def other_libraries(name: str, title: str) -> None:
    model, x = models.load(name)
    layers = {OURS: pj.Jitted(model)}
    if importlib.util.find_spec("torch"):
        layers |= {
            "OnTorch": pj.OnTorch(model),
            "one FromTorch MLP": _with_a_torch_mlp(model),
        }
    if importlib.util.find_spec("cupy"):  # Before version 14 it has no bfloat16.
        layers["OnCupy, float32"] = pj.OnCupy(models.load(name, jnp.float32)[0])
    calls = {how: functools.partial(layer, x) for how, layer in layers.items()}
    for call in calls.values():
        seconds(call)
    with jax.transfer_guard_device_to_host("disallow"):
        times = interleaved(
            {"floor": models.floor(model, x)} | calls, rounds=10, burst=3
        )
    timing_table(f"{title}, on other libraries", times)


def warm_call(name: str, title: str) -> None:
    model, x = models.load(name)
    calls = {"floor": models.floor(model, x)}
    calls |= {
        how: functools.partial(models.wrap(how, model), x) for how in (OURS, FUSED)
    }
    times = interleaved(calls, rounds=20, burst=10)
    timing_table(f"{title}, warm call", times)
    at_most("Times the floor", times[OURS] / times["floor"], 1.15)


def edits(name: str, title: str) -> None:
    times = cold.jax_series(name, OURS)
    table(f"{title}, cold", ("", *times), [(OURS, *map(duration, times.values()))])


def long_prompt(name: str, title: str) -> None:
    """One attention, as a loaded model has it. `jax.jit` keeps the plain form."""
    count, dtype = (4096, "bfloat16") if name == "gpu" else (1024, "float32")
    layer, x, side_inputs = long_prompts.attention(count, dtype)
    frozen, plain = pz.freeze_variables(layer), jax.jit(lambda f, x, y: f(x, **y))
    calls = {
        "floor": functools.partial(plain, frozen, x, side_inputs),
        OURS: functools.partial(pj.Jitted(layer), x, **side_inputs),
    }
    expected, found = (call().astype("float32") for call in calls.values())
    timing_table(f"{title}, one attention on {count} tokens", interleaved(calls, 10, 3))
    error = abs(found - expected).data_array.max() / abs(expected).data_array.max()
    at_most("Largest difference, over the largest entry", float(error), 0.02)


def peers(name: str, title: str) -> None:
    times = interleaved(models.peers(*models.load(name)), rounds=10, burst=5)
    timing_table(f"{title}, warm call beside peers", times)


def sweep(name: str, title: str) -> None:
    ways = SWEEP, "eqx.filter_jit", PENZAI
    rows = [(x, duration(in_fresh_process(sweep_time, name, x)[x])) for x in ways]
    what = f"a sweep over the heads of {_SWEPT_BLOCKS} blocks"
    table(f"{title}, {what}", ("", "with compiling"), rows)


PARTS: dict[str, Callable[[str, str], object]] = {
    "warm": warm_call,
    "edits": edits,
    "attention": long_prompt,
    "libraries": other_libraries,
    "peers": peers,
    "decode": lambda name, title: timing_table(
        f"{title}, decode step", warm.decode_times(name)
    ),
    "gradient": gradients.compare,
    "sweep": sweep,
    "cold-peers": lambda name, title: cold.compare(name, title, 1, {}),
}
"""The most important first."""


def run(part: str, name: str) -> None:
    PARTS[part](name, f"The {name} model on {jax.devices()[0].device_kind}")
    sys.exit(bool(harness.missed))

"""The parts of the GPU benchmark. Each takes the name of a model, and a title."""

import functools
import importlib.util
import sys
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj

from . import cold, gradients, harness, long_prompts, models, warm
from .harness import (
    at_most,
    duration,
    duration_table,
    in_fresh_process,
    interleaved,
    seconds,
    table,
    timing_table,
)
from .models import FILTER_JIT, FUSED, OURS, PENZAI
from .sweeps import SWEEP, edited_models, knock_out, last_logit

_SWEPT_BLOCKS = 4


def sweep_time(name: str, way: str) -> float:
    """The seconds to knock out each head of the last blocks, compiles included."""
    model, x = models.load(name)
    axes = model.metadata.common_head_axes
    masks = [pz.nx.wrap(row, *axes) for row in ~jnp.eye(*axes.values(), dtype=bool)]
    masks = [mask.astype(model.metadata.activation_dtype) for mask in masks]
    root = pj.Jitted(model) if way == SWEEP else model
    softmaxes = pz.select(root).at_instances_of(pz.nn.Softmax)
    last_blocks = list(range(softmaxes.count()))[-_SWEPT_BLOCKS:]
    sites = softmaxes.pick_nth_selected(last_blocks)
    filtered = eqx.filter_jit(lambda layer, x: layer(x))

    def run() -> object:
        if way == SWEEP:
            return pj.sweep(
                sites, knock_out, measure=last_logit, args=(x,), values=masks
            )
        edits = edited_models(sites, masks)
        if way == PENZAI:
            return [last_logit(models.wrap(way, edit)(x)) for edit in edits]
        return [last_logit(filtered(pz.freeze_variables(edit), x)) for edit in edits]

    return seconds(run)


def _with_a_torch_mlp(model: model_parts.TransformerLM) -> pj.Jitted:
    import torch

    size = model.metadata.embedding_dim
    dtype = getattr(torch, jnp.dtype(model.metadata.activation_dtype).name)
    module = torch.nn.Sequential(
        torch.nn.Linear(size, 4 * size),
        torch.nn.GELU(),
        torch.nn.Linear(4 * size, size),
    )
    module.to(dtype).eval()
    layer = pj.FromTorch.from_module(module, "mlp", axes=("seq", "embedding"))
    mlps = pz.select(model).at_instances_of(model_parts.TransformerFeedForward)
    return pj.Jitted(mlps.pick_nth_selected(12).set(layer))


def other_libraries(name: str, title: str) -> None:
    model, x = models.load(name)
    layers: dict[str, pz.nn.Layer] = {OURS: pj.Jitted(model)}
    if importlib.util.find_spec("torch"):
        layers["OnTorch"] = pj.OnTorch(model)
        layers["one FromTorch MLP"] = _with_a_torch_mlp(model)
    if importlib.util.find_spec("cupy"):  # Before version 14 it has no bfloat16.
        float32_model, _ = models.load(name, dtype=jnp.float32)
        layers["OnCupy, float32"] = pj.OnCupy(float32_model)
    calls = {way: functools.partial(layer, x) for way, layer in layers.items()}
    for call in calls.values():
        seconds(call)
    with jax.transfer_guard_device_to_host("disallow"):
        floor = models.floor(model, x)
        times = interleaved({"floor": floor, **calls}, rounds=10, burst=3)
    timing_table(f"{title}, on other libraries", times)


def warm_call(name: str, title: str) -> None:
    model, x = models.load(name)
    calls = {"floor": models.floor(model, x)}
    for way in (OURS, FUSED):
        calls[way] = functools.partial(models.wrap(way, model), x)
    times = interleaved(calls, rounds=20, burst=10)
    timing_table(f"{title}, warm call", times)
    at_most("Times the floor", times[OURS] / times["floor"], ceiling=1.7, goal=1.15)


def edits(name: str, title: str) -> None:
    times = cold.jax_series(name, OURS)
    row = (OURS, *map(duration, times.values()))
    table(f"{title}, cold", ("", *times), [row])


def long_prompt(name: str, title: str) -> None:
    """Times one attention, as a loaded model has it. The floor is its plain form."""
    length = 4096 if name == "gpu" else 1024
    dtype = "bfloat16" if name == "gpu" else "float32"
    layer, x, side_inputs = long_prompts.attention(length, dtype)
    frozen = pz.freeze_variables(layer)
    plain = functools.partial(long_prompts.plain_call, frozen, x, side_inputs)
    ours = functools.partial(pj.Jitted(layer), x, **side_inputs)
    expected = plain().astype("float32")
    actual = ours().astype("float32")
    times = interleaved({"floor": plain, OURS: ours}, rounds=10, burst=3)
    timing_table(f"{title}, one attention on {length} tokens", times)
    error = abs(actual - expected).data_array.max() / abs(expected).data_array.max()
    at_most("Largest difference, over the largest entry", float(error), ceiling=0.02)


def peers(name: str, title: str) -> None:
    model, x = models.load(name)
    times = interleaved(models.peers(model, x), rounds=10, burst=5)
    timing_table(f"{title}, warm call beside peers", times)


def decode(name: str, title: str) -> None:
    timing_table(f"{title}, decode step", warm.decode_times(name))


def sweep(name: str, title: str) -> None:
    ways = (SWEEP, FILTER_JIT, PENZAI)
    times = {way: in_fresh_process(sweep_time, name, way) for way in ways}
    what = f"a sweep over the heads of {_SWEPT_BLOCKS} blocks"
    duration_table(f"{title}, {what}", "with compiling", times)


# The most important come first.
PARTS: dict[str, Callable[[str, str], object]] = {
    "warm": warm_call,
    "edits": edits,
    "attention": long_prompt,
    "libraries": other_libraries,
    "peers": peers,
    "decode": decode,
    "gradient": gradients.compare,
    "sweep": sweep,
    "cold-peers": cold.compare,
}


def run(part: str, name: str) -> None:
    title = f"The {name} model on {jax.devices()[0].device_kind}"
    sys.exit(harness.run_sections({part: functools.partial(PARTS[part], name, title)}))

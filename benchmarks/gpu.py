"""The large model on a GPU."""

import functools
import importlib.util
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj

from . import cold, gradients, models, warm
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
from .models import OURS, PENZAI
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
    if importlib.util.find_spec("cupy"):  # It has no bfloat16.
        layers["OnCupy, float32"] = pj.OnCupy(models.load(name, jnp.float32)[0])
    calls = {how: functools.partial(layer, x) for how, layer in layers.items()}
    for call in calls.values():
        seconds(call)
    with jax.transfer_guard_device_to_host("disallow"):
        times = interleaved(
            {"floor": models.floor(model, x)} | calls, rounds=10, burst=3
        )
    timing_table(f"{title}, on other libraries", times)


def measure(name: str, title: str) -> None:
    times = interleaved(models.peers(*models.load(name)), rounds=20, burst=10)
    timing_table(f"{title}, warm call", times)
    at_most("Times the floor", times[OURS] / times["floor"], 1.15)
    timing_table(f"{title}, decode step", warm.decode_times(name))
    cold.compare(name, title, 1, {})
    gradients.compare(name, title)
    ways = SWEEP, "eqx.filter_jit", PENZAI
    rows = [
        (how, duration(in_fresh_process(sweep_time, name, how)[how])) for how in ways
    ]
    table(
        f"{title}, a sweep over the heads of {_SWEPT_BLOCKS} blocks",
        ("", "with compiling"),
        rows,
    )
    other_libraries(name, title)


def large() -> None:
    if jax.default_backend() == "gpu":
        measure("gpu", f"GPU model on {jax.devices()[0].device_kind}")
    else:
        print("\nThere is no GPU, so the GPU model was not run.")

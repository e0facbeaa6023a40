"""Gradients through a torch module, and memory over many steps and hooks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

import penzai_jit as pj

from .harness import (
    Call,
    Figures,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    table,
)
from .memory import resident

if TYPE_CHECKING:
    import torch

Loss = Callable[[pz.nn.Layer, jax.Array], jax.Array]

# The ways to make a function that gives a loss's value and gradient.
WAYS: dict[str, Callable[[Loss], Callable[..., object]]] = {
    "eager": jax.value_and_grad,
    "grad of pj.Jitted": lambda loss: jax.value_and_grad(pj.Jitted(loss)),
    "pj.Jitted of grad": lambda loss: pj.Jitted(jax.value_and_grad(loss)),
    "jax.jit of grad": lambda loss: jax.jit(jax.value_and_grad(loss)),
}


def _loss(model: pz.nn.Layer, x: jax.Array) -> jax.Array:
    return jnp.square(model(x)).mean()


def _encoder_layer(*, width: int, batch: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """One of torch's transformer layers, and its input."""
    import torch

    module = torch.nn.TransformerEncoderLayer(
        d_model=width, nhead=8, dim_feedforward=4 * width, dropout=0, batch_first=True
    )
    return module, torch.randn(batch, 128, width)


def _frozen(module: torch.nn.Module) -> pz.nn.Layer:
    return pz.freeze_params(pj.FromTorch.from_module(module, "layer"))


def gradient() -> None:
    module, tensor = _encoder_layer(width=512, batch=8)

    def torch_step() -> None:
        module.zero_grad()
        module(tensor).square().mean().backward()

    layer = _frozen(module)
    x = pj.convert(tensor, "jax")
    calls: dict[str, Call] = {"PyTorch": torch_step}
    for way, differentiate in WAYS.items():
        calls[way] = functools.partial(differentiate(_loss), layer, x)
    times = interleaved(calls, rounds=15, burst=1)
    ratios = {way: time / times["PyTorch"] for way, time in times.items()}
    rows = [(way, duration(times[way]), f"{ratios[way]:.2f}x") for way in times]
    table("Value and gradient of a torch layer", ("", "per call", "of torch's"), rows)
    at_most("The slowest way, of torch's time", max(ratios.values()), ceiling=1.2)


def _resident_sizes(step: Call) -> Figures:
    """The resident MiB after 100 steps and after 1,000."""
    sizes = {}
    for count in range(1, 1001):
        jax.block_until_ready(step())
        if count in (100, 1000):
            sizes[str(count)] = resident()
    return sizes


def many_steps(way: str) -> Figures:
    """Each step's autograd graph holds over 1 MiB."""
    module, tensor = _encoder_layer(width=64, batch=2)
    layer = _frozen(module)
    x = pj.convert(tensor, "jax")
    return _resident_sizes(functools.partial(WAYS[way](_loss), layer, x))


def many_hooks() -> Figures:
    """Each hook holds 1 MiB."""
    x = jnp.ones(4)

    def step() -> object:
        kept = np.ones((2**16, 4), np.float32)
        return pj.Jitted(pj.FromNumpy(functools.partial(np.copyto, kept)))(x)

    with pj.config(on_retrace="allow"):
        return _resident_sizes(step)


def memory() -> None:
    runs = {f"steps, {way}": in_fresh_process(many_steps, way) for way in WAYS}
    runs["hooks"] = in_fresh_process(many_hooks)
    rows = [
        (name, f"{sizes['100']:.0f}", f"{sizes['1000']:.0f}")
        for name, sizes in runs.items()
    ]
    table("Resident MiB", ("", "after 100", "after 1,000"), rows)
    for name, sizes in runs.items():
        growth = (sizes["1000"] - sizes["100"]) / 900 * 1024
        at_most(f"KiB added for each, {name}", growth, ceiling=100)

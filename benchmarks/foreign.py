"""Gradients through a torch module, and memory over many steps and hooks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

import penzai_jit as pj

from .harness import Figures, at_most, duration, in_fresh_process, interleaved, table
from .memory import resident

WAYS: dict[str, Callable[[Any], Any]] = {
    "eager": jax.value_and_grad,
    "grad of pj.Jitted": lambda loss: jax.value_and_grad(pj.Jitted(loss)),
    "pj.Jitted of grad": lambda loss: pj.Jitted(jax.value_and_grad(loss)),
    "jax.jit of grad": lambda loss: jax.jit(jax.value_and_grad(loss)),
}


def _loss(model: Any, x: jax.Array) -> jax.Array:
    return jnp.square(model(x)).mean()


def _layer(width: int, batch: int) -> tuple[Any, Any]:
    import torch

    module = torch.nn.TransformerEncoderLayer(width, 8, 4 * width, 0, batch_first=True)
    return module, torch.randn(batch, 128, width)


def _frozen(module: Any) -> Any:
    return pz.freeze_params(pj.FromTorch.from_module(module, "layer"))


def gradient() -> None:
    module, x = _layer(512, 8)

    def theirs() -> None:
        module.zero_grad()
        module(x).square().mean().backward()

    given = _frozen(module), pj.convert(x, "jax")
    calls = {how: functools.partial(way(_loss), *given) for how, way in WAYS.items()}
    times = interleaved({"PyTorch": theirs} | calls, rounds=15, burst=1)
    ratios = {how: time / times["PyTorch"] for how, time in times.items()}
    rows = [(how, duration(times[how]), f"{ratios[how]:.2f}x") for how in times]
    table("Value and gradient of a torch layer", ("", "per call", "of torch's"), rows)
    at_most("The slowest way, of torch's time", max(ratios.values()), 1.2)


def _growth(step: Callable[[], object]) -> Figures:
    found = {}
    for count in range(1, 1001):
        jax.block_until_ready(step())
        if count in (100, 1000):
            found[str(count)] = resident()
    return found


def many_steps(how: str) -> Figures:
    """Each step's autograd graph holds over 1 MiB."""
    module, x = _layer(64, 2)
    given = _frozen(module), pj.convert(x, "jax")
    return _growth(functools.partial(WAYS[how](_loss), *given))


def many_hooks() -> Figures:
    """Each hook holds 1 MiB."""
    x = jnp.ones(4)

    def step() -> object:
        kept = np.ones((2**16, 4), np.float32)
        return pj.Jitted(pj.FromNumpy(functools.partial(np.copyto, kept)))(x)

    with pj.config(on_retrace="allow"):
        return _growth(step)


def memory() -> None:
    runs = {f"steps, {how}": in_fresh_process(many_steps, how) for how in WAYS}
    runs["hooks"] = in_fresh_process(many_hooks)
    rows = [(how, f"{x['100']:.0f}", f"{x['1000']:.0f}") for how, x in runs.items()]
    table("Resident MiB", ("", "after 100", "after 1,000"), rows)
    for how, x in runs.items():
        at_most(f"KiB added for each, {how}", (x["1000"] - x["100"]) / 900 * 1024, 100)

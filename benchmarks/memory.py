"""Peak memory, read from Linux's `/proc`. Each figure comes from a fresh process."""

import ctypes
import functools
import gc
import pathlib
import re
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import models
from .harness import Figures, at_most, in_fresh_process, table
from .models import FUSED, OURS, PENZAI


def _status(field: str) -> float:
    text = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", text)[0]) / 1024


def resident() -> float:
    """MiB in use, after freed memory has gone back to the system."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return _status("VmRSS")


def peak_added(call: Callable[[], Any]) -> float:
    """The most MiB that a call adds at any moment."""
    before = resident()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    jax.block_until_ready(call())
    return _status("VmHWM") - before


def real_call(how: str) -> Figures:
    model, x = models.load("real")
    layer = models.wrap(how, model)
    call = models.floor(model, x) if how == "floor" else lambda: layer(x)
    leaves = jax.tree.leaves(pz.freeze_variables(model))
    jax.block_until_ready([leaf.sum() for leaf in leaves])  # Pages the weights in.
    weights = sum(leaf.nbytes for leaf in leaves) / 2**20
    del leaves
    return {"first": peak_added(call), "warm": peak_added(call), "weights": weights}


def weights() -> None:
    runs = {
        how: in_fresh_process(real_call, how) for how in ("floor", OURS, FUSED, PENZAI)
    }
    rows = [(how, f"{r['first']:.0f}", f"{r['warm']:.0f}") for how, r in runs.items()]
    size = runs[OURS]["weights"]
    title = f"{models.REAL} ({size:.0f} MiB of weights), MiB added at the peak"
    table(title, ("", "first call", "warm call"), rows)
    at_most("Copies of the weights in a warm call", runs[OURS]["warm"] / size, 0.25)


@pz.pytree_dataclass
class _Shift(pz.nn.Layer):
    by: int

    def __call__(self, x: Any, /, **side_inputs: Any) -> Any:
        return jnp.roll(x, self.by) + 1


def deep_call(depth: int) -> Figures:
    layer, x = pj.Jitted(pz.nn.Sequential([_Shift(1)] * depth)), jnp.ones(2**23)
    jax.block_until_ready(layer(x))
    return {"peak": peak_added(lambda: layer(x))}


def activations() -> None:
    peaks = {depth: in_fresh_process(deep_call, depth)["peak"] for depth in (24, 240)}
    rows = [(str(depth), f"{peak:.0f}") for depth, peak in peaks.items()]
    table("Blocks that pass on 32 MiB", ("blocks", "MiB added at the peak"), rows)
    at_most("Growth with ten times the blocks", peaks[240] / peaks[24], 1.5)


def many_edits(how: str) -> Figures:
    warnings.filterwarnings("ignore", ".*traces in a row")
    x, sizes = jnp.ones(2048), {}
    for edit in range(1, 1501):
        model = pz.nn.Sequential([_Shift(1), _Shift(1), _Shift(edit + 1), _Shift(1)])
        layer = (
            pj.Jitted(model) if how == OURS else jax.jit(model.sublayers[2].__call__)
        )
        jax.block_until_ready(layer(x))
        if edit == 1 or edit % 250 == 0:
            sizes[str(edit)] = resident()
    return sizes


def bound_weights() -> Figures:
    """Each edit binds a new MiB of NumPy weights, or closes an inner `jit` over it."""
    warnings.filterwarnings("ignore", ".*traces in a row")
    x, sizes = jnp.ones(512), {}
    for edit in range(1, 401):
        weights = np.full((512, 512), edit, np.float32)
        product = functools.partial(jnp.dot, weights)
        layer = pz.nn.Elementwise(jax.jit(product) if edit % 2 else product)
        jax.block_until_ready(pj.Jitted(layer)(x))
        if edit in (2, 400):
            sizes[str(edit)] = resident()
    return sizes


def edits() -> None:
    runs = {how: in_fresh_process(many_edits, how) for how in (OURS, "jax.jit")}
    late = {how: (x["1500"] - x["1000"]) * 1024 / 500 for how, x in runs.items()}
    rows = [
        (how, *(f"{size:.0f}" for size in sizes.values()), f"{late[how]:.0f}")
        for how, sizes in runs.items()
    ]
    header = ("edits", *runs[OURS], "KiB an edit at the end")
    table("Resident MiB after edits that each compile", header, rows)
    at_most("Late growth, over that of jax.jit", late[OURS] / late["jax.jit"], 1.5)
    sizes = in_fresh_process(bound_weights)
    at_most(
        "MiB left by 400 edits that each bind 1 MiB", sizes["400"] - sizes["2"], 100
    )

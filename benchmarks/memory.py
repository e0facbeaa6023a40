"""Peak memory, read from Linux's `/proc`. Each figure comes from a fresh process."""

import ctypes
import functools
import gc
import pathlib
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import models
from .harness import Call, Figures, at_most, in_fresh_process, seconds, table
from .models import FUSED, OURS, PENZAI


def _status_in_mib(field: str) -> float:
    text = pathlib.Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", text)[0]) / 1024


def resident() -> float:
    """MiB in use, after freed memory has gone back to the system."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return _status_in_mib("VmRSS")


def time_and_peak(call: Call) -> Figures:
    """A call's seconds, and the most MiB that it adds at any moment."""
    before = resident()
    pathlib.Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    time = seconds(call)
    return {"time": time, "peak": _status_in_mib("VmHWM") - before}


def peak_added(call: Call) -> float:
    """The most MiB that a call adds at any moment."""
    return time_and_peak(call)["peak"]


def real_call(way: str) -> Figures:
    model, x = models.load("real")
    if way == "floor":
        call = models.floor(model, x)
    else:
        call = functools.partial(models.wrap(way, model), x)
    leaves = jax.tree.leaves(pz.freeze_variables(model))
    jax.block_until_ready([leaf.sum() for leaf in leaves])  # Pages the weights in.
    weights = sum(leaf.nbytes for leaf in leaves) / 2**20
    del leaves
    return {"first": peak_added(call), "warm": peak_added(call), "weights": weights}


def weights() -> None:
    ways = ("floor", OURS, FUSED, PENZAI)
    runs = {way: in_fresh_process(real_call, way) for way in ways}
    rows = [
        (way, f"{run['first']:.0f}", f"{run['warm']:.0f}") for way, run in runs.items()
    ]
    size = runs[OURS]["weights"]
    title = f"{models.REAL} ({size:.0f} MiB of weights), MiB added at the peak"
    table(title, ("", "first call", "warm call"), rows)
    copies = runs[OURS]["warm"] / size
    at_most("Copies of the weights in a warm call", copies, ceiling=0.25)


@pz.pytree_dataclass
class _Shift(pz.nn.Layer):
    """A cheap block that makes a new array of its input's size."""

    by: int

    def __call__(self, x: jax.Array, /, **side_inputs: object) -> jax.Array:
        return jnp.roll(x, self.by) + 1


def deep_call_peak(depth: int) -> float:
    layer = pj.Jitted(pz.nn.Sequential([_Shift(1)] * depth))
    x = jnp.ones(2**23)
    jax.block_until_ready(layer(x))
    return peak_added(lambda: layer(x))


def activations() -> None:
    peaks = {depth: in_fresh_process(deep_call_peak, depth) for depth in (24, 240)}
    rows = [(str(depth), f"{peak:.0f}") for depth, peak in peaks.items()]
    table("Blocks that pass on 32 MiB", ("blocks", "MiB added at the peak"), rows)
    at_most("Growth with ten times the blocks", peaks[240] / peaks[24], ceiling=1.5)


def many_edits(way: str) -> Figures:
    """The resident MiB, by the number of edits so far."""
    warnings.filterwarnings("ignore", ".*traces in a row")
    x = jnp.ones(2048)
    sizes = {}
    for edit in range(1, 1501):
        model = pz.nn.Sequential([_Shift(1), _Shift(1), _Shift(edit + 1), _Shift(1)])
        edited_block = model.sublayers[2]
        layer = pj.Jitted(model) if way == OURS else jax.jit(edited_block.__call__)
        jax.block_until_ready(layer(x))
        if edit == 1 or edit % 250 == 0:
            sizes[str(edit)] = resident()
    return sizes


def bound_weights() -> Figures:
    """Each edit binds a new MiB of NumPy weights, or closes an inner `jit` over it."""
    warnings.filterwarnings("ignore", ".*traces in a row")
    x = jnp.ones(512)
    sizes = {}
    for edit in range(1, 401):
        weights = np.full((512, 512), edit, np.float32)
        product = functools.partial(jnp.dot, weights)
        layer = pz.nn.Elementwise(jax.jit(product) if edit % 2 else product)
        jax.block_until_ready(pj.Jitted(layer)(x))
        if edit in (2, 400):
            sizes[str(edit)] = resident()
    return sizes


def edits() -> None:
    runs = {way: in_fresh_process(many_edits, way) for way in (OURS, "jax.jit")}
    late_growth = {}
    rows = []
    for way, sizes in runs.items():
        late_growth[way] = (sizes["1500"] - sizes["1000"]) * 1024 / 500
        cells = [f"{size:.0f}" for size in sizes.values()]
        rows.append((way, *cells, f"{late_growth[way]:.0f}"))
    header = ("edits", *runs[OURS], "KiB an edit at the end")
    table("Resident MiB after edits that each compile", header, rows)
    ratio = late_growth[OURS] / late_growth["jax.jit"]
    at_most("Late growth, over that of jax.jit", ratio, ceiling=1.5)
    sizes = in_fresh_process(bound_weights)
    left = sizes["400"] - sizes["2"]
    at_most("MiB left by 400 edits that each bind 1 MiB", left, ceiling=100)

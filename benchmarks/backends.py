"""Models on other array libraries."""

import functools

import jax.numpy as jnp
import numpy as np
import scipy.linalg
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj

from . import models
from .harness import (
    Figures,
    at_least,
    at_most,
    duration,
    duration_table,
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)
from .models import NamedArray

HUGGING_FACE = "Hugging Face, eager PyTorch"
_WITH_TORCH_MLP = "with one torch MLP"


def _first_call(wrapper_name: str) -> float:
    model, x = models.load("small")
    wrapper = getattr(pj, wrapper_name)(model)
    return seconds(functools.partial(wrapper, x))


def on_numpy() -> None:
    model, x = models.load("small")
    layers = {"OnNumpy": pj.OnNumpy(model), "Jitted": pj.Jitted(model), "eager": model}
    calls = {way: functools.partial(layer, x) for way, layer in layers.items()}
    warm = interleaved(calls, rounds=5, burst=3)
    runs = [
        {way: in_fresh_process(_first_call, way) for way in ("OnNumpy", "Jitted")}
        for _ in range(3)
    ]
    first = medians(runs)
    first_ratio = first["OnNumpy"] / first["Jitted"]
    warm_ratio = warm["OnNumpy"] / warm["Jitted"]
    header = ("", "first call", "of `Jitted`'s", "warm call", "of `Jitted`'s")
    rows = [
        (
            "OnNumpy",
            duration(first["OnNumpy"]),
            f"{first_ratio:.2f}x",
            duration(warm["OnNumpy"]),
            f"{warm_ratio:.1f}x",
        ),
        ("eager", "", "", duration(warm["eager"]), ""),
    ]
    table("Small model on NumPy", header, rows)
    at_most("First call, of Jitted's", first_ratio, ceiling=1)
    speedup = warm["eager"] / warm["OnNumpy"]
    at_least("Times faster than eager Penzai", speedup, ceiling=20)


def logit_error(layer: pz.nn.Layer, x: NamedArray, expected: np.ndarray) -> float:
    return float(np.abs(layer(x).unwrap("seq", "vocabulary") - expected).max())


def on_torch() -> None:
    model, x = models.load("real")
    _, torch_logits = models.torch_model()
    layers = {
        "OnTorch": pj.OnTorch(model),
        "OnTorch, compile=True": pj.OnTorch(model, compile=True),
    }
    calls = {way: functools.partial(layer, x) for way, layer in layers.items()}
    first = {way: seconds(call) for way, call in calls.items()}
    warm = interleaved({**calls, HUGGING_FACE: torch_logits}, rounds=10, burst=3)
    ratios = {way: warm[way] / warm[HUGGING_FACE] for way in layers}
    rows = [
        (way, duration(first[way]), duration(warm[way]), f"{ratios[way]:.2f}x")
        for way in layers
    ]
    header = ("", "first call", "warm call", "of Hugging Face's, on eager PyTorch")
    table("Real model on torch", header, rows)
    at_most("Of Hugging Face's time", ratios["OnTorch"], ceiling=1.1)
    errors = [logit_error(layer, x, torch_logits()) for layer in layers.values()]
    at_most("Largest difference from its logits", max(errors), ceiling=1e-3)


def foreign() -> None:
    model, x = models.load("real")
    module, torch_logits = models.torch_model()
    mlp = pj.FromTorch.from_module(
        module.model.layers[15].mlp, "mlp", axes=("seq", "embedding")
    )
    mlps = pz.select(model).at_instances_of(model_parts.TransformerFeedForward)
    layers = {
        "Jitted": pj.Jitted(model),
        _WITH_TORCH_MLP: pj.Jitted(mlps.pick_nth_selected(15).set(mlp)),
    }
    calls = {way: functools.partial(layer, x) for way, layer in layers.items()}
    times = interleaved(calls, rounds=20, burst=3)
    duration_table("Real model with a foreign layer", "warm call", times)
    ratio = times[_WITH_TORCH_MLP] / times["Jitted"]
    at_most("Of the plain model's time", ratio, ceiling=1.2)
    error = logit_error(layers[_WITH_TORCH_MLP], x, torch_logits())
    at_most("Largest difference from Hugging Face's logits", error, ceiling=1e-3)


def linalg() -> None:
    matrix = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)
    matrix += matrix.T
    factorisations = {
        "QR": (jnp.linalg.qr, scipy.linalg.qr),
        "SVD": (jnp.linalg.svd, scipy.linalg.svd),
        "eigh": (jnp.linalg.eigh, functools.partial(scipy.linalg.eigh, driver="evd")),
    }
    runs: dict[str, Figures] = {}
    for name, (ours, theirs) in factorisations.items():
        calls = {
            "OnNumpy": functools.partial(pj.OnNumpy(ours), jnp.asarray(matrix)),
            "SciPy": functools.partial(theirs, matrix),
        }
        runs[name] = interleaved(calls, rounds=15, burst=1)
    rows = [(name, *map(duration, times.values())) for name, times in runs.items()]
    table("Factorisations of 1,000 by 1,000", ("", "OnNumpy", "SciPy"), rows)
    for name, times in runs.items():
        ratio = times["OnNumpy"] / times["SciPy"]
        at_most(f"{name}, of SciPy's time", ratio, ceiling=1.2)

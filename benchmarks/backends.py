"""Models on other array libraries."""

import functools
from typing import Any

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
    in_fresh_process,
    interleaved,
    medians,
    seconds,
    table,
)

HUGGING_FACE = "Hugging Face, eager PyTorch"


def _first_call(name: str) -> Figures:
    model, x = models.load("small")
    return {name: seconds(functools.partial(getattr(pj, name)(model), x))}


def numpy() -> None:
    model, x = models.load("small")
    layers = {"OnNumpy": pj.OnNumpy(model), "Jitted": pj.Jitted(model), "eager": model}
    calls = {name: functools.partial(layer, x) for name, layer in layers.items()}
    warm = interleaved(calls, rounds=5, burst=3)
    first = medians(
        [
            in_fresh_process(_first_call, "OnNumpy")
            | in_fresh_process(_first_call, "Jitted")
            for _ in range(3)
        ]
    )
    rows = [
        (name, duration(first[name]) if name in first else "", duration(warm[name]))
        for name in layers
    ]
    table("Small model on NumPy", ("", "first call", "warm call"), rows)
    at_most("First call, of Jitted's", first["OnNumpy"] / first["Jitted"], 1)
    at_least("Times faster than eager Penzai", warm["eager"] / warm["OnNumpy"], 20)


def logit_error(layer: Any, x: Any, expected: np.ndarray) -> float:
    return float(np.abs(layer(x).unwrap("seq", "vocabulary") - expected).max())


def torch() -> None:
    (model, x), (_, reference) = models.load("real"), models.torch_model()
    layers = {
        "OnTorch": pj.OnTorch(model),
        "OnTorch, compile=True": pj.OnTorch(model, compile=True),
    }
    calls = {name: functools.partial(layer, x) for name, layer in layers.items()}
    first = {name: duration(seconds(call)) for name, call in calls.items()}
    warm = interleaved(calls | {HUGGING_FACE: reference}, rounds=10, burst=3)
    rows = [
        (name, first.get(name, ""), duration(value)) for name, value in warm.items()
    ]
    table("Real model on torch", ("", "first call", "warm call"), rows)
    at_most("Of Hugging Face's time", warm["OnTorch"] / warm[HUGGING_FACE], 1.1)
    errors = [logit_error(layer, x, reference()) for layer in layers.values()]
    at_most("Largest difference from its logits", max(errors), 1e-3)


def foreign() -> None:
    (model, x), (theirs, reference) = models.load("real"), models.torch_model()
    mlp = pj.FromTorch.from_module(
        theirs.model.layers[15].mlp, "mlp", axes=("seq", "embedding")
    )
    mlps = pz.select(model).at_instances_of(model_parts.TransformerFeedForward)
    layers = {
        "Jitted": pj.Jitted(model),
        "with one torch MLP": pj.Jitted(mlps.pick_nth_selected(15).set(mlp)),
    }
    calls = {name: functools.partial(layer, x) for name, layer in layers.items()}
    times = interleaved(calls, rounds=20, burst=3)
    rows = [(name, duration(value)) for name, value in times.items()]
    table("Real model with a foreign layer", ("", "warm call"), rows)
    at_most(
        "Of the plain model's time", times["with one torch MLP"] / times["Jitted"], 1.2
    )
    error = logit_error(layers["with one torch MLP"], x, reference())
    at_most("Largest difference from Hugging Face's logits", error, 1e-3)


def linalg() -> None:
    a = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)
    a += a.T
    pairs = {
        "QR": (jnp.linalg.qr, scipy.linalg.qr),
        "SVD": (jnp.linalg.svd, scipy.linalg.svd),
        "eigh": (jnp.linalg.eigh, functools.partial(scipy.linalg.eigh, driver="evd")),
    }
    times = {}
    for name, (ours, theirs) in pairs.items():
        calls = {
            "OnNumpy": functools.partial(pj.OnNumpy(ours), jnp.asarray(a)),
            "SciPy": functools.partial(theirs, a),
        }
        times[name] = interleaved(calls, rounds=15, burst=1)
    rows = [(name, *map(duration, pair.values())) for name, pair in times.items()]
    table("Factorisations of 1,000 by 1,000", ("", "OnNumpy", "SciPy"), rows)
    for name, pair in times.items():
        at_most(f"{name}, of SciPy's time", pair["OnNumpy"] / pair["SciPy"], 1.2)

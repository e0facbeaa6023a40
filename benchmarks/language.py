"""Loading a pretrained model, prompts of mixed lengths, and generation."""

import collections
import functools
import importlib
import os
import subprocess
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import lens, models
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
from .memory import peak_added

OTHERS = ("openai-community/gpt2", "EleutherAI/pythia-14m")


def one_load(name: str) -> Figures:
    start = time.perf_counter()
    importlib.import_module("transformers").AutoConfig.for_model("llama")
    figures, kept = {"imports": time.perf_counter() - start}, []
    jax.device_put(0)

    def load() -> None:
        figures["load"] = seconds(lambda: kept.append(pj.lm.load(name)))

    peak = peak_added(load)
    size = sum(x.value.data_array.nbytes for x in pz.unbind_params(kept[0])[1]) / 2**20
    return figures | {"peak": peak, "weights": size}


def loading() -> None:
    ours, theirs = [], []
    for _ in range(3):
        ours.append(in_fresh_process(one_load, models.REAL))
        if python := os.environ.get("LENS_PYTHON"):
            command = [python, "-P", lens.__file__, models.REAL, "--load"]
            imports, load = map(float, subprocess.check_output(command).split())
            theirs.append({"imports": imports, "load": load})
    found = {"pj.lm.load": medians(ours)} | (
        {"TransformerLens": medians(theirs)} if theirs else {}
    )
    rows = [
        (how, duration(x["imports"]), duration(x["load"])) for how, x in found.items()
    ]
    table(f"{models.REAL}, from the hub's cache", ("", "imports", "loading"), rows)
    if theirs:
        at_most(
            "Share of TransformerLens's time",
            medians(ours)["load"] / medians(theirs)["load"],
            1,
        )
    peaks = {models.REAL: medians(ours)} | {
        x: in_fresh_process(one_load, x) for x in OTHERS
    }
    for name, x in peaks.items():
        at_most(f"Peak memory over the weights, {name}", x["peak"] / x["weights"], 1.3)


def mixed_prompts(name: str) -> Figures:
    """The two take turns, prompt by prompt."""
    import torch
    import transformers

    model, random = pj.Bucketed(pj.Jitted(pj.lm.load(name))), np.random.default_rng(0)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    totals = {"pj.Bucketed": 0.0, "PyTorch eager": 0.0}
    with pj.watch() as log, torch.inference_mode():
        for length in random.integers(5, 61, 100):
            ids = random.integers(0, 49152, length, np.int32)
            tokens = pz.nx.NamedArray(collections.OrderedDict(seq=len(ids)), ids)
            start = time.perf_counter()
            ours = np.asarray(model(tokens).data_array)
            middle = time.perf_counter()
            theirs = reference(torch.tensor(ids[None]), use_cache=False).logits[0]
            totals["pj.Bucketed"] += middle - start
            totals["PyTorch eager"] += time.perf_counter() - middle
            np.testing.assert_allclose(
                ours, theirs.numpy(), atol=1e-2 * theirs.abs().max().item()
            )
    return totals | {"compiles": log.compiles}


def prompts() -> None:
    runs = {x: in_fresh_process(mixed_prompts, x) for x in (models.REAL, OTHERS[1])}
    ways = "pj.Bucketed", "PyTorch eager"
    rows = [
        (name, *(duration(found[how]) for how in ways), str(found["compiles"]))
        for name, found in runs.items()
    ]
    table("100 prompts of 5 to 60 tokens", ("", *ways, "compiles"), rows)
    for (name, found), limit in zip(runs.items(), (1.2, 2), strict=True):
        ours, theirs = (found[how] for how in ways)
        at_most(f"Share of PyTorch's time, {name}", ours / theirs, limit)


def generation() -> None:
    import torch

    (model, x), reference = models.load("real"), models.torch_model()[0]
    ids, reference.generation_config.eos_token_id = (
        torch.tensor([models.SENTENCE]),
        None,
    )
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False}
    calls: dict[str, Callable[[], Any]] = {
        "pj.lm.generate": lambda: (
            pj.lm.generate(model, x, max_new_tokens=32).data_array
        ),
        "transformers": lambda: reference.generate(ids, max_new_tokens=32, **options)[
            0, -32:
        ].numpy(),
    }
    first = {how: seconds(call) for how, call in calls.items()}
    np.testing.assert_array_equal(*(call() for call in calls.values()))
    warm = interleaved(calls, rounds=3, burst=1)
    rows = [(how, duration(first[how]), duration(warm[how])) for how in calls]
    table(f"{models.REAL}, 32 greedy tokens", ("", "first", "warm"), rows)
    at_least("Times faster", warm["transformers"] / warm["pj.lm.generate"], 2)


def sixteen_bits() -> None:
    x = pz.nx.wrap(np.array(models.SENTENCE, np.int32), "seq")
    generate = functools.partial(pj.lm.generate, max_new_tokens=32)
    calls = {
        dtype: functools.partial(generate, pj.lm.load(models.REAL, dtype=dtype), x)
        for dtype in ("float32", "bfloat16", "float16")
    }
    times = interleaved(calls, rounds=5, burst=1)
    shares = {dtype: value / times["float32"] for dtype, value in times.items()}
    rows = [(x, duration(times[x]), f"{shares[x]:.2f}x") for x in times]
    table(f"{models.REAL}, 32 greedy tokens", ("", "warm", "of float32's"), rows)
    at_most("Share of float32's time, in bfloat16", shares["bfloat16"], 1.5)

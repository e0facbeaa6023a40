"""Loading a pretrained model, prompts of mixed lengths, and generation."""

import collections
import functools
import importlib
import itertools
import time

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import lens, models
from .harness import (
    Call,
    Figures,
    at_most,
    duration,
    in_fresh_process,
    interleaved,
    mean_times,
    medians,
    seconds,
    table,
)
from .lens import LENS
from .memory import time_and_peak
from .models import GPT2, PYTHIA, REAL, NamedArray

_BUCKETED = "pj.Bucketed"
_EAGER = "PyTorch eager"


def one_load(name: str) -> Figures:
    """The seconds to import and to load, and the peak over the weights' size."""
    start = time.perf_counter()
    importlib.import_module("transformers").AutoConfig.for_model("llama")
    import_time = time.perf_counter() - start
    jax.device_put(0)  # Starts the backend.
    loaded = []
    figures = time_and_peak(lambda: loaded.append(pj.lm.load(name)))
    return {
        "imports": import_time,
        "load": figures["time"],
        "peak": figures["peak"] / models.weights_in_mib(loaded[0]),
    }


def loading() -> None:
    our_runs = []
    their_runs = []
    for _ in range(3):
        our_runs.append(in_fresh_process(one_load, REAL))
        if their_run := lens.loading_times(REAL):
            their_runs.append(their_run)
    ours = medians(our_runs)
    runs = {"pj.lm.load": ours}
    if their_runs:
        runs[LENS] = medians(their_runs)
    rows = [
        (way, duration(run["imports"]), duration(run["load"]))
        for way, run in runs.items()
    ]
    table(f"{REAL}, from the hub's cache", ("", "imports", "loading"), rows)
    if their_runs:
        at_most(f"Share of {LENS}'s time", ours["load"] / runs[LENS]["load"], ceiling=1)

    peaks = {REAL: ours["peak"]}
    for name in (GPT2, PYTHIA):
        peaks[name] = in_fresh_process(one_load, name)["peak"]
    for name, peak in peaks.items():
        at_most(f"Peak memory over the weights, {name}", peak, ceiling=1.3)


def mixed_prompts(name: str) -> Figures:
    """Our total time and PyTorch's. The two take turns, prompt by prompt."""
    import torch
    import transformers

    model = pj.Bucketed(pj.Jitted(pj.lm.load(name)))
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    random = np.random.default_rng(0)
    totals = {_BUCKETED: 0.0, _EAGER: 0.0}
    with pj.watch() as log, torch.inference_mode():
        for length in random.integers(5, 61, 100):
            ids = random.integers(0, models.REAL_VOCABULARY, length, np.int32)
            tokens = pz.nx.NamedArray(collections.OrderedDict(seq=len(ids)), ids)
            start = time.perf_counter()
            ours = np.asarray(model(tokens).data_array)
            middle = time.perf_counter()
            theirs = reference(torch.tensor(ids[None]), use_cache=False).logits[0]
            totals[_BUCKETED] += middle - start
            totals[_EAGER] += time.perf_counter() - middle
            tolerance = 1e-2 * theirs.abs().max().item()
            np.testing.assert_allclose(ours, theirs.numpy(), atol=tolerance)
    return totals | {"compiles": log.compiles}


def prompts() -> None:
    runs = {name: in_fresh_process(mixed_prompts, name) for name in (REAL, PYTHIA)}
    rows = [
        (name, duration(run[_BUCKETED]), duration(run[_EAGER]), str(run["compiles"]))
        for name, run in runs.items()
    ]
    table("100 prompts of 5 to 60 tokens", ("", _BUCKETED, _EAGER, "compiles"), rows)
    shares = {name: run[_BUCKETED] / run[_EAGER] for name, run in runs.items()}
    at_most(f"Share of PyTorch's time, {REAL}", shares[REAL], ceiling=1.2)
    at_most(f"Share of PyTorch's time, {PYTHIA}", shares[PYTHIA], ceiling=4.5, goal=2)


def generation() -> None:
    import torch

    model, x = models.load("real")
    reference, _ = models.torch_model()
    reference.generation_config.eos_token_id = None
    ids = torch.tensor([models.SENTENCE])
    mask = torch.ones_like(ids)

    def ours() -> jax.Array:
        return pj.lm.generate(model, x, max_new_tokens=32).data_array

    def theirs() -> np.ndarray:
        tokens = reference.generate(
            ids, max_new_tokens=32, attention_mask=mask, do_sample=False
        )
        return tokens[0, -32:].numpy()

    calls = {"pj.lm.generate": ours, "transformers": theirs}
    first = {way: seconds(call) for way, call in calls.items()}
    np.testing.assert_array_equal(ours(), theirs())
    warm = mean_times(calls, rounds=5)
    rows = [(way, duration(first[way]), duration(warm[way])) for way in calls]
    table(f"{REAL}, 32 greedy tokens", ("", "first", "warm"), rows)
    share = warm["pj.lm.generate"] / warm["transformers"]
    at_most("Share of transformers' time", share, ceiling=1.33, goal=0.4)


def longer_generations() -> None:
    import torch

    model, _ = models.load("real")
    reference, _ = models.torch_model()
    reference.generation_config.eos_token_id = None
    random = np.random.default_rng(0)
    rows, short, long = (
        random.integers(0, models.REAL_VOCABULARY, shape, np.int32)
        for shape in [(16, 12), (1, 12), (1, 1030)]
    )

    def theirs(ids: np.ndarray, count: int, **options: object) -> None:
        tokens = torch.tensor(ids)
        mask = torch.ones_like(tokens)
        reference.generate(tokens, attention_mask=mask, max_new_tokens=count, **options)

    def ours(ids: np.ndarray, count: int, **options: object) -> NamedArray:
        prompt = pz.nx.wrap(ids, "batch", "seq")
        return pj.lm.generate(model, prompt, max_new_tokens=count, **options)

    def first_steps() -> list[NamedArray]:
        prompt = pz.nx.wrap(short, "batch", "seq")
        steps = pj.lm.generate_steps(model, prompt, max_new_tokens=4000)
        return [step.tokens for step in itertools.islice(steps, 16)]

    key = jax.random.key(0)
    works: dict[str, tuple[Call, Call]] = {
        "16 rows of 24 tokens, with `top_p`": (
            lambda: ours(rows, 24, temperature=1.0, top_p=0.9, key=key),
            lambda: theirs(rows, 24, do_sample=True, top_p=0.9, top_k=0),
        ),
        "16 tokens of a budget of 4,000": (
            first_steps,
            lambda: theirs(short, 16, do_sample=False),
        ),
        "48 tokens after 1,030": (
            lambda: ours(long, 48),
            lambda: theirs(long, 48, do_sample=False),
        ),
    }
    shares = {}
    table_rows = []
    for title, (our_call, their_call) in works.items():
        times = mean_times({"ours": our_call, "theirs": their_call}, rounds=2)
        shares[title] = times["ours"] / times["theirs"]
        table_rows.append((title, *map(duration, times.values())))
    table(f"{REAL}, warm", ("", "pj.lm", "transformers"), table_rows)
    for title, share in shares.items():
        at_most(f"Share of transformers' time, {title}", share, ceiling=1, goal=0.5)


def sixteen_bits() -> None:
    x = pz.nx.wrap(np.array(models.SENTENCE, np.int32), "seq")
    calls = {}
    for dtype in ("float32", "bfloat16", "float16"):
        model = pj.lm.load(REAL, dtype=dtype)
        calls[dtype] = functools.partial(pj.lm.generate, model, x, max_new_tokens=32)
    times = interleaved(calls, rounds=5, burst=1)
    shares = {dtype: value / times["float32"] for dtype, value in times.items()}
    rows = [(dtype, duration(times[dtype]), f"{shares[dtype]:.2f}x") for dtype in times]
    table(f"{REAL}, 32 greedy tokens", ("", "warm", "of float32's"), rows)
    at_most("Share of float32's time, in bfloat16", shares["bfloat16"], ceiling=1.5)

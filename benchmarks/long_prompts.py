"""Prompts of 1,024 tokens, and the memory that one attention needs."""

import functools
from typing import Any

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import models
from .activations import GPT2
from .harness import Figures, at_most, duration, in_fresh_process, interleaved, table
from .memory import peak_added


def times_of(name: str) -> Figures:
    import torch
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = np.random.default_rng(0).integers(0, 49152, 1024, np.int32)
    model, x = pj.Jitted(pj.lm.load(name)), pz.nx.wrap(ids, "seq")

    @torch.inference_mode()
    def theirs() -> np.ndarray:
        return reference(torch.tensor(ids[None]), use_cache=False).logits[0].numpy()

    np.testing.assert_allclose(
        model(x).unwrap("seq", "vocabulary"), theirs(), atol=5e-3
    )
    return interleaved({"ours": lambda: model(x), "theirs": theirs}, rounds=6, burst=1)


def speed() -> None:
    runs = {name: in_fresh_process(times_of, name) for name in (models.REAL, GPT2)}
    rows = [(name, *map(duration, times.values())) for name, times in runs.items()]
    table("1,024 tokens", ("", "pj.Jitted", "transformers"), rows)
    for name, times in runs.items():
        share = times["ours"] / times["theirs"]
        at_most(f"Share of transformers' time, {name}", share, 1.15)


def attention(count: int, dtype: str) -> tuple[Any, Any, dict[str, Any]]:
    """A loaded attention of 12 heads of 64, its input and its side inputs."""
    import transformers

    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_layer=1, vocab_size=8, n_positions=8, **ends)
    model = pj.lm.load(transformers.GPT2LMHeadModel(config), dtype=dtype)
    x = jax.random.normal(jax.random.key(0), (count, config.n_embd), dtype)
    layer = pz.select(model).at_instances_of(pz.nn.Attention).get()
    side_inputs = {"token_positions": pz.nx.arange("seq", count)}
    return layer, pz.nx.wrap(x, "seq", "embedding"), side_inputs


def peaks_at(count: int) -> Figures:
    layer, x, side_inputs = attention(count, "float32")
    ours = functools.partial(pj.Jitted(layer), **side_inputs)
    frozen = pz.freeze_variables(layer)
    plain = functools.partial(jax.jit(lambda f, y, x: f(x, **y)), frozen, side_inputs)
    calls = {
        models.OURS: ours,
        "its gradient": jax.grad(lambda x: ours(x).data_array.sum()),
        "jax.jit": plain,
    }
    for call in calls.values():
        jax.block_until_ready(call(x))
    return {how: peak_added(functools.partial(f, x)) for how, f in calls.items()}


def memory() -> None:
    short, long = (in_fresh_process(peaks_at, count) for count in (1024, 4096))
    rows = [(how, f"{short[how]:.0f}", f"{long[how]:.0f}") for how in short]
    table("MiB that one attention adds", ("", "1,024 tokens", "4,096 tokens"), rows)
    at_most("Growth", long[models.OURS] / short[models.OURS], 5)

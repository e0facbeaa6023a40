"""Prompts of 1,024 tokens, and the memory that one attention needs."""

import functools

import jax
import numpy as np
from penzai import pz

import penzai_jit as pj

from . import models
from .harness import Figures, at_most, duration, in_fresh_process, interleaved, table
from .memory import peak_added
from .models import GPT2, OURS, REAL, NamedArray


def times_of(name: str) -> Figures:
    import torch
    import transformers

    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    ids = np.random.default_rng(0).integers(0, models.REAL_VOCABULARY, 1024, np.int32)
    model = pj.Jitted(pj.lm.load(name))
    x = pz.nx.wrap(ids, "seq")

    def ours() -> NamedArray:
        return model(x)

    @torch.inference_mode()
    def theirs() -> np.ndarray:
        return reference(torch.tensor(ids[None]), use_cache=False).logits[0].numpy()

    np.testing.assert_allclose(ours().unwrap("seq", "vocabulary"), theirs(), atol=5e-3)
    return interleaved({"ours": ours, "theirs": theirs}, rounds=6, burst=1)


def speed() -> None:
    runs = {name: in_fresh_process(times_of, name) for name in (REAL, GPT2)}
    rows = [(name, *map(duration, times.values())) for name, times in runs.items()]
    table("1,024 tokens", ("", OURS, "transformers"), rows)
    for name, times in runs.items():
        share = times["ours"] / times["theirs"]
        at_most(f"Share of transformers' time, {name}", share, ceiling=1.15)


def attention(
    length: int, dtype: str
) -> tuple[pz.nn.Attention, NamedArray, dict[str, NamedArray]]:
    """A loaded attention of 12 heads of 64, its input and its side inputs."""
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, vocab_size=8, n_positions=8, bos_token_id=0, eos_token_id=0
    )
    model = pj.lm.load(transformers.GPT2LMHeadModel(config), dtype=dtype)
    x = jax.random.normal(jax.random.key(0), (length, config.n_embd), dtype)
    layer = pz.select(model).at_instances_of(pz.nn.Attention).get()
    side_inputs = {"token_positions": pz.nx.arange("seq", length)}
    return layer, pz.nx.wrap(x, "seq", "embedding"), side_inputs


@jax.jit
def plain_call(
    frozen: pz.nn.Layer, x: NamedArray, side_inputs: dict[str, NamedArray]
) -> NamedArray:
    """Calls a layer under `jax.jit`, which leaves an attention in its plain form."""
    return frozen(x, **side_inputs)


def peaks_at(length: int) -> Figures:
    layer, x, side_inputs = attention(length, "float32")
    ours = functools.partial(pj.Jitted(layer), **side_inputs)
    our_gradient = jax.grad(lambda x: ours(x).data_array.sum())
    frozen = pz.freeze_variables(layer)
    calls = {
        OURS: functools.partial(ours, x),
        "its gradient": functools.partial(our_gradient, x),
        "jax.jit": functools.partial(plain_call, frozen, x, side_inputs),
    }
    for call in calls.values():
        jax.block_until_ready(call())
    return {way: peak_added(call) for way, call in calls.items()}


def memory() -> None:
    short = in_fresh_process(peaks_at, 1024)
    long = in_fresh_process(peaks_at, 4096)
    rows = [(way, f"{short[way]:.0f}", f"{long[way]:.0f}") for way in short]
    table("MiB that one attention adds", ("", "1,024 tokens", "4,096 tokens"), rows)
    at_most("Growth", long[OURS] / short[OURS], ceiling=5)

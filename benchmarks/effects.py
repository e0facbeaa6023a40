"""V1 Gemma, whose blocks use effects that are handled outside them."""

import functools

import jax
from penzai.deprecated.v1 import pz
from penzai.deprecated.v1.example_models.gemma import (
    model_core,
    sampling_mode,
    simple_decoding_loop,
)
from penzai.deprecated.v1.toolshed import jit_wrapper

import penzai_jit as pj

from .harness import at_least, at_most, duration_table, interleaved

OURS = "pj.v1.Jitted, whole"
PENZAI = "Penzai Jitted, whole"
PROMPT_LENGTH = 8
NEW_TOKENS = 30


def gemma() -> None:
    model = _model()
    _warm_call(model)
    _sampling_loop(model)


def _model() -> model_core.GemmaTransformer:
    config = model_core.GemmaTransformerConfig(
        num_heads=4,
        embedding_dim=64,
        projection_dim=16,
        single_kv_head=False,
        mlp_hidden_dim=128,
        num_decoder_blocks=24,
        vocab_size=256,
        parameter_dtype="float32",
        activation_dtype="float32",
    )
    return pz.nn.initialize_parameters(
        model_core.GemmaTransformer.from_config(config), jax.random.key(0)
    )


def _warm_call(model: model_core.GemmaTransformer) -> None:
    x = model_core.GemmaInputs.from_basic_segments(pz.nx.arange("seq", 16))
    blocks = pz.select(model).at_instances_of(model_core.GemmaTransformerBlock)
    layers = {
        OURS: pj.v1.Jitted(model),
        PENZAI: jit_wrapper.Jitted(model),
        "pj.v1.Jitted, per block": blocks.apply(pj.v1.Jitted),
        "eager": model,
    }
    calls = {name: functools.partial(layer, x) for name, layer in layers.items()}
    times = interleaved(calls, rounds=8, burst=5)
    duration_table("V1 Gemma of the small model's size, warm call", "per call", times)
    at_least("Times faster than Penzai", times[PENZAI] / times[OURS], ceiling=2)


def _sampling_loop(model: model_core.GemmaTransformer) -> None:
    """Penzai's own loop, which counts the cached tokens in a Python integer."""
    sampler, state = sampling_mode.GemmaKVCachingTransformer.from_uncached(
        model, cache_len=64, batch_axes={"batch": 1}
    )
    prompt = pz.nx.arange("seq", PROMPT_LENGTH)[{"batch": None}] + 1
    sample = functools.partial(
        simple_decoding_loop.temperature_sample_pyloop,
        initial_cache_state=state,
        prompt=prompt,
        rng=jax.random.key(0),
        pad_id=0,
        max_sampling_steps=NEW_TOKENS,
    )
    calls = {
        OURS: functools.partial(sample, pj.v1.Jitted(sampler)),
        PENZAI: functools.partial(sample, jit_wrapper.Jitted(sampler)),
    }
    times = interleaved(calls, rounds=3, burst=2)
    duration_table(f"Its own sampling loop, {NEW_TOKENS} tokens", "per loop", times)
    at_most("Over Penzai's time", times[OURS] / times[PENZAI], ceiling=1, goal=0.4)

"""V1 Gemma, whose blocks use effects that are handled outside them."""

import functools

import jax
from penzai.deprecated.v1 import pz
from penzai.deprecated.v1.example_models.gemma import model_core
from penzai.deprecated.v1.toolshed import jit_wrapper

import penzai_jit as pj

from .harness import at_least, duration_table, interleaved

OURS = "pj.v1.Jitted, whole"
PENZAI = "Penzai Jitted, whole"


def gemma() -> None:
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
    model = pz.nn.initialize_parameters(
        model_core.GemmaTransformer.from_config(config), jax.random.key(0)
    )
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

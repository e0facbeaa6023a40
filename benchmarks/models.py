"""The benchmark models, and the ways of calling them that are compared."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.toolshed import jit_wrapper

import penzai_jit as pj
from penzai_jit.demo._models import build_transformer

from .harness import Call

if TYPE_CHECKING:
    import transformers

NamedArray = pz.nx.NamedArray

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-14m"
REAL_VOCABULARY = 49152
# "The quick brown fox jumps over the lazy dog and runs away"
SENTENCE = [504, 2365, 6354, 16438, 27003, 690, 260, 23790, 2767, 284, 7313, 2025]

# The ways to compile a model, as tables name them.
OURS = "pj.Jitted"
FUSED = "pj.Jitted, regions=None"
PENZAI = "Penzai Jitted"
PER_BLOCK = "Penzai Jitted per block"
FILTER_JIT = "eqx.filter_jit"


def tokens(count: int) -> NamedArray:
    return pz.nx.wrap(jnp.arange(1, count + 1), "seq")


def load(
    name: str, *, dtype: DTypeLike = jnp.bfloat16
) -> tuple[model_parts.TransformerLM, NamedArray]:
    """The "small", "real" or "gpu" model, and its input. Only "gpu" reads `dtype`."""
    if name == "small":
        return build_transformer(), tokens(16)
    if name == "real":
        return pj.lm.load(REAL), pz.nx.wrap(jnp.array(SENTENCE), "seq")
    model = build_transformer(
        embedding_dim=2048,
        num_kv_heads=16,
        projection_dim=128,
        mlp_hidden_dim=5632,
        vocab_size=32000,
        parameter_dtype=dtype,
        activation_dtype=dtype,
    )
    return model, tokens(64)


def torch_model() -> tuple[transformers.PreTrainedModel, Callable[[], np.ndarray]]:
    """The real model in PyTorch, and a call that gives its logits."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype="float32")
    ids = torch.tensor([SENTENCE])

    def call() -> np.ndarray:
        with torch.inference_mode():
            return model(ids, use_cache=False).logits[0].numpy()

    return model, call


def weights_in_mib(model: pz.nn.Layer) -> float:
    """The size of a model's parameters. A tied one counts once."""
    _, parameters = pz.unbind_params(model)
    return sum(parameter.value.data_array.nbytes for parameter in parameters) / 2**20


def wrap(way: str, model: pz.nn.Layer) -> pz.nn.Layer:
    if way == PER_BLOCK:
        blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock)
        return blocks.apply(jit_wrapper.Jitted)
    if way == PENZAI:
        return jit_wrapper.Jitted(model)
    return pj.Jitted(model, regions=None if way == FUSED else "auto")


def without_a_head(model: pz.nn.Layer, block: int) -> pz.nn.Layer:
    """A transformer with one block's first head knocked out, by a named site."""
    metadata = model.metadata
    axes = {**metadata.common_head_axes, **metadata.query_only_head_axes}
    is_first = pz.nx.arange("heads", math.prod(axes.values())) == 0
    return pj.lm.at(model, "z", block).insert_after(pj.Patch(0.0, where=is_first))


def floor(model: pz.nn.Layer, x: NamedArray) -> Call:
    """One `jax.jit` over a list of arrays that was flattened beforehand."""
    leaves, treedef = jax.tree.flatten((pz.freeze_variables(model), x))

    @jax.jit
    def flat(leaves: list[jax.Array]) -> list[jax.Array]:
        layer, argument = treedef.unflatten(leaves)
        return jax.tree.leaves(layer(argument))

    return lambda: flat(leaves)


def peers(model: pz.nn.Layer, x: NamedArray) -> dict[str, Call]:
    """A call of the model in each way that compiles it whole."""
    frozen = pz.freeze_variables(model)

    def call(layer: pz.nn.Layer, argument: NamedArray) -> NamedArray:
        return layer(argument)

    calls = {"floor": floor(model, x)}
    for way in (OURS, FUSED, PENZAI):
        calls[way] = functools.partial(wrap(way, model), x)
    calls["jax.jit"] = functools.partial(jax.jit(call), frozen, x)
    calls[FILTER_JIT] = functools.partial(eqx.filter_jit(call), frozen, x)
    return calls

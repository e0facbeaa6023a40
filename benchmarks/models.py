"""The benchmark models, and the ways of calling them that are compared."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.toolshed import jit_wrapper

import penzai_jit as pj
from penzai_jit.demo._models import build_transformer

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# "The quick brown fox jumps over the lazy dog and runs away"
SENTENCE = [504, 2365, 6354, 16438, 27003, 690, 260, 23790, 2767, 284, 7313, 2025]
OURS, FUSED, PENZAI = "pj.Jitted", "pj.Jitted, regions=None", "Penzai Jitted"
PER_BLOCK = "Penzai Jitted per block"


def tokens(count: int) -> Any:
    return pz.nx.wrap(jnp.arange(1, count + 1), "seq")


def load(name: str, dtype: Any = jnp.bfloat16) -> tuple[Any, Any]:
    """A model and its input. `dtype` is that of the GPU model."""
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


def torch_model() -> tuple[Any, Callable[[], Any]]:
    """The real model in PyTorch, and a call of it."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(REAL, dtype="float32")
    ids = torch.tensor([SENTENCE])

    def call() -> Any:
        with torch.inference_mode():
            return model(ids, use_cache=False).logits[0].numpy()

    return model, call


def wrap(how: str, model: Any) -> Any:
    if how == PER_BLOCK:
        blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock)
        return blocks.apply(jit_wrapper.Jitted)
    if how == PENZAI:
        return jit_wrapper.Jitted(model)
    return pj.Jitted(model, regions=None if how == FUSED else "auto")


def floor(model: Any, x: Any) -> Callable[[], Any]:
    """One `jax.jit` over a list of arrays that was flattened beforehand."""
    leaves, treedef = jax.tree.flatten((pz.freeze_variables(model), x))

    @jax.jit
    def flat(leaves: list[Any]) -> list[Any]:
        layer, argument = treedef.unflatten(leaves)
        return jax.tree.leaves(layer(argument))

    return lambda: flat(leaves)


def peers(model: Any, x: Any) -> dict[str, Callable[[], Any]]:
    frozen = pz.freeze_variables(model)

    def call(layer: Any, argument: Any) -> Any:
        return layer(argument)

    return {
        "floor": floor(model, x),
        **{
            how: functools.partial(wrap(how, model), x) for how in (OURS, FUSED, PENZAI)
        },
        "jax.jit": functools.partial(jax.jit(call), frozen, x),
        "eqx.filter_jit": functools.partial(eqx.filter_jit(call), frozen, x),
    }

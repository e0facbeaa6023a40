"""A transformer that needs no download, and the edit that the demo makes."""

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.models.transformer.variants import llamalike_common
from penzai.toolshed import model_rewiring


def build_transformer(
    blocks: int = 24, *, seed: int = 0, **config: object
) -> model_parts.TransformerLM:
    """A Llama-like transformer with random weights and 256 tokens.

    Args:
        blocks: The number of blocks.
        seed: The seed of the weights.
        **config: Fields of Penzai's `LlamalikeTransformerConfig` to change.
    """
    defaults: dict[str, object] = {
        "num_decoder_blocks": blocks,
        "num_kv_heads": 4,
        "query_head_multiplier": 1,
        "embedding_dim": 64,
        "projection_dim": 16,
        "mlp_hidden_dim": 128,
        "mlp_variant": "swiglu",
        "vocab_size": 256,
        "tie_embedder_and_logits": False,
    }
    return llamalike_common.build_llamalike_transformer(
        llamalike_common.LlamalikeTransformerConfig(**defaults | config),
        init_base_rng=jax.random.key(seed),
    )


def knock_out_head(model: pz.nn.Layer, block: int, head: int) -> pz.nn.Layer:
    """A copy of a Penzai transformer, wrapped or not, with one head knocked out.

    Args:
        model: The transformer. The copy shares its parameters.
        block: The index of the block.
        head: The index of the head among all of the block's query heads.
    """
    metadata = pz.select(model).at_subtrees_where(_has_metadata).get().metadata
    axes = {**metadata.common_head_axes, **metadata.query_only_head_axes}
    mask = jnp.ones(tuple(axes.values()), metadata.activation_dtype)
    blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock)
    _check_index("block", block, blocks.count())
    _check_index("head", head, mask.size)
    mask = mask.reshape(-1).at[head].set(0).reshape(mask.shape)
    return (
        blocks.pick_nth_selected(block)
        .at_instances_of(pz.nn.Softmax)
        .insert_after(model_rewiring.KnockOutAttentionHeads(pz.nx.wrap(mask, *axes)))
    )


def _check_index(name: str, index: int, count: int) -> None:
    last = count - 1
    if not 0 <= index <= last:
        raise IndexError(f"There is no {name} {index}. Choose from 0 to {last}.")


def _has_metadata(node: object) -> bool:
    return isinstance(getattr(node, "metadata", None), model_parts.TransformerMetadata)

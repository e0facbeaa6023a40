"""A transformer of the small model's size, written as a Haiku user would."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from .equinox_model import DEPTH, HEADS, HIDDEN, VOCABULARY, WIDTH, causal_mask


class Block(hk.Module):
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        attention = hk.MultiHeadAttention(
            HEADS, key_size=WIDTH // HEADS, w_init=hk.initializers.VarianceScaling()
        )
        normed = hk.RMSNorm(axis=-1)(x)
        x = x + attention(normed, normed, normed, mask=mask[None])
        hidden = jax.nn.gelu(hk.Linear(HIDDEN)(hk.RMSNorm(axis=-1)(x)))
        return x + hk.Linear(WIDTH)(hidden)


def transformer(tokens: jax.Array) -> jax.Array:
    x = hk.Embed(VOCABULARY, WIDTH)(tokens)
    mask = causal_mask(len(tokens))
    for _ in range(DEPTH):
        x = Block()(x, mask)
    return hk.Linear(VOCABULARY)(x)


def load() -> tuple[hk.Transformed, Any, jax.Array]:
    """The transformed function, its parameters and an input."""
    model = hk.without_apply_rng(hk.transform(transformer))
    tokens = jnp.arange(16)
    return model, model.init(jax.random.key(0), tokens), tokens

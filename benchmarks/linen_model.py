"""A transformer of the small model's size, written as a Linen user would."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from .equinox_model import DEPTH, HEADS, HIDDEN, VOCABULARY, WIDTH, causal_mask


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        attention = nn.MultiHeadDotProductAttention(HEADS, name="attention")
        x = x + attention(nn.RMSNorm()(x), mask=mask[None])
        hidden = nn.gelu(nn.Dense(HIDDEN)(nn.RMSNorm()(x)))
        return x + nn.Dense(WIDTH)(hidden)


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, WIDTH)(tokens)
        mask = causal_mask(len(tokens))
        for _ in range(DEPTH):
            x = Block()(x, mask)
        return nn.Dense(VOCABULARY)(x)


def load() -> tuple[Transformer, Any, jax.Array]:
    """The module, its variables and an input."""
    module = Transformer()
    tokens = jnp.arange(16)
    return module, module.init(jax.random.key(0), tokens), tokens

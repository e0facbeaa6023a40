"""A transformer of the small model's size, written as an NNX user would."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

from .equinox_model import DEPTH, HEADS, HIDDEN, VOCABULARY, WIDTH, causal_mask

Activation = Callable[[jax.Array], jax.Array]
BlockClass = Callable[[nnx.Rngs], nnx.Module]


def define_block(activation: Activation) -> BlockClass:
    """Defines the blocks' class, as running a notebook's cell with it would."""

    class Block(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.norms = nnx.List(nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
            self.attention = nnx.MultiHeadAttention(
                HEADS, WIDTH, decode=False, rngs=rngs
            )
            self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
            self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

        def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
            x = x + self.attention(self.norms[0](x), mask=mask[None])
            return x + self.down(activation(self.up(self.norms[1](x))))

    return Block


class Transformer(nnx.Module):
    def __init__(self, block_class: BlockClass) -> None:
        rngs = nnx.Rngs(0)
        self.embedding = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List(block_class(rngs) for _ in range(DEPTH))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embedding(tokens)
        mask = causal_mask(len(tokens))
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def load(activation: Activation = jax.nn.gelu) -> tuple[Transformer, jax.Array]:
    return Transformer(define_block(activation)), jnp.arange(16)

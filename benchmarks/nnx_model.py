"""A transformer of the small model's size, written as an NNX user would."""

import inspect

import jax
import jax.numpy as jnp
from flax import nnx

from .equinox_model import DEPTH, HEADS, HIDDEN, VOCABULARY, WIDTH, causal_mask


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.norms = nnx.List(nnx.RMSNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(WIDTH, HIDDEN, rngs=rngs)
        self.down = nnx.Linear(HIDDEN, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = x + self.attention(self.norms[0](x), mask=mask[None])
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x))))


def redefine_block() -> None:
    """Runs the class's source again with another activation, as a notebook's cell."""
    exec(inspect.getsource(Block).replace("gelu", "silu"), globals())


class Transformer(nnx.Module):
    def __init__(self) -> None:
        rngs = nnx.Rngs(0)
        self.embedding = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.blocks = nnx.List(Block(rngs) for _ in range(DEPTH))
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.embedding(tokens)
        mask = causal_mask(len(tokens))
        for block in self.blocks:
            x = block(x, mask)
        return self.head(x)


def load() -> tuple[Transformer, jax.Array]:
    return Transformer(), jnp.arange(16)

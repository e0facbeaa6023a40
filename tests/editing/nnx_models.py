"""The NNX form of the transformer. Flax may not import with the newest JAX."""

import jax.numpy as jnp
from flax import nnx

from .models import MASK, block_of, run_blocks


class NnxDense(nnx.Module):
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return jnp.tanh(x @ self.weight[...])


class NnxBlock(nnx.Module):
    def __init__(self, attention, mlp):
        self.attention, self.mlp = attention, mlp

    def __call__(self, x, mask):
        return block_of(self.attention, self.mlp, x, mask)


class NnxModel(nnx.Module):
    def __init__(self, table, blocks):
        self.table, self.blocks = table, nnx.List(blocks)

    def __call__(self, tokens, mask):
        return run_blocks(self.table[...], self.blocks, tokens, mask)

    def first(self, tokens):
        return self.blocks[0](self.table[tokens], MASK)

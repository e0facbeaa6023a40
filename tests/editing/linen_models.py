"""The Linen form of the transformer. Flax may not import with the newest JAX."""

import flax.linen as nn
import jax.numpy as jnp

import penzai_jit as pj

from .models import DEPTH, MASK, TOKENS, WIDTH, block_of, run_blocks, weight


class LinenDense(nn.Module):
    @nn.compact
    def __call__(self, x):
        return jnp.tanh(x @ self.param("weight", nn.initializers.zeros, (WIDTH, WIDTH)))


class LinenBlock(nn.Module):
    def setup(self):
        self.attention = LinenDense()
        self.mlp = LinenDense()

    def __call__(self, x, mask):
        return block_of(self.attention, self.mlp, x, mask)


class LinenModel(nn.Module):
    def setup(self):
        self.table = self.param("table", nn.initializers.zeros, (10, WIDTH))
        self.blocks = [LinenBlock() for _ in range(DEPTH)]

    def __call__(self, tokens, mask):
        return run_blocks(self.table, self.blocks, tokens, mask)


def converted():
    params = {"table": weight(99, 10)}
    for i in range(DEPTH):
        params[f"blocks_{i}"] = {
            "attention": {"weight": weight(2 * i)},
            "mlp": {"weight": weight(2 * i + 1)},
        }
    return pj.from_linen(LinenModel(), {"params": params}, args=(TOKENS, MASK))


def is_of(cls):
    """A predicate for the layers of one Linen class, edited or not."""
    return lambda node: getattr(node, "kind", None) == cls.__name__

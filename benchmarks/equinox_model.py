"""A transformer of the small model's size, written as an Equinox user would."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

WIDTH, HEADS, HIDDEN, VOCABULARY, DEPTH = 64, 4, 128, 256, 24


def causal_mask(length: int) -> jax.Array:
    return jnp.tril(jnp.ones((length, length), bool))


class Block(eqx.Module):
    norms: list[eqx.nn.RMSNorm]
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    kept: jax.Array | None

    def __init__(self, key: jax.Array) -> None:
        first, second = jax.random.split(key)
        self.norms = [eqx.nn.RMSNorm(WIDTH), eqx.nn.RMSNorm(WIDTH)]
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=first)
        self.mlp = eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 1, jax.nn.gelu, key=second)
        self.kept = None

    def heads(self, *qkv: jax.Array) -> tuple[jax.Array, ...]:
        query, key, value = qkv
        return query, key, value if self.kept is None else value * self.kept[:, None]

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        y = jax.vmap(self.norms[0])(x)
        x = x + self.attention(y, y, y, mask, process_heads=self.heads)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        first, last, *keys = jax.random.split(key, DEPTH + 2)
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=first)
        self.blocks = list(map(Block, keys))
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=last)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x, mask = jax.vmap(self.embedding)(tokens), causal_mask(len(tokens))
        for block in self.blocks:
            x = block(x, mask)
        return jax.vmap(self.head)(x)


def load() -> tuple[Transformer, jax.Array]:
    return Transformer(jax.random.key(0)), jnp.arange(16)


def knock_out_head(wrapper: Any, block: int) -> Any:
    kept = jnp.ones(HEADS).at[0].set(0)
    return eqx.tree_at(
        lambda x: x.body.blocks[block].kept, wrapper, kept, is_leaf=lambda x: x is None
    )

"""A transformer of the small model's size, written as an Equinox user would."""

import equinox as eqx
import jax
import jax.numpy as jnp

import penzai_jit as pj

WIDTH = 64
HEADS = 4
HIDDEN = 128
VOCABULARY = 256
DEPTH = 24


def causal_mask(length: int) -> jax.Array:
    return jnp.tril(jnp.ones((length, length), bool))


class Block(eqx.Module):
    norms: list[eqx.nn.RMSNorm]
    attention: eqx.nn.MultiheadAttention
    mlp: eqx.nn.MLP
    kept: jax.Array | None  # 0 for each head that is knocked out, and 1 for the others.

    def __init__(self, key: jax.Array) -> None:
        attention_key, mlp_key = jax.random.split(key)
        self.norms = [eqx.nn.RMSNorm(WIDTH), eqx.nn.RMSNorm(WIDTH)]
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, key=attention_key)
        self.mlp = eqx.nn.MLP(
            WIDTH,
            WIDTH,
            width_size=HIDDEN,
            depth=1,
            activation=jax.nn.gelu,
            key=mlp_key,
        )
        self.kept = None

    def heads(
        self, query: jax.Array, key: jax.Array, value: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        if self.kept is not None:
            value = value * self.kept[:, None]
        return query, key, value

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        y = jax.vmap(self.norms[0])(x)
        x = x + self.attention(y, y, y, mask, process_heads=self.heads)
        return x + jax.vmap(self.mlp)(jax.vmap(self.norms[1])(x))


class Transformer(eqx.Module):
    embedding: eqx.nn.Embedding
    blocks: list[Block]
    head: eqx.nn.Linear

    def __init__(self, key: jax.Array) -> None:
        embedding_key, head_key, *block_keys = jax.random.split(key, DEPTH + 2)
        self.embedding = eqx.nn.Embedding(VOCABULARY, WIDTH, key=embedding_key)
        self.blocks = [Block(block_key) for block_key in block_keys]
        self.head = eqx.nn.Linear(WIDTH, VOCABULARY, key=head_key)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = jax.vmap(self.embedding)(tokens)
        mask = causal_mask(len(tokens))
        for block in self.blocks:
            x = block(x, mask)
        return jax.vmap(self.head)(x)


def load() -> tuple[Transformer, jax.Array]:
    return Transformer(jax.random.key(0)), jnp.arange(16)


def knock_out_head(wrapper: pj.Jitted, block: int) -> pj.Jitted:
    kept = jnp.ones(HEADS).at[0].set(0)
    return eqx.tree_at(
        lambda root: root.body.blocks[block].kept,
        wrapper,
        replace=kept,
        is_leaf=lambda node: node is None,
    )

"""One tiny transformer in four libraries, called as `model(tokens, mask)`."""

import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

from ..helpers import import_nnx

WIDTH, DEPTH = 8, 4
TOKENS, MASK = jnp.array([3, 1, 4, 1, 5]), jnp.tril(jnp.ones((5, 5), bool))
OTHER_TOKENS = jnp.array([2, 7, 1, 8, 2])


def weight(seed, rows=WIDTH):
    data = np.random.default_rng(seed).normal(size=(rows, WIDTH)) / WIDTH**0.5
    return jnp.asarray(data, np.float32)


def block_of(attention, mlp, x, mask):
    scores = jnp.where(mask, attention(x) @ x.T, -1e9)
    x = x + jax.nn.softmax(scores) @ x
    return x + jax.vmap(mlp)(x)


def run_blocks(table, blocks, tokens, mask):
    x = table[tokens]
    for block in blocks:
        x = block(x, mask)
    return x @ table.T


@pz.pytree_dataclass
class PenzaiDense(pz.nn.Layer):
    weight: pz.Parameter

    def __call__(self, x, /, **side_inputs):
        return jnp.tanh(x @ self.weight.value)


@pz.pytree_dataclass
class PenzaiBlock(pz.nn.Layer):
    attention: PenzaiDense
    mlp: PenzaiDense

    def __call__(self, x, mask):
        return block_of(self.attention, lambda x: self.mlp(x), x, mask)


@pz.pytree_dataclass
class PenzaiModel(pz.nn.Layer):
    table: pz.Parameter
    blocks: list

    def __call__(self, tokens, mask):
        return run_blocks(self.table.value, self.blocks, tokens, mask)

    def first(self, tokens):
        return self.blocks[0](self.table.value[tokens], MASK)


class EquinoxDense(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return jnp.tanh(x @ self.weight)


class EquinoxBlock(eqx.Module):
    attention: EquinoxDense
    mlp: EquinoxDense

    def __call__(self, x, mask):
        return block_of(self.attention, self.mlp, x, mask)


class EquinoxModel(eqx.Module):
    table: jax.Array
    blocks: list

    def __call__(self, tokens, mask):
        return run_blocks(self.table, self.blocks, tokens, mask)

    def first(self, tokens):
        return self.blocks[0](self.table[tokens], MASK)


def penzai_gradient(loss, model):
    return jax.grad(loss)(pz.freeze_params(model))


def build_linen():
    pytest.importorskip("flax.linen", exc_type=ImportError)
    from .linen_models import LinenBlock, LinenDense, converted, is_of

    return types.SimpleNamespace(
        model=converted(),
        Dense=is_of(LinenDense),
        Block=is_of(LinenBlock),
        gradient=penzai_gradient,
        blocks=lambda model: pz.select(model).at_subtrees_where(is_of(LinenBlock)),
        block=lambda model, i: getattr(model, f"blocks_{i}"),
        name="blocks_{}".format,
        step=".submodule_calls['blocks_{}']".format,
    )


def build(library):
    """The model, and what differs between libraries.

    `Dense` and `Block` are values for `regions`. `gradient` differentiates a function
    of the model by its weights. `blocks` selects all the blocks, and `block` reads one.
    `name` gives a block's name for `at_modules`, and `step` its path.
    """
    if library == "linen":
        return build_linen()
    if library == "penzai":
        gradient = penzai_gradient
        classes = PenzaiDense, PenzaiBlock, PenzaiModel

        def hold(x, seed):
            return pz.Parameter(value=x, label=f"weight {seed}")

    elif library == "equinox":
        classes, hold = (EquinoxDense, EquinoxBlock, EquinoxModel), lambda x, _: x

        def gradient(loss, model):
            return eqx.filter_grad(loss)(model)

    else:
        nnx = import_nnx()
        from .nnx_models import NnxBlock, NnxDense, NnxModel

        classes, hold = (NnxDense, NnxBlock, NnxModel), lambda x, _: nnx.Param(x)

        def gradient(loss, model):
            return nnx.grad(loss)(model)

    dense, block, whole = classes
    blocks = [
        block(*(dense(hold(weight(seed), seed)) for seed in (2 * i, 2 * i + 1)))
        for i in range(DEPTH)
    ]
    model = whole(hold(weight(99, 10), 99), blocks)
    return types.SimpleNamespace(
        model=model,
        Dense=dense,
        Block=block,
        gradient=gradient,
        blocks=lambda model: pz.select(model).at_instances_of(block),
        block=lambda model, i: model.blocks[i],
        name="blocks.{}".format,
        step=".blocks[{}]".format,
    )

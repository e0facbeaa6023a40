"""A tree from `pj.from_linen` answers as Linen's `apply` does."""

import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same
from .examples import RNGS, X, converted, intercepted, modules, nn


def sorted_keys(variables):
    return jax.tree.leaves_with_path(variables)


def assert_same_variables(ours, linens):
    assert jax.tree.structure(ours) == jax.tree.structure(linens)
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(linens), 1e-4)


def assert_follows_apply(name, wrap):
    """Two calls in training mode, then one in evaluation mode with another shape."""
    module, variables, tree = converted(name, train=True)
    model = wrap(tree)
    mutable = [collection for collection in variables if collection != "params"]
    for x, train in (X, True), (-X, True), (jnp.concatenate([X, X]), False):
        expected, state = module.apply(
            variables, x, train=train, rngs=RNGS, mutable=mutable
        )
        variables = {**variables, **state}
        assert_same(model(x, train=train, rngs=RNGS), expected, 1e-4)
        assert_same_variables(model.to_variables(), variables)


@pytest.mark.parametrize("name", modules.MODULES)
def test_unwrapped(name):
    assert_follows_apply(name, wrap=lambda tree: tree)


@pytest.mark.parametrize("name", modules.MODULES)
def test_compiled(name):
    assert_follows_apply(name, wrap=pj.Jitted)

"""Converts the modules in `modules.py`. Importing it skips a file if Flax is broken."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj

nn = pytest.importorskip("flax.linen", exc_type=ImportError)

from . import modules  # noqa: E402

X = jnp.asarray(np.random.default_rng(0).normal(size=(3, modules.WIDTH)), np.float32)
RNGS = {"dropout": jax.random.key(1)}


@functools.cache
def initialized(name):
    module = modules.MODULES[name]()
    return module, module.init(jax.random.key(0), X, train=True)


def converted(name, *, train=False):
    """The module, its variables, and its tree."""
    module, variables = initialized(name)
    tree = pj.from_linen(module, variables, args=(X,), kwargs={"train": train})
    return module, variables, tree


def intercepted(path, change):
    """Has Linen itself apply `change` to the result of the module at a dotted path."""

    def intercept(proceed, args, kwargs, context):
        result = proceed(*args, **kwargs)
        is_site = ".".join(context.module.path) == path
        return (
            change(result) if is_site and context.method_name == "__call__" else result
        )

    return nn.intercept_methods(intercept)

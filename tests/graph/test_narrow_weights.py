"""Products of a few rows and a 16-bit matrix, which XLA would widen whole."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj

from ..helpers import largest_temporaries


def product(a, b, formula, result):
    return jnp.einsum(formula, a, b, preferred_element_type=result)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    ("formula", "a", "b", "result"),
    [
        ("i,oi->o", (300,), (1001, 300), None),
        ("ri,io->ro", (2, 1001), (1001, 300), "float32"),
        ("hoi,ir->hor", (7, 150, 300), (300, 3), None),
        ("hpo,sbhp->osb", (4, 256, 300), (1, 5, 4, 256), None),
    ],
)
def test_the_sum_is_rounded_once_and_no_matrix_is_copied(dtype, formula, a, b, result):
    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(dtype) for shape in (a, b))
    exact = np.einsum(formula, np.float64(a), np.float64(b))
    jitted = pj.Jitted(product)
    actual = jitted(a, b, formula, result)
    assert actual.dtype == (result or dtype)
    np.testing.assert_allclose(
        np.float64(actual), exact, jnp.finfo(actual.dtype).eps, 1e-3
    )
    copied = largest_temporaries(jitted, a, b, formula, result)
    assert copied < max(a.nbytes, b.nbytes)


def test_gradients_are_those_of_jax():
    random = np.random.default_rng(0)
    x, w = (random.normal(size=s).astype("bfloat16") for s in ((1, 300), (300, 400)))
    ours, eager = (
        jax.grad(lambda *args, f=f: f(*args).sum(), (0, 1))(x, w)
        for f in (pj.Jitted(jnp.dot), jnp.dot)
    )
    for a, b in zip(ours, eager, strict=True):
        np.testing.assert_allclose(np.float32(a), np.float32(b), 1e-2, 1e-2)

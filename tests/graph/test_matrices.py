"""Products of a few rows and a large matrix, whose operands we put in XLA's order."""

import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj


@pytest.mark.parametrize(
    ("formula", "a", "b"),
    [
        ("ri,oi->ro", (5, 300), (301, 300)),
        ("ri,io->ro", (5, 300), (300, 301)),
        ("oi,ri->or", (301, 300), (5, 300)),
        ("io,ir->or", (300, 301), (300, 5)),
        ("ibs,hpi->bshp", (300, 2, 3), (7, 43, 300)),
        ("hpo,sphb->osb", (4, 75, 301), (2, 75, 4, 3)),
    ],
)
def test_each_layout_gives_the_product(formula, a, b):
    def product(a, b):
        return jnp.einsum(formula, a, b, precision=("highest", "high"))

    random = np.random.default_rng(0)
    a, b = (random.normal(size=shape).astype(np.float32) for shape in (a, b))
    exact = np.einsum(formula, np.float64(a), np.float64(b))
    np.testing.assert_allclose(pj.Jitted(product)(a, b), exact, atol=1e-4)

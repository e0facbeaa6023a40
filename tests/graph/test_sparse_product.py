"""The product that skips unused rows, against the dense one."""

import jax
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._graph.sparse_product import SPARSE_PRODUCT, sparse_product

from ..helpers import compiles

ROWS = 1024
GENERATOR = np.random.default_rng(0)
MATRIX = GENERATOR.normal(size=(ROWS, 3)).astype(np.float32)


def vectors(used, shape=(2, 5)):
    x = np.zeros((*shape, ROWS), np.float32)
    columns = np.linspace(0, ROWS - 1, used).astype(int)
    x[..., columns] = GENERATOR.normal(size=(*shape, used))
    return x


def close(ours, expected):
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("wrap", [jax.jit, pj.OnNumpy])
def test_values_on_both_sides_of_the_limit(wrap):
    product = wrap(jax.vmap(sparse_product, (1, None), 1))
    for used in 0, 2, 128, 129, ROWS:
        x = vectors(used)
        close(product(x, MATRIX), x @ MATRIX)
    x = vectors(2)
    x[0, 0, 7] = np.nan
    close(product(x, MATRIX), x @ MATRIX)


def test_mapped_axes_join_the_one_choice():
    jaxpr = jax.make_jaxpr(jax.vmap(sparse_product, (0, None)))(vectors(2), MATRIX)
    assert [x.primitive.name for x in jaxpr.eqns] == [SPARSE_PRODUCT]


def test_derivatives_and_mapped_matrices():
    x = vectors(2)
    matrices = np.stack([MATRIX, -2 * MATRIX])

    def gradients(product):
        def total(x, matrices):
            mapped = jax.vmap(product)(x, matrices)
            return (mapped**2).sum() + (product(x, matrices[0]) ** 2).sum()

        return jax.jit(jax.grad(total, (0, 1)))(x, matrices)

    jax.tree.map(close, gradients(sparse_product), gradients(jax.numpy.matmul))


def test_it_is_padded_without_a_compile():
    def layer(x):
        return pz.nx.nmap(sparse_product)(x.untag("rows"), MATRIX).tag("columns")

    bucketed = pj.Bucketed(layer, sizes=(8,))
    bucketed(pz.nx.wrap(vectors(2, [5]), "seq", "rows"))
    x = vectors(2, [6])
    named = pz.nx.wrap(x, "seq", "rows")
    with compiles() as seen:
        found = bucketed(named)
    assert seen.count == 0
    close(found.unwrap("seq", "columns"), x @ MATRIX)

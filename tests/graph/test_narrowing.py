"""A joined graph answers as its two parts do, with less arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from penzai_jit._graph.ends import followed_by
from penzai_jit._graph.graph import Graph

RNG = np.random.default_rng(0)
X, W = (RNG.normal(size=x).astype(np.float32) for x in [(3, 5, 16), (7, 16)])
ROWS = np.arange(3)
LAST = np.array([4, 0, 2])
IDS = np.array([6, 1, 1])

HEADS = [
    lambda x, w: x @ w.T,
    lambda x, w: jnp.tanh(jnp.einsum("bse,ve->vbs", x, w) / 3).transpose(1, 2, 0),
    lambda x, w: (x.reshape(15, 16) @ w.T).reshape(3, 5, 7) + w[:, 0],
    lambda x, w: jax.vmap(lambda y: jnp.where(y[:, :1] > 0, y @ w.T, 1))(x),
    lambda x, w: jnp.einsum("bse,bve->bsv", x, x[:, :1] * w),
]
STEPS = [
    lambda y, i: y[-1:],
    lambda y, i: y[..., 1:3],
    lambda y, i: y[::2],
    lambda y, i: y[..., None][i],
    lambda y, i: y[..., -i, None],
    lambda y, i: y[jnp.array([i, 0])],
    lambda y, i: y[..., jnp.array([[0, i], [-1, 1]])].sum(-1),
    lambda y, i: y.at[..., jnp.array([i, 0])].get(mode="fill", fill_value=9.0),
    lambda y, i: jax.vmap(lambda row, k: row[..., k, None])(
        y[..., None, :], jnp.arange(len(y)) + i
    ),
    lambda y, i: jnp.take_along_axis(y, y.argmax(-1, keepdims=True), -1),
    lambda y, i: jax.lax.dynamic_slice_in_dim(y, i, 1),
    lambda y, i: jax.nn.log_softmax(y),
    lambda y, i: y.T,
    lambda y, i: y.mean(0, keepdims=True) - y,
    lambda y, i: jnp.cumsum(y, -1),
    lambda y, i: y.reshape(-1, y.shape[-1]),
]


def joined(head, measure, *extra):
    first = Graph.traced(lambda *xs: [head(*xs)], [X, W])
    then = Graph.traced(lambda *xs: [measure(*xs)], [head(X, W), *extra])
    graph = followed_by(first, then, [0, *[None] * len(extra)], ())
    return lambda x, w: graph.evaluate(x, w, *extra)[0]


@given(
    st.sampled_from(HEADS),
    st.lists(st.sampled_from(STEPS), min_size=1, max_size=4),
    st.integers(-9, 9),
)
def test_any_indexing_gives_the_same_values(head, steps, index):
    def measure(y, i):
        for step in steps:
            y = step(y, i) if y.size else y
        return y

    index = jnp.int32(index)
    expected = jax.jit(lambda x, w: measure(head(x, w), index))(X, W)
    found = jax.jit(joined(head, measure, index))(X, W)
    assert jax.typeof(found) == jax.typeof(expected)
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4)


def products(function):
    """How many entries its matrix products make."""
    eqns = jax.make_jaxpr(function)(X, W).eqns
    return sum(x.outvars[0].aval.size for x in eqns if "dot" in x.primitive.name)


@pytest.mark.parametrize("head", [HEADS[0], HEADS[1], HEADS[3], HEADS[4]])
@pytest.mark.parametrize(
    ("measure", "entries"),
    [
        (lambda y: y[:, -1, 3], 3),
        (lambda y: (lambda z: z[:, 1] - z[:, 5])(y[:, -1]), 6),
        (lambda y: y[ROWS, LAST, IDS], 3),
        (lambda y: y[ROWS, LAST][ROWS, IDS], 3),
        (lambda y: jax.vmap(lambda z, i: z[i])(y, LAST)[:, 2], 3),
        (lambda y: jax.nn.log_softmax(y)[0, -1, 3], 7 + 1),
        (lambda y: y[:, np.tile(LAST, 20)], 3 * 5 * 7),
        (lambda y: y, 3 * 5 * 7),
    ],
)
def test_only_what_is_read_is_computed(head, measure, entries):
    def plain(x, w):
        return measure(head(x, w))

    ours = joined(head, measure)
    assert products(ours) == entries

    def outcome(f):
        return jax.jit(jax.value_and_grad(lambda *x: jnp.sin(f(*x)).sum(), (0, 1)))(
            X, W
        )

    for a, b in zip(*map(jax.tree.leaves, map(outcome, (ours, plain))), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-3, rtol=1e-4)


def test_a_nan_that_is_not_read_stays_out_of_the_gradient():
    """The one way in which a joined graph differs from its two parts."""

    def measure(y):
        return y[0, -1, 3]

    spoilt = jnp.asarray(W).at[5, 0].set(np.nan)
    plain = jax.grad(lambda x, w: measure(HEADS[0](x, w)))
    assert np.isnan(plain(X, spoilt)).any()
    ours = jax.grad(joined(HEADS[0], measure))
    np.testing.assert_allclose(ours(X, spoilt), plain(X, W))

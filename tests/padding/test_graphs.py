"""A padded graph gives the graph's own outputs, whatever its padding holds."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

from penzai_jit._graph.dimensions.joining import dimensions_of
from penzai_jit._graph.graph import Graph
from penzai_jit._padding.graphs.rewrite import PaddedGraph, Widening


def solved_by_row(x):
    matrices = x[:, None] * x[..., None] + np.diag(np.float32([1, 2, 4]))
    factors = jnp.linalg.cholesky(matrices)
    solved = lax.linalg.triangular_solve(factors, x[:, None], lower=True)
    return solved[:, 0] * jnp.linalg.svd(matrices, compute_uv=False)


# Each takes and gives a matrix with 3 columns, whose rows are the padded dimension.
STEPS = {
    "mean": lambda x: x - x.mean(0),
    "extremes": lambda x: x + x.max(0) * x.min(0) + x.argmax(0) - x.argmin(0),
    "product": lambda x: x * jnp.tanh(x).prod(0),
    "logic": lambda x: x + (x > -1).all(0) + 2 * (x > 1.5).any(0),
    "integers": lambda x: x + (x * 9).astype(int).min(0) + (x * 9).astype(int).max(0),
    "cumulative": lambda x: lax.cumsum(x, 0) + lax.cummax(x, 0, reverse=True),
    "logsumexp": lambda x: lax.cumlogsumexp(x, 0, reverse=True),
    "attention": lambda x: jax.nn.softmax(x @ x.T) @ x,
    "triangle": lambda x: jnp.tril(jnp.ones((len(x), len(x)))) @ x,
    "constant": lambda x: x * np.linspace(1, 2, len(x), dtype=np.float32)[:, None],
    "index": lambda x: x + jnp.arange(len(x))[:, None],
    "reverse": lambda x: x[::-1, ::-1],
    "ends": lambda x: x * x[-1] + x[0, ::-1] + x[-2:, 1:2].sum(),
    "shift": lambda x: jnp.concatenate([x[:1] * 0, x[:-1]]),
    "grow": lambda x: jnp.concatenate([x, jnp.ones((2, 3)), x[1:]]),
    "shrink": lambda x: jnp.diff(x, axis=0) if len(x) > 3 else x,
    "split": lambda x: jnp.concatenate(jnp.split(x, [1])[::-1]),
    "columns": lambda x: jnp.stack(jnp.unstack(x, axis=1)[::-1], 1),
    "pad": lambda x: lax.pad(x, 0.5, [(2, -1, 0), (1, -1, 0)]),
    "write": lambda x: x.at[-1].add(10.0).at[1, 2].set(3.0).at[len(x)].set(9.0),
    "take": lambda x: jnp.take(x, jnp.arange(len(x)) + 1, 0, mode="clip"),
    "fill": lambda x: x.at[jnp.arange(len(x)) + 1].get(mode="fill", fill_value=7),
    "along": lambda x: jnp.take_along_axis(x, x.argmax(1)[:, None], 1) + x,
    "window": lambda x: x + lax.dynamic_slice(x, (jnp.int32(99), 0), (2, 3)).sum(0),
    "update": lambda x: lax.dynamic_update_slice(x, x[:1] + 1, (jnp.int32(99), 0)),
    "reshape": lambda x: x.reshape(len(x), 1, 3).transpose(1, 2, 0)[0].T,
    "sorted rows": lambda x: jnp.sort(x, 1) + lax.top_k(x, 1)[0],
    "layers": lambda x: lax.scan(lambda y, w: (y * w + y.mean(0), y), x, x[0])[1][-1],
    "checkpoint": jax.checkpoint(lambda x: jnp.sin(x) * x.sum(0)),
    "histogram": lambda x: x + jnp.zeros(3).at[x.argmax(1)].add(x[:, 0]),
    "matrices": lambda x: x + solved_by_row(x),
    "sum of rows": lambda x: x + jnp.ones((3, 3)).at[x.argmin(1)].add(x)[1],
}
UNPADDED = {
    "sort": lambda x: jnp.sort(x, 0),
    "flatten": lambda x: jnp.cumsum(x).reshape(-1, 3),
    "recurrence": lambda x: lax.scan(lambda c, y: (c * y + 1,) * 2, x[0], x)[1],
    "marks": lambda x: x + jnp.zeros(3).at[x.argmax(1)].set(1),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.flip, jnp.sin, x),
    "empty": lambda x: jnp.pad(x[len(x) :], [(len(x), 0), (0, 0)]) + x,
    "fft": lambda x: jnp.fft.fft(x, axis=0).real,
}
ALL = STEPS | UNPADDED


def padded_call(function, x, excess, junk=None):
    closed = jax.make_jaxpr(lambda x: [function(x)])(x)
    graph = Graph.of(closed)
    groups = dimensions_of(graph).of_axes(graph.invars[-1:], [(0,)])
    form = PaddedGraph(graph, groups, Widening(excess, keeps_rules=False))

    def run(x):
        inputs = []
        for y, axes in zip([*closed.consts, x], form.input_axes, strict=True):
            widths = [(0, excess * (i in axes)) for i in range(y.ndim)]
            fill = {"mode": "edge"} if junk is None else {"constant_values": junk}
            inputs.append(jnp.pad(y, widths, **fill))
        (y,) = form.graph.evaluate(np.int32(excess), *inputs)
        (axes,) = form.output_axes
        return y[tuple(slice(n - excess * (i in axes)) for i, n in enumerate(y.shape))]

    return run, form.obstacles


def matrix(length):
    return np.random.default_rng(length).normal(size=(length, 3)).astype(np.float32)


@pytest.mark.parametrize("name", ALL)
def test_values_and_gradients(name):
    x = matrix(5)
    function = ALL[name]
    run, obstacles = padded_call(function, x, 4, junk=np.nan)
    edged, _ = padded_call(function, x, 4)

    def slope(function):
        return jax.grad(lambda x: jnp.sin(function(x)).sum())

    pairs = jax.jit(
        lambda x: [(run(x), function(x)), (slope(edged)(x), slope(function)(x))]
    )
    for ours, plain in pairs(x):
        np.testing.assert_allclose(ours, plain, rtol=1e-4, atol=1e-5, equal_nan=False)
    assert bool(obstacles) == (name in UNPADDED) or name == "empty"


@given(
    st.lists(st.sampled_from(sorted(ALL)), min_size=1, max_size=3),
    st.integers(3, 6),
    st.integers(0, 3),
)
def test_steps_in_a_row(names, length, excess):
    def function(x):
        return functools.reduce(lambda y, name: jnp.sin(ALL[name](y)), names, x)

    x = matrix(length)
    run, _ = padded_call(function, x, excess, junk=np.nan)
    ours, plain = jax.jit(lambda x: (run(x), function(x)))(x)
    np.testing.assert_allclose(ours, plain, rtol=1e-3, atol=1e-4, equal_nan=False)


def test_extremes_of_a_float_without_infinities():
    def function(x):
        narrow = x.astype(jnp.float8_e4m3fn)
        return x + narrow.max(0).astype(x.dtype) * narrow.min(0).astype(x.dtype)

    run, _ = padded_call(function, matrix(5), 4)
    np.testing.assert_array_equal(run(matrix(5)), function(jnp.asarray(matrix(5))))

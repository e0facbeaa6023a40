"""Random small programs on each adapter, under value, gradient and batching."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from jax import lax

import penzai_jit as pj

from ..adapters import available_adapters
from .helpers import assert_close


@jax.custom_jvp
def steeper(x):
    return x


steeper.defjvp(lambda primals, tangents: (steeper(*primals), tangents[0] * 2))


@jax.custom_vjp
def flipped(x, y):
    return x + y


flipped.defvjp(lambda x, y: (x + y, None), lambda _, g: (-g, g))

# Each takes two matrices of 3 by 3, and gives one.
STEPS = {
    "product": lambda a, b: jnp.matmul(a, b.T, precision="highest") / 3,
    "arithmetic": lambda a, b: a * b - a / (2 + b**2),
    "softmax": lambda a, b: jax.nn.softmax(a) + jax.nn.gelu(b),
    "norm": lambda a, b: jax.nn.standardize(a, epsilon=1.0) * b.mean(0),
    "gather": lambda a, b: a[jnp.array([2, 0, 2])] + b[:, ::-1].cumsum(1),
    "scatter": lambda a, b: a.at[jnp.array([1, 1])].add(b[:2]),
    "pad": lambda a, b: jnp.pad(a, 1)[:3, 2:] + jnp.concatenate([b, a])[1:4],
    "solve": lambda a, b: jnp.linalg.solve(jnp.tanh(a) + 5 * jnp.eye(3), b),
    "fft": lambda a, b: jnp.fft.ifft(jnp.fft.fft(a) * b).real,
    "convolve": lambda a, b: (
        jax.scipy.signal.convolve(a, b, "same", precision="highest") / 9
    ),
    "cond": lambda a, b: lax.cond(a[0, 1] > 0.123, jnp.sin, jnp.cos, b) + a,
    "scan": lambda a, b: lax.scan(lambda c, x: (jnp.tanh(c + x),) * 2, a[0], b)[1],
    "checkpoint": jax.checkpoint(lambda a, b: jnp.sin(a) * b),
    "stop_gradient": lambda a, b: a * lax.stop_gradient(b),
    "custom_jvp": lambda a, b: steeper(a) * b,
    "custom_vjp": flipped,
    "hook": lambda a, b: pj.FromNumpy(lambda _: None)(a) + b,
}
INDEX = st.integers(0, 9)
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), INDEX, INDEX), min_size=1, max_size=4
)


def run(program, x, w):
    values = [x, w]
    for name, i, j in program:
        values.append(
            STEPS[name](values[-1 - i % len(values)], values[j % len(values)])
        )
    return sum(jnp.sin(value).sum() for value in values[2:])


def transformations(lib):
    both = functools.partial(lib.grad, argnums=(0, 1))
    return {
        "value": lambda f: lambda xs, w: f(xs[0], w),
        "gradient": lambda f: lambda xs, w: both(f)(xs[0], w),
        "batch": lambda f: lib.vmap(f, (0, None)),
        "gradients of a batch": lambda f: lib.vmap(both(f), (0, None)),
        "a batch's gradient": lambda f: both(
            lambda *x: lib.vmap(f, (0, None))(*x).sum()
        ),
    }


def inputs(seed):
    values = np.random.default_rng(seed).normal(size=(3, 3, 3)).astype(np.float32)
    return jnp.asarray(values[:2]), jnp.asarray(values[2])


@pytest.mark.costly
@pytest.mark.filterwarnings("ignore:.*traces in a row")
@pytest.mark.parametrize("name", transformations(jax))
@settings(max_examples=settings().max_examples // 2)
@given(program=PROGRAMS, seed=st.integers(0, 99))
def test_against_jax(name, program, seed):
    function, transform = functools.partial(run, program), transformations(jax)[name]
    args = inputs(seed)
    expected = jax.jit(transform(function))(*args)
    for adapter in available_adapters():
        note(adapter.__name__)
        assert_close(adapter(transform(function))(*args), expected, scale=10)
        assert_close(transform(adapter(function))(*args), expected, scale=10)
        if adapter is pj.OnTorch:
            import torch

            ours = transformations(torch.func)[name](adapter(function))
            found = ours(*pj.convert(args, "torch"))
            assert_close(pj.convert(found, "jax"), expected, scale=10)

"""Derivative rules may close over fields, and over arrays that the call made."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles, ones


def with_vjp(slope):
    f = jax.custom_vjp(jnp.sin)
    f.defvjp(lambda x: (jnp.sin(x), x * slope()), lambda x, g: (g * slope() * x,))
    return f


def with_jvp(slope):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(lambda xs, ts: (f(*xs), ts[0] * slope() * f(*xs)))
    return f


def with_gradient(slope):
    return jax.custom_gradient(lambda x: (jnp.sin(x), lambda g: g * slope()))


def with_partial(slope):
    def backward(scale, _, g):
        return g[0] * scale, None

    f = jax.custom_vjp(lambda x, n: (x * n, n + 1))
    f.defvjp(lambda x, n: (f(x, n), None), functools.partial(backward, slope()))
    return lambda x: f(x, jnp.int32(2))[0]


def with_equinox(slope):
    f = eqx.filter_custom_vjp(jnp.sin)
    f.def_fwd(lambda _, x: (jnp.sin(x), None))
    f.def_bwd(lambda _, g, *__: g * slope())
    return f


PLACES = {
    "plain": lambda f, x: f(x),
    "jit": lambda f, x: jax.jit(lambda x: f(x) * 2)(x),
    "scan": lambda f, x: jax.lax.scan(lambda c, _: (f(c), None), x, length=2)[0],
    "cond": lambda f, x: jax.lax.cond(x[0] > 0, lambda x: f(x), jnp.cos, x),
    "checkpoint": lambda f, x: jax.checkpoint(lambda x: f(x))(x),
    "vmap": lambda f, x: jax.vmap(f)(x[None])[0],
}


class Block(eqx.Module):
    slope: jax.Array
    make: object
    place: object
    is_made: bool

    def __call__(self, x):
        made = jnp.cos(self.slope) + jax.lax.stop_gradient(x)
        rule = self.make((lambda: made) if self.is_made else lambda: self.slope)
        return self.place(rule, x) + x


def model_of(*options, scale=1):
    blocks = [Block(jnp.arange(4.0) * i * scale, *options) for i in (1, 2, 3)]
    return eqx.nn.Sequential(list(map(eqx.nn.Lambda, blocks)))


def gradient(f):
    return jax.grad(lambda x: f(x).sum())(ones())


@pytest.mark.costly
@pytest.mark.parametrize("is_made", [False, True])
@pytest.mark.parametrize(
    "make", [with_vjp, with_jvp, with_gradient, with_partial, with_equinox]
)
@pytest.mark.parametrize("regions", [Block, None])
def test_kinds_of_rule(make, is_made, regions):
    model = model_of(make, PLACES["plain"], is_made)
    jitted = pj.Jitted(model, regions=regions)
    assert_same(jitted(ones()), model(ones()))
    assert_same(gradient(jitted), gradient(model), 1e-4)
    assert_same(jax.jit(lambda: gradient(jitted))(), gradient(model), 1e-4)

    other = model_of(make, PLACES["plain"], is_made, scale=2)
    with compiles() as seen, pj.config(on_retrace="raise"):
        ours = gradient(pj.Jitted(other, regions=regions))
    assert seen.count == 0
    assert_same(ours, gradient(other), 1e-4)


@pytest.mark.costly
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("make", [with_vjp, with_jvp])
def test_inside_control_flow(make, place):
    model = model_of(make, PLACES[place], True)
    assert_same(gradient(pj.Jitted(model, regions=Block)), gradient(model), 1e-4)


def test_second_derivatives_and_batches():
    model = model_of(with_jvp, PLACES["plain"], False)
    for transform in (
        lambda f: jax.hessian(lambda x: f(x).sum())(ones()),
        lambda f: jax.vmap(jax.jacfwd(f))(jnp.eye(4)),
    ):
        assert_same(transform(pj.Jitted(model, regions=Block)), transform(model), 1e-4)


def test_a_block_is_given_a_rule_by_its_parent():
    class Apply(eqx.Module):
        def __call__(self, f, x):
            return f(x)

    class Parent(eqx.Module):
        blocks: list
        slope: jax.Array

        def __call__(self, x):
            f = with_vjp(lambda: self.slope)
            return self.blocks[1](f, self.blocks[0](f, x))

    model = Parent([Apply(), Apply()], jnp.arange(4.0))
    assert_same(gradient(pj.Jitted(model)), gradient(model))


def test_a_rule_closes_over_an_outer_tracer():
    def run(wrap, slope):
        return gradient(wrap(with_vjp(lambda: slope)))

    with pytest.raises(TypeError, match="Pass that array to the function"):
        jax.vmap(functools.partial(run, pj.Jitted))(jnp.eye(4))


@pytest.mark.parametrize("count", [1, 2])
def test_a_rule_that_would_see_a_loops_last_value_cannot_be_differentiated(count):
    class Looping(eqx.Module):
        def __call__(self, x):
            for slope in (2.0, 3.0):
                x = with_jvp(lambda: slope)(x)  # noqa: B023
            return x

    def fixed(x):
        def rule_for(slope):
            return with_jvp(lambda: slope)

        for slope in (2.0, 3.0):
            x = rule_for(slope)(x)
        return x

    model = pz.nn.Sequential([Looping() for _ in range(count)])
    assert_same(pj.Jitted(model)(ones()), model(ones()))
    with pytest.raises(TypeError, match="closure variable slope"):
        gradient(pj.Jitted(model))
    assert_same(gradient(pj.Jitted(fixed)), gradient(Looping()))

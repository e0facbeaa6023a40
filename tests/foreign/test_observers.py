"""Hooks that only look: `FromNumpy` of a function that returns None."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, ones, tokens, transformer

WAYS = {
    "eager": lambda layer: layer,
    "Jitted": pj.Jitted,
    "jit": lambda layer: jax.jit(lambda *args, **kwargs: layer(*args, **kwargs)),
    "fused": functools.partial(pj.Jitted, regions=None),
    "OnNumpy": pj.OnNumpy,
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def named_hook(seen, name):
    return pj.FromNumpy(lambda x: seen.append(name))


def fired(seen, function, *args):
    seen.clear()
    jax.block_until_ready(function(*args))
    jax.effects_barrier()
    return seen.copy()


@pytest.mark.costly
@pytest.mark.parametrize("name", list(WAYS)[1:])
def test_hooks_after_the_projections_fire_in_eagers_order(name):
    seen = []
    linears = pz.select(transformer(2)).at_instances_of(pz.nn.Linear)

    def hooked(linear):
        return pz.nn.Sequential([linear, named_hook(seen, linear.weights.label)])

    model = linears.apply(hooked)
    expected = fired(seen, model, tokens())
    assert len(expected) == linears.count()
    assert fired(seen, WAYS[name](model), tokens()) == expected


def test_the_order_holds_across_calls_branches_and_loops(way):
    seen = []
    a, b, c, d, e, f, g = (named_hook(seen, name) for name in "abcdefg")

    def body(x):
        a(jnp.sort(jnp.outer(x, x) @ jnp.outer(x, x)))
        jax.jit(lambda x: b(x))(x)
        lax.scan(lambda *_: (None, (c(x * 2), d(x))), None, length=2)
        lax.cond(x[0] > 0, lambda: e(x), lambda: a(x))
        lax.while_loop(lambda i: f(i) < 2, lambda i: g(i + 1), jnp.int32(0))
        pj.OnNumpy(b)(x)
        return jax.checkpoint(lambda x: a(x))(x)

    with jax.disable_jit():
        expected = fired(seen, body, ones())
    assert "".join(expected) == "abcdcdefgfgfba"
    assert fired(seen, way(body), ones()) == expected


@pytest.mark.parametrize("name", list(WAYS)[1:])
def test_the_order_holds_in_a_jit_that_closes_over_an_array(name):
    seen, table = [], jnp.arange(4.0)
    a, b, c = (named_hook(seen, name) for name in "abc")
    inner = jax.jit(lambda x: a(jnp.sort(x * table)) + b(x) + c(x + 1))
    layer = WAYS[name](lambda x: inner(x) + inner(x * 2))
    assert "".join(fired(seen, layer, ones())) == "abcabc"
    assert layer(ones()).tolist() == [8, 11, 14, 17]


def test_a_batched_loop_with_a_hook_in_its_test(way):
    hook = named_hook([], "test")
    count = jax.vmap(
        lambda x: lax.while_loop(lambda c: hook(c) < 3, lambda c: c + 1, x)
    )
    assert way(count)(jnp.arange(2.0)).tolist() == [3, 3]


@pytest.mark.parametrize("outside", [False, True])
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad, jax.jacfwd])
def test_a_hook_whose_input_is_the_same_fires_on_each_step(way, transform, outside):
    seen = []
    hook = pj.FromNumpy(seen.append)

    def power(x):
        def step(total, _):
            return total * hook(x) * hook(jnp.ones(())), None

        return lax.scan(step, jnp.ones(()), length=3)[0]

    function = transform(way(power)) if outside else way(transform(power))
    assert sorted(fired(seen, function, jnp.float32(2))) == [1, 1, 1, 2, 2, 2]


TRANSFORMS = {
    "grad": jax.grad,
    "jacfwd": jax.jacfwd,
    "hessian": jax.hessian,
    "per example": lambda f: lambda x: jax.vmap(jax.grad(f))(x[None]),
    "of a batch": lambda f: jax.grad(lambda x: jax.vmap(f)(x[None]).sum()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_derivatives_pass_through_and_it_fires_once(way, name):
    seen = []
    hook, x = pj.FromNumpy(seen.append), jnp.arange(3.0)
    ours = TRANSFORMS[name](way(lambda x: (hook(jnp.sin(x)) ** 3).sum()))
    assert_same(ours(x), TRANSFORMS[name](lambda x: (jnp.sin(x) ** 3).sum())(x), 1e-5)
    (value,) = fired(seen, ours, x)
    np.testing.assert_allclose(value, np.sin(x), 1e-6)


def test_derivatives_of_trees_and_of_arguments_that_lack_the_batch(way):
    hook = pj.FromNumpy(lambda first, second: None, axes=["x"])
    other = pz.nx.ones({"b": 3, "x": 2})

    def loss(x, y):
        first = {"p": pz.nx.wrap(x, "x"), "q": pz.nx.wrap(x * 2, "x")}
        result = hook(first, other * y)
        return (result["p"] * result["q"]).data_array.sum()

    def total(x):
        return jax.vmap(way(loss), (None, 0))(x, jnp.ones(5)).sum()

    x = jnp.array([1.0, 2.0])
    assert_same(jax.grad(total)(x), 15 * 4 * x)


@pytest.mark.parametrize("name", ["eager", "Jitted", "OnNumpy"])
def test_a_hook_that_turns_out_to_return_a_value_has_no_derivative(name):
    way = WAYS[name]
    clip = pj.FromNumpy(lambda x: x * 0 if x.max() > 5 else None)
    gradient = jax.grad(way(lambda x: clip(x).sum()))
    assert_same(gradient(ones()), ones())
    with pytest.raises(NotImplementedError, match="has no `vjp`"):
        gradient(ones() * 9)


def keep(store, x):
    store["x"] = x


@pytest.mark.parametrize("kind", ["FromNumpy", "debug", "io"])
def test_a_dict_that_is_replaced_by_an_equal_one_is_the_one_written(kind):
    def layer(store):
        hook = functools.partial(keep, store)
        if kind == "FromNumpy":
            return pj.FromNumpy(hook)
        if kind == "debug":
            return lambda x: jax.debug.callback(hook, x)
        return lambda x: jax.experimental.io_callback(hook, None, x)

    for value in range(3):
        store = {}
        pj.Jitted(layer(store))(ones() * value)
        jax.effects_barrier()
        assert store.pop("x").tolist() == [value] * 4


def test_a_function_of_the_users_gets_its_options(way):
    layer = way(pj.FromNumpy(lambda x, **options: x * options.get("scale", 1)))
    assert_same(layer(ones(), scale=3, token_positions=tokens()), ones() * 3)
    assert_same(way(pj.FromNumpy(np.sin))(ones(), scale=3), jnp.sin(ones()), 1e-6)

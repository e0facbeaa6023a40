"""The chunked delta rule and its derivatives, against one token at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._graph.delta_rule.chunks import Tokens
from penzai_jit._graph.delta_rule.primitive import delta_rule

from ..helpers import compiles


def token_by_token(state, tokens):
    def step(state, token):
        state = jnp.exp(token.decay) * state
        write = token.strength * (token.value - token.key @ state)
        state = state + jnp.outer(token.key, write)
        return state, token.query @ state

    return jax.lax.scan(step, state, tokens)


def inputs(length, **changes):
    random = np.random.default_rng(length)
    key = random.normal(size=(length, 4))
    tokens = Tokens(
        query=random.normal(size=(length, 4)),
        key=key / np.linalg.norm(key, axis=1, keepdims=True),
        value=random.normal(size=(length, 3)),
        decay=-0.1 * random.random(length),
        strength=random.random(length),
    )
    state = random.normal(size=(4, 3))
    return jax.tree.map(np.float32, (state, tokens._replace(**changes)))


def assert_close(found, expected, tolerance=1e-4):
    def close(a, b):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)

    jax.tree.map(close, found, expected)


def loss_of(rule):
    def loss(state, tokens):
        state, outputs = rule(state, tokens)
        return jnp.sin(state).sum() + jnp.sin(outputs).sum()

    return loss


def gradient_of(rule):
    return jax.grad(loss_of(rule), argnums=(0, 1))


@pytest.mark.costly("100")
@pytest.mark.parametrize("length", [0, 1, 2, 7, 32, 33, 64, 100])
def test_any_length(length):
    assert_close(delta_rule(*inputs(length)), token_by_token(*inputs(length)))


HARD = {
    "one key again and again": {
        "key": np.full((100, 4), 0.5),
        "decay": np.zeros(100),
        "strength": np.ones(100),
    },
    "strong decays": {"decay": np.full(100, -300.0)},
    "weak decays after strong ones": {"decay": np.resize([-1e7, *[-0.01] * 9], 100)},
    "nothing kept": {"decay": np.resize([-0.1, -np.inf, -0.1], 100)},
}


@pytest.mark.parametrize("name", HARD)
def test_hard_inputs(name):
    arguments = inputs(100, **HARD[name])
    assert_close(delta_rule(*arguments), token_by_token(*arguments))


@pytest.mark.full  # The test of padding, below, stands for it.
@pytest.mark.parametrize("name", [*HARD, "usual"])
def test_gradients(name):
    arguments = inputs(100, **HARD.get(name, {}))
    found = gradient_of(delta_rule)(*arguments)
    assert_close(found, gradient_of(token_by_token)(*arguments))


def _transposed_pullback(rule, state, tokens):
    results, pullback = jax.vjp(rule, state, tokens)
    return jax.linear_transpose(pullback, results)((state, tokens))


TRANSFORMS = {
    "jvp": lambda rule, *x: jax.jvp(rule, x, x),
    "forward over reverse": lambda rule, *x: jax.jvp(gradient_of(rule), x, x),
    "reverse over reverse": lambda rule, *x: jax.vjp(gradient_of(rule), *x)[1](x),
    "transposed pullback": _transposed_pullback,
    "vmap": lambda rule, state, tokens: jax.vmap(gradient_of(rule), (2, None))(
        jnp.stack([state, -state], axis=2), tokens
    ),
}


@pytest.mark.full  # The test of padding, below, stands for it.
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(name):
    found = TRANSFORMS[name](delta_rule, *inputs(40))
    assert_close(found, TRANSFORMS[name](token_by_token, *inputs(40)), 1e-3)


def on_named_arrays(function):
    def call(state, tokens):
        arrays = Tokens(*(x.unwrap(*x.named_shape) for x in tokens))
        return function(state, arrays)

    return call


def along_seq(length):
    state, tokens = inputs(length)
    names = "seq", "last"
    return state, Tokens(*(pz.nx.wrap(x, *names[: x.ndim]) for x in tokens))


def results_and_gradients(rule):
    return lambda *x: (rule(*x), gradient_of(rule)(*x))


@pytest.mark.costly("OnNumpy")
@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy])
def test_padding_widens_the_rule_and_its_gradient(wrap):
    function = on_named_arrays(results_and_gradients(delta_rule))
    bucketed = pj.Bucketed(wrap(function), sizes=(48,))
    for length, is_first in [(35, True), (41, False), (9, False)]:
        arguments = along_seq(length)
        with compiles() as seen:
            found = bucketed(*arguments)
        assert is_first or not seen.count
        assert_close(found, results_and_gradients(token_by_token)(*inputs(length)))


@pytest.mark.full  # The test above stands for it.
def test_a_gradient_takes_linear_memory():
    def memory(length):
        compiled = jax.jit(gradient_of(delta_rule)).lower(*inputs(length)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(4096) < 4.1 * memory(1024)

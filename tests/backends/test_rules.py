"""Every rule against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st
from jax import lax

import penzai_jit as pj
from penzai_jit._backends import rules, table  # noqa: F401
from penzai_jit._graph.graph import Graph
from penzai_jit._graph.rule_checks import NOTIFY

from ..adapters import available_adapters
from .cases import CASES, Draw
from .helpers import assert_close


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=settings().max_examples // 4)
@given(seed=st.integers(0, 2**32))
def test_rule(name, seed):
    pj.clear_cache()
    with jax.enable_x64(True):
        function, *args = CASES[name](Draw(seed))
        expected = jax.jit(function)(*args)  # The slow part, so the backends share it.
        for adapter in available_adapters():
            note(adapter.__name__)
            assert_close(adapter(function)(*args), expected)


def traps():
    ones = np.ones(1000, jnp.bfloat16)
    ints = np.array([7, -7, 0, -(2**31)], np.int32)
    floats = np.array([1e20, -1e20, np.nan, -2.7], np.float32)
    return {
        "relu at zero": (jax.grad(jax.nn.relu), np.float32(0)),
        "bfloat16 sum": (lambda x: (x.sum(), lax.reduce_sum(x, [0]), x @ x), ones),
        "by zero": (lambda x: (lax.div(x, x * 0), x % (x * 0), x // -1), ints),
        "out of range": (lambda x: (x.astype(int), x.astype("uint8")), floats),
        "no axes": (lambda x: (x.sum(()), x.max(()), lax.reduce_sum(x, [])), ints),
        "repeats": (lambda i: jnp.zeros(3).at[i].add(1), np.array([0, 0, 9])),
        "long sum": (lambda x: x.sum(0), np.full((200_000, 2), 0.1, np.float32)),
    }


@pytest.mark.parametrize("name", traps())
def test_where_libraries_differ_from_jax(adapter, name):
    function, x = traps()[name]
    assert_close(adapter(function)(x), function(jnp.asarray(x)))


@pytest.mark.slow
@pytest.mark.full
def test_distributions_draw_what_jax_draws():
    def draw(key):
        r, x = jax.random, jnp.linspace(0.2, 3, 6)
        exact = r.uniform(r.key_data(key), (7,)), r.bernoulli(key, 0.3, (9,))
        exact += r.randint(key, (9,), -5, 1000), r.permutation(key, 20)
        exact += r.categorical(key, x, shape=(9,)), r.choice(key, 9, (4,), False)
        exact += (
            r.poisson(key, jnp.append(x**4, jnp.array([0, -1, jnp.nan])), (5, 9)),
        )
        close = r.normal(key, (9,)), r.truncated_normal(key, -1, 2, (9,))
        close += r.gamma(key, x), r.beta(key, x, 2.0), r.exponential(key, (3,))
        return exact, close

    for key in jax.random.key(5), jax.random.key(6):
        expected = jax.jit(draw)(key)
        for adapter in available_adapters():
            exact, close = adapter(draw)(key)
            assert_close(exact, expected[0], scale=0)
            assert_close(close, expected[1])


def everyday(x, i):
    nn, special = jax.nn, jax.scipy.special
    unary = [nn.gelu, nn.softplus, nn.elu, nn.silu, nn.log_softmax, nn.standardize]
    unary += [
        jnp.std,
        jnp.median,
        jnp.nanmax,
        jnp.argsort,
        jnp.tril,
        jnp.diag,
        jnp.sinc,
    ]
    unary += [jnp.frexp, jnp.modf, jnp.signbit, jnp.cov, jnp.gradient, jnp.i0, jnp.diff]
    unary += [special.logsumexp, special.log_ndtr, special.ndtri, special.gamma]
    return [f(x) for f in unary] + [
        (jnp.roll(x, i[0]), jnp.take_along_axis(x, i[None], 1), nn.one_hot(i, 4)),
        (jnp.unique(i, size=3), jnp.bincount(i, length=5), jnp.nonzero(i, size=2)),
        (jnp.interp(x[0], jnp.sort(x[1]), x[2]), jnp.convolve(x[0], x[1])),
        (jnp.histogram(x, 3), jnp.quantile(x, 0.3, 0), jnp.pad(x, 2, "reflect")),
        (jnp.einsum("ii,ij,kj->k", x, x, x), jnp.kron(x, x), jnp.gcd(i, 6), i**2),
        (jnp.repeat(x, i, 0, total_repeat_length=5), jnp.partition(x, 1), x % 0.3),
        jax.image.resize(x, (3, 7), "cubic"),
        jax.ops.segment_max(x, i, 4),
        nn.dot_product_attention(*[x.reshape(4, 2, 2)] * 3, is_causal=True),
        lax.associative_scan(jnp.maximum, x),
    ]


@pytest.mark.slow
def test_everyday_functions_and_their_gradients():
    def total(x, i):
        leaves = jax.tree.leaves(everyday(x, i))
        return sum(y.sum() for y in leaves if y.dtype == x.dtype), leaves

    x = np.random.default_rng(0).uniform(0.1, 0.9, (4, 4)).astype(np.float32)
    function, i = jax.grad(total, has_aux=True), np.array([3, 0, 1, 1])
    expected = jax.jit(function)(x, i)
    for adapter in available_adapters():
        assert_close(adapter(function)(x, i), expected, scale=10)


# Property-tested in test_linalg.py.
LINALG = {name for name, topic in table.TOPICS.items() if topic.endswith("linalg")}
# Ours: the host call has tests of its own, and other rules are written with the second.
OWN = {"penzai_jit_call", "penzai_jit_host_call", "penzai_jit_native"}
OWN.add("penzai_jit_overflow_check")  # Tested in translate/test_integers.py.
OWN.add("penzai_jit_delta_rule")  # Tested in graph/test_delta_rule.py.
OWN.add("penzai_jit_sparse_product")  # Tested in graph/test_sparse_product.py.
OWN.add("penzai_jit_expert_product")  # Tested in graph/test_experts.py.
OWN.add("penzai_jit_following")  # Tested in lm/test_splice.py.
SOLVERS = {"linear_solve", "maybe_set", "vprim"}  # Tested in test_solvers.py.


def test_every_rule_has_a_case():
    used = set()
    with jax.enable_x64(True):
        for case in CASES.values():
            for seed in range(4):
                function, *args = case(Draw(seed))
                graph = Graph.of(jax.make_jaxpr(function)(*args))
                used |= graph.traits.primitives
    unused = set(table.RULES) - used - LINALG - OWN - SOLVERS
    unused.remove(NOTIFY)  # Its case is in test_derivative_rules.py.
    if jax.__version_info__ < (0, 12):  # It lacks the newer primitives.
        assert {name for name in unused if hasattr(lax, f"{name}_p")} == set()
    else:
        assert unused == {"closed_call"}  # Now called `eval_jaxpr`.

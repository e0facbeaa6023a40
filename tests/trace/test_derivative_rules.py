"""A rule runs after the trace, and must still see what it would see eagerly."""

import types

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..graph.test_closures import with_gradient, with_jvp, with_vjp
from ..helpers import assert_same, compiles

SLOPE = 1.0


class Sloped(eqx.Module):
    options: dict = eqx.field(static=True)
    make: object = eqx.field(static=True)

    def __call__(self, x):
        return self.make(lambda: self.options["slope"])(x)


@pytest.mark.parametrize("make", [with_vjp, with_jvp, with_gradient])
@pytest.mark.parametrize("changed", [0, 1, 2])
def test_equal_blocks_whose_rules_read_their_own_options(make, changed):
    models = [
        pz.nn.Sequential([Sloped({"slope": 1.0}, make) for _ in range(3)])
        for _ in range(2)
    ]
    wrappers = list(map(pj.Jitted, models))
    x = jnp.ones(())
    for wrapper in wrappers:
        wrapper(x)
    models[0].sublayers[changed].options["slope"] = 2.0
    for wrapper, model in zip(wrappers[::-1], models[::-1], strict=True):
        assert_same(jax.grad(wrapper)(x), jax.grad(model)(x))
    with pj.config(on_retrace="raise"):
        jax.grad(wrappers[0])(x)


def test_blocks_with_rules_share_their_programs():
    def count(depth):
        model = pz.nn.Sequential([Sloped({"slope": 2.0}, with_vjp)] * depth)
        with compiles() as seen:
            pj.Jitted(model)(x)
        return seen.count

    x = jnp.ones(())
    assert [count(3), count(5)] == [1, 0]


@jax.custom_vjp
def sloped(x):
    return x


sloped.defvjp(lambda x: (x, None), lambda _, g: (g * SLOPE,))


@pytest.mark.parametrize("is_warm", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [pj.Jitted, lambda f: pj.Jitted(pj.Jitted(f)), lambda f: jax.vmap(pj.Jitted(f))],
    ids=["plain", "nested", "vmap"],
)
def test_a_global_that_changes_before_the_pullback(wrap, is_warm, monkeypatch):
    jitted = wrap(pz.nn.Sequential([pz.nn.Elementwise(sloped)]))
    x = jnp.ones(1)
    gradient = jax.grad(lambda x: jitted(x).sum())
    if is_warm:
        gradient(x)
    _, pullback = jax.vjp(jitted, x)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SLOPE", 3.0)
        assert pullback(x)[0] == 3
    assert gradient(x) == 1
    assert pullback(x)[0] == 1


def test_so_it_does_under_an_outer_jit(monkeypatch):
    jitted = pj.Jitted(sloped)
    _, pullback = jax.vjp(jax.jit(lambda x: jitted(x)), 1.0)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "SLOPE", 3.0)
        assert pullback(1.0)[0] == 3
    assert jax.grad(jax.jit(lambda x: jitted(x)))(1.0) == 1


def test_an_adapter_runs_a_jit_that_holds_a_wrapper_with_rules():
    outer = jax.jit(pj.Jitted(sloped))
    x = jnp.ones(2)
    assert "penzai_jit_notify" in str(jax.make_jaxpr(outer)(x))
    assert_same(pj.OnNumpy(outer)(x), x)


UNRELATED = 0


class Unrelated:
    pass


jax.tree_util.register_pytree_node(
    Unrelated, lambda _: ((), UNRELATED), lambda *_: Unrelated()
)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: jax.jit(pj.Jitted(f))])
def test_a_rule_does_not_lead_to_the_rest_of_the_program(wrap, monkeypatch):
    inner = wrap(sloped)
    x = jnp.ones(2)
    inner(x)
    outer = pj.Jitted(inner)
    outer(x)
    monkeypatch.setitem(globals(), "UNRELATED", 1)
    with pj.config(on_retrace="raise"):
        assert_same(outer(x), x)


def for_loop(make, x):
    for slope in (2.0, 3.0):
        x = make(lambda: slope)(x)  # noqa: B023
    return x


def while_loop(make, x):
    slopes = [2.0, 3.0]
    while slopes:
        slope = slopes.pop()
        x = make(lambda: slope)(x)  # noqa: B023
    return x


def keyword(make, x, *, slope=2.0):
    x = make(lambda: slope)(x)
    slope = 3.0
    return x


def attribute(make, x):
    box = types.SimpleNamespace(slope=2.0)
    x = make(lambda: box.slope)(x)
    box.slope = 3.0
    return x


def nested(make, x):
    slope = 2.0

    def move_on():
        nonlocal slope
        slope = 3.0

    return (make(lambda: slope)(x), move_on())[0]


class Runs(eqx.Module):
    run: object
    make: object

    def __call__(self, x):
        return self.run(self.make, x)


@pytest.mark.parametrize("make", [with_jvp, with_vjp])
@pytest.mark.parametrize("run", [for_loop, while_loop, keyword, attribute, nested])
@pytest.mark.parametrize("count", [1, 3])
def test_a_rule_that_would_see_a_later_value_is_an_error(run, make, count):
    model = pz.nn.Sequential([Runs(run, make)] * count)
    jitted = pj.Jitted(model)
    x = jnp.ones(())
    assert_same(jitted(x), model(x))
    with pytest.raises(TypeError, match=r"(slope|box).* -> .*\n.*function of its own"):
        jax.grad(jitted)(x)


def test_the_fix_and_variables_that_are_assigned_before_the_rule_runs():
    def fixed(make, x):
        def rule_for(slope):
            return make(lambda: slope)

        for slope in (2.0, 3.0):
            x = rule_for(slope)(x)
        scale = 1.0
        scale = scale * 2
        return make(lambda: scale)(x)

    model = Runs(fixed, with_jvp)
    assert_same(jax.grad(pj.Jitted(model))(1.0), jax.grad(model)(1.0))


def test_a_backward_rule_sees_the_last_value_eagerly_too():
    def body(x):
        for slope in (2.0, 3.0):
            f = jax.custom_vjp(lambda x: x)
            f.defvjp(lambda x: (x, None), lambda _, g: (g * slope,))  # noqa: B023
            x = f(x)
        return x

    assert jax.grad(pj.Jitted(body))(1.0) == jax.grad(body)(1.0) == 9


@pytest.mark.filterwarnings("ignore:.*traces in a row")
def test_a_parent_that_changes_what_a_blocks_rule_reads():
    options = {"slope": 2.0}

    def parent(blocks, x):
        options["slope"] = 2.0
        x = blocks[2](blocks[1](blocks[0](x)))
        options["slope"] = 3.0
        return x

    jitted = pj.Jitted(Runs(parent, [Sloped(options, with_jvp)] * 3))
    for _ in range(2):  # The second time, the blocks' trace is in the cache.
        with pytest.raises(TypeError, match="function of its own"):
            jax.grad(jitted)(jnp.ones(()))

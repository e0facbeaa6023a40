"""Under `grad` and `vmap`, blocks share programs and derivatives are eager's."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    compiles,
    ones,
    tokens,
    transformer,
)

BATCH = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
X = BATCH[0]


class Block(eqx.Module):
    weight: jax.Array
    edit: object = None

    def __call__(self, x):
        y = jnp.tanh(x * self.weight)
        return x + (y if self.edit is None else self.edit(y))


class Stack(eqx.Module):
    blocks: list

    def __call__(self, x):
        return functools.reduce(lambda x, block: block(x), self.blocks, x * 2).cumsum()


def stack(at=None, edit=jnp.sin, depth=5):
    weights = [jnp.asarray(np.full(4, 1 - i / 8, np.float32)) for i in range(depth)]
    return Stack([Block(w, edit if i == at else None) for i, w in enumerate(weights)])


def total(f):
    return lambda x: (f(x) ** 2).sum()


def loss(model, x):
    return total(model)(x)


def fresh(f):
    return lambda x: f(x)


def linearize(f):
    result, linear = jax.linearize(f, ones())
    return result, linear(BATCH[0]), jax.linear_transpose(linear, ones())(BATCH[1])


TRANSFORMS = {
    "grad": lambda f: jax.grad(total(f))(ones()),
    "value_and_grad": lambda f: jax.value_and_grad(total(f))(ones()),
    "vjp": lambda f: jax.vjp(f, ones())[1](BATCH[0]),
    "jvp": lambda f: jax.jvp(f, (ones(),), (BATCH[0],)),
    "linearize": linearize,
    "jacfwd": lambda f: jax.jacfwd(f)(ones()),
    "jacrev": lambda f: jax.jacrev(f)(ones()),
    "hessian": lambda f: jax.hessian(total(f))(ones()),
    "grad of grad": lambda f: jax.grad(total(jax.grad(total(f))))(ones()),
    "grad of jvp": lambda f: jax.grad(total(lambda x: jax.jvp(f, [x], [x])[1]))(X),
    "vmap": lambda f: jax.vmap(f)(BATCH),
    "vmap of columns": lambda f: jax.vmap(f, 1, 1)(BATCH.T),
    "vmap twice": lambda f: jax.vmap(jax.vmap(f))(BATCH[None]),
    "vmap of grad": lambda f: jax.vmap(jax.grad(total(f)))(BATCH),
    "grad of vmap": lambda f: jax.grad(total(jax.vmap(f)))(BATCH),
    "checkpoint": lambda f: jax.checkpoint(fresh(f))(ones()),
    "grad of checkpoint": lambda f: jax.grad(jax.checkpoint(total(f)))(ones()),
    "hessian of checkpoint": lambda f: jax.hessian(jax.checkpoint(total(f)))(ones()),
    "vmap of checkpoint": lambda f: jax.vmap(jax.checkpoint(fresh(f)))(BATCH),
    "filter_grad": lambda f: eqx.filter_grad(loss)(f, ones()),
    "filter_vmap": lambda f: eqx.filter_vmap(f)(BATCH),
    "filter_jacrev": lambda f: eqx.filter_jacrev(f)(ones()),
    "filter_hessian": lambda f: eqx.filter_hessian(total(f))(ones()),
    "filter_checkpoint": lambda f: eqx.filter_grad(eqx.filter_checkpoint(loss))(
        f, ones()
    ),
    "per-example gradients": lambda f: eqx.filter_vmap(
        eqx.filter_grad(loss), in_axes=(None, 0)
    )(f, BATCH),
}


@pytest.mark.costly
@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_moved_edit_compiles_nothing(name):
    transform = TRANSFORMS[name]
    transform(pj.Jitted(stack(1)))
    with compiles() as seen:
        ours = transform(pj.Jitted(stack(3)))
    assert seen.count == 0
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(transform(stack(3))), 1e-4)


@pytest.mark.parametrize("name", ["grad", "hessian", "linearize", "vmap of grad"])
def test_inside_another_wrapper(name):
    transform = TRANSFORMS[name]
    pj.Jitted(transform)(pj.Jitted(stack(1)))
    with compiles() as seen:
        ours = pj.Jitted(transform)(pj.Jitted(stack(3)))
    assert seen.count == 0
    assert_same(ours, transform(stack(3)), 1e-4)


@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy])
def test_a_linearized_wrapper_in_a_loop(wrap):
    def run(f):
        return jax.lax.map(jax.linearize(f, ones())[1], BATCH)

    assert_same(wrap(run)(pj.Jitted(stack())), run(stack()), 1e-4)


def test_equal_blocks_share_their_programs():
    counts = []
    for depth in (3, 12):
        pj.clear_cache()
        with pj.watch() as log:
            eqx.filter_grad(loss)(pj.Jitted(stack(depth=depth)), ones())
        counts.append(log.compiles)
        assert ".body.blocks[0]" in [x.path for x in log.events if x.kind == "compile"]
    assert counts[0] == counts[1] <= 6


@pytest.mark.slow
def test_a_transformers_weights_after_a_moved_edit():
    from penzai_jit.demo._models import knock_out_head

    def gradients(model):
        unbound, params = pz.unbind_params(model, freeze=True)

        def run(p):
            return pz.bind_variables(unbound, p)(tokens()).data_array.var()

        return jax.grad(run)(params)

    model = pj.Jitted(transformer(4))
    gradients(knock_out_head(model, 1, 0))
    moved = knock_out_head(model, 3, 0)
    with compiles() as seen:
        ours = gradients(moved)
    assert seen.count == 0
    assert_same(ours, gradients(moved.body))


@pytest.mark.parametrize(
    "outer",
    [
        lambda f: jax.jit(jax.grad(total(f))),
        lambda f: jax.grad(jax.jit(total(f))),
        lambda f: jax.jit(jax.grad(jax.checkpoint(total(f)))),
        lambda f: jax.grad(lambda x: jax.lax.map(total(f), x[None]).sum()),
    ],
)
def test_under_jit_and_scan_it_joins_the_program(outer):
    ours = outer(pj.Jitted(stack(1)))
    assert "penzai_jit_call" not in str(jax.make_jaxpr(ours)(ones()))
    assert_same(ours(ones()), outer(stack(1))(ones()), 1e-4)


def test_a_pullback_can_be_compiled_and_mapped():
    ours, eager = (jax.vjp(f, ones())[1] for f in (pj.Jitted(stack()), stack()))
    assert_same(jax.jit(lambda f, g: f(g))(ours, BATCH[0]), eager(BATCH[0]), 1e-4)
    assert_same(jax.lax.map(ours, BATCH), jax.vmap(eager)(BATCH), 1e-4)


def sloped(slope):
    f = jax.custom_jvp(lambda x: x * 3)
    f.defjvp(lambda xs, ts: (f(*xs), ts[0] * slope))
    return f


def reversed_by(slope):
    f = jax.custom_vjp(lambda x: x * 3)
    f.defvjp(lambda x: (x * 3, None), lambda _, g: (g * slope,))
    return f


def constant_gradient():
    f = jax.custom_vjp(lambda x: x * 3)
    f.defvjp(lambda x: (x * 3, None), lambda *_: (jnp.ones(4),))
    return f


RULES = [
    lambda x: x * 3,
    lambda x: jax.lax.stop_gradient(x * 3),
    jax.checkpoint(lambda x: x * 3),
    constant_gradient(),
    *(
        make(slope)
        for make in (sloped, reversed_by)
        for slope in (-1.0, np.arange(4.0))
    ),
]


@given(st.lists(st.sampled_from(RULES), min_size=2, max_size=4))
def test_one_forward_pass_with_different_rules(rules):
    model = Stack([Block(ones(), rule) for rule in rules])
    for name in ("grad", "filter_grad", "vmap of grad"):
        ours, eager = (TRANSFORMS[name](f) for f in (pj.Jitted(model), model))
        assert_same(jax.tree.leaves(ours), jax.tree.leaves(eager), 1e-4)


def test_python_numbers_a_loop_and_a_key():
    def f(x, key):
        def step(carry):
            return (carry[0] + 1, carry[1] * 2)

        _, y = jax.lax.while_loop(lambda carry: carry[0] < 3, step, (0, x))
        return y + jax.random.normal(key)

    def run(f):
        keys = jax.random.split(jax.random.key(0))
        return jax.jvp(lambda x: f(x, keys[0]), [1.0], [1.0]), jax.vmap(f)(X[:2], keys)

    assert_same(run(pj.Jitted(f)), run(f))
    assert jax.vjp(pj.Jitted(jnp.square), 3.0)[1](1.0) == (6,)


def test_forward_mode_is_refused_as_without_us():
    for f in (pj.Jitted(stack(1, reversed_by(2.0))), stack(1, reversed_by(2.0))):
        with pytest.raises(TypeError, match="forward-mode"):
            TRANSFORMS["jvp"](f)


def test_zeros_stay_symbolic_between_blocks():
    """The slope of `sqrt` at 0 is infinite, so a real zero would give a NaN."""
    first = Apply(lambda x, *_: (x, jnp.sqrt(x * 0), jnp.zeros(4), x.argmax()))
    second = Apply(lambda x, *_: x[0] * x[3] + jnp.sqrt(x[2]) + x[0])
    model = pz.nn.Sequential([first, second])
    for name in ("grad", "jvp", "jacrev"):
        ours = TRANSFORMS[name](pj.Jitted(model))
        assert np.isfinite(ours).all()
        assert_same(ours, TRANSFORMS[name](model))


def test_shared_weights_skips_and_complex_numbers():
    def body(x, blocks):
        y = blocks[0](x * 1j + 1)
        return abs(blocks[1](y) * y + blocks[0](x)), x

    def run(wrap, weight):
        blocks = [wrap(Block(weight)), wrap(Block(weight))]
        return sum(wrap(body)(weight * BATCH[0], blocks)).sum()

    ours, eager = (jax.grad(run, 1)(wrap, ones()) for wrap in (pj.Jitted, lambda f: f))
    assert_same(ours, eager, 1e-4)


def test_an_ensemble_and_a_collective():
    model = stack(2, lambda y: jax.lax.pmean(y, "members"))
    members = jax.tree.map(lambda x: x * BATCH if eqx.is_array(x) else x, model)

    def run(model):
        mapped = eqx.filter_vmap(lambda f: f(ones()), axis_name="members")
        return eqx.filter_value_and_grad(lambda m: mapped(m).sum())(model)

    ours = run(pj.Jitted(members))
    eager = run(members)
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(eager), 1e-4)
    size = pj.Jitted(lambda: jax.lax.psum(jnp.ones(()), "i"))
    assert jax.vmap(size, axis_name="i", axis_size=3)().tolist() == [3, 3, 3]


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "grad of checkpoint"])
def test_callbacks_run_as_often_as_eagerly(name):
    def run(wrap):
        seen.clear()
        TRANSFORMS[name](wrap(stack(2, tap)))
        jax.effects_barrier()
        return sorted(float(x.sum()) for x in seen)

    def tap(y):
        jax.debug.callback(seen.append, y)
        return y

    seen = []
    np.testing.assert_allclose(run(pj.Jitted), run(lambda f: f), rtol=1e-5)


@pytest.mark.parametrize("name", ["grad", "jvp", "vmap", "hessian"])
def test_variables_are_left_as_eagerly(name):
    def run(wrap):
        calls = [pz.StateVariable(jnp.zeros(())) for _ in range(2)]
        counters = [Apply(lambda x, f, _: x * f(1.0), Accumulate(n)) for n in calls]
        last = pz.StateVariable(ones())
        result = TRANSFORMS[name](wrap(pz.nn.Sequential([*counters, Accumulate(last)])))
        return result, [n.value for n in calls], type(last.value).__name__

    assert_same(run(pj.Jitted), run(lambda f: f))


def test_v1_effects():
    from penzai.deprecated.v1 import pz as pz1

    def run(wrap):
        drop = [wrap(pz1.nn.StochasticDropout(0.5)) for _ in range(2)]
        tell = pz1.de.TellIntermediate.from_config(tag="y")
        model = wrap(pz1.nn.Sequential([drop[0], tell, drop[1]]))
        model = pz1.de.CollectingSideOutputs.handling(model, tag="y")
        model = pz1.de.WithRandomKeyFromArg.handling(model)

        def loss(x, key):
            y, (told,) = model((pz1.nx.wrap(x, "x"), key))
            return (y * told.value).unwrap("x").sum()

        return jax.vmap(jax.grad(loss))(BATCH, jax.random.split(jax.random.key(0), 3))

    assert_same(run(pj.v1.Jitted), run(lambda f: f))


def test_a_sharded_gradient():
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        mesh = jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices("cpu"))
        with jax.set_mesh(mesh):
            x = jax.device_put(np.eye(4, dtype=np.float32), jax.P("d"))
            for transform in (jax.vmap, lambda f: jax.grad(total(jax.vmap(f)))):
                ours = transform(pj.Jitted(stack()))(x)
                eager = transform(stack())(x)
                assert_same(ours, eager, 1e-4)
                assert ours.sharding.is_equivalent_to(eager.sharding, 2)

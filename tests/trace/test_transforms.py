"""Under JAX's transformations, and under JAX's settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from penzai import pz
from penzai.toolshed import jit_wrapper

import penzai_jit as pj

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    block,
    blocks,
    check,
    check_often,
    compiles,
    ones,
    tokens,
    transformer,
    values,
)

BATCH = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)

TRANSFORMS = {
    "jit": lambda f: jax.jit(lambda x: f(x))(BATCH[0]),
    "jit of a constant": lambda f: jax.jit(lambda: f(ones()))(),
    "grad": lambda f: jax.grad(lambda x: f(x).sum())(ones()),
    "hessian": lambda f: jax.hessian(lambda x: f(x).sum())(ones()),
    "jvp": lambda f: jax.jvp(f, (ones(),), (ones(),)),
    "vmap": lambda f: jax.vmap(f)(jnp.asarray(BATCH)),
    "nmap": lambda f: pz.nx.nmap(f)(pz.nx.wrap(BATCH, "b", "x").untag("x")),
    "scan": lambda f: jax.lax.scan(lambda c, x: (f(c + x), c), ones(), BATCH),
    "map": lambda f: jax.lax.map(lambda x: f(x), BATCH),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(lambda x: f(x).sum()))(ones()),
    "eval_shape": lambda f: jax.eval_shape(lambda x: f(x), ones()),
}


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("where", ["outside", "inside"])
def test_transformations(name, where):
    model = blocks(3)
    transform = TRANSFORMS[name]
    weights = values(model)
    jitted = pj.Jitted(model)
    with jax.checking_leaks():
        if where == "outside":
            result = transform(jitted)
        else:
            result = pj.Jitted(Apply(lambda _, f, __: transform(f), model))(None)
    assert_same(result, transform(model))
    assert all(a is b for a, b in zip(values(model), weights, strict=True))
    check(jitted, ones())


@pytest.mark.slow
def test_gradients_of_weights():
    def gradients(model):
        unbound, params = pz.unbind_params(model, freeze=True)
        return jax.grad(
            lambda p: pz.bind_variables(unbound, p)(tokens()).data_array.var()
        )(params)

    model = transformer(2)
    with jax.checking_leaks():
        ours = gradients(pj.Jitted(model))
    assert_same(ours, gradients(model))


def test_state_through_a_scan():
    def run(layer):
        unbound, state = pz.unbind_variables(layer, freeze=True)
        return jax.lax.scan(
            lambda s, x: unbound.stateless_call(s, x)[::-1], state, BATCH
        )

    layer = Accumulate(pz.StateVariable(ones()))
    assert_same(run(pj.Jitted(layer)), run(layer))


def test_a_wrapper_is_an_argument_of_jit():
    frozen = pz.freeze_params(pj.Jitted(blocks(2)))
    assert_same(jax.jit(lambda m, x: m(x))(frozen, ones()), frozen.body(ones()))


def test_a_trace_that_closes_over_a_tracer_is_not_kept():
    box = []
    jitted = pj.Jitted(lambda x: x * box[0])

    def loss(k):
        box.append(k**2)
        try:
            return jitted(ones()).sum()
        finally:
            box.clear()

    with jax.checking_leaks():
        assert [jax.grad(loss)(k) for k in (1.0, 2.0)] == [8, 16]
    assert pj.cache_info().currsize == 0


def test_nested_wrappers_carry_state():
    def make(wrap):
        total = Accumulate(pz.StateVariable(ones()))
        return wrap(pz.nn.Sequential([wrap(wrap(total)), wrap(block()), total]))

    ours = make(pj.Jitted)
    eager = make(lambda layer: layer)
    for _ in range(5):
        assert_same(ours(ones()), eager(ones()))
    assert_same(values(ours), values(eager))


def test_a_mapped_axis_is_part_of_the_signature():
    jitted = pj.Jitted(lambda x: x * jax.lax.axis_size("i"))
    for size in (2, 3):
        result = jax.vmap(jitted, axis_name="i")(jnp.ones(size))
        assert result.tolist() == [size] * size


def test_shapes_dtypes_and_weak_types():
    jitted = pj.Jitted(lambda x: (x * jnp.ones((), jnp.float16), x + 1))
    for x in (
        jnp.float32(2),
        jnp.asarray(2.0),
        jnp.int8(2),
        jnp.ones(3),
        jnp.ones((0, 2)),
    ):
        assert check_often(jitted, x)[1].weak_type == (x + 1).weak_type


def test_64_bit_mode():
    jitted = pj.Jitted(Apply(lambda x, w, _: x * w + jnp.arange(4), np.full(4, 0.1)))
    assert check_often(jitted, ones()).dtype == jnp.float32
    with jax.enable_x64(True):
        assert check_often(jitted, ones()).dtype == jnp.float64
    assert check(jitted, ones()).dtype == jnp.float32


def test_matmul_precision():
    jitted = pj.Jitted(lambda x: x @ x)
    assert "HIGHEST" not in pj.lower(jitted, (ones(),)).as_text()
    with jax.default_matmul_precision("highest"):
        assert "HIGHEST" in pj.lower(jitted, (ones(),)).as_text()


def test_promotion_rules():
    jitted = pj.Jitted(jnp.add)
    check_often(jitted, BATCH, ones())
    with (
        jax.numpy_rank_promotion("raise"),
        pytest.raises(ValueError, match="rank_promotion"),
    ):
        jitted(BATCH, ones())


def test_disable_jit():
    jitted = pj.Jitted(lambda x: isinstance(x, jax.core.Tracer))
    assert jitted(ones())
    with jax.disable_jit():
        assert not jitted(ones())


def test_debug_nans():
    jitted = pj.Jitted(jnp.log)
    check_often(jitted, ones())
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jitted(-ones())


def test_results_follow_their_inputs_device():
    jitted = pj.Jitted(blocks(3))
    for device in jax.devices("cpu")[:3]:
        x = jax.device_put(ones(), device)
        assert check_often(jitted, x).devices() == {device}
    with jax.default_device(jax.devices("cpu")[3]):
        assert pj.Jitted(lambda: jnp.zeros(2))().devices() == {jax.devices("cpu")[3]}


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_shardings(kind):
    types = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((4,), ("d",), types, devices=jax.devices("cpu"))
    jitted = pj.Jitted(blocks(4))
    for spec in (jax.P("d"), jax.P()):
        x = jax.device_put(ones(), jax.NamedSharding(mesh, spec))
        with compiles() as seen:
            result = jitted(x)
        assert seen.count == 1
        assert result.sharding.is_equivalent_to(x.sharding, 1)
        assert_same(result, jitted.body(ones()))
        with jax.set_mesh(mesh):
            assert_same(jitted(x), result)


@pytest.mark.gpu
def test_on_a_gpu():
    with jax.default_matmul_precision("highest"):
        result = check(pj.Jitted(transformer()), tokens())
    assert {device.platform for device in result.data_array.devices()} == {"gpu"}


def test_checkify():
    def positive(x):
        checkify.check(x.sum() > 0, "not positive")
        return x

    inside = pj.Jitted(checkify.checkify(positive))
    for checked in (inside, inside, checkify.checkify(pj.Jitted(positive))):
        assert "not positive" in checked(-ones())[0].get()
        assert checked(ones())[0].get() is None


def test_inside_a_layer_stack_and_beside_penzais_wrapper():
    def build(init_base_rng):
        axes = {"x": 4}
        return pj.Jitted(pz.nn.Linear.from_config("l", init_base_rng, axes, axes))

    stack = pz.nn.LayerStack.from_sublayer_builder(build, "s", 3, jax.random.key(0), {})
    x = pz.nx.wrap(ones(), "x")
    expected = pj.unwrap(stack)(x)
    for layer in (
        stack,
        jit_wrapper.Jitted(stack),
        pj.Jitted(jit_wrapper.Jitted(stack)),
    ):
        assert_same(layer(x), expected)

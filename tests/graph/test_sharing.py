"""Programs are shared when they compute the same thing, and never otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..helpers import Apply, Block, assert_same, block, check, compiles, ones

pytestmark = pytest.mark.filterwarnings("ignore:.*traces in a row")


@jax.custom_vjp
def opaque_times(x, k):
    return x * k


opaque_times.defvjp(lambda x, k: (x * k, None), lambda _, g: (g, None))

USES = {
    "operand": lambda x, k: x * k - 0.5,
    "divisor": lambda x, k: jnp.tanh(1 / (x * k)),
    "array": lambda x, k: x * np.array([k, 1, 2, 3], np.float32),
    "inner jit": lambda x, k: jax.jit(lambda y: y * k + 0.25)(x),
    "inner array": lambda x, k: jax.jit(lambda y: y * np.full(4, k, np.float32))(x),
    "where": lambda x, k: jnp.where(x > k, x, k * 1.0),
    "relu": lambda x, k: jax.nn.relu(x + k),
    "custom vjp": lambda x, k: opaque_times(x, k * 1.0),
    "checkpoint": lambda x, k: jax.checkpoint(lambda y: y + k)(x),
    "scan": lambda x, k: jax.lax.scan(
        lambda c, y: (c * k + x, y + 0.5), x, x, reverse=True
    )[0],
    "cond": lambda x, k: jax.lax.cond(x[0] > 0.5, lambda: x * k, lambda: x - k * 2.0),
    "while": lambda x, k: jax.lax.while_loop(
        lambda c: c[0] < 2.5, lambda c: (c[0] + 1, c[1] * k + x), (0.0, x)
    )[1],
    "half": lambda x, k: (x.astype(jnp.float16) * k).astype(x.dtype) + 0.125,
    "parameter": lambda x, k: jnp.roll(x, int(k) % 4) ** (int(k) % 3),
    "pad": lambda x, k: jnp.pad(x[1:], (1, 0), constant_values=k),
}
constants = st.sampled_from([0.0, -0.0, 0.5, 1.0, 1, 2, 2.0, -1.5, True])


def use_constant(x, name, k):
    return USES[name](x, k)


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("name", USES)
@given(ks=st.lists(constants, min_size=2, max_size=4))
def test_blocks_that_differ_in_one_constant(name, ks):
    model = pz.nn.Sequential([Apply(use_constant, name, k) for k in ks])
    check(pj.Jitted(model), jnp.array([1.0, -2.0, 0.25, 3.0]))


@pytest.mark.parametrize("name", sorted(USES.keys() - {"parameter", "inner array"}))
def test_a_float_sweep_compiles_at_most_twice_wherever_the_float_is(name):
    x = ones()
    layers = [Apply(use_constant, name, 0.3 + i / 7) for i in range(5)]
    with compiles() as seen:
        results = [pj.Jitted(layer)(x) for layer in layers]
    assert seen.count <= 2
    assert_same(results, [layer(x) for layer in layers], 1e-3)


def test_a_call_keeps_its_bits_when_floats_become_inputs():
    x = jax.random.normal(jax.random.key(0), (256,))
    first = pj.Jitted(lambda x: x / 3.0)(x)
    pj.Jitted(lambda x: x / 7.0)(x)
    np.testing.assert_array_equal(pj.Jitted(lambda x: x / 3.0)(x), first)


def test_a_float_result_keeps_its_weak_type():
    results = [pj.Jitted(lambda k: jnp.asarray(k) * 2)(k) for k in (1.5, 2.5, 3.5)]
    assert [(float(r), r.weak_type) for r in results] == [
        (3, True),
        (5, True),
        (7, True),
    ]


@given(order=st.lists(st.integers(0, 2), min_size=2, max_size=5))
def test_blocks_that_differ_in_one_callback(order):
    heard = []

    def listener(name):
        return lambda value: heard.append(name)

    def times(k):
        return lambda value: value * np.float32(k)

    def layer(x, _, callbacks):
        jax.debug.callback(callbacks[0], x, ordered=True)
        return jax.pure_callback(callbacks[1], x, x)

    callbacks = [(listener(i), times(i + 2)) for i in range(3)]
    model = pz.nn.Sequential([Apply(layer, None, callbacks[i]) for i in order])
    result = pj.Jitted(model)(ones())
    jax.effects_barrier()
    assert heard == order
    assert_same(result, ones() * np.prod(np.array(order) + 2))


def test_callbacks_that_differ_in_a_static_argument():
    heard = []

    def listen(name, value):
        heard.append(name)

    def layer(x, _, name):
        jax.debug.callback(listen, name, x, ordered=True)
        return x

    pj.Jitted(pz.nn.Sequential([Apply(layer, None, name) for name in "abab"]))(ones())
    jax.effects_barrier()
    assert heard == list("abab")


def with_slope(slope, reverse):
    if reverse:
        function = jax.custom_vjp(lambda x: x * 2)
        function.defvjp(lambda x: (x * 2, None), lambda _, g: (g * slope,))
    else:
        function = jax.custom_jvp(lambda x: x * 2)
        function.defjvp(lambda xs, ts: (xs[0] * 2, ts[0] * slope))
    return Apply(lambda x, _, fn: fn(x), None, function)


@pytest.mark.slow
@given(
    slopes=st.lists(st.sampled_from([0.5, 3.0, -1.0]), min_size=2, max_size=4),
    reverse=st.booleans(),
)
def test_blocks_that_differ_in_one_derivative_rule(slopes, reverse):
    jitted = pj.Jitted(pz.nn.Sequential([with_slope(s, reverse) for s in slopes]))
    check(jitted, jnp.ones(()))
    assert jax.grad(jitted)(jnp.ones(())) == np.prod(slopes)
    inside = Apply(lambda x, model, _: jax.grad(model)(x), jitted.body)
    assert pj.Jitted(inside)(jnp.ones(())) == np.prod(slopes)


def read_label(x, var, _):
    return x * var.value + len(str(var.label))


def read_name(x, group, _):
    return x * 2 + len(group.name)


@given(
    labels=st.lists(
        st.sampled_from(["a", "bb", "cc", 1, (1, 2)]), min_size=2, max_size=4
    ),
    frozen=st.booleans(),
)
def test_blocks_that_read_a_label(labels, frozen):
    variables = [pz.Parameter(value=2.0, label=label) for label in labels]
    layers = [Apply(read_label, var.freeze() if frozen else var) for var in variables]
    layers += [Apply(read_name, pz.nn.NamedGroup(str(label), [])) for label in labels]
    check(pj.Jitted(pz.nn.Sequential(layers)), ones())


def test_labels_in_a_result_are_the_layers_own():
    for name in ("first", "second"):
        var = pz.Parameter(value=1.0, label=name)
        assert pj.Jitted(pz.freeze_variables)(var).label == name


def test_labels_group_names_and_classes_do_not_separate_programs():
    def make(i):
        cls = pz.pytree_dataclass(
            type(f"Block{i}", (Block,), {}), has_implicitly_inherited_fields=True
        )
        return pz.nn.NamedGroup(f"group{i}", [cls(block(i).weight)])

    layers = [make(i) for i in range(3)]
    x = ones()
    with compiles() as seen:
        results = [pj.Jitted(layer)(x) for layer in layers]
    assert seen.count == 1
    assert_same(results, [layer(x) for layer in layers])


def test_operand_order_separates_programs():
    x = ones()
    y = ones() * 3
    for fn in (
        lambda a, b: a - b,
        lambda a, b: b - a,
        lambda a, b: a - a,
        lambda a, b: (b - a, a),
    ):
        check(pj.Jitted(fn), x, y)


@given(
    data=st.data(),
    summed=st.lists(st.integers(0, 3), max_size=2),
    dtype=st.sampled_from(["float32", "int32"]),
)
def test_products_of_any_layout(data, summed, dtype):
    """On a CPU these are rewritten to spare XLA a copy."""
    operands = []
    contracted = []
    for _ in "ab":
        sizes = summed + data.draw(st.lists(st.integers(1, 3), max_size=2))
        order = data.draw(st.permutations(range(len(sizes))))
        shape = [sizes[axis] for axis in order]
        operands.append(np.arange(np.prod(shape), dtype=dtype).reshape(shape) % 7)
        contracted.append(tuple(order.index(axis) for axis in range(len(summed))))
    check(pj.Jitted(jax.lax.dot_general), *operands, (tuple(contracted), ((), ())))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="about XLA's CPU compiler")
def test_a_product_does_not_copy_its_weights():
    weights = jnp.ones((4, 64, 256))
    x = jnp.ones((8, 256))
    jitted = pj.Jitted(lambda x, w: jnp.einsum("se,hpe->shp", x, w))
    (program,) = pj.lower(jitted, (x, weights)).programs
    assert program.memory_analysis().temp_size_in_bytes < weights.nbytes / 4

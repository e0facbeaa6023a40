"""Every kind of body answers as it does unwrapped."""

import collections
import copy
import dataclasses
import functools
import types
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.deprecated.v1 import pz as pz1
from penzai.models.transformer import sampling_mode
from penzai.toolshed import gradient_checkpointing

import penzai_jit as pj

from ..helpers import (
    Apply,
    assert_same,
    check,
    compiles,
    linear,
    ones,
    tokens,
    transformer,
    values,
    vector,
    weights_of,
)


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("regions", ["auto", None])
@pytest.mark.parametrize("stacked", [False, True])
def test_transformer(regions, stacked):
    model = transformer(use_layer_stack=stacked)
    check(pj.Jitted(model, regions=regions), tokens())


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("donate", [False, True])
@pytest.mark.parametrize("stacked", [False, True])
def test_kv_cache(donate, stacked):
    model = transformer(use_layer_stack=stacked)
    eager, inner = (
        sampling_mode.KVCachingTransformerLM.from_uncached(model, 12, {}) for _ in "ab"
    )
    jitted = pj.Jitted(inner, donate_state=donate)
    for step in [tokens(3)] + [tokens(1)] * 5:
        assert_same(jitted(step), eager(step))
        assert_same(values(inner), values(eager))


def test_random_stream_gives_the_same_keys():
    def draw(x, *, stream):
        return [stream.next_key(), jax.random.bits(stream.next_key(), x.shape)]

    ours, eager = (pz.RandomStream.from_base_key(jax.random.key(1)) for _ in "ab")
    jitted = pj.Jitted(draw)
    for _ in range(5):
        assert_same(jitted(ones(), stream=ours), draw(ones(), stream=eager))
    assert ours.offset.value == 10


def test_side_inputs_stay_python_values():
    def body(x, *, train, note):
        return x * (2 if train else 3) + (train is True), note.upper()

    jitted = pj.Jitted(body)
    for train in (True, False, 1, None):
        check(jitted, ones(), train=train, note="text")


def test_a_side_input_may_be_called_self():
    check(pj.Jitted(lambda x, **side: x * side["self"]), ones(), self=2)


@pytest.mark.parametrize("cls", [dict, collections.OrderedDict])
def test_dicts_keep_their_order(cls):
    jitted = pj.Jitted(
        lambda d: (jnp.stack(list(d.values())), cls(reversed(d.items())))
    )
    stacked, _ = check(jitted, cls(z=jnp.array(1), a=jnp.array(2)))
    assert stacked.tolist() == [1, 2]
    check(jitted, cls(a=jnp.array(2), z=jnp.array(1)))
    check(jitted, cls({3: jnp.array(2), "mixed": jnp.array(1), (1, 2): jnp.array(0)}))


def test_keywords_keep_their_order():
    jitted = pj.Jitted(lambda **kwargs: list(kwargs))
    assert jitted(z=1, a=2) == ["z", "a"]
    assert jitted(a=2, z=1) == ["a", "z"]


def test_a_python_float_is_not_rounded():
    layer = Apply(lambda x, b, _: x / (1 - b), 0.99999999)
    np.testing.assert_allclose(check(pj.Jitted(layer), ones()), 1e8, rtol=1e-5)


def test_other_containers():
    class Pair(NamedTuple):
        a: jax.Array
        b: str

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Box:
        array: jax.Array
        power: int = dataclasses.field(metadata={"static": True})

    def body(pair, box, table):
        return Pair(pair.a + table["new"], pair.b), Box(box.array**box.power, 1)

    table = collections.defaultdict(lambda: 5, old=ones())
    check(pj.Jitted(body), Pair(ones(), "b"), Box(ones() * 2, 3), table)


def test_static_results_come_back_as_python_values():
    check(
        pj.Jitted(lambda x: (x.shape, 2.5, "a", None, True, 1j, x.dtype, len)), ones()
    )


def test_a_static_argument_comes_back_as_itself():
    jitted = pj.Jitted(lambda x, options: (x * options.k, options))
    first = types.SimpleNamespace(k=2)
    second = types.SimpleNamespace(k=2)
    assert jitted(ones(), first)[1] is first
    first.k = 3
    assert jitted(ones(), second)[1] is second


def test_a_mutable_result_is_new_each_time():
    jitted = pj.Jitted(lambda x: (x, {1, 2}, types.SimpleNamespace(items=[1])))
    _, numbers, box = jitted(ones())
    numbers.add(3)
    box.items.append(2)
    check(jitted, ones())


def test_variables_in_results():
    layer = linear()
    same, made = pj.Jitted(lambda m: (m, pz.StateVariable(ones() * 2, label="new")))(
        layer
    )
    assert weights_of(same) is weights_of(layer)
    assert made.label == "new"
    assert_same(made.value, ones() * 2)


def test_numpy_inputs_become_jax_arrays():
    jitted = pj.Jitted(lambda x, y: (x, x * y))
    x = np.arange(4.0)
    ours = jitted(x, np.int64(3))
    x[:] = -1
    assert_same(ours, (np.arange(4.0), np.arange(4.0) * 3))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.bool_, np.complex64, ">i4", "u8"])
def test_numpy_dtypes(dtype):
    result = pj.Jitted(lambda x: x[::-1])(np.array([0, 1], dtype))
    assert result.tolist() == [1, 0]


def test_a_named_array_of_numpy_data_and_odd_axis_names():
    axes = collections.OrderedDict({("a", 1): 2, pz.nx.TmpPosAxisMarker(): 3})
    x = pz.nx.NamedArray(axes, np.ones((2, 3), np.float32))
    check(pj.Jitted(lambda x: x * 2), x)


def test_checkpointed_with_a_policy():
    policy = jax.checkpoint_policies.dots_saveable
    check(pj.Jitted(gradient_checkpointing.Checkpointed(linear(), policy)), vector())


def test_variables_are_told_apart_by_object_not_label():
    layer = linear()
    twin = copy.deepcopy(layer)
    weights_of(twin).value *= 3
    check(pj.Jitted(pz.nn.Sequential([layer, twin])), vector())
    check(pj.Jitted(pz.nn.Sequential([layer, layer])), vector())


def test_equinox_function_leaf():
    result = pj.Jitted(eqx.nn.Lambda(jax.nn.relu))(jnp.array([-1, 2]))
    assert result.tolist() == [0, 2]


def test_equinox_several_arguments_and_a_key():
    layer = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.5, key=jax.random.key(0))
    x = jnp.arange(12.0).reshape(3, 4) / 9
    jitted = pj.Jitted(layer)
    check(jitted, x, x, x, key=jax.random.key(1))
    check(jitted, x, x, x, key=jax.random.PRNGKey(2))
    check(eqx.nn.inference_mode(jitted), x, x, x)


@pytest.mark.parametrize("markers", ["paths", "objects"])
def test_equinox_state(markers):
    def make():
        norm = eqx.nn.BatchNorm(4, "batch", mode="ema")
        return eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=jax.random.key(0)), norm])

    if markers == "paths":
        model, state = eqx.nn.make_with_state(make)()
    else:
        model = make()
        state = eqx.nn.State(model)
    batched = functools.partial(
        jax.vmap, in_axes=(0, None), out_axes=(0, None), axis_name="batch"
    )
    x = jnp.arange(12.0).reshape(3, 4)
    for jitted in (batched(pj.Jitted(model)), pj.Jitted(batched(model))):
        ours, eager = (jax.tree.map(lambda leaf: leaf, state) for _ in "ab")
        for _ in range(2):
            y, ours = jitted(x, ours)
            expected, eager = batched(model)(x, eager)
            assert_same((y, ours), (expected, eager), 1e-4)


def test_an_equinox_module_writes_a_penzai_variable():
    class Counter(eqx.Module):
        count: pz.StateVariable

        def __call__(self, x):
            self.count.value += 1
            return x

    layer = Counter(pz.StateVariable(0))
    pj.Jitted(layer)(ones())
    assert layer.count.value == 1


def test_bound_methods_take_new_weights_without_compiling():
    key = jax.random.key(0)
    x = vector()
    pairs = [
        (linear(seed=0), linear(seed=1), x),
        (*(eqx.nn.Linear(4, 4, key=k) for k in jax.random.split(key)), ones()),
    ]
    for first, second, argument in pairs:
        check(pj.Jitted(first.__call__), argument)
        expected = second(argument)
        with compiles() as seen:
            result = pj.Jitted(second.__call__)(argument)
        assert seen.count == 0
        assert_same(result, expected)


@pytest.mark.parametrize(
    "body",
    [
        jnp.tanh,
        jax.nn.relu,
        jax.jit(jnp.sin),
        jax.grad(lambda x: (x**2).sum()),
        functools.partial(jnp.roll, shift=1),
        jax.tree_util.Partial(jnp.add, np.arange(4.0)),
        lambda x: None,
        lambda x: (x, x, jnp.asarray(2), jnp.zeros(0)),
    ],
)
def test_functions(body):
    check(pj.Jitted(body), ones())


def test_mutable_references():
    def body(ref, x):
        ref[...] += x
        return ref[...] * 2

    ref = jax.new_ref(ones())
    jitted = pj.Jitted(body)
    for count in range(2, 7):
        assert_same(jitted(ref, ones()), ones() * 2 * count)


def test_v1_layers():
    layer = pz1.nn.initialize_parameters(
        pz1.nn.Linear.from_config({"x": 4}, {"y": 2}), jax.random.key(0)
    )
    jitted = pj.v1.Jitted(layer)
    assert isinstance(jitted, pz1.Layer)
    assert jitted.input_structure() == layer.input_structure()
    assert jitted.output_structure() == layer.output_structure()
    assert pj.v1.Jitted(jnp.sin).input_structure() == pz1.chk.ANY
    check(jitted, vector())
    with pytest.raises(pz1.chk.StructureMismatchError):
        jitted(vector(3))

"""Only what the body wrote is written, and nothing is kept alive."""

import gc
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.core import variables
from penzai.models.transformer import sampling_mode

import penzai_jit as pj

from .helpers import (
    Accumulate,
    Apply,
    assert_same,
    block,
    blocks,
    check,
    check_often,
    compiles,
    linear,
    ones,
    tokens,
    transformer,
    values,
    vector,
    weights_of,
)


def pointer(array):
    return array.unsafe_buffer_pointer()


@pytest.mark.parametrize("donate", [False, True])
def test_variables_that_were_only_read_are_the_same_objects(donate):
    unused = pz.Parameter(
        value=jax.device_put(ones(), jax.devices("cpu")[1]), label="unused"
    )
    read = pz.StateVariable(ones())
    model = pz.nn.Sequential(
        [
            block(),
            Apply(lambda x, leaf, _: x + leaf[1].value, (unused, read)),
            Accumulate(pz.StateVariable(ones())),
        ]
    )
    before = values(model)
    pj.Jitted(model, donate_state=donate)(ones())
    after = values(model)
    assert [a is b for a, b in zip(before, after, strict=True)] == [True] * 3 + [False]
    assert not any(array.is_deleted() for array in after)
    assert unused.value.devices() == {jax.devices("cpu")[1]}


def test_a_variable_may_change_structure():
    def grow(x, log, _):
        log.value = [*log.value, x * len(log.value)]
        return x

    ours, eager = (Apply(grow, pz.StateVariable([])) for _ in "ab")
    jitted = pj.Jitted(ours)
    for _ in range(3):
        jitted(ones()), eager(ones())
        assert_same(ours.leaf.value, eager.leaf.value)


def test_a_value_that_the_body_edits_in_place_is_written():
    def bump(x, state, _):
        state.value["n"] += 1
        return x

    layer = Apply(bump, pz.StateVariable({"n": 0}))
    jitted = pj.Jitted(layer)
    for _ in range(6):
        jitted(ones())
    assert layer.leaf.value["n"] == 6


def test_a_variable_shared_by_body_and_argument():
    def body(x, mine, _):
        mine.value += 1
        return x.value * 10

    shared, other = pz.StateVariable(1, label="v"), pz.StateVariable(1, label="v")
    jitted = pj.Jitted(Apply(body, shared))
    assert jitted(shared) == 20
    assert jitted(other) == 10


def test_a_parameter_can_be_written():
    layer = Accumulate(pz.Parameter(value=ones(), label="p"))
    old = layer.total.value
    pj.Jitted(layer, donate_state=True)(ones())
    assert_same(layer.total.value, old * 2)


@pytest.mark.parametrize("route", ["closure", "static", "in place"])
def test_writing_a_hidden_variable_is_an_error(route):
    counter = pz.StateVariable({"n": 1}, label="the counter")
    before, number = counter.value, counter.value["n"]

    def bump(x, var):
        if route == "in place":
            var.value["n"] += x
        else:
            var.value = {"n": var.value["n"] + x}
        return x

    if route == "static":
        layer = Apply(
            lambda x, _, box: bump(x, box.var), None, types.SimpleNamespace(var=counter)
        )
        where = r"static value at \.body\.fixed"
    else:
        layer, where = (lambda x: bump(x, counter)), "closure variable counter"
    with pytest.raises(ValueError, match=rf"'the counter'.*{where}"):
        pj.Jitted(layer)(1)
    assert counter.value is before
    assert before["n"] is number
    assert type(counter) is pz.StateVariable

    pj.Jitted(bump)(1, counter)  # The fix.
    assert counter.value["n"] == 2


def test_a_hidden_variable_is_read_anew_without_compiling():
    model = linear()
    jitted, x = pj.Jitted(lambda x: model(x)), vector()
    check_often(jitted, x)
    weights_of(model).value *= 2
    with compiles() as seen:
        result = jitted(x)
    assert seen.count == 0
    assert_same(result, model(x))


@pytest.mark.parametrize("passed", [False, True])
def test_a_variable_in_both_the_call_and_a_closure_is_one_variable(passed):
    def make():
        var = pz.StateVariable(1)

        def body(x, mine, _):
            (x if passed else mine).value += 1
            var.value *= 2
            return var.value

        return var, Apply(body, None if passed else var)

    (var, layer), (eager_var, eager) = make(), make()
    jitted = pj.Jitted(layer)
    with pj.watch() as log:
        for _ in range(5):
            assert jitted(var if passed else 0) == eager(eager_var if passed else 0)
            assert var.value == eager_var.value
    assert log.traces == 1


@pz.pytree_dataclass
class CellValue(variables.AbstractVariableValue):
    content: jax.Array

    def unfreeze_as_copy(self):
        return Cell(self.content)

    def get_slot(self):
        return pz.StateVariableSlot("cell")


class Cell(variables.AbstractVariable):
    def __init__(self, content):
        self.content = content

    def freeze(self):
        return CellValue(self.content)

    def get_slot(self):
        return pz.StateVariableSlot("cell")

    def update(self, new_frozen_value):
        self.content = new_frozen_value.content


def test_a_custom_variable_type():
    def bump(x, cell, _):
        cell.content = cell.content + x

    cell = Cell(ones())
    jitted = pj.Jitted(Apply(bump, cell))
    jitted(ones()), jitted(ones())
    assert_same(cell.content, ones() * 3)
    with pytest.raises(ValueError, match="cell"):
        pj.Jitted(lambda x: bump(x, cell, None))(ones())
    assert_same(cell.content, ones() * 3)


@pytest.mark.parametrize("regions", ["auto", None])
def test_donation_updates_a_kv_cache_in_place(regions):
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(transformer(), 8, {})
    jitted = pj.Jitted(cached, regions=regions, donate_state=True)
    attention = (
        pz.select(cached).at_instances_of(pz.nn.KVCachingAttention).get_sequence()
    )

    def buffers():
        return jax.tree.leaves([layer.kv_cache.value for layer in attention])

    jax.block_until_ready(jitted(tokens(1)))
    old = buffers()
    addresses = list(map(pointer, old))
    jitted(tokens(1))
    assert all(array.is_deleted() for array in old)
    assert list(map(pointer, buffers())) == addresses


def test_state_is_not_donated_by_default():
    layer = Accumulate(pz.StateVariable(ones()))
    old = layer.total.value
    pj.Jitted(layer)(ones())
    assert_same(old, ones())


@pytest.mark.parametrize("share", [lambda x: x, jax.device_put])
def test_donation_with_one_buffer_in_many_places(share):
    def make():
        x = ones()
        totals = [Accumulate(pz.StateVariable(share(x))) for _ in "ab"]
        reader = Apply(lambda y, var, _: y, pz.StateVariable(share(x)))
        return pz.nn.Sequential([*totals, reader]), share(x)

    (ours, x), (eager, y) = make(), make()
    jitted = pj.Jitted(ours, donate_state=True)
    for _ in range(3):
        assert_same(jitted(x), eager(y))
        assert_same(values(ours), values(eager))


def test_donation_spares_arguments_and_results_that_became_state():
    def swap(x, state, _):
        first, second = state
        old = first.value
        first.value, second.value = x, second.value + old
        return old, second.value

    ours, eager = (Apply(swap, [pz.StateVariable(ones()) for _ in "ab"]) for _ in "ab")
    jitted = pj.Jitted(ours, donate_state=True)
    inputs = [ones() * k for k in range(4)]
    assert_same([jitted(x) for x in inputs], [eager(x) for x in inputs])


def test_donation_of_a_key():
    def advance(x, key, _):
        key.value, used = jax.random.split(key.value)
        return jax.random.bits(used)

    ours, eager = (Apply(advance, pz.StateVariable(jax.random.key(0))) for _ in "ab")
    jitted = pj.Jitted(ours, donate_state=True)
    assert_same([jitted(0) for _ in range(3)], [eager(0) for _ in range(3)])


def test_nothing_is_donated_under_a_transformation():
    layer = Accumulate(pz.StateVariable(ones()))
    old = layer.total.value
    jax.jvp(lambda k: pj.Jitted(layer, donate_state=True)(ones()) * k, (1.0,), (1.0,))
    assert not old.is_deleted()


@pytest.mark.parametrize(
    "call",
    [
        lambda model: check_often(pj.Jitted(model), ones()),
        lambda model: check_often(pj.Jitted(pz.freeze_params(model)), ones()),
        lambda model: check_often(pj.Jitted(model.__call__), ones()),
        lambda model: check_often(pj.Jitted(lambda x: model(x)), ones()),
        lambda model: check_often(
            pj.Jitted(Apply(lambda x, _, m: m(x), None, model)), ones()
        ),
        lambda model: pj.Jitted(lambda x: jax.debug.callback(id, model(x)))(ones()),
        lambda model: jax.grad(lambda x: pj.Jitted(model)(x).sum())(ones()),
    ],
)
def test_a_deleted_model_is_freed(call):
    model = blocks(3)
    weights = [weakref.ref(array) for array in values(model)]
    call(model)
    del model
    gc.collect()
    assert [ref() for ref in weights] == [None] * 3


def test_a_wrapper_keeps_neither_replaced_weights_nor_arguments():
    model = blocks(2)
    jitted = pj.Jitted(lambda x, fn: fn(x)), pj.Jitted(model)
    x, table = ones(), ones() * 2
    jitted[0](x, lambda y, table=table: y * table), jitted[1](x)
    refs = list(map(weakref.ref, [x, table, values(model)[0]]))
    model.sublayers[0].weight.value = np.zeros(4, np.float32)
    del x, table
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3
    check(jitted[1], jnp.ones(4))

"""Only what the body wrote is written, and nothing is kept alive."""

import functools
import gc
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.core import variables

import penzai_jit as pj
from penzai_jit._trace.results import Results

from ..helpers import (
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
    values,
    vector,
    weights_of,
)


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

    shared = pz.StateVariable(1, label="v")
    other = pz.StateVariable(1, label="v")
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
    before = counter.value
    number = counter.value["n"]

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

        def layer(x):
            return bump(x, counter)

        where = "closure variable counter"
    with pytest.raises(ValueError, match=rf"'the counter'.*{where}"):
        pj.Jitted(layer)(1)
    assert counter.value is before
    assert before["n"] is number
    assert type(counter) is pz.StateVariable

    pj.Jitted(bump)(1, counter)  # The fix.
    assert counter.value["n"] == 2


def test_a_hidden_variable_is_read_anew_without_compiling():
    model = linear()
    jitted = pj.Jitted(lambda x: model(x))
    x = vector()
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

    var, layer = make()
    eager_var, eager = make()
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


@pytest.mark.slow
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
    x = ones()
    table = ones() * 2
    jitted[0](x, lambda y, table=table: y * table), jitted[1](x)
    refs = list(map(weakref.ref, [x, table, values(model)[0]]))
    model.sublayers[0].weight.value = np.zeros(4, np.float32)
    del x, table
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3
    check(jitted[1], jnp.ones(4))


class Interrupts(pz.StateVariable):
    """Raises the next of `errors` as it is written back."""

    errors = ()

    def __setattr__(self, name, value):
        is_result = isinstance(value, jax.Array) and not isinstance(
            value, jax.core.Tracer
        )
        if is_result and Interrupts.errors:
            error = Interrupts.errors[0]
            Interrupts.errors = ()
            raise error
        super().__setattr__(name, value)


@pytest.mark.parametrize("donate", [False, True])
def test_an_interrupt_among_the_writes_lets_them_finish(donate):
    totals = [pz.StateVariable(ones()), Interrupts(ones()), pz.StateVariable(ones())]
    jitted = pj.Jitted(
        pz.nn.Sequential(list(map(Accumulate, totals))), donate_state=donate
    )
    Interrupts.errors = [KeyboardInterrupt]
    with pytest.raises(KeyboardInterrupt):
        jitted(ones())
    assert [total.value[0] for total in totals] == [2, 5, 11]


def test_a_write_that_fails_takes_back_the_others():
    totals = [pz.StateVariable(ones()), Interrupts(ones()), pz.StateVariable(ones())]
    jitted = pj.Jitted(pz.nn.Sequential(list(map(Accumulate, totals))))
    Interrupts.errors = [OSError]
    with pytest.raises(OSError):
        jitted(ones())
    assert [total.value[0] for total in totals] == [1, 1, 1]


def test_an_interrupt_after_donation_says_that_the_state_is_gone(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    total = pz.StateVariable(ones(), label="total")
    jitted = pj.Jitted(Accumulate(total), donate_state=True)
    with monkeypatch.context() as patch:
        patch.setattr(Results, "build", interrupt)
        with pytest.raises(KeyboardInterrupt, match="'total' is gone"):
            jitted(ones())
    with pytest.raises((RuntimeError, ValueError), match="'total' is gone"):
        jitted(ones())
    total.value = ones()
    assert jitted(ones())[0] == 4


@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy])
@pytest.mark.parametrize("library", [np, jnp])
@pytest.mark.parametrize(
    "bind",
    [
        lambda weights: functools.partial(jnp.dot, b=weights),
        lambda weights: lambda x: x @ weights,
        lambda weights: jax.jit(lambda x: x @ weights),
        lambda weights: jax.jit(lambda x: jax.lax.map(lambda _: x @ weights, x).sum(0)),
    ],
)
def test_weights_that_an_edit_binds_are_freed_with_it(bind, library, wrap):
    x = jnp.ones(211)
    shape = (211, 211)
    for seed in range(3):
        edit = eqx.nn.Lambda(bind(library.full(shape, seed, np.float32)))
        wrap(eqx.nn.Sequential([edit]))(x)
    del edit
    gc.collect(), gc.collect()
    assert [array for array in jax.live_arrays() if array.shape == shape] == []
    assert (pj.cache_info().currsize, pj.cache_info().programs) in [(0, 0), (0, 1)]

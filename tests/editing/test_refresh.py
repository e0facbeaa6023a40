"""`pj.refresh`, on classes that are defined again as in a notebook's cell."""

import enum
import sys
import types
import typing

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles, import_nnx
from .models import weight

X = jnp.linspace(-1, 1, 8)

CELLS = {
    "penzai": """
@pz.pytree_dataclass
class Block(pz.nn.Layer):
    weight: object
    {field}
    def __call__(self, x, /):
        return x + jnp.{function}(x @ self.weight) * getattr(self, "gain", 1)
""",
    "equinox": """
class Block(eqx.Module):
    weight: object
    {field}
    def __call__(self, x):
        return x + jnp.{function}(x @ self.weight) * getattr(self, "gain", 1)
""",
    "nnx": """
class Block(nnx.Module):
    {field}
    def __init__(self, weight):
        self.weight = nnx.Param(weight)
        {line}
    def __call__(self, x):
        return x + jnp.{function}(x @ self.weight[...]) * getattr(self, "gain", 1)
""",
}


class Stack(eqx.Module):
    blocks: list

    def __call__(self, x):
        x = jnp.cos(x)
        for block in self.blocks:
            x = block(x)
        return jnp.exp(-x * x)


@pytest.fixture
def notebook(monkeypatch):
    module = types.ModuleType("some_notebook")
    vars(module).update(pz=pz, eqx=eqx, jnp=jnp, enum=enum, typing=typing)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@pytest.fixture(params=CELLS)
def define(request, notebook):
    if request.param == "nnx":
        notebook.nnx = import_nnx()

    def run_cell(function, field="", line=""):
        cell = CELLS[request.param].format(function=function, field=field, line=line)
        exec(cell, vars(notebook))
        return notebook.Block

    return run_cell


def stack_of(cls):
    return Stack([cls(weight(i)) for i in range(4)])


def test_a_model_moves_to_the_new_class_and_only_that_compiles(define):
    old = pj.Jitted(stack_of(define("tanh")))
    before = old(X)
    assert "refresh" not in str(pj.explain(old, (X,)))
    cls = define("sin")
    assert "pj.refresh" in str(pj.explain(old, (X,)))
    expected, new = stack_of(cls)(X), pj.refresh(old)
    with compiles() as seen:
        assert_same(new(X), expected)
    assert seen.count == 1
    assert {type(block) for block in new.blocks} == {cls}
    assert "refresh" not in str(pj.explain(new, (X,)))
    assert_same(old(X), before)


def test_edits_and_regions_follow(define):
    def edited(cls):
        model = pj.Jitted(stack_of(cls), regions=cls)
        return pj.after(pz.select(model).at(lambda m: m.body.blocks[1]), pj.Steer(1.0))

    old = edited(define("tanh"))
    cls = define("sin")
    new = pj.refresh(old)
    assert new.regions is cls
    assert_same(new(X), edited(cls).body(X))


def test_a_new_field_gets_its_default_or_is_an_error(define):
    old = stack_of(define("tanh"))
    cls = define("tanh", field="gain: float = 3.0")
    assert_same(pj.Jitted(pj.refresh(old))(X), stack_of(cls)(X))
    define("tanh", field="gain: float", line="self.gain = 2.0")
    with pytest.raises(TypeError, match=r"'gain'.* \.blocks\[0\] lacks.\n.*default"):
        pj.refresh(old)


def test_training_goes_on_with_the_optimizers_state(define):
    optimizer = optax.adam(0.1)

    def step(model, state):
        slopes = jax.grad(lambda m: pj.Jitted(m)(X).sum())(model)
        updates, state = optimizer.update(slopes, state)
        return optax.apply_updates(model, updates), state

    model = stack_of(define("tanh"))
    model, state = step(model, optimizer.init(model))
    template = stack_of(define("sin"))
    structure = jax.tree.structure((template, optimizer.init(template)))
    expected = step(*structure.unflatten(jax.tree.leaves((model, state))))
    assert_same(step(*pj.refresh((model, state))), expected)


def test_an_nnx_optimizer_follows(notebook):
    notebook.nnx = nnx = import_nnx()

    def define(function):
        exec(CELLS["nnx"].format(function=function, field="", line=""), vars(notebook))
        return notebook.Block

    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: pj.Jitted(m)(X).sum())(model))

    model = define("tanh")(weight(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    train(model, optimizer)
    other = define("sin")(model.weight[...])
    its_optimizer = nnx.clone(optimizer)
    model, optimizer = pj.refresh((model, optimizer))
    train(model, optimizer), train(other, its_optimizer)
    assert_same(model.weight[...], other.weight[...])
    assert optimizer.step[...] == 2


def test_statics_tuples_enums_and_methods_follow(notebook):
    cell = """
class Mode(enum.Enum):
    ON = {0}
class Pair(typing.NamedTuple):
    first: object
    {1}
class Settings:
    def __init__(self, mode):
        self.mode = mode
    def scale(self, x):
        return x * self.mode.value + {0}
class Layer(eqx.Module):
    pair: Pair
    settings: Settings = eqx.field(static=True)
    def __call__(self, x):
        return self.settings.scale(x) + sum(self.pair)
"""
    exec(cell.format(2, ""), vars(notebook))
    old = notebook.Layer(notebook.Pair(X), notebook.Settings(notebook.Mode.ON))
    exec(cell.format(5, "second: float = 7.0"), vars(notebook))
    layer, method = pj.refresh((old, old.settings.scale))
    assert_same(pj.Jitted(layer)(X), X * 5 + 5 + X + 7)
    assert_same(method(X), X * 5 + 5)


FACTORIES = {
    "closure": "def __call__(self, x): return {edit}x * gain",
    "attribute": "by = gain\n        def __call__(self, x): return {edit}x * self.by",
    "default": "def __call__(self, x, by=gain): return {edit}x * by",
    "helper": "def __call__(self, x): return {edit}helper(x)",
    "property": "by = property(lambda self: gain)\n"
    "        def __call__(self, x): return {edit}x * self.by",
}
FACTORY = """
def scaling(gain):
    def helper(x):
        return x * gain
    class Scale(eqx.Module):
        {field}
        {members}
    return Scale
"""


@pytest.fixture(params=FACTORIES)
def define_factory(request, notebook):
    def run_cell(edit="", field=""):
        members = FACTORIES[request.param].format(edit=edit)
        exec(FACTORY.format(members=members, field=field), vars(notebook))
        return notebook.scaling

    return run_cell


def test_classes_that_one_function_made_stay_apart(define_factory):
    scaling = define_factory()
    model = Stack([scaling(2)(), scaling(3)()])
    assert pj.refresh(model) is model
    assert "refresh" not in str(pj.explain(pj.Jitted(model), (X,)))


def test_each_class_from_an_edited_function_finds_its_counterpart(define_factory):
    scaling = define_factory(field="unused: object = None")
    old = [scaling(2)(X), scaling(3)(X)]
    scaling = define_factory(edit="1 + ")
    triple = scaling(3)
    with pytest.raises(TypeError, match=r"Scale, at \[0\].*\n.*Call that function"):
        pj.refresh(old)
    assert "pj.refresh" in str(pj.explain(pj.Jitted(old[0]), (X,)))
    double = scaling(2)
    new = pj.refresh(old)
    assert eqx.tree_equal(new, [double(), triple()])
    assert_same([layer(X) for layer in new], [1 + X * 2, 1 + X * 3])


def test_other_ways_to_make_several_classes_of_one_name(notebook):
    cell = """
layers = []
for gain in (2, 3):
    class Looped(eqx.Module):
        by = gain
        def __call__(self, x):
            return x * self.by
    layers.append(Looped())
def make(is_negated, base, function):
    class Chosen(eqx.Module):
        if is_negated:
            def __call__(self, x):
                return -x
        else:
            def __call__(self, x):
                return x
    class Derived(base):
        pass
    class Applied(eqx.Module):
        def __call__(self, x):
            return function(x)
    Built = type("Built", (eqx.Module,), {"__call__": lambda self, x: function(x)})
    return [Chosen(), Derived(), Applied(), Built()]
layers += make(False, type(layers[0]), lambda x: x + 1)
layers += make(True, type(layers[1]), lambda x: x + 2)
"""
    exec(cell, vars(notebook))
    assert pj.refresh(notebook.layers) is notebook.layers

"""Edits, mutates and calls random models beside an eager twin."""

import copy
import dataclasses
import pickle
import types

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..helpers import Accumulate, Apply, Block, assert_same, block, values

GAIN = 1


def scale(x, leaf, fixed):
    return x * leaf * fixed


def from_containers(x, table, indices):
    for weight, value in enumerate(table.values()):
        x = x + weight * value
    return x.at[np.array(indices, int) % 4].multiply(0.5)


def from_objects(x, array, box):
    return jnp.tanh(x * box.inner.k + array * box.array)


def from_global(x):
    return x * GAIN + 1


def closure(k):
    def layer(x):
        return x - k

    return pz.nn.Elementwise(layer)


numbers = st.sampled_from([0, 1, True, 2, 2.0, 0.5, -0.0, -1])
KINDS = ["block", "scale", "containers", "objects", "global", "closure", "state"]
recipes = st.recursive(
    st.tuples(st.sampled_from(KINDS), numbers),
    lambda inner: st.tuples(
        st.sampled_from(["sequence", "residual", "jitted"]), st.lists(inner, max_size=3)
    ),
    max_leaves=4,
)
places = st.integers(0, 20)


def build(recipe, wrap):
    kind, k = recipe
    if isinstance(k, list):
        group = pz.nn.Sequential([build(part, wrap) for part in k])
        return {"sequence": lambda g: g, "residual": pz.nn.Residual, "jitted": wrap}[
            kind
        ](group)
    inner = types.SimpleNamespace(k=k)
    box = types.SimpleNamespace(inner=inner, array=np.ones(4, np.float32))
    return {
        "block": lambda: block(0, scale=k),
        "scale": lambda: Apply(scale, k, 1),
        "containers": lambda: Apply(from_containers, {"z": k, "a": jnp.ones(4)}, [0]),
        "objects": lambda: Apply(from_objects, np.ones(4, np.float32), box),
        "global": lambda: pz.nn.Elementwise(from_global),
        "closure": lambda: closure(k),
        "state": lambda: Accumulate(pz.StateVariable(jnp.zeros(4))),
    }[kind]()


def parts(layer):
    """Every layer but the wrappers, without rebuilding any."""
    if isinstance(layer, pj.Jitted):
        return parts(layer.body)
    children = getattr(layer, "sublayers", [getattr(layer, "delta", None)])
    return [layer, *(part for child in children if child for part in parts(child))]


def mutate(layer, k, way):
    if isinstance(layer, pz.nn.Sequential):
        layer.sublayers.reverse()
    elif isinstance(layer, Block):
        layer.weight.value = jnp.full(4 if way else (), k)
    elif isinstance(layer, Accumulate):
        layer.total.value = jnp.full(4, k, "float32" if way else None)
    elif isinstance(layer, pz.nn.Elementwise) and layer.fn.__closure__:
        layer.fn.__closure__[0].cell_contents = k
    elif getattr(layer, "fn", None) is from_containers:
        if way == 0:
            layer.fixed.append(int(k))
        elif way == 1:
            layer.leaf["z"] = k
        else:
            layer.leaf["z"] = layer.leaf.pop("z")
    elif getattr(layer, "fn", None) is from_objects:
        if way == 0:
            layer.fixed.inner.k = k
        else:
            (layer.leaf if way == 1 else layer.fixed.array)[0] = k


class Notebook(stateful.RuleBasedStateMachine):
    @stateful.initialize(
        recipe=st.lists(recipes, min_size=2, max_size=5),
        regions=st.sampled_from(["auto", None, Apply]),
        donate=st.booleans(),
    )
    def start(self, recipe, regions, donate):
        self.set_global(1)
        body = build(("sequence", recipe), pj.Jitted)
        self.ours = pj.Jitted(body, regions=regions, donate_state=donate)
        self.eager = build(("sequence", recipe), lambda layer: layer)
        self.x = jnp.linspace(-1, 1, 4)

    def twins(self, place, cls=object):
        pairs = zip(parts(self.ours), parts(self.eager), strict=True)
        pairs = [pair for pair in pairs if isinstance(pair[1], cls)]
        return pairs[place % len(pairs)]

    @stateful.rule(place=places, k=numbers, way=st.integers(0, 2))
    def mutate_in_place(self, place, k, way):
        for layer in self.twins(place):
            mutate(layer, k, way)

    @stateful.rule(place=places, at=places, recipe=recipes)
    def insert_in_place(self, place, at, recipe):
        ours, eager = self.twins(place, pz.nn.Sequential)
        ours.sublayers.insert(at % 3, build(recipe, pj.Jitted))
        eager.sublayers.insert(at % 3, build(recipe, lambda layer: layer))

    @stateful.rule(place=places, repeat=st.booleans())
    def remove_or_repeat_in_place(self, place, repeat):
        for group in self.twins(place, pz.nn.Sequential):
            if repeat and len(group.sublayers) < 5:
                group.sublayers.extend(group.sublayers[:1])
            else:
                del group.sublayers[:1]

    @stateful.rule(k=numbers)
    def edit_by_selection(self, k):
        self.ours, self.eager = (
            pz.select(model)
            .at_instances_of(Block)
            .apply(lambda b: dataclasses.replace(b, scale=k))
            for model in (self.ours, self.eager)
        )

    @stateful.rule(pickled=st.booleans())
    def duplicate(self, pickled):
        has_closure = any(
            getattr(getattr(p, "fn", 0), "__closure__", 0) for p in parts(self.eager)
        )
        clone = (
            copy.deepcopy
            if has_closure or not pickled
            else lambda m: pickle.loads(pickle.dumps(m))
        )
        self.ours, self.eager = clone(self.ours), clone(self.eager)

    @stateful.rule(k=numbers)
    def set_global(self, k):
        global GAIN
        GAIN = k

    @stateful.rule(wide=st.booleans())
    def change_input(self, wide):
        self.x = jnp.linspace(-2, 1, 4) if wide else jnp.full(4, 0.25)

    @stateful.rule()
    def call_often(self):
        for _ in range(4):
            self.answers_as_eager()

    @stateful.invariant()
    def answers_as_eager(self):
        tol = 1e-4
        assert_same(self.ours(self.x), self.eager(self.x), tol)
        assert_same(values(self.ours), values(self.eager), tol)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*traces in a row")
def test_never_stale():
    stateful.run_state_machine_as_test(
        Notebook, settings=settings(stateful_step_count=14)
    )

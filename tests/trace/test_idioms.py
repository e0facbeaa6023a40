"""Everyday Python gives one answer with regions, without them, and eagerly.

`make soak` runs it for 100,000 calls.
"""

import collections
import os
import warnings

import jax
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same
from .idioms import PARENTS, World, blocks_of, build_block, build_model

pytestmark = pytest.mark.filterwarnings("ignore:.*traces in a row")

CALLS = int(os.environ.get("SOAK_CALLS", "0"))

recipes = st.tuples(st.sampled_from(list(blocks_of(World()))), st.booleans())
places, numbers = st.integers(0, 5), st.integers(-1, 3)
changes = st.one_of(
    st.tuples(st.sampled_from(["global", "closure", "module", "history"]), numbers),
    st.tuples(st.sampled_from(["weight", "tally", "repeat", "remove", "size"]), places),
    st.tuples(st.just("insert"), st.tuples(places, recipes)),
    st.tuples(st.just("parent"), st.sampled_from(list(PARENTS))),
)


class Notebook:
    """One model in a world of its own, and a way to run it."""

    def __init__(self, wrap, parent, layers):
        self.world, self.wrap, self.size = World(), wrap, 3
        self.uses = blocks_of(self.world)
        layers = [build_block(self.uses, recipe) for recipe in layers]
        self.set_model(build_model(self.world, parent, layers))

    def set_model(self, model):
        self.model, self.wrapper = model, self.wrap(model)

    def change(self, what, value):
        world, layers = self.world, self.model.layers
        at = value % len(layers) if isinstance(value, int) else None
        if what == "global":
            world.script.GAIN = value
        elif what == "closure":
            world.cell[0] = value
        elif what == "module":
            world.settings.scale = value
        elif what == "history":
            world.script.HISTORY.append(value)
        elif what == "size":
            self.size = 3 + value % 2
        elif what == "tally":
            layers[at].tally.calls[...] += 10
        elif what == "repeat" and len(layers) < 6:
            layers.append(layers[at])
        elif what == "remove" and len(layers) > 1:
            del layers[at]
        elif what == "insert" and len(layers) < 6:
            layers.insert(value[0], build_block(self.uses, value[1]))
        elif what == "parent":
            self.set_model(build_model(world, value, layers))
        elif what == "weight":
            weight = jax.device_put(np.int32(value))
            edited = [*layers[:at], rebuilt_with(layers[at], weight), *layers[at + 1 :]]
            self.set_model(type(self.model)(edited, self.model.run))

    def call(self):
        result = self.wrapper(jax.device_put(np.arange(self.size, dtype=np.int32)))
        layers = self.model.layers
        return result, [(x.tally.calls.get_value(), x.total.value) for x in layers]


def rebuilt_with(block, weight):
    return type(block)(weight, block.tally, block.total, block.use)


WAYS = [lambda model: model, pj.Jitted, lambda model: pj.Jitted(model, regions=None)]


def compare(counts, repeats):
    @given(
        st.sampled_from(list(PARENTS)),
        st.lists(recipes, min_size=1, max_size=3),
        st.lists(changes, min_size=2, max_size=8),
    )
    def run(parent, layers, steps):
        notebooks = [Notebook(wrap, parent, layers + layers[:1]) for wrap in WAYS]
        counts["models"] += 1
        with pj.watch() as log:
            for step in [("history", 0), *steps]:
                for notebook in notebooks:
                    notebook.change(*step)
                for _ in range(repeats):
                    eager, *ours = [notebook.call() for notebook in notebooks]
                    for found in ours:
                        assert_same(found, eager)
        counts.update(event.kind for event in log.events)
        counts.update(calls=log.calls, changes=len(steps))

    return run


@pytest.mark.slow
def test_regions_answer_as_one_program_and_as_eager():
    counts = collections.Counter()
    compare(counts, repeats=2)()
    assert counts["calls"] > 50
    assert counts["fuse"] > 0


@pytest.mark.slow
@given(
    st.sampled_from(list(PARENTS)),
    st.lists(recipes, min_size=1, max_size=2),
    st.lists(numbers, min_size=1, max_size=3),
)
def test_a_sweep_equals_the_loop(parent, layers, weights):
    def fresh():
        return Notebook(WAYS[0], parent, layers + layers[:1])

    def total(result):
        return sum(
            np.sum(leaf)
            for leaf in jax.tree.leaves(result)
            if not isinstance(leaf, str)
        )

    def one_run(site, weight):
        notebook = fresh()
        blocks = notebook.model.layers
        blocks[site] = rebuilt_with(blocks[site], weight)
        return total(notebook.call()[0])

    model, weights = fresh().model, [jax.device_put(np.int32(x)) for x in weights]
    sites = pz.select(model).at(lambda x: x.layers).at_children()
    x = jax.device_put(np.arange(3, dtype=np.int32))
    found = pj.sweep(sites, rebuilt_with, values=weights, args=(x,), measure=total)
    expected = [[one_run(i, w) for w in weights] for i in range(len(model.layers))]
    assert found.unwrap("site", "value").tolist() == expected


@pytest.mark.skipif(not CALLS, reason="`make soak` runs it")
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.filterwarnings("always:No difference")
def test_soak(half):
    counts, rounds = collections.Counter(), 0
    while counts["calls"] < CALLS / 2:
        # Five calls are enough for a program to start before its model is checked.
        run = compare(counts, repeats=5)
        seed(2 * rounds + half)(settings(max_examples=50, derandomize=False)(run))()
        rounds += 1
    warnings.warn(f"No difference in {dict(counts)}", stacklevel=1)

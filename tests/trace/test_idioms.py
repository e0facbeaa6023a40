"""Everyday Python gives one answer with regions, without them, with reuse, and eagerly.

`make soak` runs it for 100,000 calls.
"""

import collections
import contextlib
import gc
import os
import signal
import sys
import threading
import time
import warnings

import jax
import numpy as np
import pytest
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same
from .idioms import (
    PARENTS,
    InNnx,
    Masked,
    Plain,
    Tally,
    World,
    blocks_of,
    build_block,
    build_model,
    with_fields,
    with_tally,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*traces in a row")

CALLS = int(os.environ.get("SOAK_CALLS", "0"))

recipes = st.tuples(
    st.sampled_from(list(blocks_of(World()))), st.sampled_from([Plain, Masked, InNnx])
)
places = st.integers(0, 5)
numbers = st.integers(-1, 3)
changes = st.one_of(
    st.tuples(st.sampled_from(["global", "closure", "module", "history"]), numbers),
    st.tuples(st.sampled_from(["weight", "tally", "repeat", "remove", "size"]), places),
    st.tuples(st.just("fails"), st.booleans()),
    st.tuples(st.sampled_from(["gradient", "signal", "after"]), places),
    st.tuples(st.just("insert"), st.tuples(places, recipes)),
    st.tuples(st.just("parent"), st.sampled_from(list(PARENTS))),
)


class Notebook:
    """One model in a world of its own, and a way to run it."""

    def __init__(self, wrap, parent, layers):
        self.world = World()
        self.wrap = wrap
        self.size = 3
        self.uses = blocks_of(self.world)
        layers = [build_block(self.uses, recipe) for recipe in layers]
        self.set_model(build_model(self.world, parent, layers))

    def set_model(self, model):
        self.model = model
        self.wrapper = self.wrap(model)

    def change(self, what, value):
        world = self.world
        layers = self.model.layers
        at = value % len(layers) if isinstance(value, int) else None
        if what == "global":
            world.script.GAIN = value
        elif what == "closure":
            world.cell[0] = value
        elif what == "module":
            world.settings.scale = value
        elif what == "history":
            world.script.HISTORY.append(value)
        elif what == "fails":
            world.script.FAILS = value
            layers[-1] = build_block(self.uses, ("may fail", Plain))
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
        elif what == "after":
            new = pj.after(pz.select(layers[at]), pj.Steer(value))
            layers[at] = with_tally(new, layers[at].tally)
        elif what == "weight":
            weight = jax.device_put(np.int32(value))
            edited = [*layers[:at], rebuilt_with(layers[at], weight), *layers[at + 1 :]]
            self.set_model(type(self.model)(edited, self.model.run))

    def state(self):
        return [
            (x.tally.calls.get_value(), x.tally.last, x.total.value)
            for x in self.model.layers
        ]

    def set_state(self, state):
        for x, (calls, last, total) in zip(self.model.layers, state, strict=True):
            x.tally.calls[...] = calls
            x.tally.last = last
            x.total.value = total
        self.world.script.LOSSES.clear()

    def call(self):
        before = self.state()
        x = jax.device_put(np.arange(self.size, dtype=np.int32))
        try:
            return self.wrapper(x), self.state()
        except LookupError as error:
            # A wrapper writes nothing if it fails. The plain model keeps what it wrote.
            if self.wrapper is not self.model:
                assert_same(self.state(), before)
            self.set_state(before)
            return str(error), before

    def bits(self):
        """What a call gives and writes. The state is reset afterwards."""
        before = self.state()
        draws = self.world.rng.bit_generator.state
        found = [np.asarray(x).tobytes() for x in jax.tree.leaves(self.call())]
        self.set_state(before)
        self.world.rng.bit_generator.state = draws
        return found

    def gradient(self):
        def total(x):  # Variables hold tracers afterwards, so it has its own.
            layers = [
                with_fields(x, tally=Tally(), total=pz.StateVariable(0, label="total"))
                for x in self.model.layers
            ]
            y, losses, _ = self.wrap(type(self.model)(layers, self.model.run))(x)
            return y.sum() + losses

        try:
            return jax.grad(total)(np.arange(self.size, dtype=np.float32))
        except LookupError as error:
            self.world.script.LOSSES.clear()
            return str(error)

    def interrupted_call(self, seconds):
        """Makes a call that a timer's signal may cut short, and resets the state."""
        fired = []
        before = self.state()
        draws = self.world.rng.bit_generator.state
        is_armed = False

        def expire(_, frame):
            if is_armed and can_raise_in(frame):
                fired.append(True)
                raise TimeoutError

        # Python drops an exception in a finalizer, whoever's code that has called.
        report = sys.unraisablehook
        sys.unraisablehook = lambda _: fired.pop()
        old = signal.signal(signal.SIGALRM, expire)
        try:
            signal.setitimer(signal.ITIMER_REAL, seconds, 1e-3)
            is_armed = True
            self.wrapper(jax.device_put(np.arange(self.size, dtype=np.int32)))
            is_armed = False
            assert not fired, "The signal's exception was swallowed."
        except (TimeoutError, LookupError):
            is_armed = False
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, old)
            sys.unraisablehook = report
        self.set_state(before)
        self.world.rng.bit_generator.state = draws
        return len(fired)


def can_raise_in(frame):
    """In our code or the model's. JAX's own state does not survive every exception."""
    name = frame.f_globals.get("__name__", "")
    is_handling = isinstance(sys.exception(), TimeoutError)
    is_ours = name.startswith(("penzai_jit", "script", "tests.trace.idioms"))
    return is_ours and not is_handling


@contextlib.contextmanager
def writing_on_a_thread(notebooks, counts):
    """Another thread appends to each notebook's queue, and must lose nothing."""
    queues = [x.world.script.QUEUE for x in notebooks]
    done = threading.Event()
    written = []

    def write():
        while not done.is_set():
            item = len(written)
            written.append(item)
            for queue in queues:
                queue.append(item)
            time.sleep(0.005)

    thread = threading.Thread(target=write)
    thread.start()
    try:
        yield
    finally:
        done.set(), thread.join()
    for queue in queues:
        assert [x for x in queue if x is not None] == written
        queue.clear()
    counts["writes"] += len(written)


def rebuilt_with(block, weight):
    return with_fields(block, weight=weight)


WAYS = [
    lambda model: model,
    pj.Jitted,
    lambda model: pj.Jitted(model, regions=None),
    lambda model: pj.Jitted(model, reuse=True),
]


def agree(answers):
    for found in answers[1:]:
        assert_same(found, answers[0])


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
                with writing_on_a_thread(notebooks, counts):
                    if step[0] == "signal":
                        for notebook in notebooks[1:]:
                            notebook.change("size", step[1])
                            counts["signals"] += notebook.interrupted_call(
                                2 ** step[1] / 1000
                            )
                        notebooks[0].change("size", step[1])
                    if step[0] == "gradient":
                        agree([notebook.gradient() for notebook in notebooks])
                        counts["gradients"] += len(WAYS) - 1
                    agree([notebook.call() for notebook in notebooks])
                for _ in range(repeats - 1):
                    found = [notebook.call() for notebook in notebooks]
                    agree(found)
                    counts["failures"] += (len(WAYS) - 1) * (found[0][0] == "mine")
                assert gc.isenabled() and type(vars(Plain)["__call__"]) is type(compare)
            reused = [notebooks[-1].bits() for _ in range(2)]
            pj.clear_cache()
            assert reused == [notebooks[-1].bits()] * 2
        counts.update(event.kind for event in log.events)
        counts.update(calls=log.calls, changes=len(steps), reused=log.reused)

    return run


@pytest.mark.slow
def test_regions_answer_as_one_program_and_as_eager():
    counts = collections.Counter()
    compare(counts, repeats=2)()
    assert counts["calls"] > 50
    assert counts["fuse"] > 0
    assert counts["reused"] > 0


@pytest.mark.slow
@given(
    st.sampled_from(list(PARENTS)),
    st.lists(recipes.filter(lambda x: x[0] != "draws"), min_size=1, max_size=2),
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

    model = fresh().model
    weights = [jax.device_put(np.int32(x)) for x in weights]
    sites = pz.select(model).at(lambda x: x.layers).at_children()
    x = jax.device_put(np.arange(3, dtype=np.int32))
    found = pj.sweep(sites, rebuilt_with, values=weights, args=(x,), measure=total)
    expected = [[one_run(i, w) for w in weights] for i in range(len(model.layers))]
    assert found.unwrap("site", "value").tolist() == expected


@pytest.mark.skipif(not CALLS, reason="`make soak` runs it")
@pytest.mark.parametrize("half", [0, 1])
@pytest.mark.filterwarnings("always:No difference")
def test_soak(half):
    counts = collections.Counter()
    rounds = 0
    while counts["calls"] < CALLS / 2:
        # From the fifth call, a program starts before its model is checked.
        run = compare(counts, repeats=16)
        # Signals and threads do not repeat, so a failure cannot be shrunk.
        options = settings(max_examples=50, derandomize=False, phases=[Phase.generate])
        seed(2 * rounds + half)(options(run))()
        print(dict(counts), flush=True)
        rounds += 1
    warnings.warn(f"No difference in {dict(counts)}", stacklevel=1)

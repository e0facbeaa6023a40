"""NNX's variables, random streams and shared references, in and around wrappers."""

import pickle

import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, compiles, import_nnx

nnx = import_nnx()
X = jnp.sin(jnp.arange(12.0)).reshape(3, 4)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout, self.rngs = nnx.Dropout(0.3), rngs

    def __call__(self, x):
        return x + self.dropout(self.norm(self.linear(x)), rngs=self.rngs)


class Model(nnx.Module):
    """All blocks draw from one stream, and two of them have one kernel."""

    def __init__(self, wrap=lambda x: x):
        rngs = nnx.Rngs(0)
        blocks = [Block(rngs) for _ in range(4)]
        blocks[2].linear.kernel = blocks[0].linear.kernel
        self.blocks = nnx.List(map(wrap, blocks))

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def state_of(model):
    state = nnx.state(model, nnx.Not(nnx.RngKey))
    return [jnp.asarray(x) for x in jax.tree.leaves(state)]


def blocks_of(model):
    return pz.select(model).at_instances_of(Block)


def loss(model):
    return jnp.sin(model(X)).sum()


def test_regions_keep_state_streams_and_ties():
    ours, eager = pj.Jitted(Model()), Model()
    for index in range(3):
        with compiles() as seen:
            found = ours(X)
        assert_same(found, eager(X), 1e-4)
        assert index == 0 or seen.count == 0
    assert_same(state_of(ours.body), state_of(eager), 1e-4)
    assert max(len(x.paths) for x in pj.lower(ours, (X,)).programs) >= 3
    ours.eval(), eager.eval()
    assert_same(ours(X), eager(X), 1e-4)


def test_an_edited_copy_keeps_what_was_shared():
    model, eager = Model(), Model()
    before = state_of(model)
    edited = pj.after(blocks_of(pj.Jitted(model)).pick_nth_selected(2), pj.Steer(0.0))
    first, _, third, _ = edited.blocks
    assert first.rngs.default.count is third.rngs.default.count
    assert first.linear.kernel is third.linear.kernel
    assert first.norm.mean is not third.norm.mean
    for _ in range(2):
        assert_same(edited(X), eager(X), 1e-4)
    assert_same(state_of(model), before)


def test_recording_changes_nothing():
    model = Model()
    before = state_of(model)
    found = pj.record(blocks_of(model), args=(X,))
    assert_same(state_of(model), before)
    assert_same(found.values[-1], model(X), 1e-4)


def test_a_wrapper_is_a_child():
    ours, eager = Model(pj.Jitted), Model()
    assert_same(ours(X), eager(X), 1e-4)
    assert_same(state_of(ours), state_of(eager), 1e-4)
    slopes = [jax.tree.leaves(nnx.grad(loss)(x)) for x in (ours, eager)]
    assert_same(*slopes, 1e-3)
    assert_same(nnx.jit(loss)(ours), loss(eager), 1e-4)
    ours.eval(), eager.eval()
    assert ours.blocks[1].dropout.deterministic
    assert_same(nnx.merge(*nnx.split(ours))(X), eager(X), 1e-4)

    saved = pickle.dumps(nnx.to_pure_dict(nnx.state(ours, nnx.Not(nnx.RngKey))))
    fresh = Model(pj.Jitted)
    fresh.eval(), fresh(X)
    nnx.update(fresh, pickle.loads(saved))
    assert_same(fresh(X), eager(X), 1e-4)


@pytest.mark.full
@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy])
def test_tabulate(wrap):
    for model in wrap(Model()), Model(wrap):
        assert "BatchNorm" in nnx.tabulate(model, X, console_kwargs={"width": 200})
        assert_same(model(X), Model()(X), 1e-4)


def test_nnx_transformations_in_a_body_that_names_nnx():
    axes = nnx.StateAxes({(nnx.Param, "params"): 0, ...: None})

    class Scanned(nnx.Module):
        @nnx.split_rngs(splits=3, only="params")
        @nnx.vmap(in_axes=(axes, axes))
        def __init__(self, rngs):
            self.linear = nnx.Linear(4, 4, rngs=rngs)
            self.norm = nnx.BatchNorm(4, rngs=rngs)

        @nnx.scan(in_axes=(axes, nnx.Carry))
        def __call__(self, x):
            return nnx.gelu(self.norm(self.linear(x))), None

    ours, eager = (Scanned(nnx.Rngs(params=0)) for _ in range(2))
    assert_same(pj.Jitted(ours)(X), eager(X), 1e-4)


def test_hijax_variables_are_refused_with_a_fix():
    model = nnx.with_vars(nnx.Linear(4, 2, rngs=nnx.Rngs(0)), hijax=True)
    with pytest.raises(TypeError, match="hijax=False"):
        pj.Jitted(model)(X)
    assert_same(pj.Jitted(nnx.with_vars(model, hijax=False))(X), model(X))


class Memory(nnx.Module):
    def __init__(self):
        self.total = nnx.Cache(jnp.zeros_like(X))


class Options(nnx.Module):
    """It has no variable."""

    def __init__(self):
        self.gain = 0.5


class Remembering(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)

    def __call__(self, x, memory, options):
        memory.total[...] += self.linear(x)
        return x + options.gain * memory.total[...]


class Stack(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List(Remembering(rngs) for _ in range(4))

    def __call__(self, x, memories, options):
        for block, memory in zip(self.blocks, memories, strict=True):
            x = block(x, memory, options)
        return x


def test_blocks_that_are_given_modules_share_their_traces():
    model = Stack()
    ours, eager = (nnx.List(Memory() for _ in range(4)) for _ in range(2))
    options = Options()
    for block in 1, 2:
        edited = pj.after(pj.at_modules(model, f"blocks.{block}.linear"), pj.Steer(1.0))
        with pj.watch() as log:
            found = pj.Jitted(edited)(X, ours, options)
        assert_same(found, edited(X, eager, options))
        assert_same(state_of(ours), state_of(eager))
        assert "fuse" not in str(log)
    assert (log.traces, log.compiles) == (1, 0)
    options.gain = 2.0
    assert_same(pj.Jitted(edited)(X, ours, options), edited(X, eager, options))

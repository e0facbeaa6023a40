"""`reuse=True` skips pieces, and otherwise behaves as a wrapper without it."""

import dataclasses
import gc
import pickle
import threading
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj

from ..editing.models import MASK, TOKENS, WIDTH, build
from ..helpers import (
    Accumulate,
    Apply,
    Block,
    assert_same,
    block,
    blocks,
    compiles,
    ones,
    tokens,
    transformer,
)

LARGE = 1 << 17  # So many floats are known by identity.


def reusing(model, **options):
    return pj.Jitted(model, reuse=True, **options)


def ran(call, *args):
    """The result, and the index of each block that has run."""
    with pj.watch() as log:
        result = call(*args)
    (pieces,) = log.runs
    assert log.reused == sum(not x.runs for x in pieces)
    return result, "".join(x.path[-2] for x in pieces if x.runs and x.path[-1] == "]")


def bits(tree):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


@pytest.mark.costly
@pytest.mark.parametrize("library", ["penzai", "equinox", "nnx"])
def test_only_the_blocks_from_an_edit_on_run(library):
    own = build(library)
    model = reusing(own.model)
    first, order = ran(model, TOKENS, MASK)
    assert order == "0123"
    again, order = ran(reusing(own.model), np.asarray(TOKENS), MASK + False)
    assert (order, bits(again)) == ("", bits(first))
    site = pz.select(model).at(lambda m: m.body.blocks[2].attention)
    for scale, expected in (1, "23"), (2, "23"), (1, ""):
        edited = pj.after(site, pj.Steer(jnp.full(WIDTH, scale / 4)))
        found, order = ran(edited, TOKENS, MASK)
        assert order == expected
        assert_same(found, edited.body(TOKENS, MASK), 1e-4)
    pj.clear_cache()
    assert pj.cache_info().reuse_bytes == 0
    assert ran(edited, TOKENS, MASK)[1] == "0123"
    assert bits(edited(TOKENS, MASK)) == bits(found)


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [lambda x: x, pj.Bucketed])
def test_a_transformer_reuses_across_edits_recordings_and_sweeps(wrap):
    model = wrap(reusing(transformer(4)))
    model(tokens())
    site = pz.select(model).at_instances_of(TransformerBlock).pick_nth_selected(2)
    edited = site.insert_after(pj.Steer(pz.nx.ones({"embedding": 16}), positions=2))
    with pj.watch() as log:
        found = edited(tokens())
    assert log.reused == 4
    assert_same(found, pj.unwrap(edited)(tokens()), 1e-4)
    if wrap is not pj.Bucketed:
        with pj.watch() as log:
            pj.record(site, args=(tokens(),), result=False)
            pj.sweep(
                site,
                lambda x, v: pz.nn.Sequential([x, pj.Steer(v)]),
                values=jnp.arange(2.0),
                args=(tokens(),),
                measure=lambda y: y[{"seq": -1}],
            )
        assert [[x.runs for x in run[:3]] for run in log.runs] == [[False] * 3] * 2


class Keyed(eqx.Module):
    layers: list
    offset: jax.Array

    def __call__(self, x, key):
        keys = jax.random.split(key, len(self.layers))
        for i, layer in enumerate(self.layers):
            x = layer(x + 2 * self.offset if i == 6 else x, keys[i])
        return x


class Noisy(eqx.Module):
    weight: jax.Array

    def __call__(self, x, key):
        return x * self.weight + jax.random.normal(key, x.shape)


def test_glue_stays_in_its_place_and_shares_programs():
    model = reusing(Keyed([Noisy(ones() / (i + 1)) for i in range(8)], ones()))
    x = ones()
    key = jax.random.key(0)
    with pj.watch() as log:
        assert_same(model(x, key), model.body(x, key))
    assert log.compiles <= 5
    edited = eqx.tree_at(lambda m: m.body.offset, model, 3 * x)
    found, order = ran(edited, x, jax.random.key(0))
    assert order == "67"
    assert_same(found, edited.body(x, key))
    assert ran(edited, x, jax.random.key(1))[1] == "01234567"


def test_changed_weights_statics_and_numpy_data():
    model = reusing(blocks(3))
    x = np.ones(4, np.float32)
    model(x)
    model.sublayers[1].weight.value *= 2
    assert ran(model, x)[1] == "12"
    x[0] = 5
    found, order = ran(model, x)
    assert order == "012"
    assert_same(found, model.body(x))
    for scale in 2.0, 3.0, 4.0, 3.0:
        model.sublayers[2] = dataclasses.replace(model.sublayers[2], scale=scale)
        assert_same(model(x), model.body(x))
    large = np.ones(LARGE, np.float32)
    total = reusing(jnp.sum)
    assert total(large) == LARGE
    large[-1] = 2
    assert total(large) == LARGE + 1


def test_equal_bytes_are_not_enough():
    double = reusing(lambda x: x * 2)
    zeros = [
        jnp.zeros(4),
        jnp.zeros(4, int),
        jnp.zeros((2, 2)),
        jnp.zeros(()),
        -ones() * 0,
    ]
    placed = jax.device_put(zeros[0], jax.devices()[-1])
    for x in *zeros, placed, jnp.asarray(0.0):
        ours = double(x)
        theirs = pj.Jitted(double.body)(x)
        assert (bits(ours), jax.typeof(ours)) == (bits(theirs), jax.typeof(theirs))
        assert (ours.committed, ours.sharding) == (theirs.committed, theirs.sharding)
    draw = reusing(jax.random.normal)
    key = jax.random.key(0)
    for flag in True, False:
        with jax.threefry_partitionable(flag):
            assert_same(draw(key, (4,)), jax.random.normal(key, (4,)))


def test_results_belong_to_the_caller():
    model = reusing(blocks(2))
    first = model(ones())
    second = model(ones())
    expected = bits(first)
    first.delete()
    jax.jit(jnp.sin, donate_argnums=0)(model(ones()))
    found, order = ran(model, ones())
    assert (bits(second), bits(found), order) == (expected, expected, "")


def test_a_deleted_input_raises():
    model = reusing(blocks(2))
    x = ones()
    model(x)
    x.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        model(x)


@pytest.mark.parametrize("options", [{}, {"donate_state": True}, {"donate": "all"}])
def test_state_and_streams_move_on(options):
    def make(**options):
        stream = pz.RandomStream.from_base_key(jax.random.key(0))
        noise = Apply(lambda x, s, _: x + jax.random.normal(s.next_key(), (4,)), stream)
        total = Accumulate(pz.StateVariable(ones()))
        layers = [block(0), block(1), total, block(2), noise]
        return pj.Jitted(pz.nn.Sequential(layers), **options)

    for _ in range(2):  # The second model starts from a state that has been seen.
        ours = make(reuse=True, **options)
        theirs = make(**options)
        for _ in range(3):
            xs = ones(), ones()
            olds = [x.sublayers[2].total.value for x in (ours, theirs)]
            assert_same(ours(xs[0]), theirs(xs[1]))
            assert olds[0].is_deleted() == olds[1].is_deleted()
            assert xs[0].is_deleted() == xs[1].is_deleted()


def test_callbacks_always_run():
    seen = []
    draws = iter(range(9))

    def drawn(x, *_):
        return x + jax.pure_callback(lambda: np.float32(next(draws)), x[0])

    layers = [block(0), block(1), pj.FromNumpy(seen.append), block(2), Apply(drawn)]
    model = reusing(pz.nn.Sequential(layers))
    with pj.watch() as log:
        first, second = (model(ones()).block_until_ready() for _ in range(2))
    assert (len(seen), log.reused) == (2, 2)
    assert_same(second, first + 1)


def test_the_bound_holds_and_only_the_last_outputs_are_needed():
    model = reusing(blocks(6))
    x = jnp.ones((64, 4))
    with pj.config(reuse_bytes=3 * x.nbytes):
        model(x)
        assert pj.cache_info().reuse_bytes == 3 * x.nbytes
        model.sublayers[5].weight.value *= 2
        assert ran(model, x)[1] == "5"
        with pj.config(reuse_bytes=0):
            assert pj.cache_info().reuse_bytes == 0
            assert ran(model, x)[1] == ran(model, x)[1] == "012345"
    for bad in -1, "1 GiB", None, True, float("nan"):
        with pytest.raises((TypeError, ValueError), match="reuse_bytes"):
            pj.config(reuse_bytes=bad)
    with pytest.raises(TypeError, match="reuse must be"):
        pj.Jitted(abs, reuse=1)


@pytest.mark.parametrize("use", [jnp.sin, jax.lax.stop_gradient, jax.jit(lambda x: x)])
def test_a_dropped_models_weights_and_what_they_gave_are_freed(use):
    model = reusing(Apply(lambda x, weight, _: use(weight), jnp.ones(LARGE)))
    result = model(ones())
    weight = weakref.ref(model.leaf)
    del model, result
    gc.collect()
    assert weight() is None
    assert pj.cache_info().reuse_bytes == 0


def test_explain_and_the_log_show_the_pieces():
    model = reusing(blocks(4))
    assert pj.explain(model, (ones(),)).pieces == ()
    model(ones())
    model.sublayers[3].weight.value *= 2
    with compiles() as seen:
        explanation = pj.explain(model, (np.ones(4, np.float32),))
    assert [x.runs for x in explanation.pieces] == [False, False, False, True]
    assert "skip 3 pieces, .body.sublayers[0] to .body.sublayers[2]" in str(explanation)
    assert seen.count == 0
    abstract = pj.explain(model, (jax.ShapeDtypeStruct((4,), np.float32),))
    assert all(x.runs for x in abstract.pieces)
    with pj.watch() as log:
        model(ones())
    assert log.runs == [explanation.pieces]
    for text in str(log), treescope.render_to_text(log), log._table().html():
        assert "reused: 3" in text
        assert "1 piece, .body.sublayers[3]" in text
    assert pickle.loads(pickle.dumps(log)).reused == 3
    assert pickle.loads(pickle.dumps(model)).reuse


def test_transformations_and_nans():
    model = reusing(blocks(2))
    model(ones())
    for transform in jax.jacrev, jax.jit:
        expected = transform(lambda x: model.body(x))(ones())
        assert_same(transform(lambda x: model(x))(ones()), expected)
    broken = reusing(jnp.log)
    broken(-ones())
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        broken(-ones())


def test_threads():
    model = reusing(blocks(4))
    wrong = []
    expected = [bits(pj.Jitted(model.body)(i * ones())) for i in range(4)]

    def work():
        with pj.config(reuse_bytes=2000):
            for i in [0, 1, 2, 3, 1, 1] * 10:
                wrong.extend([i] * (bits(model(i * ones())) != expected[i]))

    threads = [threading.Thread(target=work) for _ in range(3)]
    [x.start() for x in threads], [x.join() for x in threads]
    assert not wrong
    assert 0 < pj.cache_info().reuse_bytes <= 2000


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(0, 9))))
def test_the_bits_do_not_depend_on_what_was_kept(steps):
    model = reusing(blocks(4))
    for index, scale, entries in steps:
        site = pz.select(model).at_instances_of(Block).pick_nth_selected(index)
        model = site.at(lambda x: x.weight).set(block(scale).weight.freeze())
        with pj.config(reuse_bytes=256 * entries):
            assert bits(model(ones())) == bits(pj.Jitted(model.body)(ones()))

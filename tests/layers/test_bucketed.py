"""Padding never changes an answer, and a new length compiles nothing."""

import copy

import cloudpickle as pickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.models.transformer import model_parts, sampling_mode
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._layers.bucketed import default_size
from penzai_jit.demo._models import knock_out_head

from ..helpers import (
    Accumulate,
    Apply,
    assert_same,
    compiles,
    tokens,
    transformer,
    values,
)

MODEL = transformer(2)


def ramp(length, axis="seq"):
    return pz.nx.wrap(np.linspace(1, 2, length, dtype=np.float32), axis)


def along(function):
    return lambda x, **_: pz.nx.nmap(function)(x.untag("seq")).tag("seq")


@given(st.integers(1, 10**6))
def test_default_sizes_waste_little(length):
    size = default_size(length)
    assert length <= size <= max(32, 1.5 * length)
    assert default_size(size) == size


def test_new_lengths_compile_nothing():
    model, prompts = pj.Bucketed(pj.Jitted(MODEL)), list(map(tokens, range(1, 32)))
    model(prompts[4])
    with compiles() as seen, pj.config(on_retrace="raise"):
        found = list(map(model, prompts))
    assert seen.count == 0
    whole = MODEL(prompts[-1]).unwrap("seq", "vocabulary")
    for length, logits in enumerate(found, 1):
        assert list(logits.named_shape.items()) == [("seq", length), ("vocabulary", 32)]
        np.testing.assert_allclose(
            logits.data_array, np.array(whole)[:length], atol=1e-4
        )


def test_it_is_an_ordinary_layer():
    model = pj.Bucketed(pj.Jitted(MODEL), sizes=[12, 8])
    assert (model.sizes, model.metadata, pj.unwrap(model)) == (
        (8, 12),
        MODEL.metadata,
        MODEL,
    )
    assert "pads 'seq'" in treescope.render_to_text(model)
    knock_out_head(model, 0, 0)(tokens(5))
    moved = knock_out_head(model, 1, 0)
    with pj.watch() as log:
        result = moved(tokens(7))
    assert log.compiles == 0
    assert_same(result, pj.unwrap(moved)(tokens(7)), 1e-4)
    assert_same(pickle.loads(pickle.dumps(moved))(tokens(7)), result)
    assert pj.swap_backend(model, "numpy")(tokens(3)).named_shape["seq"] == 3


def test_positions_and_batches_follow():
    ids = pz.nx.wrap(np.arange(10, dtype=np.int32).reshape(5, 2), "seq", "batch")
    positions = pz.nx.wrap(np.array([0, 1, 5, 6, 9], np.int32), "seq")
    ours = pj.Bucketed(pj.Jitted(MODEL))(ids, token_positions=positions)
    assert_same(ours, MODEL(ids, token_positions=positions), 1e-4)


def test_saved_activations_are_cropped_and_cost_no_traces():
    saved = [pz.StateVariable(None) for _ in range(2)]
    blocks = pz.select(MODEL).at_instances_of(model_parts.TransformerBlock)
    plain = blocks.pick_nth_selected(1).insert_after(SaveIntermediate(saved[0]))
    softmax = pz.select(plain).at_instances_of(pz.nn.Softmax).pick_nth_selected(0)
    plain = softmax.insert_after(SaveIntermediate(saved[1]))
    model = pj.Bucketed(pj.Jitted(plain))
    model(tokens(3)), model(tokens(4))
    with pj.config(on_retrace="raise"):
        for length in (9, 2, 7):
            model(tokens(length))
    ours = [x.value for x in saved]
    plain(tokens(7))
    assert_same(ours, [x.value for x in saved], 1e-4)


@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy, lambda f: f])
@pytest.mark.parametrize(
    "body",
    [
        along(jnp.cumsum),
        along(lambda x: jnp.log(x)[1:]),
        along(lambda x: jnp.tril(jnp.ones((len(x), len(x)))) @ jnp.log(x)),
        lambda x: {"first": x[{"seq": 0}], "plain": x.unwrap("seq"), "name": "a"},
        lambda x: x.untag("seq").tag("other") * x,
    ],
)
@pytest.mark.parametrize("sizes", [None, [24]])
def test_causal_bodies(body, wrap, sizes):
    for length in (3, 16, 19):
        ours, eager = (
            pj.Bucketed(wrap(body), sizes=sizes)(ramp(length)),
            body(ramp(length)),
        )
        assert_same(ours, eager)


def without_masks(model):
    return (
        pz.select(model)
        .at_instances_of(pz.nn.ApplyCausalAttentionMask)
        .remove_from_parent()
    )


@pytest.mark.parametrize("length", [1, 5, 20])
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda x: x.untag("seq").mean(), "the result has no axis 'seq'"),
        (lambda x: x.untag("seq").max(), "the result has no axis 'seq'"),
        (lambda x: (x, x[{"seq": -1}]), r"the result\[1\] has no axis"),
        (lambda x: x - x.untag("seq").mean(), "depends on later ones"),
        (lambda x: x + 1e-3 * x.untag("seq").mean(), "depends on later ones"),
        (along(lambda x: jnp.roll(x, -1)), "depends on later ones"),
        (lambda x: x / x.named_shape["seq"], "depends on later ones"),
        (lambda x: x.named_shape["seq"], "depends on the length"),
        (along(lambda x: x[::2]), "one entry for each position"),
    ],
)
def test_other_bodies_are_refused(body, cause, length):
    model = pj.Bucketed(pj.Jitted(body))
    for _ in range(2):
        with pytest.raises(ValueError, match=cause):
            model(ramp(length))


@pytest.mark.torch
@pytest.mark.hub
def test_a_model_that_amplifies_rounding_is_not_refused():
    model = pj.Bucketed(pj.Jitted(pj.lm.load("EleutherAI/pythia-14m")))
    for length in (52, 20):
        ids = np.random.default_rng(0).integers(0, 49152, length, np.int32)
        assert model(pz.nx.wrap(ids, "seq")).named_shape["seq"] == length


def test_bidirectional_attention_is_refused():
    with pytest.raises(ValueError, match="depends on later ones"):
        pj.Bucketed(pj.Jitted(without_masks(MODEL)))(pz.nx.zeros({"seq": 15}, int))


@pytest.mark.parametrize("donates", [False, True])
def test_a_cache_is_refused_and_left_as_it_was(donates):
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(MODEL, 64, {})
    cached(tokens(2))
    olds, expected = values(cached), copy.deepcopy(values(cached))
    with pytest.raises(ValueError, match=r"variable \d+ \('sampler/cache"):
        pj.Bucketed(pj.Jitted(cached, donate_state=donates))(tokens(3))
    assert all(a is b for a, b in zip(values(cached), olds, strict=True))
    assert_same(olds, expected)


def test_a_body_that_changes_is_tried_again():
    later = [0]
    model = pj.Bucketed(pj.Jitted(along(lambda x: x + later[0] * x.sum())))
    model(ramp(3))
    later[0] = 1
    with pytest.raises(ValueError, match="later ones"):
        model(ramp(3))


def test_trials_are_not_the_users_calls():
    seen = []
    with pj.config(on_retrace="raise", post_hook=lambda *_: seen.append(1)):
        pj.Bucketed(pj.Jitted(along(jnp.cumprod)))(ramp(3))
    assert seen == [1]


def test_state_is_written_once():
    calls = Accumulate(pz.StateVariable(jnp.zeros(2)))
    model = pj.Bucketed(
        pj.Jitted(Apply(lambda x, f, _: x * f(1.0)[0], calls), donate_state=True)
    )
    assert_same([model(ramp(n)) for n in (3, 5)], [ramp(3) * 2, ramp(5) * 4])


def test_an_array_in_the_body_is_not_padded():
    held = pz.StateVariable(old := ramp(3))
    for body in (Apply(lambda x, y, _: x + y, ramp(3)), Accumulate(held)):
        with pytest.raises(ValueError, match="Bucketed had padded 'seq' from 3 to 16"):
            pj.Bucketed(pj.Jitted(body))(ramp(3))
    assert_same(held.value, old)


def test_under_transformations():
    body = Apply(lambda x, w, _: along(jnp.cumsum)(x * w), jnp.float32(2))

    def loss(model, x):
        return (model(x) ** 2).data_array.sum()

    model, grad = pj.Bucketed(pj.Jitted(body)), jax.grad(loss, (0, 1))
    grad(model, ramp(3))
    with pj.watch() as log:
        ours = grad(model, ramp(5))
    assert log.compiles == 0
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(grad(body, ramp(5))))
    assert_same(jax.jit(loss)(model, ramp(5)), loss(body, ramp(5)))
    assert_same(pj.Jitted(model)(ramp(5)), body(ramp(5)))


def test_a_committed_input_keeps_its_device():
    device = jax.devices("cpu")[2]
    result = pj.Bucketed(pj.Jitted(lambda x: x + 1), "time")(
        jax.device_put(ramp(3, "time"), device)
    )
    assert (result.data_array.devices(), result.data_array.committed) == (
        {device},
        True,
    )


def test_many_lengths_get_a_warning_that_names_it():
    model = pj.Jitted(lambda x: x * 3)
    with pytest.warns(UserWarning, match=r"pj.Bucketed\(model, 'time'\)") as caught:
        for length in range(1, 9):
            model(ramp(length, "time"))
    assert len(caught) == 1
    for length in (9, 17, 33, 49, 65, 97, 129, 256, 257):
        pj.Bucketed(model, "time")(ramp(length, "time"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pj.Bucketed(3), "must be callable"),
        (lambda: pj.Bucketed(abs, 0), "axis must be"),
        (lambda: pj.Bucketed(abs, sizes=[]), "sizes must be"),
        (lambda: pj.Bucketed(abs, sizes=[0, 4]), "sizes must be"),
        (lambda: pj.Bucketed(abs, sizes=4), "sizes must be"),
        (lambda: pj.Bucketed(abs, sizes=[4])(ramp(5)), "largest of sizes is 4"),
        (lambda: pj.Bucketed(abs)(jnp.ones(3)), "no argument has that axis"),
        (lambda: pj.Bucketed(max)(ramp(2), y=ramp(3)), "argument y has 3"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

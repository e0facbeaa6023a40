"""Generation equals a loop over the unwrapped model, without a cache."""

import collections
import dataclasses
import gc
import itertools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._base import progress
from penzai_jit.demo._models import knock_out_head
from penzai_jit.lm._generation import cache, decoders
from penzai_jit.lm._generation.sampling import NextToken, Sampler, _nucleus

from ..helpers import Apply, compiles, tokens, transformer

MODEL = transformer(2)
KEY = jax.random.key(0)


def listed(array):
    return array.unwrap("seq").tolist()


def named(ids):
    return pz.nx.wrap(np.array(ids, np.int32), "seq")


def assert_greedy(model, prompt, new):
    """One eager call gives the prediction at every position."""
    logits = pj.unwrap(model)(named([*prompt, *new[:-1]])).unwrap("seq", "vocabulary")
    assert np.argmax(logits, 1)[len(prompt) - 1 :].tolist() == new


@pytest.mark.costly
@pytest.mark.parametrize(
    "wrap", [lambda x: x, pj.Jitted, pj.OnNumpy, lambda x: pj.Bucketed(pj.Jitted(x))]
)
def test_an_edited_model(wrap):
    model = knock_out_head(wrap(MODEL), 1, 0)
    with pj.watch() as log:
        new = pj.lm.generate(model, tokens(3), max_new_tokens=6)
    assert (log.compiles == 0) == (wrap is pj.OnNumpy)
    assert_greedy(model, [1, 2, 3], listed(new))


def test_other_lengths_and_counts_reuse_programs():
    pj.lm.generate(MODEL, tokens(3), max_new_tokens=4)
    prompts = [tokens(count) for count in (1, 9, 16)]
    with compiles() as seen, pj.config(on_retrace="raise"):
        for prompt, count in zip(prompts, (40, 0, 7), strict=True):
            new = pj.lm.generate(MODEL, prompt, max_new_tokens=count)
            assert new.named_shape == {"seq": count}
    assert seen.count == 0


@pytest.mark.slow
def test_batches_and_stop_tokens():
    ids = np.array([[1, 2, 3], [0, 7, 7]], np.int32)
    batch = pj.lm.Padded(
        pz.nx.wrap(ids, "batch", "seq"), pz.nx.wrap(jnp.array([3, 1]), "batch")
    )
    first, second = (
        pj.lm.generate(MODEL, batch, max_new_tokens=6).unwrap("batch", "seq").tolist()
    )
    assert_greedy(MODEL, [1, 2, 3], first)
    assert_greedy(MODEL, [0], second)

    stops = first[1], second[3]
    found = pj.lm.generate(MODEL, batch, max_new_tokens=6, stop=stops)
    ends = [min(i for i, x in enumerate(row) if x in stops) for row in (first, second)]
    for row, whole, end in zip(
        found.unwrap("batch", "seq"), (first, second), ends, strict=True
    ):
        assert row.tolist() == whole[:end] + [whole[end]] * (max(ends) + 1 - end)

    grid = pz.nx.wrap(np.stack([ids, ids], 2), "a", "seq", "b")
    new = pj.lm.generate(MODEL, grid, max_new_tokens=6).unwrap("a", "b", "seq")
    assert new[0, 1].tolist() == first


@pytest.mark.slow
def test_saved_activations_are_those_of_the_whole_run():
    saved = [pz.StateVariable(None) for _ in range(2)]
    start = jnp.zeros(2)
    calls = pz.StateVariable(start)

    def count(x, calls, _):
        calls.value += 1
        return x

    block = (
        pz.select(MODEL)
        .at_instances_of(model_parts.TransformerBlock)
        .pick_nth_selected(1)
    )
    model = block.insert_after(
        pz.nn.Sequential([SaveIntermediate(saved[0]), Apply(count, calls)])
    )
    softmax = pz.select(model).at_instances_of(pz.nn.Softmax).pick_nth_selected(0)
    model = softmax.insert_after(SaveIntermediate(saved[1]))
    new = listed(pj.lm.generate(model, tokens(3), max_new_tokens=4))
    found = [x.value for x in saved]
    assert (calls.value.tolist(), start.tolist()) == ([5, 5], [0, 0])
    model(named([1, 2, 3, *new[:-1]]))
    for ours, eager in zip(found, (x.value for x in saved), strict=True):
        np.testing.assert_allclose(
            ours.order_like(eager).data_array, eager.data_array, atol=1e-4
        )

    pj.lm.generate(model, [tokens(7), tokens(3)], max_new_tokens=4)
    for var, whole in zip(saved, found, strict=True):
        start = {
            axis: pz.slice[:6]
            for axis in ("seq", "kv_seq")
            if axis in whole.named_shape
        }
        ours = var.value[{"batch": 1, **start}].order_like(whole)
        np.testing.assert_allclose(ours.data_array, whole.data_array, atol=1e-4)

    broken = dataclasses.replace(
        model, body=pz.nn.Sequential([model.body, pz.nn.ConstantRescale(np.nan)])
    )
    before = [x.value for x in saved]
    with pytest.raises(FloatingPointError, match="new token 0"):
        pj.lm.generate(broken, tokens(3), max_new_tokens=2)
    assert all(x.value is old for x, old in zip(saved, before, strict=True))


def test_sampling_follows_its_key():
    def sample(seed, **options):
        key = jax.random.key(seed)
        return listed(
            pj.lm.generate(MODEL, tokens(3), max_new_tokens=8, key=key, **options)
        )

    assert (
        sample(0, temperature=2) == sample(0, temperature=2) != sample(1, temperature=2)
    )
    assert (
        sample(0, temperature=2, top_k=1)
        == sample(1, temperature=2, top_p=1e-6)
        == sample(2)
    )


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, None, [2, 4, 1, 3]),
        (0.5, None, 1.0, [4, 16, 1, 9]),
        (1, 2, None, [0, 4, 0, 3]),
        (1, 99, 0.75, [2, 4, 0, 3]),
        (1, 3, 0.75, [0, 4, 0, 3]),
    ],
)
def test_the_distribution(temperature, top_k, top_p, weights):
    logits = jnp.log(jnp.tile(jnp.array([2.0, 4, 1, 3]), (8000, 1)))
    drawn = Sampler.checked(temperature, top_k, top_p, KEY).choose(
        NextToken.of(logits), 0
    )
    counts = collections.Counter(drawn.tolist())
    assert set(counts) == set(np.flatnonzero(weights))
    shares = [counts[token] / 8000 for token in range(4)]
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.02)


def test_a_long_run_has_a_progress_bar(monkeypatch, capsys):
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    pj.lm.generate(MODEL, tokens(3), max_new_tokens=4)
    assert "Generating" in capsys.readouterr().err


LIMITED = dataclasses.replace(
    MODEL, metadata=pj.lm.Metadata(**vars(MODEL.metadata), max_positions=8)
)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": MODEL.body}, "model must be"),
        ({"prompt": "text"}, "prompt must be a named array"),
        ({"prompt": [1, 2]}, "Each prompt must be"),
        ({"prompt": tokens(0)}, "prompt has no tokens"),
        ({"prompt": named([32])}, "prompt has the token 32"),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"max_new_tokens": 2.0}, "max_new_tokens must be"),
        ({"model": LIMITED, "max_new_tokens": 6}, "max_new_tokens=6 .* limit of 8"),
        ({"temperature": -1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": 1}, "key must be"),
        ({"temperature": 1, "key": 0}, "key must be"),
        ({"top_k": 0}, "top_k must be"),
        ({"top_k": 5}, "top_k has no effect"),
        ({"top_p": 1.5}, "top_p must be"),
        ({"stop": "."}, "stop must be"),
    ],
)
def test_bad_arguments(changes, message):
    given = {"model": MODEL, "prompt": tokens(3), "max_new_tokens": 2} | changes
    with pytest.raises((TypeError, ValueError), match=message):
        pj.lm.generate(given.pop("model"), given.pop("prompt"), **given)


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_the_tokens_are_read_on_the_host(monkeypatch, temperature):
    next_token = NextToken.of(jnp.eye(2, 5) * 99)
    read = []
    asarray = np.asarray
    sampler = Sampler.checked(temperature, None, None, KEY)

    def spy(x, *args, **options):
        read.append(np.shape(x))
        return asarray(x, *args, **options)

    monkeypatch.setattr(np, "asarray", spy)
    assert sampler.choose(next_token, 0).tolist() == [0, 1]
    assert (2,) in read
    assert (2, 5) not in read


@pytest.mark.costly
@pytest.mark.parametrize("edit", [None, Apply(lambda x, *_: x * 1.5)])
def test_the_cache_grows_as_it_fills(edit, monkeypatch):
    monkeypatch.setattr(decoders, "_SMALLEST_CACHE", 1)
    monkeypatch.setattr(decoders, "_FIRST_SPARE_SLOTS", 0)
    model = transformer(1)
    if edit:
        model = pj.lm.at(model, "k").insert_after(edit)
    prompts = [[5, 1, 7] * 4, [9, 2]]
    steps = pj.lm.generate_steps(
        model, list(map(named, prompts)), max_new_tokens=4000, sites="pattern", block=0
    )
    new = [pj.to_numpy(x.tokens, "batch", "seq") for x in itertools.islice(steps, 9)]
    for prompt, row in zip(prompts, np.concatenate(new, axis=1), strict=True):
        assert_greedy(model, prompt, row.tolist())


def test_a_large_budget_shares_the_programs_of_a_small_one():
    expected = pj.lm.generate(MODEL, tokens(3), max_new_tokens=2)
    with compiles() as seen:
        step = next(pj.lm.generate_steps(MODEL, tokens(3), max_new_tokens=4000))
    assert seen.count == 0
    assert listed(step.tokens) == listed(expected)[:1]


def test_a_second_generation_reuses_the_first_ones_work_unless_the_model_changed(
    monkeypatch,
):
    made = []
    with_cache = cache.with_cache
    monkeypatch.setattr(
        cache, "with_cache", lambda *args: made.append(0) or with_cache(*args)
    )
    model = transformer(2)

    def check(model, prompt):
        new = pj.lm.generate(model, named(prompt), max_new_tokens=3)
        assert_greedy(model, prompt, listed(new))

    check(model, [1, 2, 3, 4])
    unfinished = pj.lm.generate_steps(model, tokens(3), max_new_tokens=3)
    first = next(unfinished)
    assert len(made) == 1
    check(model, [7, 9])  # The unfinished one has the cache.
    rest = [listed(step.tokens)[0] for step in [first, *unfinished]]
    assert_greedy(model, [1, 2, 3], rest)
    assert len(made) == 2
    model.body.sublayers[1].sublayers.append(pz.nn.ConstantRescale(-3.0))
    check(model, [7, 9])
    assert len(made) == 3
    alive = weakref.ref(model.body)
    del model, unfinished
    gc.collect()
    assert alive() is None


@given(
    st.lists(st.sampled_from([-30.0, -1.0, 0.0, 0.5, 2.0]), min_size=6, max_size=6),
    st.sampled_from([1e-30, 0.13, 0.51, 0.77, 0.93]),
)
def test_top_p_keeps_the_fewest_likeliest_tokens(logits, top_p):
    shares = np.exp(logits) / np.exp(logits).sum()
    order = np.argsort(-shares, kind="stable")
    expected = order[np.cumsum(shares[order]) - shares[order] < top_p]
    kept = jax.jit(_nucleus)(shares[None].astype(np.float32), np.float32(top_p))
    assert np.flatnonzero(kept).tolist() == sorted(expected)

"""Each score equals a plain call on that whole text alone."""

import copy
import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._trace.history import bucketing
from penzai_jit.lm._generation import cache
from penzai_jit.lm._model import output_head
from penzai_jit.lm._scoring import batches
from penzai_jit.lm._text.continuations import PairEncoder

from ..helpers import Apply, compiles, transformer
from ..xla.test_sharding import mesh_of
from . import edits
from .checkpoints import DYNAMIC, logits_of, reference_of
from .edits import Edit, after_block, stream
from .vocabularies import KINDS, built

pytestmark = pytest.mark.torch

_PLAIN = transformer(2)
MODEL = pj.lm.LanguageModel(_PLAIN.body, _PLAIN.metadata)
PROMPTS = ["in big", "Paris in big world", "world"]
ANSWERS = [[" world", " Paris in 2"], [" in", " 12 in", " big"], [" in in"]]
UNCACHED = "score calls the model on each whole text"


@functools.cache
def words(template="<s> $A"):
    """A tokenizer with one token for each word."""
    return pj.lm.Tokenizer(built("words", template))


def score(model, prompts=PROMPTS, answers=ANSWERS):
    scores = pj.lm.score(model, words(), prompts, answers)
    assert scores.dtype == np.float32
    return pj.to_numpy(scores, "batch", "continuation")


def by_hand(logits_for, prompts=PROMPTS, answers=ANSWERS):
    table = np.full((len(prompts), max(map(len, answers))), -np.inf)
    for row, prompt in enumerate(prompts):
        for column, answer in enumerate(answers[row]):
            ids = words().inner.encode((prompt + answer).strip())
            logits = np.float64(logits_for(row, ids))[:-1]
            each = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
            chosen = each[np.arange(len(each)), ids[1:]]
            table[row, column] = chosen[-len(answer.split()) :].sum()
    return table


def plain_calls(model):
    on_numpy = pj.OnNumpy(pj.unwrap(model))  # That compiles nothing.

    def logits_for(_, ids):
        with bucketing.holding(True):  # No advice about the many lengths.
            return pj.to_numpy(on_numpy(edits.named(ids)), "seq", "vocabulary")

    return logits_for


def close(ours, expected):
    np.testing.assert_allclose(ours, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.costly("Jitted")
@pytest.mark.parametrize("wrap", [pj.unwrap, pj.Jitted, pj.Bucketed, pj.OnNumpy])
def test_lists_of_unequal_length(wrap):
    scores = score(wrap(MODEL))
    close(scores, by_hand(plain_calls(MODEL)))
    assert np.isneginf(scores).tolist() == [[0, 0, 1], [0, 0, 0], [0, 1, 1]]
    with compiles() as seen:
        score(wrap(MODEL), PROMPTS[::-1], [[" big in", " 2 in 2 in"]] * 3)
    assert seen.count == 0


@pytest.mark.full  # `test_lists_of_unequal_length` stands for it.
@pytest.mark.parametrize("prompt", ["in big", ""])
def test_one_prompt(prompt):
    answers = [" world", " Paris in"] if prompt else ["world", "Paris in"]
    scores = pj.lm.score(_PLAIN, words(), prompt, answers)
    assert scores.named_shape == {"continuation": 2}
    close(pj.to_numpy(scores), by_hand(plain_calls(MODEL), [prompt], [answers])[0])


EDITS = edits.EDITS | {
    "logits": lambda m: pj.lm.at(m, "logits").insert_after(
        pj.Steer(pz.nx.arange("vocabulary", 32) / 9, positions=[2, 5])
    ),
    "a whole text's length": lambda m: after_block(m, edits.at_length(6)),
    "a prompt's length": lambda m: after_block(m, edits.at_length(2)),
    "a slice": lambda m: after_block(m, edits.from_index(4)),
}


@pytest.mark.costly("centre")
@pytest.mark.parametrize("name", EDITS)
def test_edits_mean_what_they_do_in_a_plain_call(name, monkeypatch):
    monkeypatch.setattr(output_head, "_TILE_LOGITS", 1)
    monkeypatch.setattr(output_head, "_NARROWEST_TILE", 11)
    warnings = []
    monkeypatch.setattr("penzai_jit.lm._scoring.score.warn_once", warnings.append)
    model = EDITS[name](pj.Jitted(MODEL))
    close(score(model), by_hand(plain_calls(model)))
    if name in edits.EDITS:
        assert bool(warnings) == (name in edits.UNCACHEABLE)


@pytest.mark.full  # `test_edits_mean_what_they_do_in_a_plain_call` stands for it.
@pytest.mark.filterwarnings(f"ignore:.*{UNCACHED}")
@pytest.mark.parametrize("other", ["none", "centre"])
def test_an_array_along_the_batch_has_an_entry_for_each_prompt(other):
    base = edits.EDITS[other](MODEL)
    vectors = stream(MODEL, batch=3)
    last = words().encode(PROMPTS).last

    def for_row(row, ids):
        steer = pj.Steer(vectors[{"batch": row}], positions=last[{"batch": row}])
        return plain_calls(after_block(base, steer))(row, ids)

    model = after_block(base, pj.Steer(vectors, positions=last))
    close(score(pj.Jitted(model)), by_hand(for_row))


@pytest.mark.full  # test_user_layers.py has the same error for a padded batch.
@pytest.mark.filterwarnings(f"ignore:.*{UNCACHED}")
def test_an_array_along_the_batch_in_a_closure_is_refused():
    vectors = stream(MODEL, batch=2)
    model = after_block(pj.Jitted(MODEL), Edit(lambda x, _: x + vectors))
    with pytest.raises(ValueError, match="must be a field of the layer"):
        score(model, PROMPTS[:2], [[" in"], [" big"]])


@pytest.mark.costly("OnNumpy")
@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy])
def test_a_prompt_runs_once(wrap):
    seen = []
    hook = pj.FromNumpy(seen.append, axes=["batch", "seq", "embedding"])
    close(score(wrap(after_block(MODEL, hook))), by_hand(plain_calls(MODEL)))
    prompts = [4, 2, 1]  # With the start token, and without the last.
    assert [x.shape[:2] for x in seen] == [(1, n) for n in [*prompts, 3, 2, 2, 1, 1, 1]]


@pytest.mark.full  # `test_a_prompt_runs_once` stands for it.
def test_state():
    count = pz.StateVariable(jax.numpy.zeros((), np.int32), label="count")
    saver = SaveIntermediate(pz.StateVariable(None, label="saved"))

    def counting(x, total, _):
        total.value += x.named_shape["seq"] * x.named_shape["batch"]
        return x

    model = pj.Jitted(after_block(after_block(MODEL, Apply(counting, count)), saver))
    before = count.value
    for total in 17, 34:
        close(score(model), by_hand(plain_calls(MODEL)))
        assert (before, count.value) == (0, total)


@pytest.mark.full  # test_log_probs.py has the gradient that it is built on.
def test_a_gradient():
    def total(strength):
        model = after_block(pj.Jitted(MODEL), pj.Steer(strength * stream(MODEL)))
        scores = pj.lm.score(model, words(), PROMPTS, ANSWERS)
        return scores[{"continuation": 0}].unwrap("batch").sum()

    value, slope = jax.value_and_grad(total)(0.1)
    close(value, total(0.1))
    np.testing.assert_allclose(slope, (total(0.11) - total(0.09)) / 0.02, rtol=0.02)


@pytest.mark.full  # `test_lists_of_unequal_length` stands for it.
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("gpt2", {"max_position_embeddings": 19}, {}),
        ("gemma2", {}, {}),
        ("phi3", {}, {}),
        ("qwen3_moe", {}, {}),
        ("mistral", {"rope_parameters": DYNAMIC, "max_position_embeddings": 12}, {}),
        ("llama", {}, {"mesh": "Auto"}),
        ("llama", {}, {"mesh": "Explicit"}),
        ("llama", {}, {"dtype": "bfloat16"}),
    ],
)
def test_against_transformers(family, changes, options):
    """The texts lie on both sides of the windows, and of the RoPEs' limit of 12."""
    reference = reference_of(family, num_hidden_layers=2, **changes)
    if "mesh" in options:
        options = {"mesh": mesh_of(options["mesh"])}
    model = pj.lm.load(reference, **options)
    prompts = ["in big 2 Paris world in 12 big in", "in"]
    answers = [[" in", " 2 big", " in 12 big", " in big 2" * 3]] * 2
    # transformers' dynamic RoPE remembers the longest text that it has seen.
    expected = by_hand(
        lambda _, ids: logits_of(copy.deepcopy(reference), ids), prompts, answers
    )
    tolerance = 0.03 if "dtype" in options else 1e-3
    np.testing.assert_allclose(score(model, prompts, answers), expected, tolerance)
    if family == "gpt2":
        with pytest.raises(ValueError, match="continuation 1 have 20 tokens"):
            score(model, prompts[:1], [[" in", " in" * 10]])


@pytest.mark.full  # `test_each_pair_runs_once_in_a_bounded_shape` stands for it.
def test_many_prompts_in_small_calls(monkeypatch):
    limits = batches._Limits(tokens=32, slots=128, wasted_tokens=4)
    monkeypatch.setattr(batches, "_limits", lambda: limits)
    builds = []
    with_cache = cache.with_cache
    monkeypatch.setattr(
        cache, "with_cache", lambda *x: builds.append(x) or with_cache(*x)
    )
    model = pj.lm.LanguageModel(MODEL.body, MODEL.metadata)
    prompts = PROMPTS * 3 + ["in big " * 5 + "in"]
    answers = ANSWERS * 3 + [[" in" * n for n in range(1, 8)]]
    for _ in range(2):
        close(
            score(model, prompts, answers),
            by_hand(plain_calls(model), prompts, answers),
        )
    assert len(builds) == 1


_LENGTHS = st.integers(1, 300)


@given(st.lists(st.tuples(_LENGTHS, st.lists(_LENGTHS, min_size=1)), min_size=1))
def test_each_pair_runs_once_in_a_bounded_shape(lengths):
    pairs = [
        batches.Pair((row, column), [row] * prompt, [0] * length, stage=length > 99)
        for row, (prompt, continuations) in enumerate(lengths)
        for column, length in enumerate(continuations)
    ]
    for plan in batches.regrouped, batches.in_order:
        places = []
        for batch in plan(pairs, 600):
            for turn in batch.turns:
                if plan is batches.regrouped:
                    assert len(turn.pairs) * batch.slots <= batches._limits().slots
                for pair, source in zip(turn.pairs, turn.sources, strict=True):
                    if pair:
                        first = batch.pairs[source]
                        assert (first.prompt, first.stage) == (pair.prompt, pair.stage)
                        assert len(pair.prompt) - 1 <= batch.width
                        assert len(pair.continuation) <= turn.width
                        assert len(pair.prompt) + turn.width <= batch.slots
                        places.append(pair.place)
        assert sorted(places) == [pair.place for pair in pairs]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", ["$A", "<s> $A </s>"])
def test_the_tokens_at_the_boundary(kind, template):
    inner = built(kind, template)
    encoder = PairEncoder(pj.lm.Tokenizer(inner), {})
    for prompt, text in [("in " * 20 + "big", " Paris"), ("in 12", " 2"), ("2", "in")]:
        ids = encoder.prompt(prompt)
        (rest,) = encoder.continuations(ids, [text])
        assert (
            ids + rest
            == inner.encode(prompt + text)[: -1 if "</s>" in template else None]
        )


@pytest.mark.parametrize("kind", ["first", "legacy", "llama", "never", "bytes"])
@pytest.mark.parametrize(("prompt", "text"), [("in Par", "is big"), ("in ", "Paris")])
def test_a_merge_across_the_boundary_leaves_the_prompt_alone(kind, prompt, text):
    inner = built(kind)
    encoder = PairEncoder(pj.lm.Tokenizer(inner), {})
    ids = encoder.prompt(prompt)
    (rest,) = encoder.continuations(ids, [text])
    assert ids == inner.encode(prompt)
    assert inner.decode(ids + rest, skip_special_tokens=True) == prompt + text


@pytest.mark.full  # test_chats.py has the same tokens for `complete`.
def test_chats():
    template = "<s>{% for m in messages %}{{ m.content }} 2 {% endfor %}"
    template += "{% if add_generation_prompt %}{{ word }}{% endif %}"
    asked = [{"role": "user", "content": "in big"}]
    begun = [*asked, {"role": "assistant", "content": "Paris"}]
    answers = [[" in", " big world"]] * 3
    scores = pj.lm.score(
        MODEL, words(), [asked, begun, "in"], answers, chat_template=template, word="12"
    )
    expected = score(MODEL, ["in big 2 12", "in big 2 Paris", "in"], answers)
    close(pj.to_numpy(scores, "batch", "continuation"), expected)


@pytest.mark.parametrize(
    ("prompt", "continuations", "message"),
    [
        ("in", " big", r"Pass `\[text\]`"),
        ("in", [], "one or more texts"),
        ("in", [[" big"]], "one or more texts"),
        ([], [], "prompt must be"),
        (["in", "big"], [" in", " big"], r"\* len\(prompts\)"),
        (["in", "big"], [[" in"]], "2 prompts, but 1 lists"),
        (["in", "big"], [[" in"], []], r"continuations\[1\] must"),
        ("", ["in"], "Prompt 0 has no tokens"),
        ("in", [" in", ""], "Continuation 1 of prompt 0, '', has no tokens"),
    ],
)
def test_bad_arguments(prompt, continuations, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pj.lm.score(MODEL, words("$A"), prompt, continuations)


def test_tokens_that_cannot_be_scored():
    with pytest.raises(ValueError, match=r"Prompt 0 has the token \d+"):
        pj.lm.score(MODEL, pj.lm.Tokenizer(built("bytes")), "in", [" big"])
    with pytest.raises(ValueError, match="Split the text between two words"):
        pj.lm.score(MODEL, pj.lm.Tokenizer(built("words")), "in", ["Paris"])

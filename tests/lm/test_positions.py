"""A text gets the same answer alone, in a padded batch, bucketed and in generation."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit._base.tracebacks import warned
from penzai_jit.demo._models import knock_out_head

from ..helpers import compiles, transformer
from .edits import (
    CACHEABLE,
    EDITS,
    after_block,
    alone,
    assert_rows,
    batch_of,
    named,
    padded,
    stream,
)

PLAIN = transformer(2)
MODEL = pj.lm.LanguageModel(PLAIN.body, PLAIN.metadata)
ROWS = [[3, 17, 5, 31, 8], [9, 4, 12]]


def expected_of(model, rows=ROWS):
    return [alone(model, row) for row in rows]


def warns_of_no_cache(is_due):
    if not is_due:
        return contextlib.nullcontext()
    return pytest.warns(UserWarning, match=r"at \.body\.sub.* right but slow")


@pytest.fixture(autouse=True)
def warn_again():
    warned.clear()


@pytest.mark.costly
@pytest.mark.parametrize("name", EDITS)
def test_padding_on_either_side(name):
    model = EDITS[name](MODEL)
    expected = expected_of(model)
    batch = batch_of(ROWS)
    assert_rows(pj.Jitted(model)(batch), batch.mask, expected)
    ids, mask = padded(ROWS, "left")
    assert_rows(pj.OnNumpy(model)(ids, attention_mask=mask), mask, expected)


@pytest.mark.costly
@pytest.mark.parametrize("name", ["knockout", "prompt's value", "hide a key", "centre"])
def test_without_a_wrapper(name):
    model = EDITS[name](MODEL)
    ids, mask = padded(ROWS, "left")
    assert_rows(model(ids, attention_mask=mask), mask, expected_of(model))


@pytest.mark.costly
@pytest.mark.parametrize("name", EDITS)
def test_bucketed(name):
    model = EDITS[name](MODEL)
    bucketed = pj.Bucketed(pj.OnNumpy(model))
    expected = expected_of(model)
    found = bucketed(named(ROWS[0])).unwrap("seq", "vocabulary")
    np.testing.assert_allclose(found, expected[0], atol=1e-3)
    ids, mask = padded(ROWS, "left")
    assert_rows(bucketed(ids, attention_mask=mask), mask, expected)


@pytest.mark.costly
@pytest.mark.parametrize("name", EDITS)
def test_generation(name):
    model = EDITS[name](MODEL)
    prompts = [ROWS[0][:4], ROWS[1][:2]]
    with warns_of_no_cache(name not in CACHEABLE):
        new = pj.lm.generate(pj.OnNumpy(model), batch_of(prompts), max_new_tokens=2)
    for prompt, own in zip(prompts, new.unwrap("batch", "seq").tolist(), strict=True):
        assert own == [alone(model, prompt + own[:i])[-1].argmax() for i in range(2)]


def test_the_shortest_rows():
    rows = [[3], [9, 4], [5, 6, 7], ROWS[0]]
    model = EDITS["centre"](MODEL)
    (ids, mask) = padded(rows, "left")
    found = pj.OnNumpy(model)(ids, attention_mask=mask)
    assert_rows(found, mask, expected_of(model, rows))


def test_a_mask_with_a_hole():
    ids = named([[9, 1, 4, 1, 12]], "batch")
    mask = named([[1, 0, 1, 0, 1]], "batch")
    model = knock_out_head(EDITS["by index"](MODEL), 0, 0)
    found = pj.OnNumpy(model)(ids, attention_mask=mask)
    assert_rows(found, mask, expected_of(model, ROWS[1:]))


@pytest.mark.costly
@pytest.mark.parametrize("name", ["by position", "centre", "knockout"])
def test_the_gradient_of_a_batch_is_the_sum_of_its_rows(name):
    model = pz.freeze_params(EDITS[name](MODEL))
    ids, mask = padded(ROWS, "left")

    def together(model):
        logits = pj.Jitted(model)(ids, attention_mask=mask)
        return (logits * mask).data_array.sum()

    def apart(model):
        return sum(model(named(row)).data_array.sum() for row in ROWS)

    found = jax.grad(together)(model)
    expected = jax.jit(jax.grad(apart))(model)
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, atol=2e-3, rtol=2e-3)


def test_positions_for_each_row():
    batch = batch_of(ROWS)
    vector = stream(MODEL)
    model = after_block(MODEL, pj.Steer(vector, positions=batch.last))
    each = [after_block(MODEL, pj.Steer(vector, positions=len(x) - 1)) for x in ROWS]
    ids, mask = padded(ROWS, "left")
    found = pj.OnNumpy(model)(ids, attention_mask=mask)
    assert_rows(found, mask, list(map(alone, each, ROWS)))

    model = after_block(MODEL, pj.Steer(vector, positions=slice(batch.lengths, None)))
    new = pj.lm.generate(pj.OnNumpy(model), batch, max_new_tokens=3)
    for row, own in zip(ROWS, new.unwrap("batch", "seq").tolist(), strict=True):
        steered = after_block(MODEL, pj.Steer(vector, positions=slice(len(row), None)))
        assert alone(steered, row + own[:-1]).argmax(1)[-3:].tolist() == own


@pytest.mark.costly
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("site", [model_parts.TransformerBlock, pz.nn.Softmax])
def test_a_value_recorded_on_a_batch_patches_back(side, site):
    others = [[1, 2, 3, 4, 5], [6, 7, 8]]
    place = pz.select(MODEL).at_instances_of(site).pick_nth_selected(0)
    ids, mask = padded(others, side)
    (value,) = pj.record(place, args=(ids,), kwargs={"attention_mask": mask}).values
    patched = place.insert_after(pj.Patch(value))
    found = pj.OnNumpy(patched)(padded(ROWS, side)[0], attention_mask=mask)
    values = [pj.record(place, args=(named(row),)).values[0] for row in others]
    each = [place.insert_after(pj.Patch(value)) for value in values]
    assert_rows(found, mask, list(map(alone, each, ROWS)))


def test_other_positions_masks_and_sites_cost_no_compile():
    def edited(block, position):
        blocks = pz.select(MODEL).at_instances_of(model_parts.TransformerBlock)
        attention = blocks.pick_nth_selected(block).at_instances_of(pz.nn.Attention)
        model = attention.insert_after(pj.Patch(stream(MODEL), positions=position))
        return pj.Jitted(knock_out_head(model, block, 0))

    batches = [padded(ROWS, "left"), padded([[1], [2] * 5]), padded(ROWS)]
    models = [edited(0, 1), edited(0, [0, 2]), edited(1, slice(1, None))]
    models[0](batches[0][0], attention_mask=batches[0][1])
    with compiles() as seen:
        for model, (ids, mask) in zip(models, batches, strict=True):
            model(ids, attention_mask=mask)
    assert seen.count == 0


@pytest.mark.costly
@pytest.mark.parametrize("name", ["hide a key", "look ahead"])
def test_stacked_blocks(name):
    stacked = transformer(2, use_layer_stack=True)
    model = EDITS[name](pj.lm.LanguageModel(stacked.body, stacked.metadata))
    ids, mask = padded(ROWS, "left")
    assert_rows(pj.Jitted(model)(ids, attention_mask=mask), mask, expected_of(model))
    with warns_of_no_cache(name not in CACHEABLE):
        new = pj.lm.generate(model, named(ROWS[1]), max_new_tokens=2)
    own = new.unwrap("seq").tolist()
    assert own == [alone(model, ROWS[1] + own[:i])[-1].argmax() for i in range(2)]


@pytest.mark.costly
@pytest.mark.parametrize("token", [32, 60_000, -1])
def test_a_token_outside_the_vocabulary(token):
    ids = named([3, 17, token, 31, 8])
    with pytest.raises(ValueError, match=f"token {token}, but the model's are 0 to 31"):
        MODEL(ids)
    for layer in pj.Jitted(MODEL), pj.Bucketed(pj.Jitted(MODEL)):
        found = np.asarray(layer(ids).unwrap("seq", "vocabulary"))
        assert np.isnan(found[2:]).all()
        np.testing.assert_allclose(found[:2], alone(MODEL, ROWS[0])[:2], atol=1e-4)
    ids, mask = padded(ROWS, "left", token)
    for layer in MODEL, pj.Jitted(MODEL):
        assert_rows(layer(ids, attention_mask=mask), mask, expected_of(MODEL))


IDS, MASK = padded(ROWS)


@pytest.mark.parametrize("wrap", [lambda x: x, pj.Jitted])
@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        (["Hello"], {}, r"not a str.\n.*tokenizer.encode"),
        ([np.arange(3)], {}, "pz.nx.wrap"),
        ([[1, 2]], {}, "pz.nx.wrap"),
        ([IDS.untag("batch")], {}, "Name all its axes"),
        ([], {"input_ids": IDS}, "first argument"),
        ([IDS], {"position_ids": IDS}, "token_positions"),
        ([IDS], {"labels": IDS}, "Compute the loss"),
        ([IDS], {"use_cache": True}, "generate"),
        ([IDS], {"attention_mask": np.ones((2, 5))}, "attention_mask must be a named"),
        ([IDS], {"attention_mask": named([1, 1])}, "one entry for each token"),
        ([batch_of(ROWS)], {"attention_mask": MASK}, "has its own mask"),
    ],
)
def test_input_that_cannot_be_honoured(wrap, args, kwargs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrap(MODEL)(*args, **kwargs)


def test_a_mask_to_add_is_refused():
    mask = (1.0 - MASK) * -1e9
    with pytest.raises(ValueError, match="only 0 and 1"):
        MODEL(IDS, attention_mask=mask)
    found = pj.Jitted(MODEL)(IDS, attention_mask=mask)
    assert np.isnan(found[{"batch": 1, "seq": -1}].data_array).all()


def test_generate_refuses_bare_tokens_with_padding():
    batch = batch_of(ROWS)
    metadata = pj.lm.Metadata(**vars(MODEL.metadata), max_positions=9, padding_ids=(0,))
    knowing = dataclasses.replace(MODEL, metadata=metadata)
    for model, ids in (MODEL, batch.tokens), (knowing, padded(ROWS, "left")[0]):
        with pytest.raises(ValueError, match=r"Pass `batch` and not `batch\.tokens`"):
            pj.lm.generate(model, ids, max_new_tokens=1)


def test_numpy_counts_named_stops_and_tiny_temperatures():
    def generate(**options):
        new = pj.lm.generate(pj.OnNumpy(MODEL), named(ROWS[1]), **options)
        return new.unwrap("seq").tolist()

    greedy = generate(max_new_tokens=np.int64(3))
    assert greedy == alone(MODEL, ROWS[1] + greedy[:2]).argmax(1)[-3:].tolist()
    for stop in named(greedy[:1]), pz.nx.wrap(greedy[0]):
        assert generate(max_new_tokens=3, stop=stop) == greedy[:1]
    options = {"temperature": 1e-40, "top_p": 0.9, "key": jax.random.key(0)}
    assert generate(max_new_tokens=3, **options) == greedy


@pytest.mark.parametrize("token", [-100, 32])
def test_no_activation_of_an_invalid_token_looks_valid(token):
    ids = named([3, 17, token, 31])

    def blocks(model):
        return pz.select(model).at_instances_of(model_parts.TransformerBlock)

    for model in MODEL, pj.Jitted(MODEL), pj.Bucketed(pj.Jitted(MODEL)):
        with pytest.raises(ValueError, match=f"token {token}, but the model's"):
            pj.record(blocks(model), args=(ids,))

    saved = pz.StateVariable(None)
    pj.Jitted(after_block(MODEL, SaveIntermediate(saved)))(ids)
    nested = pj.record(blocks(pz.nn.Sequential([MODEL])), args=(ids,), result=False)
    options = {"attention_mask": named([1] * 4)}
    masked = pj.record(blocks(MODEL), args=(ids,), kwargs=options)
    for value in saved.value, *nested.values, *masked.values:
        is_nan = np.isnan(value.unwrap("seq", "embedding"))
        assert is_nan.all(1).tolist() == is_nan.any(1).tolist() == [0, 0, 1, 1]


def test_a_value_from_one_step_is_not_dropped():
    options = {"max_new_tokens": 1, "sites": "resid_post", "block": 0}
    (step,) = pj.lm.generate_steps(MODEL, named(ROWS[1]), **options)
    value = step.activations["resid_post"]
    with pytest.raises(ValueError, match=r'position 2.\n.*value\[{"seq": 0}\]'):
        pj.Patch(value, positions=2)
    with pytest.raises(ValueError, match="the rest of a longer text"):
        pj.lm.generate(
            after_block(MODEL, pj.Steer(value)), named([3]), max_new_tokens=2
        )
    patched = after_block(MODEL, pj.Patch(value[{"seq": 0}], positions=2))
    np.testing.assert_allclose(
        alone(patched, ROWS[1]), alone(MODEL, ROWS[1]), atol=1e-4
    )

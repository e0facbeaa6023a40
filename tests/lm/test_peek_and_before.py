"""`Peek`, `before` and plain functions at the sites of a language model."""

import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj

from ..helpers import compiles, transformer
from .edits import batch_of, named, stream

PLAIN = transformer(2)
MODEL = pj.Jitted(pj.lm.LanguageModel(PLAIN.body, PLAIN.metadata))
ROWS = [[3, 17, 5], [9, 4]]
TOKENS = named(ROWS[0])


def assert_close(ours, expected):
    axes = list(expected.named_shape)
    ours = pj.to_numpy(ours, *axes)
    np.testing.assert_allclose(ours, pj.to_numpy(expected, *axes), atol=1e-4)


def at_stream(block):
    return pj.lm.at(MODEL, "resid_post", block)


def stream_of(tokens, block=0):
    return pj.lm.activations(MODEL, tokens, "resid_post", block=block)["resid_post"]


def test_a_peek_moves_between_sites_without_a_compile():
    seen = []
    peek = pj.Peek(seen.append)
    at_stream(0).insert_after(peek)(TOKENS)
    with compiles() as moved:
        logits = at_stream(1).insert_after(peek)(TOKENS)
    assert moved.count == 0
    assert_close(logits, MODEL(TOKENS))
    assert len(seen) == 2
    assert_close(seen[1], stream_of(TOKENS, block=1))


def test_a_peek_sees_each_row_without_its_padding():
    seen = []
    at_stream(0).insert_after(pj.Peek(seen.append))(batch_of(ROWS))
    assert [x.named_shape["seq"] for x in seen] == [3, 2]
    assert_close(seen[0][{"batch": 0}], stream_of(TOKENS))


def test_in_generation_a_peek_sees_each_token_once():
    seen = []
    model = at_stream(0).insert_after(pj.Peek(seen.append))
    new = pj.lm.generate(model, TOKENS, max_new_tokens=3)
    text = named([*ROWS[0], *pj.to_numpy(new)[:2]])
    assert_close(pz.nx.concatenate(seen, "seq"), stream_of(text))


def test_before_a_block_is_an_edit_of_its_stream():
    steer = pj.Steer(stream(PLAIN), positions=1)
    blocks = pz.select(MODEL).at_instances_of(TransformerBlock)
    edited = pj.before(blocks.pick_nth_selected(1), steer)
    assert_close(edited(TOKENS), at_stream(0).insert_after(steer)(TOKENS))


@pytest.mark.parametrize("insert", ["insert_after", "insert_before"])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x, token_positions: x + (token_positions >= 0),
        lambda x, **side_inputs: x + (side_inputs["token_positions"] >= 0),
    ],
    ids=["plain", "named", "all"],
)
def test_a_function_at_a_site_gets_the_side_inputs_that_it_takes(insert, function):
    edited = getattr(at_stream(0), insert)(function)
    assert_close(edited(TOKENS), at_stream(0).insert_after(pj.Steer(1.0))(TOKENS))


def test_a_plain_vector_on_a_named_input_names_the_fix():
    vector = np.ones(16, np.float32)
    with pytest.raises(ValueError, match=r'pz\.nx\.wrap\(v, "embedding"\)'):
        at_stream(0).insert_after(pj.Steer(vector))(named(range(16)))
    with pytest.raises(ValueError, match=r"same sizes\. Name them with `pz\.nx\.wrap`"):
        at_stream(0).insert_after(pj.Steer(vector[:7]))(TOKENS)
    fixed = at_stream(0).insert_after(pj.Steer(pz.nx.wrap(vector, "embedding")))
    assert_close(fixed(TOKENS), at_stream(0).insert_after(pj.Steer(1.0))(TOKENS))


def test_a_function_from_penzais_selection_names_the_fix():
    blocks = pz.select(MODEL).at_instances_of(TransformerBlock)
    with pytest.raises(TypeError, match=r"pj\.after\(selection, function\)"):
        blocks.insert_after(lambda x: x)(TOKENS)
    assert_close(pj.after(blocks, lambda x: x)(TOKENS), MODEL(TOKENS))


def test_a_circuit_keeps_an_edit_before_a_block():
    blocks = pz.select(MODEL).at_instances_of(TransformerBlock)
    edited = pj.before(blocks.pick_nth_selected(1), pj.Steer(stream(PLAIN)))
    mask = pj.lm.edges(edited).between("m0", "logits")
    assert_close(pj.lm.patch_edges(edited, TOKENS, mask)(TOKENS), edited(TOKENS))

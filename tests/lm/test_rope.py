"""Each kind of RoPE, on both sides of any length at which it changes."""

import copy

import numpy as np
import pytest

import penzai_jit as pj

from .checkpoints import DYNAMIC, LONG, YARN, as_matrix, logits_of, reference_of
from .edits import batch_of, named

pytestmark = pytest.mark.torch

TEXT = np.random.default_rng(0).integers(3, 40, 20).tolist()


def reference_with(name, rope, limit=40):
    changes = {"rope_parameters": rope, "max_position_embeddings": limit}
    return reference_of(name, num_hidden_layers=2, **changes)


def plain_logits(reference, ids):
    """With dynamic RoPE, transformers' model remembers the longest text it has had."""
    return logits_of(copy.deepcopy(reference), ids)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {"attention_factor": 1.7, "beta_slow": 0.5, "truncate": False}),
        ("qwen2", {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": None}),
        ("gpt_neox", {"partial_rotary_factor": 0.5}),
    ],
)
def test_yarn(name, changes):
    reference = reference_with(name, YARN | changes)
    model = pj.lm.load(reference)
    assert model.metadata.max_positions == 160
    ours = as_matrix(pj.OnNumpy(model)(named(TEXT)))
    np.testing.assert_allclose(ours, logits_of(reference, TEXT), atol=1e-3)


@pytest.fixture(scope="module", params=[("phi3", LONG), ("llama", DYNAMIC, 12)])
def pair(request):
    reference = reference_with(*request.param)
    return pj.Jitted(pj.lm.load(reference)), reference


@pytest.mark.costly
def test_each_text_goes_by_its_own_length(pair):
    model, reference = pair
    rows = [TEXT[:n] for n in (12, 13, 20)]
    together = np.asarray(model(batch_of(rows)).unwrap("batch", "seq", "vocabulary"))
    for row, in_batch in zip(rows, together, strict=True):
        expected = plain_logits(reference, row)
        np.testing.assert_allclose(in_batch[: len(row)], expected, atol=1e-3)
        bucketed = as_matrix(pj.Bucketed(model)(named(row)))
        np.testing.assert_allclose(bucketed, expected, atol=1e-3)
    assert np.abs(together[0, :12] - together[2, :12]).max() > 0.01


@pytest.mark.costly
def test_generation_gives_the_logits_of_plain_calls(pair):
    model, reference = pair
    rows = [TEXT[:9], TEXT[:13], TEXT[:1]]
    for step in pj.lm.generate_steps(model, batch_of(rows), max_new_tokens=6):
        logits = step.logits[{"seq": 0}].unwrap("batch", "vocabulary")
        expected = [plain_logits(reference, row)[-1] for row in rows]
        np.testing.assert_allclose(logits, expected, atol=1e-3)
        new = step.tokens.unwrap("batch", "seq").tolist()
        rows = [row + own for row, own in zip(rows, new, strict=True)]

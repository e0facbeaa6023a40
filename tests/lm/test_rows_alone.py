"""In every family, each row of a batch gets what plain calls on that row give."""

import functools
import warnings

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from ..helpers import compiles
from .checkpoints import SETTINGS, as_matrix, reference_of
from .edits import (
    BY_LENGTH,
    CACHEABLE,
    EDITS,
    after_block,
    alone,
    assert_rows,
    batch_of,
    named,
    padded,
)

pytestmark = pytest.mark.torch

TEXTS = st.lists(st.integers(0, 39), min_size=1, max_size=7)
ROWS = st.lists(TEXTS, min_size=2, max_size=3, unique_by=len)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(name, dtype="float32"):
        changes = {"num_hidden_layers": 2}
        changes |= {"max_window_layers": 1} if name.startswith("qwen") else {}
        folder = tmp_path_factory.mktemp("model")
        reference_of(name, **changes).save_pretrained(folder)
        return pj.lm.load(folder, dtype=dtype)

    return load


def check_rows(model, rows, side, new_tokens, keeps_cache):
    pj.clear_cache()
    ids, mask = padded(rows, side)
    plain = functools.cache(lambda *row: alone(model, row, compiled=True))
    expected = [plain(*row) for row in rows]
    assert_rows(pj.Jitted(model)(ids, attention_mask=mask), mask, expected)
    with warnings.catch_warnings():
        if not keeps_cache:
            warnings.filterwarnings("ignore", ".*right but slow|Bucketed cannot pad")
        bucketed = pj.Bucketed(pj.Jitted(model))
        assert_rows(bucketed(ids, attention_mask=mask), mask, expected)
        steps = [
            *pj.lm.generate_steps(model, batch_of(rows), max_new_tokens=new_tokens)
        ]
    for index, row in enumerate(rows):
        for step in steps:
            logits = as_matrix(step.logits[{"batch": index}])[0]
            np.testing.assert_allclose(logits, plain(*row)[-1], atol=1e-3, rtol=1e-3)
            row = [*row, step.tokens[{"batch": index, "seq": 0}].unwrap().item()]


# An example takes seconds, so shrinking would take minutes.
FEW_EXAMPLES = hypothesis.settings(
    max_examples=hypothesis.settings().max_examples // 3,
    phases=[hypothesis.Phase.generate],
)
FAMILIES = st.sampled_from([*SETTINGS])
SIDES = st.sampled_from(["left", "right"])


@pytest.mark.full  # test_positions.py has fixed cases of this.
@pytest.mark.slow
@FEW_EXAMPLES
@hypothesis.given(
    family=FAMILIES, rows=ROWS, side=SIDES, edit=st.sampled_from([*EDITS])
)
def test_a_batch_a_bucket_and_generation(load, family, rows, side, edit):
    model = EDITS[edit](load(family))
    check_rows(model, rows, side, new_tokens=2, keeps_cache=edit in CACHEABLE)


@pytest.mark.full  # test_user_layers.py has fixed cases of this.
@pytest.mark.slow
@pytest.mark.parametrize("kind", BY_LENGTH)
@hypothesis.settings(FEW_EXAMPLES, max_examples=FEW_EXAMPLES.max_examples // 2)
@hypothesis.given(family=FAMILIES, rows=ROWS, side=SIDES, data=st.data())
def test_layers_that_go_by_the_length(load, kind, family, rows, side, data):
    """Some row is at most as long as the layer's special length, and then passes it."""
    row = data.draw(st.sampled_from(rows))
    length = len(row) + data.draw(st.integers(0, 1))
    model = after_block(load(family), BY_LENGTH[kind](length))
    check_rows(model, rows, side, new_tokens=length - len(row) + 3, keeps_cache=False)


@pytest.mark.costly
@pytest.mark.parametrize("family", SETTINGS)
def test_left_padding_as_in_transformers(load, family):
    import torch

    rows = [[3, 17, 5, 31, 8, 22], [9, 4]]
    changes = {"max_window_layers": 1} if family.startswith("qwen") else {}
    reference = reference_of(family, num_hidden_layers=2, **changes)
    ids, mask = padded(rows, "left")
    given = {
        "input_ids": torch.tensor(np.array(ids.data_array)),
        "attention_mask": torch.tensor(np.array(mask.data_array)),
    }
    positions = (given["attention_mask"].cumsum(1) - 1).clamp(min=0)
    with torch.inference_mode():
        theirs = reference(**given, position_ids=positions).logits.numpy()
    expected = [own[-len(row) :] for own, row in zip(theirs, rows, strict=True)]
    assert_rows(pj.OnNumpy(load(family))(ids, attention_mask=mask), mask, expected)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        ("gpt2", "float16"),
        ("gpt_neox", "bfloat16"),
        ("llama", "float32"),
        ("mistral", "float16"),
        ("qwen2", "float32"),
        ("qwen3", "bfloat16"),
        ("gemma2", "bfloat16"),
    ],
)
def test_the_lengths_of_a_bucket_share_a_trace(load, family, dtype):
    model = load(family, dtype)
    for name in "knockout", "prompt's value", "steer", "project":
        model = EDITS[name](model)
    bucketed = pj.Bucketed(pj.Jitted(model))
    bucketed(named([1] * 9))
    with compiles() as seen, pj.watch() as log:
        ids = named([3, 17, 5, 31, 8])
        found = bucketed(ids)
    assert (seen.count, log.traces) == (0, 0)
    tolerance = 1e-3 if dtype == "float32" else 0.25
    expected = as_matrix(pj.OnNumpy(model)(ids))
    np.testing.assert_allclose(as_matrix(found), expected, atol=tolerance)


@pytest.mark.full  # The other tests here do this with tiny models.
@pytest.mark.hub
def test_pythia_with_a_knocked_out_head():
    from penzai_jit.demo._models import knock_out_head

    name = "EleutherAI/pythia-14m"
    tokenizer = pj.lm.load_tokenizer(name)
    model = knock_out_head(pj.lm.load(name), 2, 0)
    texts = ["Hello", "When Mary and John went to the store, John gave a drink to"]
    new = pj.lm.generate(model, tokenizer.encode(texts), max_new_tokens=8)
    for text, own in zip(texts, new.unwrap("batch", "seq").tolist(), strict=True):
        row = tokenizer.encode(text).unwrap("seq").tolist()
        logits = alone(model, row + own[:-1], compiled=True)
        assert logits.argmax(1)[-8:].tolist() == own


@pytest.mark.hub
def test_bfloat16_pythia_and_a_log_softmax_in_a_bucket():
    import jax

    def log_softmax(x):
        logits = x.astype(np.float32).untag("vocabulary")
        return pz.nx.nmap(jax.nn.log_softmax)(logits).tag("vocabulary")

    def log_probabilities(model, ids):
        return log_softmax(model(ids))

    model = pj.lm.load("EleutherAI/pythia-14m", dtype="bfloat16")
    jitted = pj.Jitted(log_probabilities)
    ids = named(range(100, 140))
    found = pj.Bucketed(jitted)(model, ids)
    expected = jitted(model, ids)
    p = as_matrix(expected)
    q = as_matrix(found)
    assert (np.exp(p) * (p - q)).sum(1).mean() < 0.05

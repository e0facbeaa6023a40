"""Text to tokens and back."""

import numpy as np
import pytest
import treescope
from penzai import pz

import penzai_jit as pj

from ..helpers import compiles

pytestmark = [pytest.mark.torch, pytest.mark.hub]


@pytest.fixture(scope="module")
def tokenizer():
    return pj.lm.load_tokenizer("distilbert/distilgpt2")


@pytest.mark.costly
@pytest.mark.parametrize("text", ["", "a , b", "naïve 日本\n", "<|endoftext|> x"])
def test_a_round_trip_compiles_nothing(tokenizer, text):
    with compiles() as seen:
        assert tokenizer.decode(tokenizer(text)) == text
    assert seen.count == 0


def test_a_batch(tokenizer):
    texts = ["One", "One, two", ""]
    batch = tokenizer.encode(texts)
    assert batch.tokens.named_shape == {"batch": 3, "seq": 3}
    assert batch.lengths.unwrap("batch").tolist() == [1, 3, 0]
    assert (
        tokenizer.decode(batch)
        == tokenizer.decode(batch.tokens, special=False)
        == texts
    )
    assert tokenizer.token_texts(batch) == [["One"], ["One", ",", " two"], []]
    last = batch.tokens[{"seq": batch.last}].unwrap("batch")
    assert last[1] == tokenizer.token_id(" two")
    assert tokenizer.decode(batch.tokens.order_as("seq", "batch"))[1] == texts[1]


def test_predictions_are_shown_as_text(tokenizer):
    tokens = tokenizer.encode("<script>")
    logits = np.zeros((3, 50257), np.float32)
    logits[:, tokenizer.token_id("</")] = 30
    table = tokenizer.show(tokens, pz.nx.wrap(logits, "seq", "vocabulary"), top=2)
    assert "'</' 100.0%" in treescope.render_to_text(table)
    assert "&#x27;&lt;/&#x27; 100.0%" in table._repr_mimebundle_()["text/html"]
    assert "'script'" in repr(tokenizer.show(tokens))


def test_a_chat_has_the_tokens_of_its_template():
    tokenizer = pj.lm.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [{"role": "user", "content": "Hello  big world, 2 ü"}]
    text = tokenizer.inner.apply_chat_template(chat, tokenize=False)
    tokens = tokenizer.encode(text)
    ids = tokenizer.inner.apply_chat_template(chat)["input_ids"]
    assert tokens.unwrap("seq").tolist() == ids
    assert tokenizer.decode(tokens) == text


def test_an_older_folder_and_an_empty_one(tokenizer, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises((FileNotFoundError, ValueError), match="save_pretrained"):
        pj.lm.load_tokenizer(tmp_path)
    tokenizer.inner.backend_tokenizer.model.save(str(tmp_path))  # Two plain files.
    assert pj.lm.load_tokenizer(tmp_path).token_id(" Paris") == 6342


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: t.encode(3), "text must be"),
        (lambda t: t.encode([]), "text must be"),
        (lambda t: t.decode([1, 2]), "tokens must be a named array"),
        (lambda t: t.token_id("antidisestablishment"), "tokens: "),
        (lambda t: t.show(t(["a"]).tokens), "tokens must be along"),
        (lambda t: t.show(t("a"), t("a")), "logits must be"),
    ],
)
def test_bad_arguments(tokenizer, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tokenizer)

"""Spaces, exact texts and start tokens, in each kind of tokenizer."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

from .vocabularies import KINDS, PREFIXED, WORDS, built

pytestmark = pytest.mark.torch

TEMPLATES = ["$A", "<s> $A", "$A </s>", "<s> $A </s>", "</s> $A </s>"]
WORD = st.lists(st.sampled_from(WORDS), min_size=1, max_size=2).map("".join)
TEXT = st.lists(WORD, min_size=1, max_size=4).map(" ".join)


def made(*arguments):
    return pj.lm.Tokenizer(built(*arguments))


def ids_of(tokens):
    return tokens.unwrap("seq").tolist()


def along_seq(ids):
    return pz.nx.NamedArray.wrap(np.array(ids, np.int32), "seq")


@pytest.mark.parametrize("kind", [*KINDS, "words"])
def test_a_token_keeps_its_space(kind):
    tokenizer = made(kind)
    tokens = tokenizer.encode("in Paris")
    first = " in" if kind in [*PREFIXED, "words"] else "in"
    assert tokenizer.token_texts(tokens) == ["<s>", first, " Paris"]
    assert tokenizer.decode(along_seq(ids_of(tokens)[2:])) == " Paris"
    logits = np.zeros((3, len(tokenizer.inner)), np.float32)
    logits[:, ids_of(tokens)[2]] = 30
    table = tokenizer.show(tokens, pz.nx.wrap(logits, "seq", "vocabulary"), top=1)
    assert repr(table).count("' Paris'") == 4


@pytest.mark.parametrize("kind", KINDS)
@given(text=TEXT, template=st.sampled_from(TEMPLATES), special=st.booleans())
def test_a_prompt_and_its_continuation_make_the_text(kind, text, template, special):
    tokenizer = made(kind, template)
    ids = ids_of(tokenizer.encode(text))
    assert ids == tokenizer.inner.encode(text)

    def decode(ids):
        return tokenizer.decode(along_seq(ids), special=special)

    for cut in range(2, len(ids) - 1):
        assert decode(ids[:cut]) + decode(ids[cut:]) == decode(ids)
    if template.startswith("$A"):
        assert decode(ids).removesuffix("</s>").strip() == text
        assert decode(ids).startswith(" ") == (kind in PREFIXED)
    else:
        assert decode(ids) == tokenizer.inner.decode(ids, not special)


@pytest.mark.parametrize(
    "kind", ["first", "always", "legacy", "llama", "never", "bytes"]
)
@given(text=st.text("in P2\n\té日😀", max_size=8))
def test_any_text_survives_a_round_trip(kind, text):
    tokenizer = made(kind)
    text = "P" + text
    assert tokenizer.decode(tokenizer.encode(text), special=False) == text
    bare = tokenizer.decode(tokenizer.encode(text, special=False))
    assert bare == " " * (kind in PREFIXED) + text


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("template", ["$A", "<s> $A </s>"])
def test_an_empty_text(kind, template):
    tokenizer = made(kind, template)
    assert tokenizer.decode(tokenizer.encode(""), special=False) == ""


def test_a_space_that_follows_its_word():
    tokenizer = made("suffix", "$A")
    assert tokenizer.token_texts(tokenizer.encode("in nn")) == ["i", "n ", "n", "n "]
    assert [tokenizer.token_id("n "), tokenizer.token_id("n")] == [3, 5]


def test_a_tokenizer_written_in_python():
    import transformers

    tokenizer = pj.lm.Tokenizer(transformers.ByT5Tokenizer())
    assert tokenizer.token_texts(tokenizer.encode(" a</s>")) == [" ", "a", "</s>"]
    assert tokenizer.token_id(" ") == 35


@pytest.mark.parametrize("kind", KINDS)
def test_token_id_means_exactly_the_text(kind):
    tokenizer = made(kind)
    names = {
        "wordpiece": ["##Paris", "Paris", "##2"],
        "bytes": ["Paris", "ĠParis", "2"],
        "spaced bytes": ["Paris", "ĠParis", "2"],
    }.get(kind, ["Paris", "▁Paris", "2"])
    ids = list(map(tokenizer.token_id, ["Paris", " Paris", "2", "</s>"]))
    assert tokenizer.inner.convert_ids_to_tokens(ids) == [*names, "</s>"]
    for text in ["", "日", "\N{REPLACEMENT CHARACTER}", "Paris ", " in Paris"]:
        with pytest.raises(ValueError, match="No token has exactly the text"):
            tokenizer.token_id(text)


def test_the_error_shows_pieces_that_work():
    tokenizer = made("words")
    with pytest.raises(ValueError, match=r"tokens: \[' Paris'\]"):
        tokenizer.token_id("Paris")
    assert tokenizer.token_id(" Paris") == 4


@pytest.mark.parametrize("kind", KINDS)
@given(text=TEXT, more=st.text(" \n!é", max_size=3))
def test_a_whole_tokens_text_gives_it_back(kind, text, more):
    tokenizer = made(kind, "<s> $A </s>")
    tokens = tokenizer.encode(text + more)
    for token, text in zip(ids_of(tokens), tokenizer.token_texts(tokens), strict=True):
        if "\N{REPLACEMENT CHARACTER}" not in text:
            assert tokenizer.token_id(text) == token


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_gets_one_start_and_one_end(kind):
    tokenizer = made(kind, "<s> $A </s>")
    texts = ["<s>in Paris", "in Paris</s>", "<s>in</s><s>big</s>", "in", "<s>"]
    batch = tokenizer.encode(texts)
    rows = batch.tokens.unwrap("batch", "seq").tolist()
    for text, row, length in zip(
        texts, rows, batch.lengths.unwrap("batch"), strict=True
    ):
        bare = ids_of(tokenizer.encode(text, special=False))
        start = [1] * (bare[0] != 1)
        end = [2] * (bare[-1] != 2)
        assert row[:length] == ids_of(tokenizer.encode(text)) == start + bare + end


@pytest.mark.parametrize(
    ("template", "text", "ids"),
    [
        ("</s> $A </s>", "</s>", [2, 2]),
        ("</s> $A </s>", "", [2, 2]),
        ("<s> $A", "<s><s>", [1, 1]),
        ("<s> $A", "</s>", [1, 2]),
        ("<s> </s> $A", "<s></s>", [1, 2]),
        ("$A", "<s>", [1]),
    ],
)
def test_no_token_of_the_text_is_dropped(template, text, ids):
    assert ids_of(made("first", template).encode(text)) == ids


def test_changes_to_the_inner_tokenizer_count():
    tokenizer = pj.lm.Tokenizer(copy.deepcopy(built("llama")))
    tokenizer.token_id("Paris")
    tokenizer.inner.add_bos_token = False
    tokenizer.inner.add_tokens(["<new>"])
    assert ids_of(tokenizer.encode("<new>")) == [tokenizer.token_id("<new>")]


def test_a_pickle_needs_only_the_three_attributes():
    tokenizer = made("llama")
    token = tokenizer.token_id("Paris")
    again = pickle.loads(pickle.dumps(tokenizer))
    del again._end_tokens  # Release 0.1.0 stored the other three.
    assert vars(again).keys() == {"inner", "eos_id", "pad_id"}
    assert (again.token_id("Paris"), again.stop_ids) == (token, (tokenizer.eos_id,))


def test_looking_up_tokens_causes_no_new_trace():
    tokenizer, other = (pj.lm.Tokenizer(copy.deepcopy(built("llama"))) for _ in "ab")
    pick = pj.Jitted(lambda x: x[tokenizer.token_id("Paris")])
    token = pick(jnp.arange(400))
    assert token == other.token_id("Paris")
    with pj.config(on_retrace="raise"):
        assert pick(jnp.arange(400)) == token

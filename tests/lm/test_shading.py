"""`Tokenizer.show` with values."""

from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit.lm._pictures.svg import BLUE, RED

from .vocabularies import built

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def tokenizer():
    return pj.lm.Tokenizer(built("bytes"))


def spans(picture):
    assert type(picture) is pj.lm.Picture
    root = ElementTree.fromstring(picture.html)
    assert {x.tag for x in root.iter()} <= {"div", "span"}
    return list(root.iter("span"))


def test_shades_follow_sign_and_size(tokenizer):
    tokens = tokenizer.encode("in big world in big")
    values = [0, 4, -2, np.inf, np.nan, -4]
    shown = spans(tokenizer.show(tokens, values=values))
    assert [x.text for x in shown] == tokenizer.token_texts(tokens)
    assert [x.get("title") for x in shown] == ["0", "4", "-2", "inf", "nan", "-4"]
    styles = [x.get("style").removeprefix("background:") for x in shown]
    assert styles.pop(4).startswith("outline")
    assert styles == [f"{BLUE}00", f"{BLUE}b0", f"{RED}58", f"{BLUE}b0", f"{RED}b0"]


@pytest.mark.parametrize("kind", ["bytes", "never"])
def test_tokens_stay_text_in_whole_characters(kind):
    tokenizer = pj.lm.Tokenizer(built(kind))
    tokens = tokenizer.encode("<b>é&猫\n")
    values = np.zeros(tokens.named_shape["seq"])
    shown = spans(tokenizer.show(tokens, values=values))
    assert len(shown) == len(values)
    assert "".join(x.text or "" for x in shown) == "<s><b>é&猫\\n"


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.int32, bool])
def test_a_batch_leaves_its_padding_out(tokenizer, dtype):
    batch = tokenizer.encode(["in", "big world"])
    values = pz.nx.wrap(np.array([[1, 0], [0, 1], [9, 1]], dtype), "seq", "batch")
    shown = spans(tokenizer.show(batch, values=values))
    assert [x.text for x in shown] == ["<s>", "in", "<s>", "big", " world"]
    assert [x.get("title") for x in shown] == ["1", "0", "0", "1", "1"]
    assert shown[0].get("style").endswith("b0")  # The 9 is not on the scale.


def test_a_text_without_tokens(tokenizer):
    assert not spans(tokenizer.show(tokenizer.encode("", special=False), values=[]))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("in", {"values": [1, 2, 3]}, "one number for each token"),
        ("in", {"values": 1.0}, "one number for each token"),
        ("in", {"values": pz.nx.wrap(np.ones((2, 3)), "seq", "x")}, "Index or sum"),
        ("in", {"values": ["a", "b"]}, "real numbers"),
        ("in", {"values": [1j, 2]}, "real numbers"),
        (["in"], {"values": np.ones((1, 2))}, "a named array for a batch"),
        ("in", {"values": [1, 2], "logits": np.ones(2)}, "a call of their own"),
    ],
)
def test_bad_values(tokenizer, text, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tokenizer.show(tokenizer.encode(text), **options)

"""The pictures of attention and of circuits."""

import types
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import treescope
from penzai import pz

import penzai_jit as pj
from penzai_jit.lm._pictures.attention import draw_attention

from ..helpers import transformer

TEXTS = ["<script>", " a&b", "$x$\n"]


def pattern(**axes):
    data = np.broadcast_to(np.tri(3) / [[1], [2], [3]], (*axes.values(), 3, 3))
    return pz.nx.wrap(data.astype(np.float32), *axes, "seq", "kv_seq")


def texts_in(element):
    return [x.text for x in element.iter("text")]


def test_tokens_and_labels_stay_text():
    picture = draw_attention(TEXTS, pattern(block=1, heads=2), {"block": ["<b>"]})
    root = ElementTree.fromstring(picture.html)
    assert {x.tag for x in root.iter()} == {"div", "svg", "g", "rect", "path", "text"}
    first, second = map(texts_in, root.iter("svg"))
    assert (first[0], second[0]) == ("block <b>, head 0", "block <b>, head 1")
    assert first[1:] == ["<script>", "·a&b", "$x$\\n"] * 2


def test_a_cell_is_in_its_querys_row():
    values = np.array([[1, 0, 0], [1, 0, 0], [0, np.nan, 0]], np.float32)
    picture = draw_attention(TEXTS, pz.nx.wrap(values.T, "kv_seq", "seq"), {})
    red, blue = ElementTree.fromstring(picture.html).iter("path")
    assert (red.get("d"), blue.get("d")) == ("M1 2h1v1h-1z", "M0 0h1v1h-1zM0 1h1v1h-1z")
    assert red.get("fill") != blue.get("fill")


@pytest.mark.parametrize(
    ("given", "labels", "message"),
    [
        (pattern()[{"seq": 0}], {}, 'a "kv_seq" of 3'),
        (types.SimpleNamespace(), {}, 'a "kv_seq" of 3'),
        (pattern(heads=2), {"heads": [1]}, "one label for each entry"),
        (pattern(heads=7000), {}, "limit of 20000 rows"),
    ],
)
def test_bad_patterns(given, labels, message):
    with pytest.raises(ValueError, match=message):
        draw_attention(TEXTS, given, labels)


def test_a_key_head_leads_to_each_query_head_of_its_group():
    edges = pj.lm.edges(transformer(2, query_head_multiplier=2))
    scores = 2.0 * edges.between("m0", "a1.h1.k") - edges.between("embed", "logits")
    root = ElementTree.fromstring(edges.show(scores).html)
    titles = sorted(x.text for x in root.iter("title"))
    assert titles == ["embed → logits: -1", "m0 → a1.h1.k: 2", "m0 → a1.h1.k: 2"]
    assert {"a1.h2", "a1.h3", "block 0", "block 1", "head 3"} < set(texts_in(root))
    assert "a1.h1" not in texts_in(root)


def test_treescope_embeds_a_picture():
    picture = draw_attention(TEXTS, pattern(), {})
    frames = []
    parser = HTMLParser()
    parser.handle_starttag = lambda _, names: frames.append(dict(names).get("srcdoc"))
    parser.feed(treescope.render_to_html({"picture": picture}, compressed=False))
    (frame,) = filter(None, frames)
    assert picture.html in frame
    assert treescope.render_to_text(picture) == picture.caption

"""`top_activations` ranks as sorting every text's own values does."""

import copy
import pickle
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from penzai import pz

import penzai_jit as pj
from penzai_jit._base import progress
from penzai_jit.lm._sites import leaders

from ..helpers import Apply, compiles
from ..xla.test_sharding import mesh_of
from .checkpoints import reference_of
from .test_leaders import by_sorting
from .vocabularies import WORDS, built

pytestmark = pytest.mark.torch


def random_texts(*lengths):
    random = np.random.default_rng(0)
    return [" ".join(random.choice(["big", "world", "in"], n)) for n in lengths]


# No two start alike, so no two tokens have values that differ only by rounding.
TEXTS = [
    f"{word} {rest}"
    for word, rest in zip(WORDS, random_texts(3, 30, 1, 19, 8, 2), strict=True)
]
SHORT = [TEXTS[i] for i in (0, 2, 4, 5)]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = pj.lm.Tokenizer(copy.deepcopy(built("never")))
    tokenizer.inner.backend_tokenizer.post_processor = None  # So "" has no tokens.
    return tokenizer


def loaded(tokenizer, **options):
    sizes = {"vocab_size": len(tokenizer.inner), "num_hidden_layers": 2}
    return pj.lm.load(reference_of("gpt2", **sizes), **options)


@pytest.fixture(scope="module")
def model(tokenizer):
    return loaded(tokenizer)


@pytest.fixture(scope="module")
def top(model, tokenizer):
    return pj.lm.top_activations(model, tokenizer, SHORT, "embed", count=7)


def assert_ranked(top, model, tokenizer, texts, *, block=None, count=10):
    axes = [axis for axis in top.values.named_shape if axis != "rank"]
    batch = tokenizer.encode(texts)
    found = pj.lm.activations(pj.OnNumpy(model), batch, top.site, block=block)
    rows = pj.to_numpy(found[top.site], "batch", *axes, "seq")
    lengths = pj.to_numpy(batch.lengths, "batch")
    alone = [row[..., :length] for row, length in zip(rows, lengths, strict=True)]
    values, indices, positions = by_sorting(alone, count)
    np.testing.assert_allclose(
        pj.to_numpy(top.values, *axes, "rank"), values, atol=1e-4
    )
    np.testing.assert_array_equal(pj.to_numpy(top.text_indices, *axes, "rank"), indices)
    np.testing.assert_array_equal(pj.to_numpy(top.positions, *axes, "rank"), positions)


@pytest.mark.costly("z")
@pytest.mark.parametrize(
    ("site", "block", "wrap", "axes"),
    [
        pytest.param("z", None, pj.OnNumpy, {"block", "heads", "projection"}, id="z"),
        pytest.param("mlp_post", 1, pj.unwrap, {"neurons"}, id="unwrapped"),
        pytest.param("mlp_post", [1], pj.Bucketed, {"block", "neurons"}, id="bucketed"),
        pytest.param("resid_post", 0, pj.Jitted, {"embedding"}, id="stream"),
        pytest.param("logits", None, pj.Jitted, {"vocabulary"}, id="logits"),
    ],
)
def test_texts_of_mixed_length(model, tokenizer, site, block, wrap, axes, monkeypatch):
    monkeypatch.setattr("penzai_jit.lm._sites.many_texts._GROUP_TOKENS", 64)
    monkeypatch.setattr(leaders, "_TILE", 20)
    top = pj.lm.top_activations(wrap(model), tokenizer, iter(TEXTS), site, block=block)
    assert type(top) is pj.lm.TopActivations
    assert top.values.named_shape.keys() == {*axes, "rank"}
    assert_ranked(top, model, tokenizer, TEXTS, block=block)


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [pj.OnNumpy, pj.Jitted])
def test_features_which_are_often_zero(model, tokenizer, wrap):
    key = jax.random.key(0)
    dictionary = pj.lm.Dictionary.new(key, width=32, features=12, kind="top_k", k=2)
    spliced = pj.lm.splice(model, dictionary, site="resid_pre", block=1)
    top = pj.lm.top_activations(wrap(spliced), tokenizer, SHORT, "features", block=1)
    assert 0 < np.mean(pj.to_numpy(top.values, "features", "rank") == 0) < 1
    assert_ranked(top, spliced, tokenizer, SHORT, block=1)


@pytest.mark.full  # `test_choosing_along_several_axes` also ends with no axes.
def test_a_site_with_one_number_for_each_token(model, tokenizer):
    top = pj.lm.top_activations(model, tokenizer, SHORT, "mlp_scale", block=1)
    assert top.values.named_shape == {"rank": 10}
    assert_ranked(top, model, tokenizer, SHORT, block=1)
    assert top._repr_mimebundle_()["text/html"].count("position ") == 10


@pytest.mark.full  # `test_texts_of_mixed_length` does this on one device.
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("site", ["mlp_post", "z"])
def test_a_model_on_a_mesh(model, tokenizer, kind, site):
    sharded = loaded(tokenizer, mesh=mesh_of(kind))
    top = pj.lm.top_activations(sharded, tokenizer, SHORT, site)
    assert_ranked(top, model, tokenizer, SHORT)


@pytest.mark.costly
@pytest.mark.parametrize("batch_size", [32, 1, 2])
def test_ties_go_to_the_earliest_token(model, tokenizer, batch_size):
    texts = SHORT * 5  # An embedding is the same wherever its token is.
    top = pj.lm.top_activations(model, tokenizer, texts, "embed", batch_size=batch_size)
    assert_ranked(top, model, tokenizer, texts)


def test_fewer_tokens_than_count(model, tokenizer):
    texts = ["", "big world", "", "in"]
    top = pj.lm.top_activations(model, tokenizer, texts, "embed", count=10**9)
    assert top.values.named_shape == {"embedding": 32, "rank": 3}
    assert sorted(pj.to_numpy(top[0].text_indices, "rank")) == [1, 1, 3]


@pytest.mark.costly
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits(tokenizer, dtype):
    model = loaded(tokenizer, dtype=dtype)
    top = pj.lm.top_activations(model, tokenizer, SHORT, "embed", count=7)
    assert top.values.dtype == np.float32
    assert_ranked(top, model, tokenizer, SHORT, count=7)


@pytest.mark.full  # `test_collect.py` runs such a layer through the same groups.
def test_a_layer_of_the_users_sees_each_text_alone(model, tokenizer):
    centre = Apply(lambda x, *_: x - x.untag("seq").mean())
    model = pj.lm.at(model, "resid_post", 0).insert_after(centre)
    top = pj.lm.top_activations(model, tokenizer, TEXTS, "z", block=1, batch_size=4)
    assert_ranked(top, model, tokenizer, TEXTS, block=1)


def test_a_file_the_bar_and_max_length(model, tokenizer, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr(progress, "DELAY", 0)
    path = tmp_path / "texts.txt"
    path.write_text("\n".join(TEXTS))
    with path.open() as lines:
        top = pj.lm.top_activations(
            model, tokenizer, lines, "embed", count=7, max_length=1
        )
        with pytest.raises(ValueError, match=r"no tokens.*\n.*open it again"):
            pj.lm.top_activations(model, tokenizer, lines, "embed")
    assert "Ranking" in capsys.readouterr().err
    assert_ranked(top, model, tokenizer, WORDS, count=7)


def test_chats(model):
    tokenizer = pj.lm.Tokenizer(copy.deepcopy(built("never")))
    tokenizer.inner.chat_template = (
        "{% for x in messages %}{{ x.content }}2{% endfor %}"
    )
    prompts = ["in", [{"role": "user", "content": "big world"}]]
    top = pj.lm.top_activations(model, tokenizer, prompts, "embed", count=7)
    assert_ranked(top, model, tokenizer, prompts, count=7)


def test_more_texts_compile_nothing(model, tokenizer):
    pj.lm.top_activations(model, tokenizer, SHORT, "embed", count=7)
    texts = random_texts(*range(1, 17)) * 3
    with compiles() as seen:
        again = pj.lm.top_activations(model, tokenizer, texts, "embed", count=7)
        assert again[[3, 4]].values.named_shape == {"embedding": 2, "rank": 7}
        again._repr_mimebundle_()
    assert seen.count == 0


def test_a_nan_is_named(model, tokenizer):
    model = pj.lm.at(model, "embed").insert_after(pj.Patch(jnp.nan, positions=4))
    with pytest.raises(
        ValueError, match=r"NaN at position 4 of text 2.*\n.*debug_nans"
    ):
        pj.lm.top_activations(model, tokenizer, SHORT, "embed", count=7)
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        model(tokenizer.encode(SHORT[2]))


@pytest.mark.parametrize(
    ("texts", "site", "options", "message"),
    [
        ("big", "z", {}, r"\[text\]"),
        (["big", None], "z", {}, "Text 1 must be a string"),
        (["", ""], "embed", {}, "no tokens"),
        (random_texts(1, 41), "z", {}, "Text 1 has 41 tokens"),
        (SHORT, ["z"], {}, "one name"),
        (SHORT, "neurons", {}, "no site 'neurons'"),
        (SHORT, "z", {"count": 0}, "count must"),
        (SHORT, "z", {"count": 2.0}, "count must"),
        (SHORT, "z", {"batch_size": 0}, "batch_size must"),
        (SHORT, "z", {"k": 3}, "unexpected keyword argument 'k'"),
    ],
)
def test_bad_input(model, tokenizer, texts, site, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pj.lm.top_activations(model, tokenizer, texts, site, **options)


def test_keys_are_refused(model, tokenizer):
    with pytest.raises(ValueError, match=r'"kv_seq".*\n.*collect'):
        pj.lm.top_activations(pj.OnNumpy(model), tokenizer, SHORT, "pattern", block=0)


@pytest.mark.full  # `test_keys_are_refused` stands for it.
@pytest.mark.parametrize(
    "change",
    [lambda x: x > 0, lambda x: x.untag("embedding").tag("rank")],
    ids=["booleans", "an axis named rank"],
)
def test_a_mark_that_cannot_be_ranked(model, tokenizer, change):
    aside = pz.nn.Sequential([Apply(lambda x, *_: change(x)), pj.lm.Mark("mine")])
    layer = pz.nn.BranchAndAddTogether([pz.nn.Identity(), aside])
    marked = pj.lm.at(model, "resid_post", 1).insert_after(layer)
    with pytest.raises(ValueError, match=r"'mine' has .*\n.*needs floats"):
        pj.lm.top_activations(marked, tokenizer, ["big"], "mine", block=1)


def panels_of(top):
    """Each entry's title, and its lines as lists of tokens' elements."""
    root = ElementTree.fromstring(top._repr_mimebundle_()["text/html"])
    return {title.text: [*grid][3::4] for title, grid in root[1]}


@pytest.mark.parametrize(
    ("choice", "entries"),
    [
        (5, 5),
        (-1, 31),
        (np.int64(5), 5),
        (pz.nx.wrap(5), 5),
        ({"embedding": 5}, 5),
        ([9, 2], [9, 2]),
        (jnp.array([9, 2]), [9, 2]),
        (slice(30, None), [30, 31]),
    ],
)
def test_choosing_entries(top, choice, entries):
    chosen = top[choice]
    for name in "values", "text_indices", "positions":
        whole = pj.to_numpy(getattr(top, name), "embedding", "rank")
        np.testing.assert_array_equal(getattr(chosen, name).data_array, whole[entries])
    assert [*panels_of(chosen)] == [f"embedding {x}" for x in np.ravel(entries)]


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (32, "no entry 32"),
        (1.5, "an integer, a slice"),
        ([True, False], "an integer, a slice"),
        ({"neurons": 0}, r"one of \['embedding'\]"),
    ],
)
def test_a_bad_choice(top, choice, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        top[choice]


def test_choosing_along_several_axes(model, tokenizer):
    top = pj.lm.top_activations(pj.OnNumpy(model), tokenizer, SHORT, "z", count=2)
    with pytest.raises(TypeError, match="a dict with some of the axes"):
        top[0]
    chosen = top[{"projection": [6, 3], "block": 1}][{"heads": 2}][1]
    index = {"block": 1, "heads": 2, "projection": 3}
    np.testing.assert_array_equal(
        chosen.values.data_array, top.values[index].data_array
    )
    (title,) = panels_of(chosen)
    assert sorted(title.split(", ")) == ["block 1", "heads 2", "projection 3"]


def test_the_display_marks_each_token_in_its_text(top, tokenizer):
    panels = panels_of(top)
    assert len(panels) == 20
    assert "first 20 of 32 entries" in top._repr_mimebundle_()["text/html"]
    entry = top[3]
    for rank, line in enumerate(panels["embedding 3"]):
        text = SHORT[pj.to_numpy(entry.text_indices, "rank")[rank]]
        position = pj.to_numpy(entry.positions, "rank")[rank]
        tokens = tokenizer.token_texts(tokenizer.encode(text))
        assert [x.text for x in line] == tokens[: position + 5]
        assert ["bold" in x.get("style") for x in line].index(True) == position
        value = pj.to_numpy(entry.values, "rank")[rank]
        assert line[position].get("title") == f"{value:.4g}"
    assert "srcdoc" in treescope.render_to_html({"top": entry}, compressed=False)
    assert repr(entry) == "TopActivations('embed', rank: 7)"


def test_a_result_can_be_pickled(top):
    again = pickle.loads(pickle.dumps(top))
    assert again._repr_mimebundle_() == top._repr_mimebundle_()

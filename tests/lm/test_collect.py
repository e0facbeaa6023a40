"""`collect` gives each text the values that it has alone."""

import copy
import itertools

import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._base import progress

from ..helpers import Apply, compiles
from ..test_docs import ROOT, examples
from .checkpoints import reference_of
from .vocabularies import built

pytestmark = pytest.mark.torch

TEXTS = [" ".join(["big", "world", "in"][i % 3] for i in range(n)) for n in range(39)]


@pytest.fixture(scope="module")
def pair():
    tokenizer = pj.lm.Tokenizer(copy.deepcopy(built("never")))
    tokenizer.inner.backend_tokenizer.post_processor = None  # So "" has no tokens.
    sizes = {"vocab_size": len(tokenizer.inner), "num_hidden_layers": 2}
    return pj.Jitted(pj.lm.load(reference_of("gpt2", **sizes))), tokenizer


def centred(x, *_):
    return x - x.untag("seq").mean()


@pytest.mark.costly
@pytest.mark.parametrize("edit", [pj.Steer(0.5, positions=1), Apply(centred)])
def test_texts_of_mixed_length(pair, edit, monkeypatch):
    monkeypatch.setattr("penzai_jit.lm._sites.many_texts._GROUP_TOKENS", 64)
    model = pj.lm.at(pair[0], "embed").insert_after(edit)
    tokenizer = pair[1]
    texts = [TEXTS[n] for n in (2, 38, 0, 20, 1, 2, 0)]
    sites = ["z", "pattern"]
    batches = [*pj.lm.collect(model, tokenizer, iter(texts), sites, batch_size=6)]
    assert [x for batch, _ in batches for x in tokenizer.decode(batch)] == [
        tokenizer.decode(tokenizer.encode(x)) for x in texts
    ]
    for number, text in enumerate(texts):
        (batch, found) = batches[number // 6]
        tokens = tokenizer.encode(text)
        alone = text and pj.lm.activations(pj.OnNumpy(model), tokens, sites)
        for name, axis in ("z", "projection"), ("pattern", "kv_seq"):
            axes = "block", "heads", "seq", axis
            ours = np.asarray(found[name][{"batch": number % 6}].unwrap(*axes))
            expected = np.zeros_like(ours)
            if alone:
                own = alone[name].unwrap(*axes)
                expected[..., : own.shape[2], : own.shape[3]] = own
            assert ours.shape[2] == batch.tokens.named_shape["seq"]
            np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_it_is_lazy_and_uses_few_programs(pair):
    read = []
    endless = (read.append(x) or x for x in itertools.cycle(TEXTS))
    batches = pj.lm.collect(*pair, endless, "resid_post", block=0, batch_size=5)
    assert not read
    with pj.watch() as log:
        assert len([*itertools.islice(batches, 8)]) * 5 == len(read)
    assert 0 < log.compiles <= 3 * 3  # For 16, 32 and 40 tokens.
    with compiles() as seen:
        *_, (last, _) = pj.lm.collect(
            *pair, TEXTS[1:], "resid_post", block=0, batch_size=5
        )
    assert (seen.count, last.lengths.named_shape) == (0, {"batch": 3})


@pytest.mark.any_device
def test_a_hook_sees_each_token_once(pair):
    seen = []
    hook = pj.FromNumpy(seen.append, axes=("batch", "embedding"))
    model = pj.lm.at(pair[0], "embed").insert_after(hook)
    batches = [*pj.lm.collect(model, pair[1], TEXTS[1:4], "z", batch_size=2)]
    count = sum(batch.lengths.data_array.sum() for batch, _ in batches)
    assert [len(x) for x in seen] == [1] * int(count)


def test_a_dataset_and_the_bar(pair, monkeypatch, capsys):
    import datasets

    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr(progress, "DELAY", 0)
    dataset = datasets.Dataset.from_dict({"text": TEXTS[1:8]})
    for texts in dataset["text"], dataset.to_iterable_dataset()["text"]:
        batches = pj.lm.collect(*pair, texts, "embed", batch_size=4, max_length=3)
        lengths = [n for x, _ in batches for n in x.lengths.unwrap("batch").tolist()]
        assert lengths == [1, 2, 3, 3, 3, 3, 3]
    assert "0/7" in capsys.readouterr().err
    with pytest.raises(TypeError, match=r"Text 0 must be a string.*\n.*a column"):
        next(pj.lm.collect(*pair, dataset, "embed"))


def test_bad_input(pair):
    for texts, options, message in [
        ("big", {}, r"\[text\]"),
        (TEXTS, {"batch_size": 0}, "batch_size"),
        (TEXTS, {"max_length": 0}, "max_length"),
        (TEXTS, {"block": 2}, "no block 2"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pj.lm.collect(*pair, texts, "z", **options)
    with pytest.raises(ValueError, match=r"Text 1 has 76 tokens.*\n.*max_length"):
        next(pj.lm.collect(*pair, ["big", f"{TEXTS[-1]} {TEXTS[-1]}"], "z"))
    with pytest.raises(TypeError, match=r"Text 1 must be a string.*, not None"):
        next(pj.lm.collect(*pair, ["big", None], "z"))
    assert [*pj.lm.collect(*pair, [], "z")] == []
    with pytest.raises(TypeError, match="unexpected keyword argument 'blocks'"):
        next(pj.lm.collect(*pair, TEXTS, "z", blocks=0))
    with pytest.raises(TypeError, match=r"pass `\[chat\]`"):
        next(pj.lm.collect(*pair, [{"role": "user", "content": "big"}], "z"))


def test_a_batch_of_empty_texts_has_zeros(pair):
    ((batch, values),) = pj.lm.collect(*pair, ["", ""], ["z", "pattern"])
    assert not batch.mask.data_array.any()
    for value in values.values():
        last = value[{"seq": batch.last}]
        assert last.named_shape["batch"] == 2
        assert last.data_array.size
        assert not last.data_array.any()


def test_chats(pair):
    model = pair[0]
    tokenizer = pj.lm.Tokenizer(copy.deepcopy(built("never")))
    tokenizer.inner.chat_template = (
        "{% for x in messages %}{{ x.content }}2{% endfor %}"
    )
    chat = [{"role": "user", "content": "in"}, {"role": "assistant", "content": "big"}]
    for options in {}, {"continue_final_message": True}:
        ids = tokenizer.inner.apply_chat_template(chat, **options)["input_ids"]
        prompts = iter([chat, "big", "big"])
        batches = pj.lm.collect(model, tokenizer, prompts, "z", batch_size=2, **options)
        (batch, values), _ = batches
        assert batch.tokens[{"batch": 0}].unwrap("seq").tolist() == ids
        alone = pj.lm.activations(pj.OnNumpy(model), pz.nx.wrap(ids, "seq"), "z")["z"]
        ours = values["z"][{"batch": 0}].order_like(alone)
        np.testing.assert_allclose(ours.data_array, alone.data_array, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_manuals_mean_on_a_model_in_sixteen_bits(pair, dtype):
    (recipe,) = (x for x in examples(ROOT / "docs/activations.md") if "collect(" in x)
    tokenizer = pair[1]
    sizes = {"vocab_size": len(tokenizer.inner), "num_hidden_layers": 3}
    model = pj.lm.load(reference_of("gpt2", **sizes), dtype=dtype)
    model = pj.lm.at(pj.OnNumpy(model), "resid_post", 2).insert_after(
        pj.Patch(30_080.0)
    )
    names = {"pj": pj, "model": model, "tokenizer": tokenizer}
    exec(recipe, names)
    np.testing.assert_allclose(np.float32(names["mean"].data_array), 30_080, rtol=1e-6)


@pytest.mark.parametrize(("pad_to", "width"), [(20, 20), ("bucket", 16)])
def test_pad_to_fixes_the_width(pair, pad_to, width):
    model, tokenizer = pair
    ((batch, values),) = pj.lm.collect(
        model, tokenizer, TEXTS[2:5], "embed", pad_to=pad_to
    )
    assert values["embed"].named_shape["seq"] == width
    again = tokenizer.encode(TEXTS[2:5], pad_to=pad_to)
    assert (
        batch.tokens.named_shape
        == again.tokens.named_shape
        == {"batch": 3, "seq": width}
    )

    one = tokenizer.encode(TEXTS[4], pad_to=pad_to)
    assert one.tokens.named_shape == {"seq": width}
    assert tokenizer.decode(one) == tokenizer.decode(tokenizer.encode(TEXTS[4]))
    alone = model(tokenizer.encode(TEXTS[4]))[{"seq": -1}]
    padded = model(one)[{"seq": one.last}]
    np.testing.assert_allclose(pj.to_numpy(padded), pj.to_numpy(alone), atol=1e-5)


@pytest.mark.parametrize(
    ("pad_to", "message"),
    [
        (2, "more than pad_to=2"),
        (0, "pad_to must"),
        (True, "pad_to must"),
        ("max", "pad_to must"),
    ],
)
def test_a_bad_pad_to_is_refused(pair, pad_to, message):
    model, tokenizer = pair
    with pytest.raises(ValueError, match=message):
        tokenizer.encode(TEXTS[9], pad_to=pad_to)
    with pytest.raises(ValueError, match=message):
        list(pj.lm.collect(model, tokenizer, TEXTS[9:10], "embed", pad_to=pad_to))

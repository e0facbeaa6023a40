"""Chats, completions and truncation are those of transformers."""

import pickle

import pytest

import penzai_jit as pj

from .checkpoints import reference_of
from .vocabularies import built

pytestmark = pytest.mark.torch

TEMPLATE = """\
{{ bos_token }}{% for x in messages %}{{ x.role }} {{ x.content }} {% endfor %}\
{% if add_generation_prompt %}{{ word | default("world") }}{% endif %}"""
CHAT = [{"role": "user", "content": "in Paris"}]
LONGER = [*CHAT, {"role": "assistant", "content": "big world"}]


def listed(tokens):
    return tokens.unwrap("seq").tolist()


def reply_of(reference, inner, chat, count):
    given = inner.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    whole = reference.generate(**given, max_new_tokens=count, do_sample=False)
    return whole[0, given["input_ids"].shape[1] :].tolist()


@pytest.fixture
def tokenizer(tmp_path):
    built("llama").save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return pj.lm.load_tokenizer(tmp_path)


def test_chat(tokenizer):
    template = tokenizer.inner.apply_chat_template
    for options in {}, {"word": "big"}, {"continue_final_message": True}:
        is_new = "continue_final_message" not in options
        ids = template(LONGER, add_generation_prompt=is_new, **options)["input_ids"]
        assert listed(tokenizer.chat(LONGER, **options)) == ids
    texts = [tokenizer.decode(tokenizer.chat(x)) for x in (CHAT, LONGER)]
    assert tokenizer.decode(tokenizer.chat([CHAT, LONGER])) == texts
    for bad in "Hello", [], CHAT[0], ["Hello"], [{"role": "user", "text": "Hello"}]:
        with pytest.raises(TypeError, match='"role"'):
            tokenizer.chat(bad)
    with pytest.raises(TypeError, match="takes no max_length"):
        tokenizer.chat(CHAT, max_length=3)
    with pytest.raises(ValueError, match="no chat template"):
        pj.lm.Tokenizer(built("llama")).chat(CHAT)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("special", [True, False])
def test_truncation(tokenizer, side, special):
    texts, inner = ["in Paris big world in", "big", ""], tokenizer.inner
    inner.truncation_side, inner.add_eos_token = side, True
    for length in 3, 4, 50:
        options = {"max_length": length, "add_special_tokens": special}
        expected = inner(texts, truncation=True, **options)["input_ids"]
        found = [tokenizer.encode(x, special=special, max_length=length) for x in texts]
        assert list(map(listed, found)) == expected
    with pytest.raises(ValueError, match="max_length must be"):
        tokenizer.encode("big", special=special, max_length=int(special))


def test_stop_ids(tokenizer, tmp_path):
    end = tokenizer.eos_id
    assert tokenizer.stop_ids == (end,)
    (tmp_path / "config.json").write_text('{"eos_token_id": 9}')
    assert pj.lm.load_tokenizer(tmp_path).stop_ids == (end, 9)
    (path := tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    again = pickle.loads(pickle.dumps(pj.lm.load_tokenizer(tmp_path)))
    assert again.stop_ids == (end, 7, 8)
    path.write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ValueError, match=r"eos_token_id in generation_config\.json"):
        pj.lm.load_tokenizer(tmp_path)


def test_complete(tokenizer):
    inner = tokenizer.inner
    sizes = {"vocab_size": len(inner), "max_position_embeddings": 60}
    reference = reference_of("mistral", num_hidden_layers=1, **sizes)
    end = reply_of(reference, inner, CHAT, 6)[4]
    reference.generation_config.eos_token_id = [inner.eos_token_id, end]
    model = pj.lm.load(reference)
    replies = [reply_of(reference, inner, x, 8) for x in (CHAT, LONGER)]
    expected = [
        inner.decode([x for x in ids if x != end], skip_special_tokens=True)
        for ids in replies
    ]
    new = pj.lm.generate(model, tokenizer.encode("big"), max_new_tokens=8, stop=end)
    text = pj.lm.complete(model, tokenizer, "big", max_new_tokens=8)
    assert text and tokenizer.decode(new, special=False).startswith(text)
    found = pj.lm.complete(model, tokenizer, [CHAT, "big", LONGER], max_new_tokens=8)
    assert found == [expected[0], text, expected[1]]
    assert pj.lm.complete(model, tokenizer, CHAT) == expected[0]
    assert pj.lm.complete(model, tokenizer, CHAT, stop=replies[0][0]) == ""
    assert pj.lm.complete(model, tokenizer, []) == []
    with pytest.raises(TypeError, match="prompt must be"):
        pj.lm.complete(model, tokenizer, tokenizer.encode("big"))
    with pytest.raises(TypeError, match=r"pj\.lm\.Tokenizer\(tokenizer\)"):
        pj.lm.complete(model, inner, "big")


@pytest.mark.hub
def test_a_real_chat_model():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = pj.lm.load_tokenizer(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = reply_of(reference, tokenizer.inner, chat, 30)
    assert ids[-1] in tokenizer.stop_ids
    ours = pj.lm.complete(pj.lm.load(name), tokenizer, chat, max_new_tokens=30)
    assert ours == tokenizer.inner.decode(ids, skip_special_tokens=True)

"""Chats, completions and truncation are those of transformers."""

import functools
import pickle

import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Apply
from .checkpoints import reference_of
from .vocabularies import built

pytestmark = pytest.mark.torch

TEMPLATE = """\
{{ bos_token }}{% for x in messages %}{{ x.role }} {{ x.content }}</s>{% endfor %}\
{% if add_generation_prompt %}{{ word | default("world") }}{% endif %}"""
CHAT = [{"role": "user", "content": "in Paris"}]
ANSWERED = [*CHAT, {"role": "assistant", "content": "big world"}]
LONGER = [*ANSWERED, {"role": "user", "content": "12"}]


def listed(tokens):
    return tokens.unwrap("seq").tolist()


def reply_of(reference, inner, chat, count, **options):
    is_new = not options.get("continue_final_message")
    given = inner.apply_chat_template(
        chat, add_generation_prompt=is_new, return_tensors="pt", **options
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
    for chat, options, has_header in [
        (LONGER, {}, True),
        (LONGER, {"word": "big"}, True),
        (LONGER, {"add_generation_prompt": False}, False),
        (ANSWERED, {}, False),
        (ANSWERED, {"continue_final_message": True}, False),
        (ANSWERED, {"add_generation_prompt": True}, True),
    ]:
        ids = template(chat, **{"add_generation_prompt": has_header, **options})
        assert listed(tokenizer.chat(chat, **options)) == ids["input_ids"]
        assert listed(tokenizer.encode(chat, **options)) == ids["input_ids"]
    texts = [tokenizer.decode(tokenizer.chat(x)) for x in (CHAT, LONGER)]
    assert tokenizer.decode(tokenizer.chat([CHAT, LONGER])) == texts
    for bad in "Hello", [], CHAT[0], ["Hello"], [{"role": "user", "text": "Hello"}]:
        with pytest.raises(TypeError, match='"role"'):
            tokenizer.chat(bad)
    with pytest.raises(TypeError, match="takes no return_tensors"):
        tokenizer.chat(CHAT, return_tensors="pt")
    with pytest.raises(TypeError, match="unexpected keyword argument 'padding'"):
        tokenizer.encode("big", padding=True)
    with pytest.raises(ValueError, match="no chat template"):
        pj.lm.Tokenizer(built("llama")).chat(CHAT)


def test_a_chat_gets_no_start_token_that_its_template_lacks(tokenizer):
    inner = tokenizer.inner
    inner.chat_template = TEMPLATE.removeprefix("{{ bos_token }}")
    ids = inner.apply_chat_template(ANSWERED)["input_ids"]
    assert inner.bos_token_id not in ids
    batch = tokenizer.encode([ANSWERED, "big"])
    assert listed(batch.tokens[{"batch": 0}]) == ids
    assert tokenizer.decode(batch)[1] == tokenizer.decode(tokenizer.encode("big"))
    for inner.truncation_side in "left", "right":
        cut = inner.apply_chat_template(ANSWERED, truncation=True, max_length=4)
        assert listed(tokenizer.encode(ANSWERED, max_length=4)) == cut["input_ids"]


def test_a_tokenizer_that_keeps_control_tokens_out_of_messages(tokenizer):
    inner = tokenizer.inner
    if not hasattr(inner, "sanitize_control_tokens"):
        pytest.skip("this transformers has no such setting")
    inner.sanitize_control_tokens = True
    chat = [{"role": "user", "content": "big</s>"}]
    ids = inner.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert ids.count(inner.eos_token_id) == 1
    assert listed(tokenizer.chat(chat)) == ids


@pytest.mark.parametrize(
    "content",
    [
        "{{ 'in ' + x.content }}",
        "{{ x.content }}",
        "{{ x.content | trim }}",
        "{{ x.content.strip() }}",
        "{{ x.content if x.content is string else '' }}",
    ],
)
def test_text_parts_with_a_template_for_strings(tokenizer, content):
    tokenizer.inner.chat_template = TEMPLATE.replace("{{ x.content }}", content)
    parts = [{"type": "text", "text": "in"}, {"type": "text", "text": " Paris"}]
    chat = [{"role": "user", "content": parts}, ANSWERED[1]]
    assert listed(tokenizer.chat(chat)) == listed(tokenizer.chat(ANSWERED))
    assert chat[0]["content"] is parts
    parts.append({"type": "image", "url": "cat.png"})
    with pytest.raises(TypeError, match=r"message 0 .*not text.*'image'"):
        tokenizer.chat(chat)


def test_a_template_for_parts_gets_them(tokenizer):
    content = "{% for y in x.content %}{{ y.text | default('2') }} 12{% endfor %}"
    tokenizer.inner.chat_template = TEMPLATE.replace("{{ x.content }}", content)
    parts = [{"type": "image"}, {"type": "text", "text": "in"}]
    chat = [{"role": "user", "content": parts}]
    ids = tokenizer.inner.apply_chat_template(chat, add_generation_prompt=True)
    assert listed(tokenizer.chat(chat)) == ids["input_ids"]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("special", [True, False])
def test_truncation(tokenizer, side, special):
    texts = ["in Paris big world in", "big", ""]
    inner = tokenizer.inner
    inner.truncation_side = side
    inner.add_eos_token = True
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
    path = tmp_path / "generation_config.json"
    path.write_text('{"eos_token_id": [7, 8]}')
    again = pickle.loads(pickle.dumps(pj.lm.load_tokenizer(tmp_path)))
    assert again.stop_ids == (end, 7, 8)
    path.write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ValueError, match=r"eos_token_id in generation_config\.json"):
        pj.lm.load_tokenizer(tmp_path)


@pytest.fixture
def reference(tokenizer):
    sizes = {"vocab_size": len(tokenizer.inner), "max_position_embeddings": 60}
    return reference_of("mistral", num_hidden_layers=1, **sizes)


def test_complete(tokenizer, reference):
    inner = tokenizer.inner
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


def test_complete_continues_a_reply_and_passes_switches_on(tokenizer, reference):
    inner = tokenizer.inner
    model = pj.lm.load(reference)
    complete = functools.partial(pj.lm.complete, model, tokenizer, max_new_tokens=5)
    ids = reply_of(reference, inner, ANSWERED, 5, continue_final_message=True)
    begun = inner.encode("big world", add_special_tokens=False)
    whole = inner.decode(begun + ids, skip_special_tokens=True)
    assert "big world" + complete(ANSWERED) == whole

    for chat, options in [
        (ANSWERED, {"continue_final_message": False}),
        (CHAT, {"word": "big"}),
        (CHAT, {"enable_thinking": False}),
    ]:
        ids = reply_of(reference, inner, chat, 5, **options)
        assert complete(chat, **options) == inner.decode(ids, skip_special_tokens=True)
    assert complete(CHAT, word="big") != complete(CHAT)
    for name in "do_sample", "max_tokens", "repetition_penalty", "temprature":
        with pytest.raises(TypeError, match=f"no option '{name}'"):
            complete(CHAT, **{name: 1})
    with pytest.raises(TypeError, match="unexpected keyword argument 'word'"):
        complete("big", word="big")


@pytest.mark.costly
@pytest.mark.parametrize("is_cached", [True, False])
@pytest.mark.filterwarnings("ignore:.*so a cache would give other tokens")
def test_each_prompt_has_its_own_room(tokenizer, reference, is_cached):
    model = pj.OnNumpy(pj.lm.load(reference))
    if not is_cached:
        model = pj.lm.at(model, "embed").insert_after(Apply(reversed_and_back))
    prompts = [" ".join(["big"] * count) for count in (52, 57)]
    alone = [pj.lm.complete(model, tokenizer, x) for x in prompts]
    assert alone[0] == pj.lm.complete(model, tokenizer, prompts[0], max_new_tokens=7)
    assert len(alone[0]) > len(alone[1]) > 0
    assert pj.lm.complete(model, tokenizer, prompts) == alone
    with pytest.raises(ValueError, match="limit of 60 positions"):
        pj.lm.complete(model, tokenizer, ["big", " ".join(["big"] * 59)])


def reversed_and_back(x, *_):
    return x.untag("seq")[::-1][::-1].tag("seq")


def scripted(model, prompt, ids):
    """A model that follows a prompt with these tokens."""
    size = model.metadata.vocab_size
    logits = np.zeros((model.metadata.max_positions, size), np.float32)
    logits[np.arange(len(ids)) + prompt.named_shape["seq"] - 1, ids] = 1
    patch = pj.Patch(pz.nx.wrap(logits, "seq", "vocabulary"))
    return pj.OnNumpy(pj.lm.at(model, "logits").insert_after(patch))


def test_stop_texts(tokenizer, reference):
    ids = tokenizer.inner.encode("in Paris東 big<s> world", add_special_tokens=False)
    model = scripted(pj.lm.load(reference), tokenizer.encode("big"), ids)
    seen = []
    hook = pj.FromNumpy(seen.append, axes=["embedding"])
    model = pj.lm.at(model, "embed").insert_after(hook)
    complete = functools.partial(pj.lm.complete, model, tokenizer, max_new_tokens=9)
    assert complete("big", stop="Paris") == " in "
    assert len(seen) == 3  # The prompt's two tokens and " in".
    for stop, text in [
        ("n Pa", " i"),
        ("東", " in Paris"),
        (["ris", "Paris", "world"], " in "),
        (["world", ids[1]], " in"),
        ("<s>", " in Paris東 big"),
        ("never", " in Paris東 big world"),
    ]:
        assert complete("big", stop=stop) == text
    assert complete(["big", "big in"], stop="big") == [" in Paris東 ", " Paris東 "]
    assert complete(["big", "big in"], stop=" in") == ["", " Paris東 big world"]
    with pytest.raises(ValueError, match="Pass stop='<s>'"):
        complete("big", stop="<s> world")
    with pytest.raises(ValueError, match="one character or more"):
        complete("big", stop="")
    with pytest.raises(TypeError, match="stop must be"):
        complete("big", stop=["big", None])


@pytest.mark.costly
@pytest.mark.parametrize("kind", ["llama", "bytes"])
def test_the_texts_of_steps_add_up(reference, kind):
    tokenizer = pj.lm.Tokenizer(built(kind))
    text = " Paris in 東京 🙂"
    tokens = tokenizer.encode("big" + text)
    ids = listed(tokens)
    model = scripted(pj.lm.load(reference), tokens[{"seq": pz.slice[:1]}], ids[1:])

    def steps(*lengths, **options):
        rows = [tokens[{"seq": pz.slice[:n]}] for n in lengths]
        prompt = rows if len(rows) > 1 else rows[0]
        stream = pj.lm.generate_steps(model, prompt, tokenizer=tokenizer, **options)
        return [step.text for step in stream]

    texts = steps(2, max_new_tokens=len(ids) - 2)
    assert texts == [
        " Paris",
        " in",
        " ",
        "",
        "",
        "東",
        "",
        "",
        "京",
        " ",
        *[""] * 3,
        "🙂",
    ]
    assert steps(6, max_new_tokens=2) == ["", "東"]  # The prompt ends in a character.
    assert steps(5, max_new_tokens=1) == ["\N{REPLACEMENT CHARACTER}"]
    texts = steps(2, 5, max_new_tokens=3, stop=ids[2])
    assert texts == [[" Paris", ""], ["", ""], ["", "東"]]
    assert next(pj.lm.generate_steps(model, tokens, max_new_tokens=1)).text is None


@pytest.mark.hub
@pytest.mark.full  # The example of a chat in docs/language.md stands for it.
def test_a_real_chat_model():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = pj.lm.load_tokenizer(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ids = reply_of(reference, tokenizer.inner, chat, 30)
    assert ids[-1] in tokenizer.stop_ids
    model = pj.lm.load(name)
    ours = pj.lm.complete(model, tokenizer, chat, max_new_tokens=30)
    assert ours == tokenizer.inner.decode(ids, skip_special_tokens=True)

    chat.append({"role": "assistant", "content": "It is called"})
    ids = reply_of(reference, tokenizer.inner, chat, 4, continue_final_message=True)
    ours = pj.lm.complete(model, tokenizer, chat, max_new_tokens=4)
    assert ours == tokenizer.inner.decode(ids, skip_special_tokens=True)
    assert ours.startswith(" Paris")

"""Tokenizers by their name on the hub, which is played here by a function."""

import base64
import json

import pytest

import penzai_jit as pj

from .hub import answer_with, go_offline, http_library
from .vocabularies import built

pytestmark = pytest.mark.torch


def test_chat_templates_are_fetched(publish, monkeypatch):
    folder = publish("a/chat", built("llama"))
    (folder / "chat_template.jinja").write_text("<s>{{ messages[0].content }}")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tools.jinja").write_text("big")
    for _ in "online", "offline":
        tokenizer = pj.lm.load_tokenizer("a/chat")
        assert tokenizer.inner.chat_template.keys() == {"default", "tools"}
        chat = [{"role": "user", "content": "in Paris"}]
        text = tokenizer.inner.apply_chat_template(chat, tokenize=False)
        ids = tokenizer.inner.apply_chat_template(chat)["input_ids"]
        assert tokenizer.encode(text).unwrap("seq").tolist() == ids
        go_offline(monkeypatch)


def test_a_tokenizer_that_is_corrected_by_its_name(publish, monkeypatch):
    import transformers

    name = "deepseek-ai/deepseek-coder-tiny"
    folder = publish(name, built("never"), tokenizer_class="LlamaTokenizerFast")
    auto = transformers.AutoTokenizer.from_pretrained
    for _ in "online", "offline":
        ids = pj.lm.load_tokenizer(name).encode("big world").unwrap("seq").tolist()
        assert ids == auto(name).encode("big world")
        go_offline(monkeypatch)
    if ids == auto(folder).encode("big world"):
        pytest.skip("This version of transformers does not correct it by its name.")


def test_a_repositorys_code_is_not_run(publish, tmp_path):
    settings = {
        "tokenizer_class": "Own",
        "auto_map": {"AutoTokenizer": ["own.Own"] * 2},
    }
    folder = publish("a/own", built("llama"), **settings)
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match=r"(?s)cannot be read.*custom code"):
        pj.lm.load_tokenizer("a/own")
    assert not (tmp_path / "ran").exists()


def test_names_that_give_no_tokenizer(publish, monkeypatch):
    with pytest.raises(FileNotFoundError, match="no such model"):
        pj.lm.load_tokenizer("a/missing")
    for path in publish("a/empty", built("llama")).glob("tokenizer*"):
        path.unlink()
    with pytest.raises((FileNotFoundError, ValueError), match="save_pretrained"):
        pj.lm.load_tokenizer("a/empty")
    go_offline(monkeypatch)
    with pytest.raises(ConnectionError, match="cannot be reached"):
        pj.lm.load_tokenizer("a/missing")


@pytest.mark.parametrize("config", [None, "{}", '{"model_type": "unheard_of"}'])
def test_a_tokenizer_needs_no_known_model(publish, config):
    path = publish("a/bare", built("llama")) / "config.json"
    path.unlink() if config is None else path.write_text(config)
    assert pj.lm.load_tokenizer("a/bare").token_id("</s>") == 2


def test_a_folder_below_the_home_folder(tmp_path, monkeypatch):
    built("llama").save_pretrained(tmp_path / "saved")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert pj.lm.load_tokenizer("~/saved").token_id("</s>") == 2


@pytest.mark.parametrize("failure", ["ConnectError", "ConnectTimeout"])
def test_the_cache_serves_when_the_network_fails(publish, monkeypatch, failure):
    publish("a/cached", built("llama"))
    pj.lm.load_tokenizer("a/cached")

    def fail(request):
        raise getattr(http_library(), failure)("No network.")

    answer_with(fail, monkeypatch)
    assert pj.lm.load_tokenizer("a/cached").token_id("</s>") == 2


def test_a_tokenizer_that_transformers_has_cached(publish, monkeypatch):
    """The listing of the repository is cached too, as after a sharded download."""
    import huggingface_hub as hub
    import transformers

    folder = publish("a/gemma", built("llama"))
    (folder / "tokenizer.model").write_text("Not needed beside tokenizer.json.")
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    hub.snapshot_download("a/gemma", allow_patterns=["*r.json", "*r_config.json"])
    hub.snapshot_download("a/gemma", allow_patterns=["config.json"])
    go_offline(monkeypatch)
    expected = transformers.AutoTokenizer.from_pretrained("a/gemma").encode("in Paris")
    ours = pj.lm.load_tokenizer("a/gemma").encode("in Paris")
    assert ours.unwrap("seq").tolist() == expected


def test_transformers_chooses_the_files(publish, monkeypatch):
    import transformers

    folder = publish("a/tekken", built("llama"))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    (folder / "config.json").write_text('{"model_type": "mistral"}')
    pieces = [*(bytes([x]) for x in range(256)), b"in", b"ar"]
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(x).decode(), "token_str": None}
        for rank, x in enumerate(pieces)
    ]
    special = [
        {"rank": rank, "token_str": x, "is_control": True}
        for rank, x in enumerate(["<unk>", "<s>", "</s>", "<pad>"])
    ]
    config = {"pattern": r" ?\w+", "version": "v7", "default_num_special_tokens": 4}
    config |= {"default_vocab_size": 262, "num_vocab_tokens": 258}
    tekken = {"config": config, "vocab": vocabulary, "special_tokens": special}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode("in Paris")
    for _ in "online", "offline":
        ours = pj.lm.load_tokenizer("a/tekken").encode("in Paris")
        assert ours.unwrap("seq").tolist() == expected
        go_offline(monkeypatch)

"""Loading from the hub, from its cache, or from a part of a larger checkpoint."""

import json

import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from .checkpoints import (
    IDS,
    SETTINGS,
    SIZES,
    as_matrix,
    assert_logits,
    logits_of,
    reference_of,
)
from .edits import named
from .hub import answer_with, http_library
from .vocabularies import built

pytestmark = pytest.mark.torch


@pytest.mark.costly
@pytest.mark.parametrize("is_tied", [True, False])
def test_the_text_model_beside_a_vision_tower(tmp_path, is_tied):
    import transformers

    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=json.loads(json.dumps(SIZES | SETTINGS["gemma3_text"])),
        vision_config=vision,
        mm_tokens_per_image=4,
        image_token_index=39,
        tie_word_embeddings=is_tied,
    )
    reference = transformers.Gemma3ForConditionalGeneration(config).eval()
    for weight in reference.parameters():
        weight.data.normal_(0, 0.2)
    reference.save_pretrained(tmp_path / "whole")
    assert_logits(pj.lm.load(reference), reference)
    pj.lm.save(pj.lm.load(tmp_path / "whole"), tmp_path / "text")
    auto = transformers.AutoModelForCausalLM
    assert_logits(pj.lm.load(tmp_path / "whole"), reference)
    assert_logits(pj.lm.load(reference), auto.from_pretrained(tmp_path / "text"))


def test_revisions(publish, tmp_path):
    references = {"main": reference_of("gpt2"), "step1": reference_of("gpt_neox")}
    for revision, reference in references.items():
        folder = publish("a/b", built("llama"), revision, pad_token=f"<{revision}>")
        reference.save_pretrained(folder, max_shard_size="50KB")
    assert_logits(pj.lm.load("a/b"), references["main"])
    assert_logits(pj.lm.load("a/b", revision="step1"), references["step1"])
    assert pj.lm.load_tokenizer("a/b", revision="step1").inner.pad_token == "<step1>"
    for load in pj.lm.load, pj.lm.load_tokenizer:
        with pytest.raises(FileNotFoundError, match="has no revision 'step2'"):
            load("a/b", revision="step2")
        with pytest.raises(ValueError, match="is a folder, which has no revision"):
            load(tmp_path, revision="step1")
        with pytest.raises(TypeError, match="step1000"):
            load("a/b", revision=1000)


def test_a_push_in_the_middle_of_a_load(publish, monkeypatch, tmp_path):
    import huggingface_hub as hub

    old = reference_of("llama", num_hidden_layers=1)
    new = reference_of("llama", num_hidden_layers=1, rms_norm_eps=1.0)
    new.model.norm.weight.data *= 2
    old.save_pretrained(publish("a/b", built("llama")), max_shard_size="20KB")
    download = hub.snapshot_download

    def download_and_push(*args, **kwargs):
        folder = download(*args, **kwargs)
        new.save_pretrained(publish("a/b", built("llama"), pad_token="<new>"))
        return folder

    monkeypatch.setattr(hub, "snapshot_download", download_and_push)
    assert_logits(pj.lm.load("a/b"), old)
    assert_logits(pj.lm.load("a/b"), new)
    publish("a/b", built("llama"), pad_token="<old>")
    assert pj.lm.load_tokenizer("a/b").inner.pad_token == "<old>"


def test_the_cache_serves_after_one_failed_request(publish, monkeypatch):
    import transformers

    reference = reference_of("llama", num_hidden_layers=1)
    for name in "a/ours", "a/theirs", "a/no-weights":
        reference.save_pretrained(publish(name, built("llama")), max_shard_size="20KB")
    pj.lm.load("a/ours")
    transformers.AutoModelForCausalLM.from_pretrained("a/theirs")
    transformers.AutoConfig.from_pretrained("a/no-weights")
    requests = []

    def fail(request):
        requests.append(request)
        raise http_library().ConnectTimeout("No network.")

    answer_with(fail, monkeypatch)
    for name in "a/ours", "a/theirs":
        assert_logits(pj.lm.load(name), reference)
    assert len(requests) == 2
    with pytest.raises(ConnectionError, match="not in the local cache"):
        pj.lm.load("a/no-weights")


def test_experts_among_plain_mlps_can_be_edited():
    import torch

    changes = {
        "decoder_sparse_step": 2,
        "mlp_only_layers": [3],
        "norm_topk_prob": False,
    }
    reference = reference_of("qwen3_moe", **changes)
    model = pj.lm.load(reference)
    assert_logits(model, reference)
    assert pj.lm.at(model, "mlp_post").count() == 3
    with pytest.raises(ValueError, match=r"Block 1 has no .*\nThe MLP is a mixture"):
        pj.lm.at(model, "mlp_post", block=1)

    edit = pj.Patch(0.0, where=pz.nx.arange("experts", 8) == 3)
    edited = pj.lm.at(model, "router").insert_after(edit)
    with torch.no_grad():
        reference.model.layers[1].mlp.gate.weight[3] = 0
    assert_logits(edited, reference)
    one = as_matrix(pj.Jitted(edited)(named(IDS[:1])))  # It reads only two experts.
    np.testing.assert_allclose(one, logits_of(reference, IDS[:1]), atol=1e-3)

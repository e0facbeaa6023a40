"""Loading from a model in memory, a revision, a PEFT adapter or a larger checkpoint."""

import json
import shutil

import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, values
from .checkpoints import IDS, SETTINGS, SIZES, as_matrix, logits_of, reference_of
from .edits import named
from .vocabularies import built

pytestmark = pytest.mark.torch

TOKENS = named(IDS)


def assert_logits(model, reference):
    ours = as_matrix(pj.OnNumpy(model)(TOKENS))
    np.testing.assert_allclose(ours, logits_of(reference), atol=1e-3)


@pytest.mark.parametrize("name", SETTINGS)
def test_a_model_in_memory_is_copied(name, tmp_path):
    reference = reference_of(name, num_hidden_layers=2).bfloat16()
    reference.save_pretrained(tmp_path)
    model = pj.lm.load(reference.float())
    for weight in reference.parameters():
        weight.data.zero_()
    assert_same(values(model), values(pj.lm.load(tmp_path)), 0)


def test_a_model_in_memory_that_its_config_does_not_describe():
    import torch

    reference = reference_of("llama")
    reference(torch.tensor([IDS]), output_hidden_states=True)  # That leaves hooks.
    assert_logits(pj.lm.load(reference), reference)
    mlp = reference.model.layers[1].mlp
    mlp.register_forward_hook(lambda *given: given[-1] * 0)
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp .* a hook"):
        pj.lm.load(reference)
    mlp.forward = lambda x: x
    with pytest.raises(ValueError, match="a `forward` of its own"):
        pj.lm.load(reference)
    with pytest.raises(ValueError, match="has no values"):
        pj.lm.load(reference_of("llama").to("meta"))
    with pytest.raises(TypeError, match="FromTorch"):
        pj.lm.load(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="revision must be None"):
        pj.lm.load(reference, revision="main")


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


def with_adapter(folder, name="llama", **options):
    """Saves a base model and an adapter for it, and opens the two as PEFT does."""
    import peft
    import torch
    import transformers

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(
            folder / "base", attn_implementation="eager"
        )

    reference_of(name).save_pretrained(folder / "base")
    options = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", **options}
    model = peft.get_peft_model(
        base(), peft.LoraConfig(task_type="CAUSAL_LM", **options)
    )
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder / "adapter")
    return peft.PeftModel.from_pretrained(base(), folder / "adapter")


def edit_adapter(folder, **changes):
    path = folder / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


ignore_peft = pytest.mark.filterwarnings("ignore:::peft")


@ignore_peft
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2", {"use_rslora": True}),
        ("gpt2", {"target_modules": ["wte", "wpe", "c_proj"], "bias": "all"}),
        ("gpt_neox", {"bias": "lora_only", "layers_to_transform": None}),
        ("phi3", {"rank_pattern": {"o_proj": 3}, "alpha_pattern": {r"1\.mlp.*": 9}}),
        ("llama", {"target_modules": r".*[12]\.self_attn\.[qv]_proj"}),
        ("llama", {"target_modules": ["lm_head", "up_proj"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("llama", {"modules_to_save": ["embed_tokens"], "exclude_modules": ["o_proj"]}),
        ("gemma2", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("qwen3_moe", {"target_modules": ["k_proj"], "layers_to_transform": [1]}),
    ],
)
def test_an_adapter_has_pefts_logits(tmp_path, name, options):
    reference = with_adapter(tmp_path, name, **options)
    assert np.abs(logits_of(reference) - logits_of(reference_of(name))).max() > 0.01
    assert_logits(pj.lm.load(tmp_path / "adapter"), reference)


@ignore_peft
def test_where_an_adapter_finds_its_base(tmp_path):
    import peft
    import transformers

    reference, adapter = with_adapter(tmp_path), tmp_path / "adapter"
    built("llama").save_pretrained(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert {7, 9} < set(pj.lm.load_tokenizer(adapter).stop_ids)
    with pytest.raises(ValueError, match="merge_and_unload"):
        pj.lm.load(reference)
    shutil.copy(tmp_path / "base/config.json", adapter)
    assert_logits(pj.lm.load(adapter), reference)
    edit_adapter(tmp_path, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError, match="base_model_name_or_path of"):
        pj.lm.load(adapter)
    shutil.copy(tmp_path / "base/model.safetensors", adapter)
    auto = transformers.AutoModelForCausalLM
    assert_logits(pj.lm.load(adapter), auto.from_pretrained(adapter))
    assert_logits(pj.lm.load(adapter), reference)

    reference = with_adapter(tmp_path / "dora", use_dora=True)
    with pytest.raises(ValueError, match="use_dora=True") as caught:
        pj.lm.load(tmp_path / "dora/adapter")
    line = str(caught.value).splitlines()[-1]
    assert_logits(eval(line, {"pj": pj, "peft": peft}), reference)


@ignore_peft
def test_adapters_that_are_refused(tmp_path):
    with_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    clean = path.read_text()
    reference_of("llama", num_hidden_layers=2).save_pretrained(tmp_path / "short")
    reference_of("llama", intermediate_size=8).save_pretrained(tmp_path / "narrow")
    for changes, message in [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type="),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"lora_bias": True}, "lora_bias="),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens="),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year="),
        ({"r": 4}, "r=4"),
        ({"lora_alpha": "3"}, "lora_alpha="),
        ({"use_rslora": "false"}, "use_rslora="),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"target_modules": ["q_proj"]}, "target_modules"),
        ({"layers_to_transform": 0}, "layers_to_transform"),
        ({"base_model_name_or_path": None}, "Name its base model"),
        ({"base_model_name_or_path": str(path.parent)}, "is an adapter too"),
        ({"base_model_name_or_path": str(tmp_path / "short")}, "changes layers.2"),
        ({"base_model_name_or_path": str(tmp_path / "narrow")}, "do not fit"),
    ]:
        path.write_text(json.dumps(json.loads(clean) | changes))
        with pytest.raises(ValueError, match=message):
            pj.lm.load(path.parent)
    path.write_text(clean)
    (path.parent / "adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no adapter_model\.safetensors"):
        pj.lm.load(path.parent)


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
    assert pj.lm.at(model, "mlp_post", block=[0, 2, 3]).count() == 3
    with pytest.raises(ValueError, match="Block 1 has no site 'mlp_post'"):
        pj.lm.at(model, "mlp_post")

    routers = pz.select(model).at_instances_of(pj.lm.MixtureOfExperts)
    edit = pj.Patch(0.0, where=pz.nx.arange("experts", 8) == 3)
    edited = routers.at_instances_of(pz.nn.Linear).insert_after(edit)
    with torch.no_grad():
        reference.model.layers[1].mlp.gate.weight[3] = 0
    assert_logits(edited, reference)
    one = as_matrix(pj.Jitted(edited)(named(IDS[:1])))  # It reads only two experts.
    np.testing.assert_allclose(one, logits_of(reference, IDS[:1]), atol=1e-3)

"""An adapter that PEFT has saved gives the logits of the model that was trained."""

import json
import shutil

import numpy as np
import pytest

import penzai_jit as pj

from .checkpoints import IDS, assert_logits, logits_of, reference_of
from .vocabularies import built

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore:::peft")]

LINEAR = [f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")]
MLP = "model.layers.1.mlp.up_proj"
TIED = [
    {"ensure_weight_tying": True, "modules_to_save": ["embed_tokens"]},
    {"ensure_weight_tying": True, "target_modules": ["embed_tokens"]},
    {"ensure_weight_tying": True, "target_modules": ["lm_head", "q_proj"]},
]
TOKENS = [
    {"trainable_token_indices": [17, 3]},
    {"trainable_token_indices": {"lm_head": [3, 5]}},
    {"trainable_token_indices": {"embed_tokens": [17], "lm_head": [3, 5]}},
    {"trainable_token_indices": {"embed_tokens": [5], "lm_head": [5]}},
]
RESIZED = [
    {},
    {"modules_to_save": ["embed_tokens"]},
    {"modules_to_save": ["embed_tokens", "lm_head"]},
    {"target_modules": ["embed_tokens"]},
    {"target_modules": ["lm_head"]},
]
EXPERTS = [
    {},
    {"target_modules": ["down_proj"], "use_rslora": True},
    {"target_modules": ["gate_proj", "up_proj"]},
    {"target_modules": ["q_proj"], "modules_to_save": ["experts"]},
    {
        "target_modules": [],
        "target_parameters": ["0.mlp.experts.gate_up_proj", "experts.down_proj"],
        "rank_pattern": {"experts.down_proj": 3},
    },
]


def small(name, **changes):
    count = 4 if name.startswith("gemma4") else 2  # Its config lists four blocks.
    return reference_of(name, num_hidden_layers=count, **changes)


def with_adapter(folder, name="llama", vocab_size=None, **options):
    """Saves a base model and an adapter for it, and returns PEFT's tuned model."""
    import peft
    import torch
    import transformers

    small(name).save_pretrained(folder / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "base", attn_implementation="eager", experts_implementation="eager"
    )
    base.resize_token_embeddings(vocab_size, mean_resizing=False)
    options = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear", **options}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    generator = torch.Generator().manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder / "adapter")
    return model.eval()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_adapter(folder, **changes):
    edit_json(folder / "adapter/adapter_config.json", **changes)


@pytest.mark.costly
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
        *(("llama", options) for options in [*TIED, *TOKENS]),
        ("mistral", TOKENS[0]),
        ("gemma2", {"vocab_size": 44, "trainable_token_indices": [41, 3]}),
        ("gpt_neox", {"vocab_size": 44, "modules_to_save": ["embed_in"]}),
        ("gpt2", {"ensure_weight_tying": True, "modules_to_save": ["lm_head"]}),
        *(("llama", {"vocab_size": 44, **options}) for options in RESIZED),
        ("mistral", {"vocab_size": 44}),
        ("mistral", {"vocab_size": 36, "target_modules": ["embed_tokens"]}),
        ("llama", {"target_modules": ["q_proj", MLP], "layers_to_transform": [0]}),
        ("llama", {"target_modules": ["q_proj", "lm_head"], "layers_to_transform": 1}),
        ("llama", {"init_lora_weights": "mica"}),
        ("llama", {"target_modules": [], "target_parameters": ["embed_tokens.weight"]}),
        ("gpt2", {"target_modules": [], "target_parameters": ["attn.c_proj.weight"]}),
        *(("qwen3_moe", options) for options in EXPERTS),
        *(("gpt_oss", options) for options in [{}, *EXPERTS[3:]]),
        ("gpt_oss", {"target_parameters": ["router.weight", "experts.gate_up_proj"]}),
        ("gpt_oss", {"bias": "all", "target_parameters": ["experts.down_proj"]}),
        ("gpt_neo", {"bias": "all"}),
        ("gemma", {"target_modules": ["embed_tokens", "q_proj"]}),
        ("gemma4_text", {}),
        ("gemma4_text experts", {"target_modules": ["k_proj", "proj"]}),
        ("olmo3", {}),
        ("smollm3", {}),
    ],
)
def test_an_adapter_has_pefts_logits(tmp_path, name, options):
    reference = with_adapter(tmp_path, name, **options)
    change = logits_of(reference)[:, :36] - logits_of(small(name))[:, :36]
    assert np.abs(change).max() > 0.01
    ids = [*IDS, reference.config.vocab_size - 3]
    assert_logits(pj.lm.load(tmp_path / "adapter"), reference, ids)


def test_added_tokens_without_their_embeddings(tmp_path):
    import transformers

    added = {"vocab_size": 42, "trainable_token_indices": [41, 40]}
    reference = with_adapter(tmp_path, **added)
    reference.save_pretrained(tmp_path / "small", save_embedding_layers=False)
    model = pj.lm.load(tmp_path / "small")
    assert_logits(model, reference, [3, 41, 40])
    pj.lm.save(model, tmp_path / "merged")
    assert_logits(
        model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    )

    untied = {"name": "mistral", "vocab_size": 42, "target_modules": ["embed_tokens"]}
    reference = with_adapter(tmp_path / "untied", **untied)
    with pytest.raises(ValueError, match=r"rows of lm_head\.weight were not saved"):
        pj.lm.load(tmp_path / "untied/adapter")
    assert_logits(pj.lm.load(reference), reference)


def test_where_an_adapter_finds_its_base(tmp_path):
    reference = with_adapter(tmp_path)
    adapter = tmp_path / "adapter"
    built("llama").save_pretrained(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    assert {7, 9} < set(pj.lm.load_tokenizer(adapter).stop_ids)
    shutil.copy(tmp_path / "base/config.json", adapter)
    assert_logits(pj.lm.load(adapter), reference)
    edit_adapter(tmp_path, base_model_name_or_path=str(tmp_path / "gone"))
    with pytest.raises(FileNotFoundError, match="base_model_name_or_path of"):
        pj.lm.load(adapter)


def test_an_adapter_beside_a_whole_model(tmp_path):
    reference = with_adapter(tmp_path)
    adapter = tmp_path / "adapter"
    merged = reference.merge_and_unload()
    merged.save_pretrained(adapter)
    built("llama").save_pretrained(adapter)
    assert_logits(pj.lm.load(adapter), merged)
    (tmp_path / "empty").mkdir()
    for base in str(tmp_path / "gone"), str(tmp_path / "empty"), None:
        edit_adapter(tmp_path, base_model_name_or_path=base)
        with pytest.raises((OSError, ValueError), match=r"If it is,.*\nIf that model"):
            pj.lm.load(adapter)
    assert pj.lm.load_tokenizer(adapter).token_id("</s>") == 2

    without_config = shutil.ignore_patterns("adapter_config.json")
    shutil.copytree(adapter, tmp_path / "copy", ignore=without_config)
    assert_logits(pj.lm.load(tmp_path / "copy"), merged)
    shutil.copy(tmp_path / "base/model.safetensors", adapter)
    edit_adapter(tmp_path, base_model_name_or_path=str(adapter))
    assert_logits(pj.lm.load(adapter), merged)


def test_an_adapter_on_the_hub(publish, tmp_path):
    reference = with_adapter(tmp_path)
    base = publish("a/base", built("llama"), "v1", pad_token="<base>")
    shutil.copytree(tmp_path / "base", base, dirs_exist_ok=True)
    edit_adapter(tmp_path, base_model_name_or_path="a/base", revision="v1")
    for name in "own", "base":
        folder = publish(f"tuned/{name}", built("llama"), pad_token="<own>")
        shutil.copytree(tmp_path / "adapter", folder, dirs_exist_ok=True)
        for path in folder.glob("tokenizer*") if name == "base" else ():
            path.unlink()
        assert pj.lm.load_tokenizer(f"tuned/{name}").inner.pad_token == f"<{name}>"
    assert_logits(pj.lm.load("tuned/own"), reference)


def test_an_unknown_key_gets_a_warning(tmp_path):
    reference = with_adapter(tmp_path)
    edit_adapter(tmp_path, remarks="Second try", an_option_that_is_off=None)
    with pytest.warns(UserWarning, match=r"ignored: 'remarks'\."):
        assert_logits(pj.lm.load(tmp_path / "adapter"), reference)


def test_a_quantised_base_is_named(tmp_path):
    reference = with_adapter(tmp_path)
    shutil.copytree(tmp_path / "base", tmp_path / "whole")
    edit_json(tmp_path / "base/config.json", quantization_config={"load_in_4bit": True})
    message = r"(?s)base, the base model of .* has quantization_config.*name_or_path"
    with pytest.raises(ValueError, match=message):
        pj.lm.load(tmp_path / "adapter")
    edit_adapter(tmp_path, base_model_name_or_path=str(tmp_path / "whole"))
    assert_logits(pj.lm.load(tmp_path / "adapter"), reference)


@pytest.mark.costly
@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "target_modules": ["lm_head", "q_proj"]},
        {"use_dora": True, "target_modules": ["embed_tokens"]},
        {"init_lora_weights": "olora"},
    ],
)
def test_the_advice_for_what_only_peft_reads(tmp_path, options):
    import peft

    reference = with_adapter(tmp_path, **options)
    with pytest.raises(ValueError, match=f"{next(iter(options))}=") as caught:
        pj.lm.load(tmp_path / "adapter")
    line = str(caught.value).splitlines()[-1]
    assert_logits(eval(line, {"pj": pj, "peft": peft}), reference)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", TIED[1]),
        ("llama", TOKENS[0]),
        ("llama", RESIZED[1]),
        ("qwen3_moe", {}),
    ],
)
def test_a_peft_model_in_memory_stays_unmerged(tmp_path, name, options):
    import torch

    reference = with_adapter(tmp_path, name, **options)
    before = {key: x.clone() for key, x in reference.state_dict().items()}
    model = pj.lm.load(reference)
    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)
    assert_logits(model, reference)


def test_peft_models_in_memory_that_are_refused(tmp_path):
    import peft

    reference = with_adapter(tmp_path)
    with reference.disable_adapter(), pytest.raises(ValueError, match=r"is \S+q_proj"):
        pj.lm.load(reference)
    with pytest.raises(ValueError, match="Load the folder"):
        pj.lm.load(reference.get_base_model())
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="cannot merge"):
        pj.lm.load(peft.get_peft_model(small("llama"), prompt))


def test_adapters_that_are_refused(tmp_path):
    with_adapter(tmp_path)
    path = tmp_path / "adapter/adapter_config.json"
    clean = path.read_text()
    reference_of("llama", num_hidden_layers=1).save_pretrained(tmp_path / "short")
    small("llama", intermediate_size=8).save_pretrained(tmp_path / "narrow")
    for changes, message in [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"task_type": "SEQ_CLS"}, "task_type="),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"lora_bias": True}, "lora_bias="),
        ({"alora_invocation_tokens": [3]}, "alora_invocation_tokens="),
        ({"layer_replication": [[0, 1]]}, "layer_replication="),
        ({"r": 4}, "r=4"),
        ({"lora_alpha": "3"}, "lora_alpha="),
        ({"use_rslora": "false"}, "use_rslora="),
        ({"alpha_pattern": {"(": 1}}, "not a regular expression"),
        ({"target_modules": ["q_proj"]}, "target_modules"),
        ({"layers_to_transform": 0, "target_modules": LINEAR}, "layers_to_transform"),
        ({"base_model_name_or_path": None}, "Name its base model"),
        ({"base_model_name_or_path": str(path.parent)}, "is an adapter too"),
        ({"base_model_name_or_path": str(tmp_path / "short")}, "changes layers.1"),
        ({"base_model_name_or_path": str(tmp_path / "narrow")}, "do not fit"),
    ]:
        path.write_text(json.dumps(json.loads(clean) | changes))
        with pytest.raises(ValueError, match=message):
            pj.lm.load(path.parent)
    path.write_text(clean)
    (path.parent / "adapter_model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no adapter_model\.safetensors"):
        pj.lm.load(path.parent)

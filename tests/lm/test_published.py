"""Configs and files in the forms in which they are published, but small."""

import json

import numpy as np
import pytest

import penzai_jit as pj

from ..helpers import assert_same, values
from .checkpoints import assert_logits, reference_of
from .test_files import assert_same_model, edit_config, edit_weights, saved

pytestmark = pytest.mark.torch

SMALL = {"vocab_size": 40, "hidden_size": 32, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = SMALL | {
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "intermediate_size": 32,
    "pad_token_id": 0,
    "torch_dtype": "bfloat16",
}
OLMO_YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "attention_factor": 1.2079441541679836,
    "beta_fast": 32,
    "beta_slow": 1,
    "original_max_position_embeddings": 8192,
}
GEMMA = LLAMA | {
    "model_type": "gemma",
    "head_dim": 16,
    "num_key_value_heads": 1,
    "hidden_act": "gelu",
    "rope_scaling": None,
    "rope_theta": 10000.0,
}
CONFIGS = {
    "gemma": GEMMA,
    "gemma with both fields": GEMMA | {"hidden_activation": "gelu_pytorch_tanh"},
    "gemma with a null field": GEMMA | {"hidden_activation": None},
    "gpt_neo": {
        **SMALL,
        "model_type": "gpt_neo",
        "activation_function": "gelu_new",
        "attention_layers": ["global", "local", "global", "local"],
        "attention_types": [[["global", "local"], 2]],
        "gradient_checkpointing": False,
        "intermediate_size": None,
        "max_position_embeddings": 16,
        "num_heads": 4,
        "num_layers": 4,
        "summary_type": "cls_index",
        "window_size": 4,
    },
    "gpt_oss": {
        **LLAMA,
        "model_type": "gpt_oss",
        "experts_per_token": 2,
        "head_dim": 16,
        "initial_context_length": 4096,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 2,
        "num_local_experts": 4,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
        "rope_theta": 150000,
        "sliding_window": 4,
        "swiglu_limit": 7.0,
    },
    "olmo3": {
        **LLAMA,
        "model_type": "olmo3",
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "max_position_embeddings": 65536,
        "rope_scaling": OLMO_YARN,
        "rope_theta": 500000,
        "sliding_window": 4,
    },
    "smollm3": {
        **LLAMA,
        "model_type": "smollm3",
        "layer_types": ["full_attention"] * 4,
        "max_window_layers": 28,
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "num_key_value_heads": 2,
        "pretraining_tp": 2,
        "rope_scaling": None,
        "rope_theta": 5000000.0,
        "sliding_window": None,
        "use_sliding_window": False,
    },
}
GEMMA4 = LLAMA | {
    "global_head_dim": 16,
    "head_dim": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_experts": None,
    "num_global_key_value_heads": None,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 30.0,
    "sliding_window": 4,
    "top_k_experts": None,
}
WITH_TOWERS = {
    "gemma4": GEMMA4
    | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 40},
    "gemma4_unified": GEMMA4 | {"use_bidirectional_attention": "vision"},
}


def with_towers(family, **changes):
    return {
        "model_type": family,
        "text_config": WITH_TOWERS[family] | changes,
        "audio_config": None,
        "vision_config": None,
    }


def write_config(folder, fields):
    (folder / "config.json").write_text(json.dumps(fields))


def published(folder, fields):
    """Saves random weights beside exactly this config, and returns their module."""
    import torch
    import transformers

    folder.mkdir(exist_ok=True)
    write_config(folder, fields)
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config, dtype="float32")
    for weight in reference.parameters():
        weight.data.normal_(0, 0.3)
    reference.save_pretrained(folder)
    write_config(folder, fields)
    return reference.eval()


def opened(folder, **options):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.costly("olmo3")
@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config(tmp_path, name):
    reference = published(tmp_path, CONFIGS[name])
    model = pj.lm.load(tmp_path)
    assert_logits(model, reference)
    pj.lm.save(model, tmp_path / "again")
    assert_logits(model, opened(tmp_path / "again"))


@pytest.mark.costly
@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 9.0, "rope_scaling": OLMO_YARN},
        {"rope_parameters": OLMO_YARN | {"rope_theta": 9.0}},
    ],
)
def test_one_rope_for_all_of_olmo3(tmp_path, spelling):
    common = {k: v for k, v in CONFIGS["olmo3"].items() if not k.startswith("rope")}
    by_kind = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
        "full_attention": OLMO_YARN | {"rope_theta": 9.0},
    }
    reference = published(tmp_path, common | {"rope_parameters": by_kind})
    write_config(tmp_path, common | spelling)
    assert_logits(pj.lm.load(tmp_path), reference)


@pytest.mark.costly
@pytest.mark.parametrize("family", WITH_TOWERS)
def test_tensors_that_the_text_model_has_no_use_for(tmp_path, family):
    reference = published(tmp_path, with_towers(family))
    unused = [
        "audio_tower.output_proj.weight",
        "embed_audio.embedding_projection.weight",
        "embed_vision.embedding_projection.weight",
        "vision_embedder.pos_embedding",
        "language_model.layers.2.self_attn.k_proj.weight",
        "language_model.layers.3.self_attn.v_proj.weight",
        "language_model.layers.3.self_attn.k_norm.weight",
    ]
    extra = {f"model.{key}": np.ones(2, np.float32) for key in unused}
    edit_weights(tmp_path, lambda x: x | extra)
    model = pj.lm.load(tmp_path)
    assert_logits(model, reference)
    pj.lm.save(model, tmp_path / "text")
    assert_logits(model, opened(tmp_path / "text"))


@pytest.mark.full  # `test_tensors_that_the_text_model_has_no_use_for` stands for it.
@pytest.mark.filterwarnings("ignore:::peft")
def test_an_adapter_for_a_model_with_towers(tmp_path):
    import peft

    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    published(
        tmp_path / "base", with_towers("gemma4", enable_moe_block=True, **experts)
    )
    options = peft.LoraConfig(
        r=2,
        init_lora_weights=False,
        target_modules="all-linear",
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    base = opened(tmp_path / "base", dtype="float32", experts_implementation="eager")
    tuned = peft.get_peft_model(base, options).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    assert_logits(pj.lm.load(tmp_path / "adapter"), tuned)
    assert_logits(pj.lm.load(tuned), tuned)


@pytest.mark.parametrize(
    ("field", "value", "blamed"),
    [
        ("use_bidirectional_attention", "all", "use_bidirectional_attention"),
        ("per_layer_config", {"1": {"rms_norm_eps": 0.5}}, "per_layer_config"),
        ("per_layer_config", [16], "per_layer_config"),
        ("per_layer_config", {"1": {"head_dim": 0}}, "head_dim"),
        ("hidden_size_per_layer_input", -1, "hidden_size_per_layer_input"),
    ],
)
def test_a_text_config_that_is_refused(tmp_path, field, value, blamed):
    write_config(tmp_path, with_towers("gemma4", **{field: value}))
    with pytest.raises(ValueError, match=f"has {blamed}="):
        pj.lm.load(tmp_path)


def test_the_buffers_in_old_files_of_gpt_neo(tmp_path):
    attention = "transformer.h.0.attn.attention"
    buffers = {
        f"{attention}.bias": np.ones((1, 1, 4, 4), np.uint8),
        f"{attention}.masked_bias": np.array(-1e9, np.float32),
    }
    edit_weights(saved(tmp_path / "old", "gpt_neo"), lambda x: x | buffers)
    assert_same_model(tmp_path / "old", saved(tmp_path / "new", "gpt_neo"))


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("gemma", "hidden_activation", "gelu"),
        ("gemma", "use_bidirectional_attention", "vision"),
        ("gemma", "quantization_config", {"quant_method": "mxfp4"}),
        ("gpt_neo", "attention_types", [[["global"], 10**12]]),
        ("gpt_neo", "attention_types", ["global", "local"]),
        ("gpt_neo", "attention_layers", ["global", "sparse"] * 2),
        ("gpt_neo", "window_size", 0),
        ("gpt_oss", "quantization_config", {"quant_method": "bitsandbytes"}),
        ("gpt_oss", "num_experts_per_tok", 5),
        ("gpt_oss", "swiglu_limit", -1.0),
        ("olmo3", "layer_types", ["chunked_attention"] * 4),
        ("olmo3", "per_layer_config", {"1": {"head_dim": 4}}),
        ("smollm3", "no_rope_layers", [1, 0]),
    ],
)
def test_a_setting_that_is_refused_before_any_weight(tmp_path, name, field, value):
    write_config(tmp_path, CONFIGS[name] | {field: value})
    with pytest.raises(ValueError, match=f"has {field}="):
        pj.lm.load(tmp_path)


def packed(folder, least_scale=120, most_scale=125):
    """Saves a gpt-oss with random MXFP4 experts, and as transformers widens those."""
    import torch
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    reference = reference_of("gpt_oss", num_hidden_layers=1, intermediate_size=64)
    random = np.random.default_rng(0)
    tensors = {}
    for key, weight in reference.named_parameters():
        if key.endswith("_proj"):
            count, inputs, outputs = weight.shape
            shape = count, outputs, inputs // 32
            blocks = random.integers(256, size=(*shape, 16), dtype=np.uint8)
            scales = random.integers(least_scale, most_scale + 1, shape, np.uint8)
            tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
            weight.data = convert_moe_packed_tensors(
                torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32
            )

    def pack(weights):
        return {k: x for k, x in weights.items() if not k.endswith("_proj")} | tensors

    reference.save_pretrained(folder / "plain")
    reference.save_pretrained(folder / "packed")
    edit_weights(folder / "packed", pack)
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    edit_config(folder / "packed", quantization_config=quantization)
    return reference


def test_mxfp4_is_widened_and_saved_plain(tmp_path):
    reference = packed(tmp_path)
    model = pj.lm.load(tmp_path / "packed")
    assert_logits(model, reference)
    pj.lm.save(model, tmp_path / "again")
    assert "quantization" not in (tmp_path / "again/config.json").read_text()
    assert_logits(model, opened(tmp_path / "again"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_mxfp4_at_every_scale_and_a_few_rows_at_a_time(tmp_path, monkeypatch, dtype):
    packed(tmp_path, least_scale=0, most_scale=254)
    expected = values(pj.lm.load(tmp_path / "plain", dtype=dtype))
    monkeypatch.setattr("penzai_jit.lm._checkpoints.tensors._ENTRIES_AT_ONCE", 700)
    for name in "packed", "plain":
        assert_same(values(pj.lm.load(tmp_path / name, dtype=dtype)), expected, 0)
    with pytest.raises(ValueError, match="too large for float16"):
        pj.lm.load(tmp_path / "packed", dtype="float16")


@pytest.mark.full  # `test_mxfp4_is_widened_and_saved_plain` stands for it.
def test_mxfp4_that_transformers_has_widened_in_memory(tmp_path):
    import transformers

    reference = packed(tmp_path)
    quantization = transformers.Mxfp4Config(dequantize=True)
    module = opened(
        tmp_path / "packed", quantization_config=quantization, dtype="float32"
    )
    assert_logits(pj.lm.load(module), reference)


@pytest.mark.costly
@pytest.mark.parametrize(
    "damage",
    [
        lambda x: {k: v for k, v in x.items() if not k.endswith("scales")},
        lambda x: {k: v for k, v in x.items() if not k.endswith("blocks")},
        lambda x: {k: v[:1] if k.endswith("scales") else v for k, v in x.items()},
        lambda x: {k: v.astype(np.float32) for k, v in x.items()},
    ],
)
def test_damaged_mxfp4(tmp_path, damage):
    packed(tmp_path)
    edit_weights(tmp_path / "packed", damage)
    with pytest.raises(ValueError, match=r"does not have .*_proj as MXFP4"):
        pj.lm.load(tmp_path / "packed")

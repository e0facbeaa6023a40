"""Tiny random checkpoints with unusual settings, and transformers' answers."""

import copy

import numpy as np
from penzai import pz

import penzai_jit as pj

from . import gemma4, qwen3_5

SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 40,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WIDE = {"intermediate_size": 24}
GROUPS = {**WIDE, "num_key_value_heads": 2, "rms_norm_eps": 0.1, "head_dim": 12}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 200.0, "factor": 8.0}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 24}
LINEAR = {"rope_type": "linear", "factor": 3.0, "rope_theta": 50.0}
YARN = {"rope_type": "yarn", "factor": 5.0, "rope_theta": 20.0, "beta_fast": 2}
YARN |= {"original_max_position_embeddings": 32}
LONG = {"rope_type": "longrope", "partial_rotary_factor": 0.75, "rope_theta": 50.0}
LONG |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [3.0, 4.0, 9.0]}
DYNAMIC = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 50.0}
SETTINGS = {
    "gpt2": {
        "n_inner": 24,
        "layer_norm_epsilon": 0.1,
        "scale_attn_by_inverse_layer_idx": True,
    },
    "gpt2 untied": {
        "scale_attn_weights": False,
        "activation_function": "relu",
        "tie_word_embeddings": False,
    },
    "gpt_neox": {
        **WIDE,
        "layer_norm_eps": 0.1,
        "rotary_pct": 0.5,
        "rotary_emb_base": 50,
    },
    "gpt_neox serial": {
        **WIDE,
        "use_parallel_residual": False,
        "attention_bias": False,
        "hidden_act": "gelu_fast",
        "tie_word_embeddings": True,
        "rope_parameters": LINEAR | {"partial_rotary_factor": 0.5},
    },
    "llama": {**GROUPS, "rope_parameters": LLAMA3, "tie_word_embeddings": True},
    "llama biased": {
        **WIDE,
        "num_key_value_heads": 1,
        "attention_bias": True,
        "mlp_bias": True,
        "hidden_act": "gelu",
        "rope_theta": 50.0,
    },
    "mistral": {**GROUPS, "sliding_window": 3},
    "qwen2": {**GROUPS, **WINDOWS, "num_key_value_heads": 4},
    "qwen3": {**GROUPS, **WINDOWS, "attention_bias": True},
    "gemma2": {
        **GROUPS,
        "sliding_window": 3,
        "query_pre_attn_scalar": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
        "attention_bias": True,
    },
    "gemma3_text": {
        **GROUPS,
        "sliding_window": 3,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 5,
        "attn_logit_softcapping": 1.5,
        "final_logit_softcapping": 4.0,
        "rope_parameters": {
            "full_attention": LINEAR,
            "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
        },
    },
    "olmo2": {**GROUPS, "attention_bias": True, "rope_parameters": YARN},
    "phi3": {
        **WIDE,
        "num_key_value_heads": 2,
        "sliding_window": 5,
        "pad_token_id": None,
        "original_max_position_embeddings": 12,
        "rope_parameters": LONG,
    },
    "qwen3_moe": {
        **GROUPS,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "norm_topk_prob": True,
    },
    "gemma": {**GROUPS, "attention_bias": True, "hidden_act": "gelu"},
    "gpt_neo": {"window_size": 3, "layer_norm_epsilon": 0.1},
    "gpt_oss": {
        **GROUPS,
        "intermediate_size": 32,
        "sliding_window": 3,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "swiglu_alpha": 1.3,
        "swiglu_limit": 1.5,
        "rope_parameters": YARN | {"truncate": False},
    },
    "olmo3": {
        **GROUPS,
        "sliding_window": 3,
        "rope_parameters": {
            "full_attention": YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
        },
    },
    "smollm3": {
        **GROUPS,
        "use_sliding_window": True,
        "sliding_window": 3,
        "no_rope_layer_interval": 2,
        "mlp_bias": True,
        "pad_token_id": None,
    },
}
# The blocks of these differ from Penzai's, so its own cache cannot take them.
ALL_SETTINGS = SETTINGS | gemma4.SETTINGS | qwen3_5.SETTINGS
IDS = [3, 17, 5, 31, 8, 22, 9, 0, 12]


def reference_of(name, **changes):
    import torch
    import transformers

    settings = copy.deepcopy(SIZES | ALL_SETTINGS[name] | changes)
    if name == "gpt_neo":  # Its config lists the blocks, under names of its own.
        count = settings.pop("num_hidden_layers")
        kinds = (["global", "local"] * count)[:count]
        settings |= {"num_layers": count, "attention_types": [[kinds, 1]]}
    config = transformers.AutoConfig.for_model(name.split()[0], **settings)
    torch.manual_seed(0)  # Some vectors start at random, such as gpt-oss's sinks.
    model = transformers.AutoModelForCausalLM.from_config(
        config,
        attn_implementation="eager",  # The others ignore a soft cap.
    )
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = noise * 0.2 + (weight.data if weight.ndim == 1 else 0)
    for key, buffer in model.named_buffers():
        if key.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
    return model.eval()


def logits_of(reference, ids=IDS):
    import torch

    with torch.inference_mode():
        return reference(torch.tensor([ids])).logits[0].float().numpy()


def as_matrix(logits):
    return np.asarray(logits.unwrap("seq", "vocabulary"), np.float32)


def assert_logits(model, reference, ids=IDS):
    ours = as_matrix(pj.OnNumpy(model)(pz.nx.wrap(np.array(ids, np.int32), "seq")))
    np.testing.assert_allclose(ours, logits_of(reference, ids), atol=1e-3)

"""Tiny Gemma 4 models. Blocks 1 and 3 have full attention, and larger heads."""

ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 9.0},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.5,
        "rope_theta": 50.0,
    },
}
_COMMON = {
    "intermediate_size": 24,
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.1,
    "head_dim": 12,
    "global_head_dim": 16,
    "sliding_window": 3,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_parameters": ROPES,
}
SETTINGS = {
    "gemma4_text": {
        **_COMMON,
        "vocab_size_per_layer_input": 40,
        "hidden_size_per_layer_input": 6,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 4.0,
    },
    "gemma4_text experts": {
        **_COMMON,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 12,
    },
    "gemma4_unified_text": {
        **_COMMON,
        "attention_k_eq_v": True,
        "attention_bias": True,
        "num_kv_shared_layers": 1,
    },
}

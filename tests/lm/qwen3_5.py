"""Tiny Qwen3.5 models. Block 3 has attention, and the others have a DeltaNet."""

ROPE = {
    "rope_type": "default",
    "rope_theta": 50.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [1, 1, 1],
    "mrope_interleaved": True,
}
_COMMON = {
    "num_key_value_heads": 2,
    "rms_norm_eps": 0.1,
    "head_dim": 12,
    "rope_parameters": ROPE,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
SETTINGS = {
    "qwen3_5_text": {
        **_COMMON,
        "intermediate_size": 24,
        "linear_num_key_heads": 3,
        "linear_num_value_heads": 3,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe_text": {
        **_COMMON,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 12,
        "shared_expert_intermediate_size": 20,
    },
}

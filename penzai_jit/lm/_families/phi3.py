"""Phi-3: a Llama with fused matrices, partial RoPE and perhaps a window."""

from penzai.models.transformer.model_parts import TransformerLM

from .._checkpoints.weights import Share
from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    count = config.num_hidden_layers
    queries = config.num_attention_heads
    keys = config.num_key_value_heads
    total = queries + 2 * keys
    variant = Variant(
        windows=[settings.window(config)] * count,
        ropes=[kit.rope(is_partial=True)] * count,
        fused={
            "q": ("qkv", Share(0, queries, total)),
            "k": ("qkv", Share(queries, queries + keys, total)),
            "v": ("qkv", Share(queries + keys, total, total)),
            "gate": ("gate_up", Share(0, 1, 2)),
            "up": ("gate_up", Share(1, 2, 2)),
        },
    )
    return build_variant(kit, variant)

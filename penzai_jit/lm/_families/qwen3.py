"""Qwen3: a Llama that normalises each head's query and key."""

from penzai.models.transformer.model_parts import TransformerLM

from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    variant = Variant(
        input_bias=kit.config.attention_bias,
        output_bias=kit.config.attention_bias,
        windows=settings.windows(kit.config),
        head_norms="each",
    )
    return build_variant(kit, variant)

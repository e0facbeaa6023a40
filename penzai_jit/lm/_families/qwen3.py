"""Qwen3: a Llama that normalises each head's query and key."""

from penzai.models.transformer.model_parts import TransformerLM

from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    bias, windows = kit.config.attention_bias, settings.windows(kit.config)
    variant = Variant(
        input_bias=bias, output_bias=bias, windows=windows, head_norms="each"
    )
    return build_variant(kit, variant)

"""Qwen3: a Llama that normalises each head's query and key."""

from penzai.models.transformer.model_parts import TransformerLM

from .. import _settings
from .._parts import Parts
from .llama import Variant, build_variant


def build(parts: Parts) -> TransformerLM:
    bias, windows = parts.config.attention_bias, _settings.windows(parts.config)
    variant = Variant(
        input_bias=bias, output_bias=bias, windows=windows, has_head_norms=True
    )
    return build_variant(parts, variant)

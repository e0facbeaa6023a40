"""Qwen2: a Llama with biases on query, key and value, and perhaps windows."""

from penzai.models.transformer.model_parts import TransformerLM

from .. import _settings
from .._parts import Parts
from .llama import Variant, build_variant


def build(parts: Parts) -> TransformerLM:
    windows = _settings.windows(parts.config)
    return build_variant(parts, Variant(input_bias=True, windows=windows))

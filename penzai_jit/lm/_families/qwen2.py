"""Qwen2: a Llama with biases on query, key and value, and perhaps windows."""

from penzai.models.transformer.model_parts import TransformerLM

from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    windows = settings.windows(kit.config)
    return build_variant(kit, Variant(input_bias=True, windows=windows))

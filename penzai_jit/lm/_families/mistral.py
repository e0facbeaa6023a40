"""Mistral: a Llama with a sliding window."""

from penzai.models.transformer.model_parts import TransformerLM

from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    windows = [settings.window(config)] * config.num_hidden_layers
    if getattr(config, "layer_types", None):  # transformers reads this as a Ministral.
        windows = settings.windows(config)
    return build_variant(kit, Variant(windows=windows))

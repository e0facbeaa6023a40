"""Gemma 1: a Llama with a scaled embedding, and norms that store their scale less 1."""

from penzai.models.transformer.model_parts import TransformerLM

from .._checkpoints.config import reject
from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    # Some versions of transformers read this field, and others `hidden_act`.
    if older := getattr(config, "hidden_activation", None):
        function = settings.activation(config, "hidden_act")
        if settings.activation(config, "hidden_activation") != function:
            reject("hidden_activation", older, f"{config.hidden_act!r}, as hidden_act")
    variant = Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        norm_offset=1,
        embedding_scale=config.hidden_size**0.5,
    )
    return build_variant(kit, variant)

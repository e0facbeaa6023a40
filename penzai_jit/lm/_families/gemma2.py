"""Gemma 2: a Llama with four norms a block, soft caps, and windows in turn."""

from penzai.models.transformer.model_parts import TransformerLM

from .._checkpoints.config import Config
from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    return build_variant(kit, variant_of(kit.config))


def variant_of(config: Config) -> Variant:
    return Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        windows=settings.windows(config),
        has_post_norms=True,
        norm_offset=1,
        activation_field="hidden_activation",
        embedding_scale=config.hidden_size**0.5,
        query_scale=config.query_pre_attn_scalar**-0.5,
        attention_cap=config.attn_logit_softcapping,
        logit_cap=config.final_logit_softcapping,
    )

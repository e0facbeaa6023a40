"""OLMo 2: a Llama whose norms follow each branch, and span all queries and all keys."""

from penzai.models.transformer.model_parts import TransformerLM

from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    variant = Variant(
        input_bias=kit.config.attention_bias,
        output_bias=kit.config.attention_bias,
        head_norms="all",
        has_pre_norms=False,
        has_post_norms=True,
    )
    return build_variant(kit, variant)

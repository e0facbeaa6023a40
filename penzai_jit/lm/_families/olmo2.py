"""OLMo 2: a Llama whose norms follow each branch, and span all queries and all keys."""

from penzai.models.transformer.model_parts import TransformerLM

from .._checkpoints.config import Config
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    return build_variant(kit, variant_of(kit.config))


def variant_of(config: Config) -> Variant:
    return Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norms="all",
        has_pre_norms=False,
        has_post_norms=True,
    )

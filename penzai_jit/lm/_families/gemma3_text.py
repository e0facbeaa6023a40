"""Gemma 3's text model: Gemma 2 with head norms, and a RoPE for each kind of block."""

import dataclasses

from penzai.models.transformer.model_parts import TransformerLM

from .gemma2 import variant_of
from .kit import Kit
from .llama import build_variant

OVERFLOWS_FLOAT16 = True


def build(kit: Kit) -> TransformerLM:
    variant = dataclasses.replace(
        variant_of(kit.config),
        ropes=kit.ropes_by_kind(),
        head_norms="each",
        attention_cap=None,  # transformers reads this setting, and does not apply it.
    )
    return build_variant(kit, variant)

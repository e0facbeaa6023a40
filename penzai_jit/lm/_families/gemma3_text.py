"""Gemma 3's text model: Gemma 2 with head norms, and a RoPE for each kind of block."""

import dataclasses

from penzai.models.transformer.model_parts import TransformerLM

from .gemma2 import variant_of
from .kit import Kit
from .llama import build_variant

OVERFLOWS_FLOAT16 = True


def build(kit: Kit) -> TransformerLM:
    common = variant_of(kit.config)
    kinds = kit.config.layer_types
    ropes = {x: kit.rope(kit.config.rope_parameters[x]) for x in sorted(set(kinds))}
    variant = dataclasses.replace(
        common,
        ropes=[ropes[kind] for kind in kinds],
        head_norms="each",
        attention_cap=None,  # transformers reads this setting, and does not apply it.
    )
    return build_variant(kit, variant)

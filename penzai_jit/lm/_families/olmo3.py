"""OLMo 3: OLMo 2 with windows in most blocks, and a RoPE for each kind of block."""

import dataclasses

from penzai.models.transformer.model_parts import TransformerLM

from .._checkpoints.files import Fields
from . import settings
from .kit import Kit
from .llama import build_variant
from .olmo2 import variant_of

_DEFAULT_BASE = 500_000.0


def prepare(fields: Fields) -> None:
    """Respells one RoPE for the whole model as one for each kind of block.

    Its base is for all blocks, and its scaling only for those with full attention.
    Some versions of transformers would give blocks their default RoPE in its place.
    """
    common = fields.get("rope_parameters") or fields.get("rope_scaling") or {}
    if not isinstance(common, dict) or any(x.endswith("_attention") for x in common):
        return
    base = common.get("rope_theta", fields.pop("rope_theta", _DEFAULT_BASE))
    plain = {"rope_type": "default", "rope_theta": base}
    kind = common.get("rope_type", common.get("type", "default"))
    fields.pop("rope_scaling", None)
    fields["rope_parameters"] = {
        "sliding_attention": plain,
        "full_attention": plain | common | {"rope_type": kind},
    }


def build(kit: Kit) -> TransformerLM:
    variant = dataclasses.replace(
        variant_of(kit.config),
        windows=settings.windows(kit.config),
        ropes=kit.ropes_by_kind(),
    )
    return build_variant(kit, variant)

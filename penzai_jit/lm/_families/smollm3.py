"""SmolLM3: a Llama in which some blocks have no RoPE."""

from penzai.models.transformer.model_parts import TransformerLM

from .._checkpoints.config import reject
from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    have_rope = config.no_rope_layers  # Despite its name, it has 0 for no RoPE.
    if len(have_rope) < config.num_hidden_layers:
        reject("no_rope_layers", have_rope, "a 0 or a 1 for each block")
    rope = kit.rope()
    variant = Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        windows=settings.windows(config),
        ropes=[rope if has_rope else None for has_rope in have_rope],
    )
    return build_variant(kit, variant)

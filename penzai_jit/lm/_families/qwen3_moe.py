"""Qwen3's mixture of experts: a Qwen3 in which most MLPs are many small ones."""

from penzai.models.transformer.model_parts import TransformerLM
from penzai.nn.layer import Layer

from . import experts, settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    experts.chosen_count(config)  # Before any weight is fetched.

    def sparse_mlp(index: int, label: str, key: str) -> Layer | None:
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return None
        return mixture(kit, label, key, normalizes=config.norm_topk_prob)

    variant = Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        windows=[settings.window(config)] * config.num_hidden_layers,
        head_norms="each",
        other_mlp=sparse_mlp,
    )
    return build_variant(kit, variant)


def mixture(kit: Kit, label: str, key: str, *, normalizes: bool) -> Layer:
    """The experts of one MLP and their router, which Qwen3.5 stores alike."""
    return experts.mixture(
        kit,
        label,
        f"{key}.experts",
        router=[experts.router_matrix(kit, label, f"{key}.gate")],
        size=kit.config.moe_intermediate_size,
        activation=settings.activation(kit.config, "hidden_act"),
        normalizes=normalizes,
        layout="apart",
    )

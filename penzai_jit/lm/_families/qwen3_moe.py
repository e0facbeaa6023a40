"""Qwen3's mixture of experts: a Qwen3 in which most MLPs are many small ones."""

from penzai import pz
from penzai.models.transformer.model_parts import TransformerLM
from penzai.nn.layer import Layer

from .._checkpoints.config import reject
from .._checkpoints.weights import Stored
from .._model.experts import EXPERTS, MixtureOfExperts
from . import settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    experts = {EXPERTS: config.num_experts}
    count = config.num_experts_per_tok
    if count > config.num_experts:
        reject("num_experts_per_tok", count, f"at most its {experts[EXPERTS]} experts")
    neurons = {"neurons": config.moe_intermediate_size}

    def matrices(label: str, key: str, name: str) -> pz.Parameter[pz.nx.NamedArray]:
        axes = kit.width | neurons if name == "down" else neurons | kit.width
        keys = (f"{key}.{i}.{name}_proj.weight" for i in range(config.num_experts))
        pieces = [Stored(x, tuple(axes.values())) for x in keys]
        return kit.parameter(f"{label}/experts_{name}.weights", experts | axes, *pieces)

    def mixture(index: int, label: str, key: str) -> Layer | None:
        if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return None
        router = kit.linear(
            f"{label}/router", f"{key}.gate", kit.width, experts, has_bias=False
        )
        return MixtureOfExperts(
            router=pz.nn.Sequential([router]),
            gate=matrices(label, f"{key}.experts", "gate"),
            up=matrices(label, f"{key}.experts", "up"),
            down=matrices(label, f"{key}.experts", "down"),
            activation=settings.activation(config, "hidden_act"),
            count=count,
            normalizes=config.norm_topk_prob,
        )

    variant = Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        windows=[settings.window(config)] * config.num_hidden_layers,
        head_norms="each",
        other_mlp=mixture,
    )
    return build_variant(kit, variant)

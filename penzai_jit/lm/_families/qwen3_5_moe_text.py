"""Qwen3.5 with a mixture of experts in each block, beside one that all tokens get."""

from penzai import pz
from penzai.models.transformer.model_parts import TransformerLM
from penzai.nn.layer import Layer

from . import experts, qwen3_moe
from .kit import Kit
from .llama import Parts
from .qwen3_5_text import SIGMOID, build_with


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    shared_size = config.shared_expert_intermediate_size
    experts.chosen_count(config)  # Before any weight is fetched.

    def mlp(parts: Parts, label: str, key: str) -> Layer:
        mixture = qwen3_moe.mixture(kit, label, key, normalizes=True)
        shared = parts.mlp(
            f"{label}/shared_expert", f"{key}.shared_expert", shared_size
        )
        gate = kit.linear(
            f"{label}/shared_gate",
            f"{key}.shared_expert_gate",
            inputs=kit.width,
            outputs={},
            has_bias=False,
        )
        branches = [shared, pz.nn.Sequential([gate, SIGMOID])]
        gated = pz.nn.BranchAndMultiplyTogether(branches)
        return pz.nn.BranchAndAddTogether([mixture, gated])

    return build_with(kit, mlp, neurons=shared_size)

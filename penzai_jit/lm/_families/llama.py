"""Llama, and the shape that the later families vary: RMS norms, RoPE, a gated MLP."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerFeedForward,
    TransformerLM,
)
from penzai.nn.layer import Layer

from .._checkpoints.weights import Share, Sizes
from . import settings
from .kit import Kit, block


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """How a family differs from a Llama without biases."""

    input_bias: bool = False  # On query, key and value.
    output_bias: bool = False
    mlp_bias: bool = False
    windows: Sequence[int | None] | None = None
    ropes: Sequence[Layer] | None = None  # One for each block.
    head_norms: Literal["each", "all"] | None = None  # On the heads' queries and keys.
    has_pre_norms: bool = True  # On what each branch reads from the stream.
    has_post_norms: bool = False  # On what each branch adds to the stream.
    norm_offset: float = 0
    activation_field: str = "hidden_act"
    embedding_scale: float | None = None
    query_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None
    # The matrices that are parts of a fused one, as in `{"q": ("qkv", share)}`.
    fused: Mapping[str, tuple[str, Share]] = dataclasses.field(default_factory=dict)
    # Given a block's index, label and key, its MLP if that is of another kind.
    other_mlp: Callable[[int, str, str], Layer | None] = lambda *_: None


def build(kit: Kit) -> TransformerLM:
    bias, mlp_bias = kit.config.attention_bias, kit.config.mlp_bias
    variant = Variant(input_bias=bias, output_bias=bias, mlp_bias=mlp_bias)
    return build_variant(kit, variant)


def build_variant(kit: Kit, own: Variant) -> TransformerLM:
    config, width = kit.config, kit.width
    neurons = {"neurons": config.intermediate_size}
    activation = pz.nn.Elementwise(settings.activation(config, own.activation_field))
    ropes = own.ropes or [kit.rope()] * config.num_hidden_layers

    def norm(label: str, key: str, axes: Sizes = width) -> Layer:
        return kit.rms_norm(label, key, axes, own.norm_offset)

    def linear(label: str, key: str, name: str, *given: Any) -> Layer:
        name, *share = own.fused.get(name, (name,))
        return kit.linear(label, f"{key}.{name}_proj", *given, *share)

    def attention(index: int, label: str, key: str) -> Layer:
        def project(name: str, axes: Sizes) -> list[Layer]:
            layers = [
                linear(f"{label}/{name}", key, name[0], width, axes, own.input_bias)
            ]
            if own.head_norms and name != "value":
                over = (
                    axes if own.head_norms == "all" else {"projection": kit.head_size}
                )
                layers.append(
                    norm(f"{label}/{name}_norm", f"{key}.{name[0]}_norm", over)
                )
            return layers

        return kit.attention(
            [*project("query", kit.queries), ropes[index]],
            [*project("key", kit.keys), ropes[index]],
            project("value", kit.keys)[0],
            linear(f"{label}/output", key, "o", kit.queries, width, own.output_bias),
            own.query_scale or kit.head_size**-0.5,
            own.windows[index] if own.windows else None,
            own.attention_cap,
        )

    def mlp(label: str, key: str) -> Layer:
        up, down = (width, neurons, own.mlp_bias), (neurons, width, own.mlp_bias)
        gate = linear(f"{label}/gating_linear", key, "gate", *up)
        value = linear(f"{label}/value_linear", key, "up", *up)
        branches = [pz.nn.NamedGroup("gate", [gate, activation]), value]
        output = linear(f"{label}/out_linear", key, "down", *down)
        return TransformerFeedForward(
            [pz.nn.BranchAndMultiplyTogether(branches), output]
        )

    def one_block(index: int) -> Layer:
        label, key = f"block_{index}/", f"layers.{index}."

        def own_norm(name: str, stored: str) -> Layer:
            return norm(f"{label}{name}_norm", f"{key}{stored}_layernorm")

        names = label + "mlp", key + "mlp"
        first = [attention(index, label + "attention", key + "self_attn")]
        second = [own.other_mlp(index, *names) or mlp(*names)]
        if own.has_pre_norms:
            middle = "pre_feedforward" if own.has_post_norms else "post_attention"
            first.insert(0, own_norm("pre_attention", "input"))
            second.insert(0, own_norm("pre_ffw", middle))
        if own.has_post_norms:
            first.append(own_norm("post_attention", "post_attention"))
            second.append(own_norm("post_ffw", "post_feedforward"))
        return block(first, second)

    lookup, head = kit.ends("embed_tokens.weight")
    layers = [lookup]
    if own.embedding_scale:
        layers.append(pz.nn.ConstantRescale(kit.scalar(own.embedding_scale)))
    layers += map(one_block, range(config.num_hidden_layers))
    layers += norm("final_norm", "norm"), head, *kit.soft_cap(own.logit_cap)
    return kit.model(layers, config.intermediate_size)

"""Llama, and the shape that the later families vary: RMS norms, RoPE, a gated MLP."""

import dataclasses
from collections.abc import Sequence

from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerFeedForward,
    TransformerLM,
)
from penzai.nn.layer import Layer

from .. import _settings
from .._kit import Kit, block


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """How a family differs from a Llama without biases."""

    input_bias: bool = False  # On query, key and value.
    output_bias: bool = False
    mlp_bias: bool = False
    windows: Sequence[int | None] | None = None
    has_head_norms: bool = False  # On each head's query and key.
    has_post_norms: bool = False  # On what each branch adds to the stream.
    norm_offset: float = 0
    activation_field: str = "hidden_act"
    embedding_scale: float | None = None
    query_scale: float | None = None
    attention_cap: float | None = None
    logit_cap: float | None = None


def build(kit: Kit) -> TransformerLM:
    bias, mlp_bias = kit.config.attention_bias, kit.config.mlp_bias
    variant = Variant(input_bias=bias, output_bias=bias, mlp_bias=mlp_bias)
    return build_variant(kit, variant)


def build_variant(kit: Kit, own: Variant) -> TransformerLM:
    config, width = kit.config, kit.width
    neurons = {"neurons": config.intermediate_size}
    activation = _settings.activation(config, own.activation_field)
    rope = _settings.rope(config, kit.head_size)

    def norm(label: str, key: str) -> Layer:
        return kit.rms_norm(label, key, width, own.norm_offset)

    def attention(label: str, key: str, window: int | None) -> Layer:
        def project(name: str, axes: dict[str, int]) -> list[Layer]:
            names = f"{label}/{name}", f"{key}.{name[0]}_proj"
            layers = [kit.linear(*names, width, axes, own.input_bias)]
            if own.has_head_norms and name != "value":
                names = f"{label}/{name}_norm", f"{key}.{name[0]}_norm"
                layers.append(kit.rms_norm(*names, {"projection": kit.head_size}))
            return layers

        names = f"{label}/output", f"{key}.o_proj"
        return kit.attention(
            [*project("query", kit.queries), rope],
            [*project("key", kit.keys), rope],
            project("value", kit.keys)[0],
            kit.linear(*names, kit.queries, width, own.output_bias),
            own.query_scale or kit.head_size**-0.5,
            window,
            own.attention_cap,
        )

    def mlp(label: str, key: str) -> Layer:
        up, down = (width, neurons, own.mlp_bias), (neurons, width, own.mlp_bias)
        gate = kit.linear(f"{label}/gating_linear", f"{key}.gate_proj", *up)
        value = kit.linear(f"{label}/value_linear", f"{key}.up_proj", *up)
        branches = [pz.nn.NamedGroup("gate", [gate, activation]), value]
        output = kit.linear(f"{label}/out_linear", f"{key}.down_proj", *down)
        return TransformerFeedForward(
            [pz.nn.BranchAndMultiplyTogether(branches), output]
        )

    def one_block(index: int) -> Layer:
        label, key = f"block_{index}/", f"layers.{index}."
        window, middle = own.windows and own.windows[index], "post_attention_layernorm"
        first = [norm(label + "pre_attention_norm", key + "input_layernorm")]
        first.append(attention(label + "attention", key + "self_attn", window or None))
        if own.has_post_norms:
            first.append(norm(label + "post_attention_norm", key + middle))
            middle = "pre_feedforward_layernorm"
        second = [norm(label + "pre_ffw_norm", key + middle)]
        second.append(mlp(label + "mlp", key + "mlp"))
        if own.has_post_norms:
            second.append(
                norm(label + "post_ffw_norm", key + "post_feedforward_layernorm")
            )
        return block(first, second)

    lookup, head = kit.ends("embed_tokens.weight")
    layers = [lookup]
    if own.embedding_scale:
        layers.append(pz.nn.ConstantRescale(kit.scalar(own.embedding_scale)))
    layers += map(one_block, range(config.num_hidden_layers))
    layers += norm("final_norm", "norm"), head, *kit.soft_cap(own.logit_cap)
    return kit.model(layers, config.intermediate_size)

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
from .._parts import Parts, block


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


def build(parts: Parts) -> TransformerLM:
    bias, mlp_bias = parts.config.attention_bias, parts.config.mlp_bias
    variant = Variant(input_bias=bias, output_bias=bias, mlp_bias=mlp_bias)
    return build_variant(parts, variant)


def build_variant(parts: Parts, own: Variant) -> TransformerLM:
    config, width = parts.config, parts.width
    neurons = {"neurons": config.intermediate_size}
    activation = _settings.activation(config, own.activation_field)
    rope = _settings.rope(config, parts.head_size)

    def norm(label: str, key: str) -> Layer:
        return parts.rms_norm(label, key, width, own.norm_offset)

    def attention(label: str, key: str, window: int | None) -> Layer:
        def project(name: str, axes: dict[str, int]) -> list[Layer]:
            names = f"{label}/{name}", f"{key}.{name[0]}_proj"
            layers = [parts.linear(*names, width, axes, own.input_bias)]
            if own.has_head_norms and name != "value":
                names = f"{label}/{name}_norm", f"{key}.{name[0]}_norm"
                layers.append(parts.rms_norm(*names, {"projection": parts.head_size}))
            return layers

        names = f"{label}/output", f"{key}.o_proj"
        return parts.attention(
            [*project("query", parts.queries), rope],
            [*project("key", parts.keys), rope],
            project("value", parts.keys)[0],
            parts.linear(*names, parts.queries, width, own.output_bias),
            own.query_scale or parts.head_size**-0.5,
            window,
            own.attention_cap,
        )

    def mlp(label: str, key: str) -> Layer:
        up, down = (width, neurons, own.mlp_bias), (neurons, width, own.mlp_bias)
        gate = parts.linear(f"{label}/gating_linear", f"{key}.gate_proj", *up)
        value = parts.linear(f"{label}/value_linear", f"{key}.up_proj", *up)
        branches = [pz.nn.NamedGroup("gate", [gate, activation]), value]
        output = parts.linear(f"{label}/out_linear", f"{key}.down_proj", *down)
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

    lookup, head = parts.ends("embed_tokens.weight")
    layers = [lookup]
    if own.embedding_scale:
        layers.append(pz.nn.ConstantRescale(parts.scalar(own.embedding_scale)))
    layers += map(one_block, range(config.num_hidden_layers))
    layers += norm("final_norm", "norm"), head, *parts.soft_cap(own.logit_cap)
    return parts.model(layers, config.intermediate_size)

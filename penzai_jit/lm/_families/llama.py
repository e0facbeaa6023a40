"""Llama, and the shape that the later families vary: RMS norms, RoPE, a gated MLP."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerFeedForward,
    TransformerLM,
)
from penzai.nn.layer import Layer

from .._checkpoints.weights import WHOLE, Share, Sizes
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
    variant = Variant(
        input_bias=kit.config.attention_bias,
        output_bias=kit.config.attention_bias,
        mlp_bias=kit.config.mlp_bias,
    )
    return build_variant(kit, variant)


def build_variant(kit: Kit, variant: Variant) -> TransformerLM:
    config = kit.config
    builder = _Builder(kit, variant)
    lookup, head = kit.ends("embed_tokens.weight")
    layers = [lookup]
    if variant.embedding_scale:
        layers.append(pz.nn.ConstantRescale(kit.scalar(variant.embedding_scale)))
    layers += map(builder.block, range(config.num_hidden_layers))
    layers += [builder.norm("final_norm", "norm", kit.width), head]
    layers += kit.soft_cap(variant.logit_cap)
    return kit.model(layers, config.intermediate_size)


class _Builder:
    """Builds one variant's parts. Its methods take a label and a key, as a kit's do."""

    def __init__(self, kit: Kit, variant: Variant) -> None:
        self._kit = kit
        self._variant = variant
        function = settings.activation(kit.config, variant.activation_field)
        self._activation = pz.nn.Elementwise(function)
        self._ropes = variant.ropes or [kit.rope()] * kit.config.num_hidden_layers

    def norm(self, label: str, key: str, axes: Sizes) -> Layer:
        return self._kit.rms_norm(label, key, axes, offset=self._variant.norm_offset)

    def block(self, index: int) -> Layer:
        variant = self._variant
        label = f"block_{index}"
        key = f"layers.{index}"

        def stream_norm(name: str, stored_name: str) -> Layer:
            return self.norm(
                f"{label}/{name}_norm",
                f"{key}.{stored_name}_layernorm",
                self._kit.width,
            )

        first = [self._attention(index, f"{label}/attention", f"{key}.self_attn")]
        second = [self._mlp(index, f"{label}/mlp", f"{key}.mlp")]
        if variant.has_pre_norms:
            middle = "pre_feedforward" if variant.has_post_norms else "post_attention"
            first.insert(0, stream_norm("pre_attention", "input"))
            second.insert(0, stream_norm("pre_ffw", middle))
        if variant.has_post_norms:
            first.append(stream_norm("post_attention", "post_attention"))
            second.append(stream_norm("post_ffw", "post_feedforward"))
        return block(first, second)

    def _linear(
        self,
        label: str,
        key: str,
        name: str,
        *,
        inputs: Sizes,
        outputs: Sizes,
        has_bias: bool,
    ) -> Layer:
        """The matrix that a Llama stores as `{name}_proj`, which may be fused here."""
        name, share = self._variant.fused.get(name, (name, WHOLE))
        return self._kit.linear(
            label, f"{key}.{name}_proj", inputs, outputs, has_bias=has_bias, share=share
        )

    def _attention(self, index: int, label: str, key: str) -> Layer:
        kit = self._kit
        variant = self._variant

        def project(name: str, letter: str, axes: Sizes) -> Layer:
            return self._linear(
                f"{label}/{name}",
                key,
                letter,
                inputs=kit.width,
                outputs=axes,
                has_bias=variant.input_bias,
            )

        def rotated(name: str, letter: str, axes: Sizes) -> list[Layer]:
            layers = [project(name, letter, axes)]
            if variant.head_norms:
                one_head = {"projection": kit.head_size}
                across = axes if variant.head_norms == "all" else one_head
                norm = self.norm(f"{label}/{name}_norm", f"{key}.{letter}_norm", across)
                layers.append(norm)
            return [*layers, self._ropes[index]]

        return kit.attention(
            query=rotated("query", "q", kit.queries),
            key=rotated("key", "k", kit.keys),
            value=project("value", "v", kit.keys),
            output=self._linear(
                f"{label}/output",
                key,
                "o",
                inputs=kit.queries,
                outputs=kit.width,
                has_bias=variant.output_bias,
            ),
            scale=variant.query_scale or kit.head_size**-0.5,
            window=variant.windows[index] if variant.windows else None,
            cap=variant.attention_cap,
        )

    def _mlp(self, index: int, label: str, key: str) -> Layer:
        if other := self._variant.other_mlp(index, label, key):
            return other
        width = self._kit.width
        neurons = {"neurons": self._kit.config.intermediate_size}
        linear = functools.partial(self._linear, has_bias=self._variant.mlp_bias)
        up = functools.partial(linear, inputs=width, outputs=neurons)
        down = functools.partial(linear, inputs=neurons, outputs=width)
        gate = up(f"{label}/gating_linear", key, "gate")
        value = up(f"{label}/value_linear", key, "up")
        output = down(f"{label}/out_linear", key, "down")
        branches = [pz.nn.NamedGroup("gate", [gate, self._activation]), value]
        gated = pz.nn.BranchAndMultiplyTogether(branches)
        return TransformerFeedForward([gated, output])

"""Llama, and the shape that the later families vary: RMS norms, RoPE, a gated MLP."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    # For each block, its RoPE if it has one.
    ropes: Sequence[Layer | None] | None = None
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
    # Given an attention layer's label and key, its softmax if that is of another kind.
    other_softmax: Callable[[str, str], Layer | None] = lambda *_: None


def build(kit: Kit) -> TransformerLM:
    variant = Variant(
        input_bias=kit.config.attention_bias,
        output_bias=kit.config.attention_bias,
        mlp_bias=kit.config.mlp_bias,
    )
    return build_variant(kit, variant)


def build_variant(kit: Kit, variant: Variant) -> TransformerLM:
    # A RoPE may be refused, which should come before any weight is fetched.
    ropes = variant.ropes or [kit.rope()] * kit.config.num_hidden_layers
    parts = Parts(kit, dataclasses.replace(variant, ropes=ropes))
    blocks = map(parts.block, range(kit.config.num_hidden_layers))
    return kit.model(parts.with_ends(blocks), kit.config.intermediate_size)


class Parts:
    """Builds one variant's parts. Its methods take a label and a key, as a kit's do.

    A family with another kind of block puts that together from these.
    """

    def __init__(self, kit: Kit, variant: Variant) -> None:
        self._kit = kit
        self._variant = variant
        function = settings.activation(kit.config, variant.activation_field)
        self.activation = pz.nn.Elementwise(function)

    def with_ends(self, blocks: Iterable[Layer]) -> list[Layer]:
        """All the model's layers: the embedding, the blocks, a norm and the head."""
        kit = self._kit
        variant = self._variant
        lookup, head = kit.ends("embed_tokens.weight")
        layers = [lookup]
        if variant.embedding_scale:
            layers.append(pz.nn.ConstantRescale(kit.scalar(variant.embedding_scale)))
        layers += blocks
        layers += [self.norm("final_norm", "norm", kit.width), head]
        return layers + kit.soft_cap(variant.logit_cap)

    def block(self, index: int) -> Layer:
        label = f"block_{index}"
        key = f"layers.{index}"
        attention = self.attention(index, f"{label}/attention", f"{key}.self_attn")
        other_mlp = self._variant.other_mlp(index, f"{label}/mlp", f"{key}.mlp")
        mlp = other_mlp or self.mlp(f"{label}/mlp", f"{key}.mlp")
        return block(*self.branches(index, attention, mlp))

    def branches(
        self, index: int, attention: Layer, mlp: Layer
    ) -> tuple[list[Layer], list[Layer]]:
        """A block's two branches, each with its norms."""
        variant = self._variant
        norm = functools.partial(self.stream_norm, index)
        first = [attention]
        second = [mlp]
        if variant.has_pre_norms:
            middle = "pre_feedforward" if variant.has_post_norms else "post_attention"
            first.insert(0, norm("pre_attention", "input"))
            second.insert(0, norm("pre_ffw", middle))
        if variant.has_post_norms:
            first.append(norm("post_attention", "post_attention"))
            second.append(norm("post_ffw", "post_feedforward"))
        return first, second

    def norm(self, label: str, key: str, axes: Sizes) -> Layer:
        return self._kit.rms_norm(label, key, axes, offset=self._variant.norm_offset)

    def stream_norm(self, index: int, name: str, stored_name: str) -> Layer:
        """The norm `{name}_norm` of a block, stored as `{stored_name}_layernorm`."""
        return self.norm(
            f"block_{index}/{name}_norm",
            f"layers.{index}.{stored_name}_layernorm",
            self._kit.width,
        )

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

    def to_heads(
        self, label: str, key: str, name: Literal["query", "key", "value"]
    ) -> list[Layer]:
        """One of an attention layer's three projections, and its norm if it has one."""
        kit = self._kit
        variant = self._variant
        letter = name[0]
        axes = kit.queries if name == "query" else kit.keys
        projection = self._linear(
            f"{label}/{name}",
            key,
            letter,
            inputs=kit.width,
            outputs=axes,
            has_bias=variant.input_bias,
        )
        if name == "value" or not variant.head_norms:
            return [projection]
        across = axes if variant.head_norms == "all" else {"projection": kit.head_size}
        norm = self.norm(f"{label}/{name}_norm", f"{key}.{letter}_norm", across)
        return [projection, norm]

    def from_heads(self, label: str, key: str) -> Layer:
        """An attention layer's output projection."""
        return self._linear(
            f"{label}/output",
            key,
            "o",
            inputs=self._kit.queries,
            outputs=self._kit.width,
            has_bias=self._variant.output_bias,
        )

    def attention(self, index: int, label: str, key: str) -> Layer:
        variant = self._variant
        rope = variant.ropes[index] if variant.ropes else self._kit.rope()
        turn = [] if rope is None else [rope]
        return self._kit.attention(
            query=self.to_heads(label, key, "query") + turn,
            key=self.to_heads(label, key, "key") + turn,
            value=self.to_heads(label, key, "value"),
            output=self.from_heads(label, key),
            scale=variant.query_scale or self._kit.head_size**-0.5,
            window=variant.windows[index] if variant.windows else None,
            cap=variant.attention_cap,
            softmax=variant.other_softmax(label, key),
        )

    def mlp(self, label: str, key: str, size: int | None = None) -> Layer:
        """A gated MLP, with `size` neurons or as many as the config gives."""
        width = self._kit.width
        neurons = {"neurons": size or self._kit.config.intermediate_size}
        linear = functools.partial(self._linear, has_bias=self._variant.mlp_bias)
        up = functools.partial(linear, inputs=width, outputs=neurons)
        down = functools.partial(linear, inputs=neurons, outputs=width)
        gate = up(f"{label}/gating_linear", key, "gate")
        value = up(f"{label}/value_linear", key, "up")
        output = down(f"{label}/out_linear", key, "down")
        branches = [pz.nn.NamedGroup("gate", [gate, self.activation]), value]
        gated = pz.nn.BranchAndMultiplyTogether(branches)
        return TransformerFeedForward([gated, output])

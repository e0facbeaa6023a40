"""Qwen3.5's text model: most blocks have a gated DeltaNet, the rest gated attention.

Its RoPE has three positions for each token, and "mrope_section" says which turns which
frequency. They differ only within images, so for a text it is the usual RoPE.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from penzai import pz
from penzai.models.transformer.model_parts import TransformerLM
from penzai.nn.layer import Layer

from .._checkpoints.config import refuse
from .._checkpoints.weights import Share, Sizes, Stored
from .._model.activation_functions import Activation
from .._model.convolution import TAPS, CausalConvolution
from .._model.delta_net import PROJECTION, Decay, DeltaRule, GatedDeltaNet
from .kit import Kit, block
from .llama import Parts, Variant

SIGMOID = pz.nn.Elementwise(Activation("sigmoid"))

_KINDS = "linear_attention", "full_attention"
_FLOAT32 = np.dtype(np.float32)


def build(kit: Kit) -> TransformerLM:
    return build_with(kit, Parts.mlp, neurons=kit.config.intermediate_size)


def build_with(
    kit: Kit, mlp: Callable[[Parts, str, str], Layer], *, neurons: int
) -> TransformerLM:
    """The model, given what builds an MLP from its label and key."""
    config = kit.config
    kinds = config.layer_types
    if len(kinds) != config.num_hidden_layers or not set(kinds) <= set(_KINDS):
        refuse("layer_types", kinds, f"one of {', '.join(_KINDS)} for each block")
    variant = Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        head_norms="each",
        norm_offset=1,
        fused={"q": ("q", _half_of_each_head(kit, 0))},
    )
    parts = Parts(kit, variant)
    rope = kit.rope(is_partial=True)
    delta_net = _DeltaNetBuilder(kit, parts.activation)

    def one_block(index: int) -> Layer:
        label = f"block_{index}"
        key = f"layers.{index}"
        first = [parts.stream_norm(index, "pre_attention", "input")]
        if kinds[index] == "linear_attention":
            first += delta_net.layers(f"{label}/attention", f"{key}.linear_attn")
        else:
            first += _attention(
                kit, parts, rope, f"{label}/attention", f"{key}.self_attn"
            )
        second = [
            parts.stream_norm(index, "pre_ffw", "post_attention"),
            mlp(parts, f"{label}/mlp", f"{key}.mlp"),
        ]
        return block(first, second)

    return kit.model(parts.with_ends(map(one_block, range(len(kinds)))), neurons)


def _half_of_each_head(kit: Kit, half: int) -> Share:
    """One matrix has each head's query, and then its gate."""
    heads = kit.config.num_attention_heads
    return Share(start=half, stop=half + 1, total=2, groups=heads)


def _attention(
    kit: Kit, parts: Parts, rope: Layer, label: str, key: str
) -> list[Layer]:
    """Attention times its gate, and then the output matrix."""
    attention = kit.attention(
        query=[*parts.to_heads(label, key, "query"), rope],
        key=[*parts.to_heads(label, key, "key"), rope],
        value=parts.to_heads(label, key, "value"),
        output=None,
        scale=kit.head_size**-0.5,
    )
    gate = kit.linear(
        f"{label}/gate",
        f"{key}.q_proj",
        kit.width,
        kit.queries,
        has_bias=kit.config.attention_bias,
        share=_half_of_each_head(kit, 1),
    )
    branches = [attention, pz.nn.Sequential([gate, SIGMOID])]
    return [pz.nn.BranchAndMultiplyTogether(branches), parts.from_heads(label, key)]


class _DeltaNetBuilder:
    """Builds the DeltaNets of one model, whose heads differ from its attention's."""

    def __init__(self, kit: Kit, activation: Layer) -> None:
        config = kit.config
        groups = config.linear_num_key_heads
        heads = config.linear_num_value_heads
        if heads % groups:
            refuse("linear_num_key_heads", groups, f"a divisor of its {heads} heads")
        self._kit = kit
        self._activation = activation
        key_heads = {"heads" if heads == groups else "head_groups": groups}
        in_a_group = {} if heads == groups else {"value_heads": heads // groups}
        self._heads = key_heads | in_a_group
        self._keys = key_heads | {PROJECTION: config.linear_key_head_dim}
        self._one_value = {PROJECTION: config.linear_value_head_dim}
        self._values = self._heads | self._one_value

    def layers(self, label: str, key: str) -> list[Layer]:
        """The DeltaNet, and then the output matrix."""
        kit = self._kit
        linear = functools.partial(kit.linear, has_bias=False)

        def branch(name: str, letter: str, axes: Sizes, *rest: Layer) -> Layer:
            matrix = linear(
                f"{label}/{name}", f"{key}.in_proj_{letter}", kit.width, axes
            )
            return pz.nn.Sequential([matrix, *rest])

        key_size = math.prod(self._keys.values())
        convolved = functools.partial(self._convolved, label, key)
        delta_net = GatedDeltaNet(
            input_to_query=convolved("query", self._keys, start=0),
            input_to_key=convolved("key", self._keys, start=key_size),
            input_to_value=convolved("value", self._values, start=2 * key_size),
            input_to_gate=branch("gate", "z", self._values),
            input_to_decay=branch("decay", "a", self._heads, self._decay(label, key)),
            input_to_strength=branch("strength", "b", self._heads, SIGMOID),
            rule=DeltaRule(),
            norm=kit.rms_norm(f"{label}/head_norm", f"{key}.norm", self._one_value),
        )
        output = linear(f"{label}/output", f"{key}.out_proj", self._values, kit.width)
        return [delta_net, output]

    def _convolved(
        self, label: str, key: str, name: str, axes: Sizes, *, start: int
    ) -> Layer:
        """The queries, keys or values: the channels from `start` of one convolution."""
        kit = self._kit
        total = 2 * math.prod(self._keys.values()) + math.prod(self._values.values())
        share = Share(start=start, stop=start + math.prod(axes.values()), total=total)
        matrix = kit.linear(
            f"{label}/{name}",
            f"{key}.in_proj_qkv",
            kit.width,
            axes,
            has_bias=False,
            share=share,
        )
        taps = kit.config.linear_conv_kernel_dim
        kernel = kit.parameter(
            f"{label}/{name}_convolution.weights",
            axes | {TAPS: taps},
            Stored(f"{key}.conv1d.weight", (total, 1, taps), share),
        )
        return pz.nn.Sequential([matrix, CausalConvolution(kernel), self._activation])

    def _decay(self, label: str, key: str) -> Layer:
        shape = (math.prod(self._heads.values()),)
        bias, log_rate = (
            self._kit.parameter(
                f"{label}/decay_curve.{name}",
                self._heads,
                Stored(f"{key}.{stored_name}", shape),
                dtype=_FLOAT32,
            )
            for name, stored_name in [("bias", "dt_bias"), ("log_rate", "A_log")]
        )
        return Decay(bias=bias, log_rate=log_rate)

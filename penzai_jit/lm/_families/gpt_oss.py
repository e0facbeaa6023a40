"""gpt-oss: a Llama with attention sinks, windows in turn, and experts with biases."""

import dataclasses

from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerLM
from penzai.nn.layer import Layer
from penzai.nn.parameters import ParameterLike

from .._checkpoints.weights import Share, Stored
from .._model.activation_functions import Activation
from .._model.sinks import SoftmaxWithSinks
from . import experts, settings
from .kit import Kit
from .llama import Variant, build_variant


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    experts.chosen_count(config)  # Before any weight is fetched.

    def softmax(label: str, key: str) -> Layer:
        stored = Stored(f"{key}.sinks", (config.num_attention_heads,))
        heads = kit.common | kit.query_only
        sinks = kit.parameter(f"{label}/sinks.logits", heads, stored)
        return SoftmaxWithSinks(axes="kv_seq", sinks=sinks)

    variant = Variant(
        input_bias=config.attention_bias,
        output_bias=config.attention_bias,
        windows=settings.windows(config),
        other_mlp=lambda _, label, key: _mixture(kit, label, key),
        other_softmax=softmax,
    )
    return build_variant(kit, variant)


def _mixture(kit: Kit, label: str, key: str) -> Layer:
    config = kit.config
    mixture = experts.mixture(
        kit,
        label,
        f"{key}.experts",
        router=[experts.router_matrix(kit, label, f"{key}.router", has_bias=True)],
        size=config.intermediate_size,
        activation=Activation("silu"),  # transformers does not read `hidden_act`.
        normalizes=True,
        layout="interleaved",
    )
    return dataclasses.replace(
        mixture,
        gate_bias=_bias(kit, label, key, "gate"),
        up_bias=_bias(kit, label, key, "up"),
        down_bias=_bias(kit, label, key, "down"),
        # Earlier versions of transformers have these as constants.
        limit=float(getattr(config, "swiglu_limit", 7.0)),
        alpha=float(getattr(config, "swiglu_alpha", 1.702)),
    )


def _bias(kit: Kit, label: str, key: str, name: str) -> ParameterLike[NamedArray]:
    """The experts' "gate", "up" or "down" biases. The first two are interleaved."""
    outputs = kit.width if name == "down" else {"neurons": kit.config.intermediate_size}
    axes = experts.axis(kit.config) | outputs
    count, size = axes.values()
    if name == "down":
        stored = Stored(f"{key}.experts.down_proj_bias", (count, size))
    else:
        start = ["gate", "up"].index(name)
        share = Share(start=start, stop=start + 1, total=2, groups=count * size)
        stored = Stored(f"{key}.experts.gate_up_proj_bias", (count, 2 * size), share)
    return kit.parameter(f"{label}/experts_{name}.bias", axes, stored)

"""GPT-2: learned positions, and one transposed matrix for query, key and value."""

import functools
from collections.abc import Callable

from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerFeedForward,
    TransformerLM,
)
from penzai.nn.layer import Layer

from .._checkpoints.weights import Share
from . import settings
from .kit import Kit, block

PREFIX = "transformer"


def build(kit: Kit) -> TransformerLM:
    config = kit.config
    width = kit.width
    heads = kit.queries
    linear = functools.partial(kit.linear, has_bias=True, is_input_first=True)

    def attention(index: int, label: str, key: str) -> Layer:
        def project(name: str, third: int) -> Layer:
            share = Share(start=third, stop=third + 1, total=3)
            return linear(f"{label}/{name}", f"{key}.c_attn", width, heads, share=share)

        scale = kit.head_size**-0.5 if config.scale_attn_weights else 1.0
        if config.scale_attn_by_inverse_layer_idx:
            scale /= index + 1
        return kit.attention(
            query=[project("query", 0)],
            key=[project("key", 1)],
            value=project("value", 2),
            output=linear(f"{label}/output", f"{key}.c_proj", heads, width),
            scale=scale,
        )

    return build_around(kit, attention, mlp_size=config.n_inner, is_input_first=True)


def build_around(
    kit: Kit,
    attention: Callable[[int, str, str], Layer],
    *,
    mlp_size: int | None,
    is_input_first: bool,
) -> TransformerLM:
    """All of a GPT-2 but its attention layers.

    Args:
        kit: The model's kit.
        attention: Builds one, from its block's index, its label and its key.
        mlp_size: The number of neurons, or None for four times the stream's width.
        is_input_first: Whether the MLPs' matrices are stored transposed.
    """
    config = kit.config
    width = kit.width
    neurons = {"neurons": mlp_size or 4 * config.hidden_size}
    activation = pz.nn.Elementwise(settings.activation(config, "activation_function"))
    norm = functools.partial(kit.layer_norm, epsilon=config.layer_norm_epsilon)
    linear = functools.partial(kit.linear, has_bias=True, is_input_first=is_input_first)

    def mlp(label: str, key: str) -> Layer:
        up = linear(f"{label}/in", f"{key}.c_fc", width, neurons)
        down = linear(f"{label}/out", f"{key}.c_proj", neurons, width)
        return TransformerFeedForward([up, activation, down])

    def one_block(index: int) -> Layer:
        label = f"block_{index}"
        key = f"h.{index}"
        attention_layer = attention(index, f"{label}/attention", f"{key}.attn")
        mlp_layer = mlp(f"{label}/mlp", f"{key}.mlp")
        return block(
            [norm(f"{label}/pre_attention_norm", f"{key}.ln_1"), attention_layer],
            [norm(f"{label}/pre_ffw_norm", f"{key}.ln_2"), mlp_layer],
        )

    lookup, head = kit.ends("wte.weight")
    layers = [lookup, kit.positions("wpe.weight")]
    layers += map(one_block, range(config.num_hidden_layers))
    layers += [norm("final_norm", "ln_f"), head]
    return kit.model(layers, neurons["neurons"])

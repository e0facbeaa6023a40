"""GPT-2: learned positions, and one transposed matrix for query, key and value."""

import functools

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
    neurons = {"neurons": config.n_inner or 4 * config.n_embd}
    activation = pz.nn.Elementwise(settings.activation(config, "activation_function"))
    norm = functools.partial(kit.layer_norm, epsilon=config.layer_norm_epsilon)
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
    layers += map(one_block, range(config.n_layer))
    layers += [norm("final_norm", "ln_f"), head]
    return kit.model(layers, neurons["neurons"])

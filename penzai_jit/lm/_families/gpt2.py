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
    config, width, heads = kit.config, kit.width, kit.queries
    neurons = {"neurons": config.n_inner or 4 * config.n_embd}
    activation = pz.nn.Elementwise(settings.activation(config, "activation_function"))
    norm = functools.partial(kit.layer_norm, epsilon=config.layer_norm_epsilon)
    linear = functools.partial(kit.linear, has_bias=True, is_input_first=True)

    def one_block(index: int) -> Layer:
        label, key = f"block_{index}", f"h.{index}"
        fused = f"{key}.attn.c_attn", width, heads
        query, keys, value = (
            linear(f"{label}/attention/{name}", *fused, share=Share(i, i + 1, 3))
            for i, name in enumerate(["query", "key", "value"])
        )
        output = linear(f"{label}/attention/output", f"{key}.attn.c_proj", heads, width)
        scale = kit.head_size**-0.5 if config.scale_attn_weights else 1
        scale /= index + 1 if config.scale_attn_by_inverse_layer_idx else 1
        attention = kit.attention([query], [keys], value, output, scale)
        up = linear(f"{label}/mlp/in", f"{key}.mlp.c_fc", width, neurons)
        down = linear(f"{label}/mlp/out", f"{key}.mlp.c_proj", neurons, width)
        mlp = TransformerFeedForward([up, activation, down])
        return block(
            [norm(f"{label}/pre_attention_norm", f"{key}.ln_1"), attention],
            [norm(f"{label}/pre_ffw_norm", f"{key}.ln_2"), mlp],
        )

    lookup, head = kit.ends("wte.weight")
    blocks = map(one_block, range(config.n_layer))
    layers = [lookup, kit.positions("wpe.weight"), *blocks]
    return kit.model([*layers, norm("final_norm", "ln_f"), head], neurons["neurons"])

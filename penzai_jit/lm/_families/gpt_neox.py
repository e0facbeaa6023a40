"""GPT-NeoX and Pythia: partial RoPE, and as a rule attention beside the MLP."""

import functools

from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerBlock,
    TransformerFeedForward,
    TransformerLM,
)
from penzai.nn.layer import Layer

from .._checkpoints.weights import Share
from . import settings
from .kit import Kit, block

PREFIX = "gpt_neox"


def build(kit: Kit) -> TransformerLM:
    config, width, heads = kit.config, kit.width, kit.queries
    neurons, has_bias = {"neurons": config.intermediate_size}, config.attention_bias
    activation = pz.nn.Elementwise(settings.activation(config, "hidden_act"))
    rope = kit.rope(is_partial=True)
    norm = functools.partial(kit.layer_norm, epsilon=config.layer_norm_eps)

    def attention(label: str, key: str) -> Layer:
        fused = f"{key}.query_key_value", width, heads, has_bias
        query, keys, value = (
            kit.linear(f"{label}/{name}", *fused, Share(i, i + 1, 3, heads["heads"]))
            for i, name in enumerate(["query", "key", "value"])
        )
        output = kit.linear(f"{label}/output", f"{key}.dense", heads, width, has_bias)
        scale = kit.head_size**-0.5
        return kit.attention([query, rope], [keys, rope], value, output, scale)

    def mlp(label: str, key: str) -> Layer:
        up = kit.linear(f"{label}/in", f"{key}.dense_h_to_4h", width, neurons, True)
        down = kit.linear(f"{label}/out", f"{key}.dense_4h_to_h", neurons, width, True)
        return TransformerFeedForward([up, activation, down])

    def one_block(index: int) -> Layer:
        label, key = f"block_{index}", f"layers.{index}"
        first = [
            norm(f"{label}/pre_attention_norm", f"{key}.input_layernorm"),
            attention(f"{label}/attention", f"{key}.attention"),
        ]
        second = [
            norm(f"{label}/pre_ffw_norm", f"{key}.post_attention_layernorm"),
            mlp(f"{label}/mlp", f"{key}.mlp"),
        ]
        if not config.use_parallel_residual:
            return block(first, second)
        branches = [pz.nn.Identity(), *map(pz.nn.Sequential, (first, second))]
        return TransformerBlock([pz.nn.BranchAndAddTogether(branches)])

    lookup, head = kit.ends("embed_in.weight", "embed_out.weight")
    blocks = map(one_block, range(config.num_hidden_layers))
    layers = [lookup, *blocks, norm("final_norm", "final_layer_norm"), head]
    return kit.model(layers, config.intermediate_size)

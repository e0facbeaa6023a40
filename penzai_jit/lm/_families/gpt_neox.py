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
    config = kit.config
    width = kit.width
    heads = kit.queries
    neurons = {"neurons": config.intermediate_size}
    activation = pz.nn.Elementwise(settings.activation(config, "hidden_act"))
    rope = kit.rope(is_partial=True)
    norm = functools.partial(kit.layer_norm, epsilon=config.layer_norm_eps)

    def attention(label: str, key: str) -> Layer:
        linear = functools.partial(kit.linear, has_bias=config.attention_bias)

        def project(name: str, third: int) -> Layer:
            # The fused matrix has each head's query, key and value together.
            share = Share(start=third, stop=third + 1, total=3, groups=heads["heads"])
            fused = f"{key}.query_key_value"
            return linear(f"{label}/{name}", fused, width, heads, share=share)

        return kit.attention(
            query=[project("query", 0), rope],
            key=[project("key", 1), rope],
            value=project("value", 2),
            output=linear(f"{label}/output", f"{key}.dense", heads, width),
            scale=kit.head_size**-0.5,
        )

    def mlp(label: str, key: str) -> Layer:
        linear = functools.partial(kit.linear, has_bias=True)
        up = linear(f"{label}/in", f"{key}.dense_h_to_4h", width, neurons)
        down = linear(f"{label}/out", f"{key}.dense_4h_to_h", neurons, width)
        return TransformerFeedForward([up, activation, down])

    def one_block(index: int) -> Layer:
        label = f"block_{index}"
        key = f"layers.{index}"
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
        branches = [pz.nn.Identity(), pz.nn.Sequential(first), pz.nn.Sequential(second)]
        return TransformerBlock([pz.nn.BranchAndAddTogether(branches)])

    lookup, head = kit.ends("embed_in.weight", "embed_out.weight")
    blocks = map(one_block, range(config.num_hidden_layers))
    layers = [lookup, *blocks, norm("final_norm", "final_layer_norm"), head]
    return kit.model(layers, config.intermediate_size)

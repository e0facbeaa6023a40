"""Reads the config fields that several families share, and refuses the unknown."""

from typing import Any, NoReturn

import numpy as np
from penzai import pz

from ._activations import Activation
from ._layers import ApplyScaledRoPE

Config = Any
"""One of transformers' config classes, which fill in defaults and rename old fields."""

_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], "gelu_tanh"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
    "relu": "relu",
}
_MUST_BE_OFF = (
    "add_cross_attention",
    "per_layer_config",
    "pruned_heads",
    "quantization_config",
    "use_bidirectional_attention",
)


class UnsupportedSettingError(ValueError):
    """A config asks for something that changes the answer, and that we do not build."""


def refuse(field: str, value: object, allowed: str) -> NoReturn:
    raise UnsupportedSettingError(
        f"has {field}={value!r}, which is not implemented.\n"
        f"Choose a model with {allowed}."
    )


def check_common(fields: dict[str, object]) -> None:
    if fields.get("is_causal") is False:
        refuse("is_causal", False, "causal attention")
    for field in filter(fields.get, _MUST_BE_OFF):
        refuse(field, fields[field], f"no {field}")


def activation(config: Config, field: str) -> pz.nn.Layer:
    if (name := getattr(config, field)) not in _ACTIVATIONS:
        refuse(field, name, f"one of {', '.join(_ACTIVATIONS)}")
    return pz.nn.Elementwise(Activation(_ACTIVATIONS[name]))


def windows(config: Config) -> list[int | None]:
    """For each block, how many positions a query sees, or None for all."""
    sizes = {"full_attention": None}
    if config.sliding_window is not None:
        sizes["sliding_attention"] = config.sliding_window
    if len(kinds := config.layer_types) != config.num_hidden_layers or {*kinds} - {
        *sizes
    }:
        refuse("layer_types", kinds, f"one of {', '.join(sizes)} for each block")
    return [sizes[kind] for kind in kinds]


def max_positions(config: Config) -> int:
    """The most positions that the model is made for.

    Linear RoPE stretches `max_position_embeddings` by its factor. Llama 3's stretches
    `original_max_position_embeddings`, so there the config has the stretched length.
    """
    limit: int = config.max_position_embeddings
    # GPT-2 has a table of positions, whatever its config says about RoPE.
    settings = {} if config.model_type == "gpt2" else config.rope_parameters
    if settings.get("rope_type") == "linear":
        return max(limit, int(limit * settings["factor"]))
    return limit


def rope(config: Config, head_size: int, is_partial: bool = False) -> pz.nn.Layer:
    """With `is_partial`, the family may turn only a part of each head."""
    settings = config.rope_parameters
    kind, base = settings.get("rope_type"), settings.get("rope_theta")
    if kind not in ("default", "linear", "llama3"):
        refuse("rope_type", kind, "plain RoPE, or the scaled RoPE 'linear' or 'llama3'")
    share = settings.get("partial_rotary_factor", 1.0)
    if (size := int(head_size * share)) % 2 or (share != 1 and not is_partial):
        refuse("partial_rotary_factor", share, "partial_rotary_factor=1.0")
    if kind == "default" and is_partial:
        return pz.nn.ApplyRoPEToSubset("projection", base, size, "token_positions")
    if kind == "default":
        return pz.nn.ApplyRoPE("projection", base, "token_positions")
    frequencies = float(base) ** -(np.arange(0, size, 2) / size)
    kept = np.zeros_like(frequencies)  # The share of each that is not slowed down.
    if kind == "llama3":
        turns = settings["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = np.interp(turns, [low, high], [0, 1])
    scaled = frequencies * (kept + (1 - kept) / settings["factor"])
    return ApplyScaledRoPE(tuple(scaled.tolist()))

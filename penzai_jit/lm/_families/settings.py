"""Reads the config fields that several families share, and refuses the unknown."""

from .._checkpoints.config import Config, refuse, reject
from .._model.activation_functions import Activation

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
    "relu": "relu",
}


def activation(config: Config, field: str) -> Activation:
    name = getattr(config, field)
    if name not in _ACTIVATIONS:
        refuse(field, name, f"one of {', '.join(_ACTIVATIONS)}")
    return Activation(_ACTIVATIONS[name])


def window(config: Config) -> int | None:
    """How many positions a query sees in a block with a sliding window."""
    size = config.sliding_window
    if not (size is None or (type(size) is int and size > 0)):
        reject("sliding_window", size, "a positive whole number, or null")
    return size


def windows(config: Config) -> list[int | None]:
    """For each block, how many positions a query sees, or None for all."""
    kinds = config.layer_types
    sizes: dict[str, int | None] = {"full_attention": None}
    if config.sliding_window is not None and "sliding_attention" in kinds:
        sizes["sliding_attention"] = window(config)
    if len(kinds) != config.num_hidden_layers or not sizes.keys() >= set(kinds):
        refuse("layer_types", kinds, f"one of {', '.join(sizes)} for each block")
    return [sizes[kind] for kind in kinds]

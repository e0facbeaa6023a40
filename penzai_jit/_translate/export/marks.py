"""Our own torch operations, which keep in an exported graph what it would lose.

They exist only for shapes, and are never run on real tensors.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("penzai_jit", "FRAGMENT")


def _operation(schema: str) -> Callable[[Callable[..., object]], Any]:
    """Defines an operation, from a function that gives the shapes of its results."""

    def define(shapes: Callable[..., object]) -> object:
        name = _library.define(shapes.__name__ + schema)
        _library.impl(name, shapes, "CompositeExplicitAutograd")
        torch.library.register_fake(f"penzai_jit::{name}", shapes, lib=_library)
        return getattr(torch.ops.penzai_jit, name).default

    return define


@torch.fx.node.has_side_effect  # Or else it is dropped, as it has no result.
@_operation("(int call, bool is_end, Tensor[] tensors) -> ()")
def boundary(call: int, is_end: bool, tensors: Sequence[Tensor]) -> None:
    """A module's call starts with these arguments, or ends with these results."""


@_operation("(Tensor x) -> Tensor")
def stop_gradient(x: Tensor) -> Tensor:
    """torch's decompositions turn `detach` into a plain alias."""
    return torch.empty_like(x)


@_operation("(Tensor value, Tensor source) -> Tensor")
def with_gradient(value: Tensor, source: Tensor) -> Tensor:
    """`value`, with the derivative that `source` has."""
    return torch.empty_like(source)


@_operation("(Tensor like) -> Tensor")
def placeholder(like: Tensor) -> Tensor:
    """A value that comes from outside the graph, such as a cotangent."""
    return like.new_empty(like.shape)


@_operation(
    "(str name, Tensor[] inputs, Tensor[] outputs, Tensor[] cotangents, "
    "Tensor?[] gradients) -> Tensor[]"
)
def custom_gradient(
    name: str,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    cotangents: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
) -> list[Tensor]:
    """`outputs`, for which `cotangents` lead to these `gradients` of `inputs`."""
    return [torch.empty_like(x) for x in outputs]


@_operation(
    "(str kind, Tensor x, Tensor[] states, Tensor[] weights, int directions, "
    "bool is_batch_first) -> Tensor[]"
)
def recurrent(
    kind: str,
    x: Tensor,
    states: Sequence[Tensor],
    weights: Sequence[Tensor],
    directions: int,
    is_batch_first: bool,
) -> list[Tensor]:
    """A whole LSTM, GRU or RNN. It gives the output, and then the final states."""
    output = x.new_empty(*x.shape[:2], directions * states[0].shape[-1])
    return [output, *[state.new_empty(state.shape) for state in states]]

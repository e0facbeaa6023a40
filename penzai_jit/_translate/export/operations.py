"""Turns a node of the exported graph into a step, or refuses it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor
from torch.fx import Node

from ..._base.aliases import Args
from ..._base.context import is_x64_enabled
from ..._base.errors import TURN_ON_X64
from .. import ops
from ..ops.table import dtype_named
from ..program import OperationCall
from .errors import EVAL, UntranslatableError
from .symbols import hint_of

# A result's dtype is in its node, and the rest mean nothing in JAX.
_IGNORED = frozenset(
    {"device", "dtype", "layout", "memory_format", "non_blocking", "pin_memory"}
)
_X64 = f"Turn on 64-bit mode with {TURN_ON_X64}."

_Keywords = tuple[tuple[str, object], ...]


def name_of(operation: Any) -> str:
    """A node's target as the table names it."""
    if not hasattr(operation, "overloadpacket"):
        return str(getattr(operation, "__name__", operation))
    return str(operation.name()).removeprefix("aten::")


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


@functools.cache
def decompositions() -> dict[object, Callable[..., object]]:
    """torch's own, down to Core ATen, except for the operations that the table has."""
    table = torch.export.default_decompositions().items()
    return {op: rule for op, rule in table if name_of(op) not in ops.OPERATIONS}


def tensors_of(node: Node) -> list[Tensor]:
    value = node.meta["val"]
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _converted(value: object, operand: Callable[[Node], object]) -> object:
    if isinstance(value, (list, tuple)):
        return tuple(_converted(item, operand) for item in value)
    return operand(value) if isinstance(value, Node) else value


def arguments_of(
    node: Node, operand: Callable[[Node], object]
) -> tuple[Args, _Keywords]:
    """A node's arguments, with tuples for lists and what `operand` gives for nodes."""
    args = tuple(_converted(value, operand) for value in node.args)
    kwargs = tuple(
        (name, _converted(value, operand))
        for name, value in node.kwargs.items()
        if name not in _IGNORED
    )
    return args, kwargs


def step_of(
    node: Node, args: Args, kwargs: _Keywords, results: tuple[int, ...]
) -> OperationCall:
    dtypes = tuple(map(dtype_name, tensors_of(node)))
    return OperationCall(name_of(node.target), args, kwargs, results, dtypes)


def check(node: Node) -> None:
    """Refuses a node that has no rule, or that its rule would refuse."""
    name = name_of(node.target)
    has_dropout = name == "scaled_dot_product_attention" and any(node.args[4:5])
    if has_dropout or name not in ops.OPERATIONS:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise UntranslatableError("draws random numbers", EVAL)
        original = name_of(node.meta.get("original_aten", node.target))
        within = f" (for `{original}`)" if original != name else ""
        raise UntranslatableError(
            f"uses the operation `{name}`{within}, which has no JAX counterpart here"
        )
    results = tensors_of(node)
    if not is_x64_enabled():
        _check_width(results[0])
    shape = tuple(map(hint_of, results[0].shape))
    dtypes = tuple(map(dtype_name, results))
    args, kwargs = arguments_of(node, _example)
    try:
        _try_out(name, args, kwargs, dtypes, shape)
    except OverflowError:
        raise UntranslatableError(f"needs 64-bit integers for `{name}`", _X64) from None
    except NotImplementedError as error:
        raise UntranslatableError(f"uses `{name}`, and {error}") from None


def _check_width(result: Tensor) -> None:
    if result.dtype in (torch.float64, torch.complex128) and result.ndim:
        raise UntranslatableError("computes in float64, which JAX would round", _X64)


def _example(node: Node) -> jax.ShapeDtypeStruct | float:
    """A node's type in the example, or its value if it is a number."""
    x = node.meta["val"]
    if isinstance(x, Tensor):
        shape = tuple(map(hint_of, x.shape))
        return jax.ShapeDtypeStruct(shape, dtype_named(dtype_name(x)))
    return hint_of(x)


@functools.lru_cache(maxsize=1024)
def _try_out(
    name: str,
    args: Args,
    kwargs: _Keywords,
    dtypes: tuple[str, ...],
    shape: tuple[int, ...],
) -> None:
    """Finds at translation what a rule would refuse in a call."""
    leaves, tree = jax.tree.flatten(_as_lists((args, kwargs)))
    array_types = {
        i: leaf
        for i, leaf in enumerate(leaves)
        if isinstance(leaf, jax.ShapeDtypeStruct)
    }

    def run(arrays: dict[int, jax.Array]) -> jax.Array:
        operands = [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]
        args, kwargs = jax.tree.unflatten(tree, operands)
        return ops.apply(name, args, dict(kwargs), dtypes)[0]

    jax_shape = jax.eval_shape(run, array_types).shape
    if jax_shape != shape:
        raise NotImplementedError(f"JAX would give the shape {jax_shape} for {shape}")


def _as_lists(value: object) -> object:
    return [_as_lists(item) for item in value] if type(value) is tuple else value

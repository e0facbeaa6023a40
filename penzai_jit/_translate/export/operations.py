"""Turns a node of the exported graph into a step, or refuses it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import torch
from torch import Tensor
from torch.fx import Node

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


def name_of(operation: Any) -> str:
    if not hasattr(operation, "overloadpacket"):
        return str(getattr(operation, "__name__", operation))
    return str(operation.name()).removeprefix("aten::")


def dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """torch's own, down to Core ATen, except for the operations that the table has."""
    table = torch.export.default_decompositions().items()
    return {op: rule for op, rule in table if name_of(op) not in ops.OPERATIONS}


def tensors_of(node: Node) -> list[Tensor]:
    value = node.meta["val"]
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _converted(value: Any, operand: Callable[[Node], Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return tuple(_converted(x, operand) for x in value)
    return operand(value) if isinstance(value, Node) else value


def arguments_of(node: Node, operand: Callable[[Node], Any]) -> tuple[Any, Any]:
    kwargs = [(k, x) for k, x in node.kwargs.items() if k not in _IGNORED]
    return _converted(node.args, operand), _converted(kwargs, operand)


def step_of(
    node: Node, args: Any, kwargs: Any, results: tuple[int, ...]
) -> OperationCall:
    dtypes = tuple(map(dtype_name, tensors_of(node)))
    return OperationCall(name_of(node.target), args, kwargs, results, dtypes)


def check(node: Node) -> None:
    name = name_of(node.target)
    has_dropout = name == "scaled_dot_product_attention" and any(node.args[4:5])
    if has_dropout or name not in ops.OPERATIONS:
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            raise UntranslatableError("draws random numbers", EVAL)
        first = name_of(node.meta.get("original_aten", node.target))
        within = f" (for `{first}`)" if first != name else ""
        raise UntranslatableError(
            f"uses the operation `{name}`{within}, which has no JAX counterpart here"
        )
    results = tensors_of(node)
    if not is_x64_enabled():
        _check_width(results[0])
    shape = tuple(map(hint_of, results[0].shape))
    dtypes = tuple(map(dtype_name, results))
    try:
        _try_out(name, *arguments_of(node, _example), dtypes, shape)
    except OverflowError:
        raise UntranslatableError(f"needs 64-bit integers for `{name}`", _X64) from None
    except NotImplementedError as error:
        raise UntranslatableError(f"uses `{name}`, and {error}") from None


def _check_width(result: Tensor) -> None:
    if result.dtype in (torch.float64, torch.complex128) and result.ndim:
        raise UntranslatableError("computes in float64, which JAX would round", _X64)


def _example(node: Node) -> Any:
    if isinstance(x := node.meta["val"], Tensor):
        shape = tuple(map(hint_of, x.shape))
        return jax.ShapeDtypeStruct(shape, dtype_named(dtype_name(x)))
    return hint_of(x)


@functools.lru_cache(maxsize=1024)
def _try_out(
    name: str, args: Any, kwargs: Any, dtypes: tuple[str, ...], shape: tuple[int, ...]
) -> None:
    """Finds at translation what a rule would refuse in a call."""
    leaves, tree = jax.tree.flatten(_as_lists((args, kwargs)))
    is_array = [isinstance(x, jax.ShapeDtypeStruct) for x in leaves]

    def run(*arrays: jax.Array) -> jax.Array:
        left = iter(arrays)
        given = [next(left) if a else x for x, a in zip(leaves, is_array, strict=True)]
        args, kwargs = jax.tree.unflatten(tree, given)
        return ops.apply(name, args, dict(kwargs), dtypes)[0]

    arrays = (x for x, a in zip(leaves, is_array, strict=True) if a)
    if (found := jax.eval_shape(run, *arrays).shape) != shape:
        raise NotImplementedError(f"JAX would give the shape {found} for {shape}")


def _as_lists(value: Any) -> Any:
    return [_as_lists(x) for x in value] if type(value) is tuple else value

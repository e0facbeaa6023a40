"""Registers and applies the rules.

A rule takes an operation's arguments as torch's graph has them. Type promotion is never
JAX's: the export knows each result's dtype, and the rules compute in that.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

Array = jax.Array
Operand = jax.Array | bool | int | float | complex
Dims = Sequence[int] | int | None


class Operation(NamedTuple):
    rule: Callable[..., Any]
    takes_dtype: bool


OPERATIONS: dict[str, Operation] = {}
"""By ATen's name and overload, such as "add.Tensor". "default" is left out."""


def rule(names: str, takes_dtype: bool = False) -> Callable[[F], F]:
    """With `takes_dtype`, the rule gets its first result's dtype as a keyword."""

    def register(function: F) -> F:
        operation = Operation(function, takes_dtype)
        OPERATIONS.update(dict.fromkeys(names.split(), operation))
        return function

    return register


def promoting(names: str) -> Callable[[F], F]:
    """For a rule whose positional arguments are all converted to the result's dtype."""

    def register(function: F) -> F:
        @rule(names, takes_dtype=True)
        def converted(*args: Operand | None, dtype: np.dtype, **kwargs: Any) -> Any:
            operands = (x if x is None else cast(x, widened(dtype)) for x in args)
            return function(*operands, **kwargs)

        return function

    return register


def along_one(names: str, takes_dtype: bool = False) -> Callable[[F], F]:
    """For a rule of a tensor and one dimension, which a 0-d tensor also has."""

    def register(function: F) -> F:
        @rule(names, takes_dtype)
        def with_one_axis(x: Array, *args: Any, **kwargs: Any) -> Any:
            results = function(jnp.atleast_1d(x), *args, **kwargs)
            return results if x.ndim else jax.tree.map(lambda y: y.reshape(()), results)

        return function

    return register


@functools.cache
def _dtype(name: str) -> np.dtype:
    return jnp.dtype(getattr(jnp, name))


def dtype_named(name: str) -> np.dtype:
    """JAX's counterpart of a torch dtype, which has 32 bits unless 64 are turned on."""
    return jax.dtypes.canonicalize_dtype(_dtype(name))


def is_float(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, np.floating))


def widened(dtype: np.dtype) -> np.dtype:
    """torch computes on 16-bit floats in float32, and rounds only the result."""
    return np.dtype("float32") if dtype.itemsize < 4 and is_float(dtype) else dtype


def wide(x: Array) -> Array:
    return cast(x, widened(x.dtype))


def cast(x: Any, dtype: np.dtype) -> Array:
    if not isinstance(x, jax.Array):
        if type(x) is int and dtype.kind in "iu" and dtype.itemsize < 4:
            x = np.int64(x).astype(dtype)  # In torch `uint8 + -1` wraps around.
        with np.errstate(over="ignore"):
            return jnp.asarray(np.asarray(x, dtype))
    if x.dtype.kind == "c" and dtype.kind not in "cb":
        x = x.real
    if dtype.kind in "iu" and dtype.itemsize < 4 and is_float(x.dtype):
        x = x.astype(np.int32)  # torch wraps around, where XLA would clip.
    return x if x.dtype == dtype and not x.weak_type else x.astype(dtype)


@jax.custom_jvp
def with_gradient(value: Array, source: Array) -> Array:
    """Returns `value`, with the derivative that `source` has."""
    return value


with_gradient.defjvp(lambda primals, tangents: (with_gradient(*primals), tangents[1]))


def axes_of(x: Array, dim: Dims) -> tuple[int, ...]:
    """To torch, no dimensions mean all, and a 0-d tensor has the dimension 0."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    return tuple(sorted(d % x.ndim for d in dims)) if x.ndim else ()


def results_of(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], dtypes: Sequence[str]
) -> list[Array]:
    """Runs an operation's rule, and converts the results to torch's `dtypes`."""
    operation, wanted = OPERATIONS[name], [dtype_named(x) for x in dtypes]
    if operation.takes_dtype:
        kwargs = {**kwargs, "dtype": wanted[0]}
    found = operation.rule(*args, **kwargs)
    results = found if isinstance(found, (tuple, list)) else [found]
    return [cast(x, dtype) for x, dtype in zip(results, wanted, strict=True)]

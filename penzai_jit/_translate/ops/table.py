"""Registers and applies the rules.

A rule takes an operation's arguments as torch's graph has them. Type promotion is never
JAX's: the export knows each result's dtype, and the rules compute in that.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array
Operand = jax.Array | bool | int | float | complex
Dims = Sequence[int] | int | None
AxisIndex = jax.Array | np.ndarray | int | slice | EllipsisType
Index = tuple[AxisIndex, ...]
"""What goes between the brackets of `x.at[...]`."""

Results = Array | tuple[Array, ...] | list[Array]
Rule = Callable[..., Results]
F = TypeVar("F", bound=Rule)


class Operation(NamedTuple):
    """An entry of the table. `takes_dtype` is as for the decorator `rule`."""

    rule: Rule
    takes_dtype: bool


OPERATIONS: dict[str, Operation] = {}
"""By ATen's name and overload, such as "add.Tensor". "default" is left out."""


def rule(names: str, *, takes_dtype: bool = False) -> Callable[[F], F]:
    """Enters a function in the table, under each of the names that spaces separate.

    With `takes_dtype`, the rule gets its first result's dtype as a keyword.
    """

    def register(function: F) -> F:
        operation = Operation(function, takes_dtype)
        OPERATIONS.update(dict.fromkeys(names.split(), operation))
        return function

    return register


def promoting(names: str) -> Callable[[F], F]:
    """As `rule`, and converts all positional arguments to the result's dtype."""

    def register(function: F) -> F:
        @rule(names, takes_dtype=True)
        def converted(
            *args: Operand | None, dtype: np.dtype, **kwargs: object
        ) -> Results:
            operands = (x if x is None else cast(x, widened(dtype)) for x in args)
            return function(*operands, **kwargs)

        return function

    return register


def along_one(names: str, *, takes_dtype: bool = False) -> Callable[[F], F]:
    """As `rule`, for a tensor and one dimension, which a 0-d tensor also has."""

    def register(function: F) -> F:
        @rule(names, takes_dtype=takes_dtype)
        def with_one_axis(x: Array, *args: object, **kwargs: object) -> Results:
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


def cast(x: Operand | np.ndarray | np.generic | list[int], dtype: np.dtype) -> Array:
    """Converts as torch does."""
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
    name: str,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    dtypes: Sequence[str],
) -> list[Array]:
    """Runs an operation's rule, and converts the results to torch's `dtypes`."""
    operation = OPERATIONS[name]
    jax_dtypes = [dtype_named(dtype) for dtype in dtypes]
    if operation.takes_dtype:
        kwargs = {**kwargs, "dtype": jax_dtypes[0]}
    returned = operation.rule(*args, **kwargs)
    results = returned if isinstance(returned, (tuple, list)) else [returned]
    return [cast(x, dtype) for x, dtype in zip(results, jax_dtypes, strict=True)]

"""JAX functions that several rewrites share."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base.aliases import Arrays, Ints, Jaxpr
from ..._graph.graph import Graph
from ..._interop.libraries.base import is_narrow_float
from ..table import Op

T = TypeVar("T")


def category(dtype: np.dtype) -> str:
    """NumPy's letter for a dtype's kind, which is "f" for every float."""
    return "f" if is_narrow_float(dtype) else getattr(dtype, "kind", "key")


def bits_of(dtype: np.dtype) -> int:
    return 8 * dtype.itemsize


def as_signed(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def as_unsigned(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))


def ordered(x: Array) -> Array:
    """Signed integers in the order of `x`. For floats that is IEEE's total order."""
    if category(x.dtype) in "bi":
        return x.astype(np.int8) if x.dtype == np.bool_ else x
    signed = as_signed(x)
    info = np.iinfo(signed.dtype)
    if category(x.dtype) == "u":
        return signed ^ info.min
    return jnp.where(signed < 0, signed ^ info.max, signed)


def in_signed_order(op: Op, *operands: Array) -> Array:
    """An operation that only compares and picks, for unsigned or boolean operands."""
    signed = [ordered(x) if x.dtype == op.dtype else x for x in operands]
    result = op.bind(*signed)
    if op.dtype == np.bool_:
        return result.astype(op.out.dtype)
    if op.out.dtype != op.dtype:
        return result
    return lax.bitcast_convert_type(result ^ np.iinfo(result.dtype).min, op.dtype)


def extreme(dtype: np.dtype, *, largest: bool) -> np.ndarray:
    if category(dtype) in "iu":
        return np.array(np.iinfo(dtype).max if largest else np.iinfo(dtype).min, dtype)
    if dtype == np.bool_:
        return np.array(largest, dtype)
    return np.array(np.inf if largest else -np.inf, dtype)


def over_axes(function: Callable[..., T], rank: int) -> Callable[..., T]:
    """`function`, mapped over `rank` leading axes."""
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def elementwise(jaxpr: Jaxpr, consts: Arrays, rank: int) -> Callable[..., Arrays]:
    """A jaxpr over scalars as a function over arrays of one shape."""
    return over_axes(lambda *scalars: Graph.of(jaxpr).evaluate(*consts, *scalars), rank)


def inverse(order: Ints) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def others(rank: int, *taken: Ints) -> list[int]:
    """The axes that are in none of `taken`."""
    return [axis for axis in range(rank) if not any(axis in axes for axes in taken)]

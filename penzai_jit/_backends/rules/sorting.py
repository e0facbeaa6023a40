"""Sorting."""

import numpy as np
from jax import Array, lax

from ..._base.aliases import Arrays
from ..._interop.libraries.base import Library, is_narrow_float
from ..table import Op, native, rewrite
from .common import category, ordered


def take_along(lib: Library, x: Array, indices: Array, axis: int) -> Array:
    shape = indices.shape
    return native(lambda x, i: lib.take_along(x, i, axis), shape, x.dtype, x, indices)


def _argsort(lib: Library, x: Array, axis: int) -> Array:
    return native(lambda x: lib.argsort(x, axis), x.shape, np.int64, x)


def _keys(x: Array) -> Arrays:
    if category(x.dtype) == "c":
        return [x.real, x.imag]
    if is_narrow_float(x.dtype):
        return [x.astype(np.float32)]
    return [x if category(x.dtype) == "f" else ordered(x)]


@rewrite("sort")
def _sort(op: Op, *operands: Array) -> Arrays:
    lib = op.lib
    axis = op["dimension"]
    key_operands = operands[: op["num_keys"]]
    *major, minor = (key for x in key_operands for key in _keys(x))
    order = _argsort(lib, minor, axis)
    for key in reversed(major):
        refined = _argsort(lib, take_along(lib, key, order, axis), axis)
        order = take_along(lib, order, refined, axis)
    return [take_along(lib, x, order, axis) for x in operands]


@rewrite("top_k approx_top_k")
def _top_k(op: Op, x: Array) -> Arrays:
    """The exact answer is also a valid approximate one."""
    axis = op.get("axis", op.get("reduction_dimension", -1)) % op.out.ndim
    key = ~ordered(x) if op.get("is_max_k", True) else ordered(x)
    order = _argsort(op.lib, key, axis)
    order = lax.slice_in_dim(order, 0, op.out.shape[axis], axis=axis)
    return [take_along(op.lib, x, order, axis), order.astype(op.outs[1].dtype)]

"""Sorting."""

from typing import Any

import numpy as np
from jax import lax

from ..._interop.libraries.base import Library, is_narrow_float
from ..table import Op, Recipe, Rewrite, native, rule
from .common import kind, ordered


def take_along(lib: Library, x: Any, indices: Any, axis: int) -> Any:
    return native(
        lambda x, i: lib.take_along(x, i, axis), indices.shape, x.dtype, x, indices
    )


def _argsort(lib: Library, x: Any, axis: int) -> Any:
    return native(lambda x: lib.argsort(x, axis), x.shape, np.int64, x)


def _keys(x: Any) -> list[Any]:
    if kind(x.dtype) == "c":
        return [x.real, x.imag]
    if is_narrow_float(x.dtype):
        return [x.astype(np.float32)]
    return [x if kind(x.dtype) == "f" else ordered(x)]


@rule("sort")
def _sort(op: Op) -> Recipe:
    lib, axis = op.lib, op["dimension"]

    def sort(*operands: Any) -> list[Any]:
        *major, minor = (key for x in operands[: op["num_keys"]] for key in _keys(x))
        order = _argsort(lib, minor, axis)
        for key in reversed(major):
            refined = _argsort(lib, take_along(lib, key, order, axis), axis)
            order = take_along(lib, order, refined, axis)
        return [take_along(lib, x, order, axis) for x in operands]

    return Rewrite(sort)


@rule("top_k approx_top_k")
def _top_k(op: Op) -> Recipe:
    """The exact answer is also a valid approximate one."""
    axis = op.get("axis", op.get("reduction_dimension", -1)) % op.out.ndim

    def top_k(x: Any) -> list[Any]:
        key = ~ordered(x) if op.get("is_max_k", True) else ordered(x)
        order = _argsort(op.lib, key, axis)
        order = lax.slice_in_dim(order, 0, op.out.shape[axis], axis=axis)
        return [take_along(op.lib, x, order, axis), order.astype(op.outs[1].dtype)]

    return Rewrite(top_k)

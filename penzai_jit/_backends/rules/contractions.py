"""Matrix products."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base.aliases import Axes, Ints
from ..._interop.libraries.base import Library, UnsupportedError, is_narrow_float
from ..table import Op, native, rewrite
from .common import category, inverse


def working_dtype(op: Op) -> np.dtype:
    """The dtype in which a product's terms are multiplied and summed."""
    out, dtypes = op.out.dtype, {aval.dtype for aval in op.ins[:2]}
    if out == np.bool_:
        return np.dtype(np.float32)
    if is_narrow_float(out) and (op.lib.widens(out) or dtypes != {out}):
        return np.dtype(np.float32)
    return out


def _matmul(lib: Library, a: Array, b: Array) -> Array:
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.shape[-1] == 1:
        return lax.mul(a, b)
    if category(a.dtype) in "iu" and lib.gpu is not None:  # cuBLAS has no integers.
        return (a[..., None] * b[..., None, :, :]).sum(-2, dtype=a.dtype)
    return native(lib.xp.matmul, shape, a.dtype, a, b)


def _grouped(x: Array, *groups: Ints) -> Array:
    """`x` with one axis for each group of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
    return lax.reshape(x, sizes, [axis for group in groups for axis in group])


@rewrite("dot_general")
def _dot_general(op: Op, a: Array, b: Array) -> Array:
    """Axes are grouped in the order that the larger operand has them in memory.

    That operand is most likely a weight, and is then passed to matmul without a copy.
    """
    contracting, batching = op["dimension_numbers"]
    big = int(op.ins[1].size >= op.ins[0].size)
    layout = op.layouts[big]

    def paired(axes: tuple[Axes, Axes]) -> list[list[int]]:
        pairs = sorted(zip(*axes, strict=True), key=lambda p: layout.index(p[big]))
        return [[pair[side] for pair in pairs] for side in (0, 1)]

    summed, batch = paired(contracting), paired(batching)
    free = [
        [axis for axis in op.layouts[side] if axis not in summed[side] + batch[side]]
        for side in (0, 1)
    ]
    if not a.size:
        return jnp.zeros(op.out.shape, op.out.dtype)
    a, b = (lax.convert_element_type(x, working_dtype(op)) for x in (a, b))
    left = _grouped(a, *batch[:1] * bool(batch[0]), free[0], summed[0])
    right = _grouped(b, *batch[1:] * bool(batch[1]), summed[1], free[1])
    # The result's axes, each as its operand and its axis there.
    made = [(0, axis) for axis in batch[0] + free[0]] + [(1, i) for i in free[1]]
    wanted = [(0, axis) for axis in [*batching[0], *sorted(free[0])]]
    wanted += [(1, axis) for axis in sorted(free[1])]
    shape = [(a, b)[side].shape[axis] for side, axis in made]
    product = lax.reshape(_matmul(op.lib, left, right), shape)
    product = lax.transpose(product, inverse([wanted.index(i) for i in made]))
    return lax.convert_element_type(product, op.out.dtype)


@rewrite("ragged_dot_general")
def _ragged_dot(op: Op, a: Array, b: Array, sizes: Array) -> Array:
    """Spreads the ragged axis over all groups, with zeros outside its own."""
    numbers = op["ragged_dot_dimension_numbers"]
    (left, right), batch = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if batch[0] or op.ins[2].ndim != 1 or op.get("group_offset") is not None:
        raise UnsupportedError("with batch axes or an offset")
    ends, shape = jnp.cumsum(sizes), (len(sizes), *a.shape)
    position = lax.broadcasted_iota(ends.dtype, shape, 1 + ragged)
    end, size = (lax.broadcast_in_dim(x, shape, [0]) for x in (ends, sizes))
    spread = jnp.where((position >= end - size) & (position < end), a, 0)
    summed = [1 + axis for axis in left], list(right)
    if ragged not in left:
        summed = [0, *summed[0]], [*numbers.rhs_group_dimensions, *right]
    numbers, dtype = (summed, ((), ())), op.out.dtype
    return lax.dot_general(spread, b, numbers, preferred_element_type=dtype)

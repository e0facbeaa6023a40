"""Matrix products."""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base.aliases import Axes, Ints
from ..._graph import precision
from ..._graph.experts.product import EXPERT_PRODUCT
from ..._graph.experts.tiles import in_fixed_steps
from ..._graph.sparse_product import SPARSE_PRODUCT, dense_product
from ..._interop.libraries.base import (
    ProductKind,
    Stored,
    UnsupportedError,
    is_narrow_float,
)
from ..table import Op, native, rewrite
from .common import category, inverse

_Product = Callable[[Stored, Stored], Stored]

_MAX_EXACT_TERMS = 1 << 21


def working_dtype(op: Op) -> np.dtype:
    """The dtype in which a product's terms are multiplied and summed."""
    out = op.out.dtype
    dtypes = {aval.dtype for aval in op.ins[:2]}
    if out == np.bool_:
        return np.dtype(np.float32)
    if is_narrow_float(out) and (op.lib.widens(out) or dtypes != {out}):
        return np.dtype(np.float32)
    return out


def at_precision(op: Op, product: _Product, kind: ProductKind) -> _Product:
    """Keeps all of float32 if `precision` asks for that and the library would not."""
    lib = op.lib
    dtype = working_dtype(op)
    is_single = dtype in (np.float32, np.complex64)
    if not (is_single and precision.is_full(op["precision"])):
        return product
    narrow = lib.dtype(dtype)
    wide = lib.dtype(np.promote_types(dtype, np.float64))

    def exact(a: Stored, b: Stored) -> Stored:
        if not lib.rounds(kind):  # That is a global setting, which is the user's.
            return product(a, b)
        return lib.cast(product(lib.cast(a, wide), lib.cast(b, wide)), narrow)

    return exact


def _matmul(op: Op, a: Array, b: Array) -> Array:
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.shape[-1] == 1:
        return lax.mul(a, b)
    if category(a.dtype) in "iu" and not op.lib.multiplies_integers:
        return _integer_matmul(a, b)
    return native(at_precision(op, op.lib.xp.matmul, "matmul"), shape, a.dtype, a, b)


def _integer_matmul(a: Array, b: Array) -> Array:
    """Long multiplication with digits of 16 bits, whose sums float64 holds exactly."""

    def digit(x: Array, place: int) -> Array:
        return ((x.astype(np.int64) >> 16 * place) & 0xFFFF).astype(np.float64)

    terms = []
    count = (a.dtype.itemsize + 1) // 2
    for start in range(0, a.shape[-1], _MAX_EXACT_TERMS):
        span = slice(start, start + _MAX_EXACT_TERMS)
        for i in range(count):
            for j in range(count - i):
                product = digit(a[..., span], i) @ digit(b[..., span, :], j)
                terms.append(product.astype(np.int64) << 16 * (i + j))
    return functools.reduce(lax.add, terms).astype(a.dtype)


def _rounded(x: Array, to: precision.FloatType) -> Array:
    is_wider = category(x.dtype) == "f" and jnp.finfo(x.dtype).nmant > to.mantissa_bits
    return lax.reduce_precision(x, *to) if is_wider else x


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
    # Each of these pairs has an item for `a` and one for `b`, which are sides 0 and 1.
    larger_side = int(op.ins[1].size >= op.ins[0].size)
    layout = op.layouts[larger_side]

    def in_memory_order(axes: tuple[Axes, Axes]) -> list[list[int]]:
        pairs = list(zip(*axes, strict=True))
        pairs.sort(key=lambda pair: layout.index(pair[larger_side]))
        return [[pair[side] for pair in pairs] for side in (0, 1)]

    summed = in_memory_order(contracting)
    batch = in_memory_order(batching)
    free = [
        [axis for axis in op.layouts[side] if axis not in summed[side] + batch[side]]
        for side in (0, 1)
    ]
    if not a.size:
        return jnp.zeros(op.out.shape, op.out.dtype)
    if rounded := precision.operand_types(op["precision"]):
        a, b = map(_rounded, (a, b), rounded)
    dtype = working_dtype(op)
    a = lax.convert_element_type(a, dtype)
    b = lax.convert_element_type(b, dtype)
    if batch[0]:
        left = _grouped(a, batch[0], free[0], summed[0])
        right = _grouped(b, batch[1], summed[1], free[1])
    else:
        left = _grouped(a, free[0], summed[0])
        right = _grouped(b, summed[1], free[1])
    # The result's axes, each as its side and its axis there.
    actual = [(0, axis) for axis in batch[0] + free[0]]
    actual += [(1, axis) for axis in free[1]]
    wanted = [(0, axis) for axis in [*batching[0], *sorted(free[0])]]
    wanted += [(1, axis) for axis in sorted(free[1])]
    shape = [(a, b)[side].shape[axis] for side, axis in actual]
    product = lax.reshape(_matmul(op, left, right), shape)
    product = lax.transpose(product, inverse([wanted.index(axis) for axis in actual]))
    return lax.convert_element_type(product, op.out.dtype)


@rewrite(SPARSE_PRODUCT)
def _sparse_product(op: Op, x: Array, matrix: Array) -> Array:
    return dense_product(x, matrix, precision=op["precision"])


@rewrite(EXPERT_PRODUCT)
def _expert_product(op: Op, chosen: Array, *operands: Array) -> Array:
    return in_fixed_steps(chosen, *operands, product=op["product"])


@rewrite("ragged_dot_general")
def _ragged_dot(op: Op, a: Array, b: Array, sizes: Array) -> Array:
    """Spreads the ragged axis over all groups, with zeros outside its own."""
    numbers = op["ragged_dot_dimension_numbers"]
    (left, right), batch = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if batch[0] or op.ins[2].ndim != 1 or op.get("group_offset") is not None:
        raise UnsupportedError("with batch axes or an offset")
    ends = jnp.cumsum(sizes)
    shape = (len(sizes), *a.shape)
    position = lax.broadcasted_iota(ends.dtype, shape, 1 + ragged)
    end = lax.broadcast_in_dim(ends, shape, [0])
    size = lax.broadcast_in_dim(sizes, shape, [0])
    spread = jnp.where((position >= end - size) & (position < end), a, 0)
    left_summed = [1 + axis for axis in left]
    right_summed = list(right)
    if ragged not in left:
        left_summed = [0, *left_summed]
        right_summed = [*numbers.rhs_group_dimensions, *right]
    return lax.dot_general(
        spread,
        b,
        dimension_numbers=((left_summed, right_summed), ((), ())),
        precision=op["precision"],
        preferred_element_type=op.out.dtype,
    )

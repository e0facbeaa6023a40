"""Convolution and pooling."""

import math
from collections.abc import Sequence
from types import EllipsisType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..._base.aliases import Arrays, Axes, Ints
from ..._interop.libraries.base import Library, Stored
from ..table import Implementation, Op, Rewrite, native, rewrite, rule
from .common import category, elementwise, extreme, inverse
from .contractions import at_precision, working_dtype
from .reductions import fold
from .sorting import take_along


def _padded(x: Array, value: ArrayLike, ends: Sequence[Axes], dilation: Ints) -> Array:
    """`x` with its last axes dilated, and padded at their `ends`."""
    pairs = zip(ends, dilation, strict=True)
    config = [(low, high, factor - 1) for (low, high), factor in pairs]
    return lax.pad(x, value, [(0, 0, 0)] * (x.ndim - len(config)) + config)


def _patches(
    lib: Library, x: Array, sizes: Ints, strides: Ints, spacing: Ints
) -> Array:
    """A view of the windows over the last axes of `x`, which get as many more."""
    first = x.ndim - len(sizes)
    spans = [(int(n) - 1) * int(d) + 1 for n, d in zip(sizes, spacing, strict=True)]
    counts = [
        (length - span) // int(stride) + 1
        for length, span, stride in zip(x.shape[first:], spans, strides, strict=True)
    ]
    steps = [slice(None, None, int(step)) for step in (*strides, *spacing)]
    index: tuple[EllipsisType | slice, ...] = (..., *steps)

    def view(x: Stored) -> Stored:
        for axis, span in enumerate(spans, first):
            x = lib.windows(x, axis, span)
        return x[index]

    return native(view, (*x.shape[:first], *counts, *sizes), x.dtype, x)


def _pooled(op: Op, x: Array, value: ArrayLike) -> Array:
    """The windows of a pooling primitive."""
    ones = [1] * x.ndim
    x = _padded(x, value, op["padding"], op.get("base_dilation", ones))
    sizes = op["window_dimensions"]
    strides = op["window_strides"]
    return _patches(op.lib, x, sizes, strides, op.get("window_dilation", ones))


def _window_axes(op: Op) -> tuple[int, ...]:
    return tuple(range(op.out.ndim, 2 * op.out.ndim))


@rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pool(op: Op) -> Implementation:
    name = op.name.removeprefix("reduce_window_")
    zero = np.zeros((), op.dtype)
    value = zero if name == "sum" else extreme(op.dtype, largest=name == "min")
    reduce = getattr(lax, f"reduce_{name}")
    return Rewrite(lambda x: reduce(_pooled(op, x, value), _window_axes(op)))


@rewrite("reduce_window")
def _pool_by_jaxpr(op: Op, *operands: Array) -> Arrays:
    arrays = operands[: len(op.outs)]
    initial = operands[len(op.outs) :]
    windows = [_pooled(op, *pair) for pair in zip(arrays, initial, strict=True)]
    combine = elementwise(op["jaxpr"], op["consts"], 2)
    return fold(combine, windows, initial, _window_axes(op))


def _at_winners(op: Op, x: Array, companion: Array, outside: int) -> Array:
    """What `companion` holds where each window of `x` has its extreme."""
    wants_max = op["select_prim"].name == "ge"
    size = math.prod(op["window_dimensions"])
    worst = extreme(x.dtype, largest=not wants_max)

    def windows(array: Array, padding: ArrayLike) -> Array:
        pooled = _pooled(op, array, np.array(padding, array.dtype))
        return pooled.reshape(*pooled.shape[: x.ndim], size)

    # XLA keeps its choice only if that wins a comparison, so a NaN starts it afresh.
    contest = windows(x, worst)
    places = jnp.arange(size)
    last_nan = jnp.where(contest != contest, places, -1).max(-1, keepdims=True)
    # A tangent starts from the worst with zero, and skips the padding.
    is_tangent = op.name == "select_and_gather_add"
    counts = windows(jnp.ones(x.shape, bool), not is_tangent) & (places > last_nan)
    reduce = jnp.max if wants_max else jnp.min
    best = reduce(jnp.where(counts, contest, worst), -1, keepdims=True)
    first = jnp.where(counts & (contest == best), places, size).min(-1, keepdims=True)
    winners = jnp.where(first < size, first, jnp.maximum(last_nan, 0))
    picked = take_along(op.lib, windows(companion, outside), winners, x.ndim)
    return jnp.where(is_tangent & (best == worst) & (last_nan < 0), 0, picked)[..., 0]


rewrite("select_and_gather_add")(lambda op, tangent, x: _at_winners(op, x, tangent, 0))


@rewrite("select_and_scatter_add")
def _pool_cotangent(op: Op, cotangent: Array, x: Array) -> Array:
    total = jnp.zeros(x.size, cotangent.dtype)
    if cotangent.size:
        places = jnp.arange(x.size).reshape(x.shape)
        winners = _at_winners(op, x, places, x.size)
        total = total.at[winners].add(cotangent, mode="drop")
    return total.reshape(x.shape)


@rewrite("conv_general_dilated")
def _convolution(op: Op, x: Array, kernel: Array) -> Array:
    numbers = op["dimension_numbers"]
    batch_groups = op["batch_group_count"]
    groups = op["feature_group_count"] * batch_groups
    rank = op.out.ndim - 2
    strides = tuple(map(int, op["window_strides"]))
    dilation = tuple(map(int, op["rhs_dilation"]))
    shape = [op.out.shape[axis] for axis in numbers.out_spec]
    dtype = working_dtype(op)
    fast = op.lib.shortcut(f"conv{rank}d")

    def by_patches(x: Array, kernel: Array) -> Array:
        patches = _patches(op.lib, x, kernel.shape[2:], strides, dilation)
        patches = patches.reshape(len(x), groups, -1, *patches.shape[2:])
        kernel = kernel.reshape(groups, -1, *kernel.shape[1:])
        patch_axes = [2, *range(3 + rank, 3 + 2 * rank)]
        kernel_axes = list(range(2, 3 + rank))
        product = lax.dot_general(
            patches,
            kernel,
            dimension_numbers=((patch_axes, kernel_axes), ([1], [0])),
            precision=op["precision"],
        )
        return product.transpose(1, 0, 2 + rank, *range(2, 2 + rank)).reshape(shape)

    def by_library(x: Stored, kernel: Stored) -> Stored:
        assert fast
        return fast(
            x,
            kernel,
            bias=None,
            stride=strides,
            padding=0,
            dilation=dilation,
            groups=groups,
        )

    if not kernel.size:
        return jnp.zeros(op.out.shape, op.out.dtype)
    x = x.astype(dtype).transpose(numbers.lhs_spec)
    kernel = kernel.astype(dtype).transpose(numbers.rhs_spec)
    x = _padded(x, np.zeros((), dtype), op["padding"], op["lhs_dilation"])
    if batch_groups > 1:  # A group of the batch becomes a group of features.
        x = x.reshape(batch_groups, shape[0], *x.shape[1:]).swapaxes(0, 1)
        x = x.reshape(shape[0], -1, *x.shape[3:])
    if fast and category(dtype) == "f":
        product = at_precision(op, by_library, "conv")
        result = native(product, shape, dtype, x, kernel)
    else:
        result = by_patches(x, kernel)
    return result.transpose(inverse(numbers.out_spec)).astype(op.out.dtype)

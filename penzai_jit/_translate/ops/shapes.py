"""Operations that make, move or copy entries. A view is a value like any other."""

import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from .table import Array, AxisIndex, Dims, Index, Operand, axes_of, cast, rule

Sizes = Sequence[int]

rule("alias clone _to_copy lift_fresh_copy")(lambda x: x)
rule("view _unsafe_view")(jnp.reshape)
rule("unsqueeze")(jnp.expand_dims)
rule("permute")(jnp.transpose)
rule("tril")(jnp.tril)
rule("triu")(jnp.triu)
rule("repeat")(jnp.tile)
rule("view_as_complex")(lambda x: lax.complex(x[..., 0], x[..., 1]))
rule("view_as_real")(lambda x: jnp.stack([x.real, x.imag], -1))


@rule("full", takes_dtype=True)
def _full(shape: Sizes, value: Operand, *, dtype: np.dtype) -> Array:
    return jnp.broadcast_to(cast(value, dtype), shape)


@rule("full_like fill.Scalar fill.Tensor", takes_dtype=True)
def _full_like(x: Array, value: Operand, *, dtype: np.dtype) -> Array:
    return _full(x.shape, value, dtype=dtype)


@rule("empty.memory_format empty_strided empty_permuted", takes_dtype=True)
def _empty(shape: Sizes, *layout: Sizes, dtype: np.dtype) -> Array:
    return jnp.zeros(shape, dtype)


rule("scalar_tensor", takes_dtype=True)(cast)


@rule("arange.start_step", takes_dtype=True)
def _arange(start: float, end: float, step: float = 1, *, dtype: np.dtype) -> Array:
    count = max(0, math.ceil((end - start) / step))
    is_whole = type(start) is int and type(step) is int
    if is_whole and max(abs(start), abs(end)) < 2**30:
        return cast(start + step * jnp.arange(count), dtype)
    return _constant(start + step * np.arange(count), dtype)


def _constant(values: np.ndarray, dtype: np.dtype) -> Array:
    """NumPy refuses an integer that does not fit only if it comes from a list."""
    return cast(values.tolist() if dtype.kind == "i" else values, dtype)


@rule("linspace", takes_dtype=True)
def _linspace(start: complex, end: complex, count: int, *, dtype: np.dtype) -> Array:
    """torch rounds the step, and takes each half of the points from its own end."""
    is_whole = dtype.kind in "iu"
    ends = np.array([start, end]).astype(np.int64 if is_whole else dtype)
    if count < 2:
        return _constant(ends[:count], dtype)
    step = (ends[1] - ends[0]) / (count - 1)
    if not is_whole:
        step = step.astype(dtype)
    steps = np.arange(count, dtype=np.float64)
    from_start = ends[0] + step * steps
    from_end = ends[1] - step * steps[::-1]
    return _constant(np.where(steps < count // 2, from_start, from_end), dtype)


@rule("copy")
def _copy(x: Array, source: Operand, non_blocking: bool = False) -> Array:
    source = cast(source, x.dtype)
    extra = max(0, source.ndim - x.ndim)
    return jnp.broadcast_to(source.reshape(source.shape[extra:]), x.shape)


@rule("expand")
def _expand(x: Array, shape: Sizes, *, implicit: bool = False) -> Array:
    old = (1,) * (len(shape) - x.ndim) + x.shape
    pairs = zip(old, shape, strict=True)
    return jnp.broadcast_to(x, [a if b == -1 else b for a, b in pairs])


@rule("squeeze.dim squeeze.dims")
def _squeeze(x: Array, dim: Dims) -> Array:
    axes = () if dim == [] else axes_of(x, dim)
    return x.squeeze([axis for axis in axes if x.shape[axis] == 1])


@rule("flip")
def _flip(x: Array, dims: Sizes) -> Array:
    return jnp.flip(x, axes_of(x, dims) if dims else ())


@rule("cat", takes_dtype=True)
def _cat(parts: Sequence[Array], dim: int = 0, *, dtype: np.dtype) -> Array:
    # torch skips empty vectors, whatever `dim` is.
    kept = [x for x in parts if x.shape != (0,)]
    return jnp.concatenate([cast(x, dtype) for x in kept], dim) if kept else parts[0]


@rule("split_with_sizes")
def _split(x: Array, sizes: Sizes, dim: int = 0) -> list[Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, a, b, axis=dim % x.ndim) for a, b in ends]


def along(x: Array, dim: int, index: AxisIndex) -> Index:
    """An index for `x` that applies `index` to one dimension."""
    earlier_axes = [slice(None)] * (dim % x.ndim)
    return (*earlier_axes, index)


@rule("slice.Tensor")
def _slice(
    x: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    start, end, _ = slice(start, end, step).indices(x.shape[dim])
    return lax.slice_in_dim(x, start, max(start, end), step, dim % x.ndim)


@rule("slice_scatter")
def _slice_scatter(
    x: Array,
    new: Array,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Array:
    start, end, _ = slice(start, end, step).indices(x.shape[dim])
    return x.at[along(x, dim, slice(start, end, step))].set(cast(new, x.dtype))


@rule("select.int")
def _select(x: Array, dim: int, index: int) -> Array:
    position = range(x.shape[dim])[index]
    return lax.index_in_dim(x, position, dim % x.ndim, keepdims=False)


@rule("select_scatter")
def _select_scatter(x: Array, new: Array, dim: int, index: int) -> Array:
    return x.at[along(x, dim, range(x.shape[dim])[index])].set(cast(new, x.dtype))


rule("diagonal")(jnp.diagonal)


@rule("diagonal_scatter")
def _diagonal_scatter(
    x: Array, new: Array, offset: int = 0, first: int = 0, second: int = 1
) -> Array:
    steps = np.arange(new.shape[-1])
    index = ..., steps + max(-offset, 0), steps + max(offset, 0)
    moved = jnp.moveaxis(x, (first, second), (-2, -1)).at[index].set(cast(new, x.dtype))
    return jnp.moveaxis(moved, (-2, -1), (first, second))


@rule("unfold")
def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    if not x.ndim:
        return x[None][:size]
    starts = np.arange(0, x.shape[dim] - size + 1, step)
    windows = x[along(x, dim, starts[:, None] + np.arange(size))]
    return jnp.moveaxis(windows, dim % x.ndim + 1, -1)


@rule("constant_pad_nd")
def _pad(x: Array, widths: Sizes, value: Operand = 0) -> Array:
    """The widths are pairs, from the last dimension back. A negative one crops."""
    last = [(a, b, 0) for a, b in zip(widths[::2], widths[1::2], strict=True)]
    config = [(0, 0, 0)] * (x.ndim - len(last)) + last[::-1]
    return lax.pad(x, cast(value, x.dtype), config)

"""Reading and writing at indices that are themselves arrays.

torch raises for an index that is out of range. So do these rules when they can see it.
A compiled program cannot, so there the result is NaN, or the lowest integer.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from .exact import quotient
from .shapes import along
from .table import (
    Array,
    AxisIndex,
    Index,
    Operand,
    cast,
    is_float,
    rule,
    wide,
    with_gradient,
)

Indices = Sequence[Array | None]


def _checked(index: Array, size: int, *, wraps: bool = False) -> Array:
    """Indices from 0 on, with `size` in place of any that is out of range."""
    index = index.astype(int) if index.dtype.itemsize < 4 else index
    is_valid = (index >= (-size if wraps else 0)) & (index < size)
    if not isinstance(is_valid, jax.core.Tracer) and not is_valid.all():
        raise IndexError(
            f"The index {index[~is_valid][0]} is out of range for a dimension of size "
            f"{size}."
        )
    return jnp.where(is_valid, jnp.where(index < 0, index + size, index), size)


def _invalid(dtype: np.dtype) -> float:
    """The value that marks the result of an index that is out of range."""
    if jnp.issubdtype(dtype, np.inexact):
        return np.nan
    return False if dtype.kind == "b" else jnp.iinfo(dtype).min


def _spoilt_if_dropped(result: Array, index: Index) -> Array:
    """JAX drops a write that is out of range, which would go unnoticed."""
    pairs = zip(index, result.shape, strict=False)
    flags = [(i == size).any() for i, size in pairs if isinstance(i, jax.Array)]
    invalid = cast(_invalid(result.dtype), result.dtype)
    return jnp.where(jnp.array(flags).any(), invalid, result)


def _read(x: Array, index: Array | Index) -> Array:
    return x.at[index].get(mode="fill", fill_value=_invalid(x.dtype))


@rule("embedding")
def _embedding(
    table: Array,
    ids: Array,
    padding: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    rows = _read(table, _checked(ids, len(table)))
    if scale_grad_by_freq:
        counts = jnp.zeros(len(table), rows.dtype).at[ids].add(1)[ids][..., None]
        fixed = jax.lax.stop_gradient(rows)
        rows = fixed + (rows - fixed) / counts
    if padding < 0:
        return rows
    return jnp.where((ids == padding)[..., None], jax.lax.stop_gradient(rows), rows)


@rule("embedding_bag embedding_bag.padding_idx")
def _embedding_bag(
    table: Array,
    ids: Array,
    starts: Array,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Array | None = None,
    includes_end: bool = False,
    padding: int | None = None,
) -> tuple[Array, ...]:
    """The results after the first serve torch's backward pass alone."""
    if scale_grad_by_freq:
        raise NotImplementedError("its `scale_grad_by_freq` is not known")
    count = len(starts) - includes_end
    places = jnp.arange(len(ids))
    # What belongs to no bag gets the number `count`, which segments leave out.
    bags = jnp.searchsorted(starts, places, side="right") - 1
    if padding is not None:
        bags = jnp.where(ids == padding % len(table), count, bags)
    rows = wide(_embedding(table, ids))
    if weights is not None:
        rows *= wide(weights)[:, None]
    reduce = ("sum", "mean", "max")[mode]
    if reduce == "max":
        tops = jax.ops.segment_max(jax.lax.stop_gradient(rows), bags, count)
        is_top = (rows == _read(tops, bags)) | jnp.isnan(rows)
        candidates = jnp.where(is_top, places[:, None], len(ids))
        first = jax.ops.segment_min(candidates, bags, count).clip(max=len(ids))
        # An empty bag reads an extra row of zeros.
        pooled = jnp.take_along_axis(jnp.pad(rows, [(0, 1), (0, 0)]), first, 0)
    else:
        pooled = jax.ops.segment_sum(rows, bags, count)
    if reduce == "mean":
        sizes = jax.ops.segment_sum(jnp.ones_like(bags), bags, count)
        pooled = quotient(pooled, sizes.clip(1)[:, None])
    return pooled, ids[:0], ids[:0], ids[:0]


@rule("index_select")
def _index_select(x: Array, dim: int, index: Array) -> Array:
    if not x.ndim:
        return x
    return _read(x, along(x, dim, _checked(index.ravel(), x.shape[dim])))


def _is_mask(index: Array | None) -> bool:
    return index is not None and index.dtype in (np.bool_, np.uint8)


def _advanced(x: Array, indices: Indices) -> Index:
    """JAX's index for torch's, in which None takes a whole dimension."""
    if any(map(_is_mask, indices)):
        raise NotImplementedError("the values of a mask would decide a shape")
    return tuple(
        slice(None) if index is None else _checked(index, size, wraps=True)
        for index, size in zip(indices, x.shape, strict=False)
    )


@rule("index.Tensor")
def _index(x: Array, indices: Indices) -> Array:
    return _read(x, _advanced(x, indices))


@rule("index_put")
def _index_put(x: Array, indices: Indices, new: Array, adds: bool = False) -> Array:
    new = cast(new, x.dtype)
    indexed_axes = [(axis, i) for axis, i in enumerate(indices) if i is not None]
    if len(indexed_axes) == 1 and _is_mask(indexed_axes[0][1]):
        axis, mask = indexed_axes[0]
        later_axes = x.ndim - axis - mask.ndim
        leading_axes = max(0, new.ndim - later_axes)
        if np.prod(new.shape[:leading_axes]) == 1:  # Each entry gets the same.
            new = new.reshape(new.shape[leading_axes:])
            mask = mask.reshape(mask.shape + (1,) * later_axes)
            return jnp.where(mask, x + new if adds else new, x)
    index = _advanced(x, indices)
    if not adds:
        written = x.at[index].set(new)
    elif x.dtype == np.bool_:
        written = x.at[index].max(new)
    else:
        written = x.at[index].add(new)
    return _spoilt_if_dropped(written, index)


def _grid(x: Array, dim: int, index: Array) -> Index:
    """Where each entry of `index` points. It may be shorter than `x` on any side."""
    grid: list[AxisIndex] = list(np.indices(index.shape, sparse=True))
    grid[dim] = _checked(index, x.shape[dim])
    return tuple(grid)


@rule("gather")
def _gather(x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    if not index.size:
        return jnp.zeros(index.shape, x.dtype)
    x = jnp.atleast_1d(x)
    return _read(x, _grid(x, dim, jnp.atleast_1d(index))).reshape(index.shape)


_COMBINE = {
    "sum": "add",
    "mean": "add",
    "prod": "multiply",
    "amax": "max",
    "amin": "min",
}


@rule("scatter.src scatter.value scatter_reduce.two")
def _scatter(
    x: Array,
    dim: int,
    index: Array,
    source: Operand,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Array:
    if not index.size:
        return x
    shape = x.shape
    new = cast(source, x.dtype)
    x, index = jnp.atleast_1d(x, index)
    new = new[tuple(map(slice, index.shape))] if new.ndim else new
    grid = _grid(x, dim, index)
    if reduce is None:
        return _spoilt_if_dropped(x.at[grid].set(new), grid).reshape(shape)
    if x.dtype == np.bool_:
        x = x.astype(int)
        new = new.astype(int)
    old = x
    if not include_self:
        x = x.at[grid].set(_neutral(reduce, x.dtype))
    if reduce == "prod" and is_float(x.dtype):
        total = _scattered_product(x, new, grid)
    else:
        total = getattr(x.at[grid], _COMBINE[reduce])(new)
    if reduce in ("amax", "amin") and is_float(x.dtype) and not include_self:
        # In a tie torch sets aside a share of the gradient for the excluded entry.
        ties = jnp.zeros_like(x).at[grid].add(cast(new == total[grid], x.dtype))
        share = jnp.where((old == total) & (ties > 0), ties / (ties + 1), 1)
        total = with_gradient(total, total * share)
    if reduce == "mean":
        counts = jnp.full_like(x, include_self).at[grid].add(1).clip(1)
        total = total // counts if x.dtype.kind in "iu" else quotient(total, counts)
    return _spoilt_if_dropped(total, grid).reshape(shape)


@jax.custom_jvp
def _scattered_product(x: Array, factors: Array, grid: Index) -> Array:
    """JAX has a derivative for this only where no index is repeated."""
    return x.at[grid].multiply(factors)


@_scattered_product.defjvp
def _scattered_product_jvp(
    primals: tuple[Array, Array, Index], tangents: tuple[Array, Array, object]
) -> tuple[Array, Array]:
    x, factors, grid = primals
    x_tangent, factor_tangents, _ = tangents
    is_zero = factors == 0
    nonzero = jnp.where(is_zero, 1, factors)
    zeros_elsewhere = jnp.zeros(x.shape, int).at[grid].add(is_zero)[grid] - is_zero
    # A factor's slope is the product of all the others that go to its place.
    others = _scattered_product(x, nonzero, grid)[grid] / nonzero
    slopes = jnp.where(zeros_elsewhere > 0, 0, others)
    tangent = x_tangent * _scattered_product(jnp.ones_like(x), factors, grid)
    tangent = tangent.at[grid].add(slopes * factor_tangents)
    return _scattered_product(x, factors, grid), tangent


def _neutral(reduce: str, dtype: np.dtype) -> float:
    """The value that adds nothing to a reduction."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.kind in "iu":
        return jnp.iinfo(dtype).min if reduce == "amax" else jnp.iinfo(dtype).max
    return -np.inf if reduce == "amax" else np.inf


@rule("scatter_add")
def _scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    return _scatter(x, dim, index, source, "sum")


@rule("masked_scatter")
def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    if not source.size:
        return x
    index = jnp.where(mask.ravel(), jnp.cumsum(mask.ravel()) - 1, 0)
    new = _read(source.ravel(), _checked(index, source.size))
    return jnp.where(mask, new.reshape(x.shape), x)


@rule("searchsorted.Tensor")
def _searchsorted(
    edges: Array,
    x: Array,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Array | None = None,
) -> Array:
    edges = edges if sorter is None else jnp.take_along_axis(edges, sorter, -1)
    chosen_side = side or ("right" if right else "left")

    def search(edges: Array, x: Array) -> Array:
        return jnp.searchsorted(edges, x, chosen_side)

    if edges.ndim == 1:
        return search(edges, x)
    return jnp.vectorize(search, signature="(n),(m)->(m)")(edges, x)


@rule("bucketize.Tensor")
def _bucketize(
    x: Array, edges: Array, *, out_int32: bool = False, right: bool = False
) -> Array:
    return _searchsorted(edges, x, right=right)


@rule("histc")
def _histc(
    x: Array, bins: int = 100, low: Array | float = 0, high: Array | float = 0
) -> Array:
    if low == high and x.size:  # Then the range is the data's, widened if it is empty.
        smallest = x.min()
        largest = x.max()
        low = smallest - (smallest == largest)
        high = largest + (smallest == largest)
    places = quotient(wide(x - low) * bins, high - low)
    index = places.astype(int).clip(0, bins - 1)
    return jnp.zeros(bins, int).at[index].add((x >= low) & (x <= high))

"""Moving data by positions that are computed.

No rule reads an index back into Python, so none waits for a GPU or stops an export.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._graph.graph import Graph
from ..._interop.libraries.base import Array, Library, UnsupportedError, is_narrow_float
from ..._tree.flatten import is_key
from ..table import Op, Recipe, Rewrite, View, native, rule
from .common import elementwise, in_signed_order, inverse, kind, others


def _index(start: Any) -> Any:
    if start.dtype == np.uint64:
        start = lax.min(start, np.uint64(2**62))
    return start.astype(np.int64)


def _clamped(start: Any, limit: int) -> Any:
    return lax.clamp(np.int64(0), start, np.int64(limit))


class _Windows:
    """Where a batch of windows lies in an array.

    Args:
        shape: The array's.
        sizes: A window's.
        starts: For some axes, the start of each window, as a vector. Others start at 0.

    Attributes:
        axes: The axes that need indexing, because a window does not span them.
        order: Those, then the rest.
        grid: The number of windows, and their sizes along `axes`.
        indices: For each of `axes` an array that broadcasts to `grid`. Windows that
            would stick out are moved inside.
        fits: For each window, whether it was inside already.
    """

    def __init__(
        self,
        shape: Sequence[int],
        sizes: Sequence[int],
        starts: dict[int, Any],
        count: int,
    ) -> None:
        self.axes = [a for a in range(len(shape)) if sizes[a] != shape[a]]
        self.order = self.axes + others(len(shape), self.axes)
        self.grid = (count, *(sizes[axis] for axis in self.axes))
        self.rest = tuple(shape[axis] for axis in self.order[len(self.axes) :])
        self.fits = jnp.ones(count, bool)
        moved = {}
        for axis, start in starts.items():
            moved[axis] = _clamped(start, shape[axis] - sizes[axis])
            self.fits = lax.bitwise_and(self.fits, lax.eq(moved[axis], start))
        self.indices = []
        for position, axis in enumerate(self.axes, 1):
            index = moved[axis] if axis in moved else jnp.zeros(count, np.int64)
            index = index.reshape(count, *[1] * len(self.axes))
            if sizes[axis] != 1:
                line = [n if i == position else 1 for i, n in enumerate(self.grid)]
                index = index + lax.broadcasted_iota(np.int64, line, position)
            self.indices.append(index)

    def read(self, x: Any) -> Any:
        """The windows, along a new first axis."""
        if not self.axes:
            return jnp.broadcast_to(x, (self.grid[0], *x.shape))
        shape, x = self.grid + self.rest, x.transpose(self.order)
        found = native(lambda x, *index: x[index], shape, x.dtype, x, *self.indices)
        return found.transpose(0, *(1 + i for i in inverse(self.order)))

    def arranged(self, windows: Any) -> Any:
        return windows.transpose(0, *(1 + axis for axis in self.order))


def _starts(indices: Any, axes: Sequence[int], batching: Any) -> dict[int, Any]:
    """The starts that the indices of a gather or scatter give, by operand axis."""
    batch, indices = indices.shape[:-1], _index(indices)
    starts = {
        axis: lax.index_in_dim(indices, i, -1).reshape(-1)
        for i, axis in enumerate(axes)
    }
    for axis, source in zip(*batching, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int64, batch, source).reshape(-1)
    return starts


def _set(lib: Library, x: Any, indices: Sequence[Any], updates: Any) -> Any:
    def assign(x: Array, updates: Array, *index: Array) -> Array:
        result = lib.copy(x)
        result[index] = updates
        return result

    return native(assign, x.shape, x.dtype, x, updates, *indices)


@rule("dynamic_slice")
def _dynamic_slice(op: Op) -> Recipe:
    def take(x: Any, axis: int, index: Any) -> Any:
        shape, lib = (*x.shape[:axis], len(index), *x.shape[axis + 1 :]), op.lib
        return native(lambda x, i: lib.take(x, i, axis), shape, x.dtype, x, index)

    def dynamic_slice(x: Any, *starts: Any) -> Any:
        for axis, size in enumerate(op.out.shape):
            if size != x.shape[axis]:
                start = _clamped(_index(starts[axis]), x.shape[axis] - size)
                x = take(x, axis, lax.add(start, np.arange(size, dtype=np.int64)))
        return x

    return Rewrite(dynamic_slice)


@rule("dynamic_update_slice")
def _dynamic_update_slice(op: Op) -> Recipe:
    def update_slice(x: Any, update: Any, *starts: Any) -> Any:
        if update.shape == x.shape:
            return update
        vectors = {axis: _index(start)[None] for axis, start in enumerate(starts)}
        where = _Windows(x.shape, update.shape, vectors, 1)
        updates = where.arranged(update[None])
        x = _set(op.lib, x.transpose(where.order), where.indices, updates)
        return x.transpose(inverse(where.order))

    return Rewrite(update_slice) if op.ins[1].size else View()


@rule("gather")
def _gather(op: Op) -> Recipe:
    numbers, sizes = op["dimension_numbers"], op["slice_sizes"]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims

    def gather(x: Any, indices: Any) -> Any:
        batch = indices.shape[:-1]
        starts = _starts(indices, numbers.start_index_map, batching)
        where = _Windows(x.shape, sizes, starts, math.prod(batch))
        found = where.read(x)
        if op["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            fill = np.asarray(-1 if is_key(op.dtype) else op["fill_value"])
            fits = where.fits.reshape(-1, *[1] * x.ndim)
            found = jnp.where(fits, found, fill.astype(x.dtype))
        kept = others(x.ndim, numbers.collapsed_slice_dims, batching[0])
        found = found.reshape(*batch, *(sizes[axis] for axis in kept))
        offsets = numbers.offset_dims
        return found.transpose(inverse([*others(found.ndim, offsets), *offsets]))

    return Rewrite(gather)


def _scattered(op: Op, how: str, x: Any, indices: Any, updates: Any) -> Any:
    """Works on `x` as a matrix, with a row for each place that a window can start."""
    lib, numbers = op.lib, op["dimension_numbers"]
    batching = numbers.operand_batching_dims, numbers.scatter_indices_batching_dims
    window = numbers.update_window_dims
    spanned = others(x.ndim, numbers.inserted_window_dims, batching[0])
    lengths = dict(zip(spanned, (updates.shape[a] for a in window), strict=True))
    sizes = [lengths.get(axis, 1) for axis in range(x.ndim)]
    count = math.prod(indices.shape[:-1])
    starts = _starts(indices, numbers.scatter_dims_to_operand_dims, batching)
    where = _Windows(x.shape, sizes, starts, count)

    rows = jnp.zeros(where.grid, np.int64)
    for axis, index in zip(where.axes, where.indices, strict=True):
        rows = rows * x.shape[axis] + index
    x, width = x.transpose(where.order), math.prod(where.rest)
    matrix = x.reshape(-1, width)
    height = len(matrix)
    if op["mode"] != lax.GatherScatterMode.CLIP:  # A spare row takes what is dropped.
        rows = jnp.where(where.fits.reshape(-1, *[1] * len(where.axes)), rows, height)
        matrix = lax.concatenate([matrix, matrix[:1]], 0)
    updates = updates.transpose(*others(updates.ndim, window), *window)
    updates = where.arranged(updates.reshape(count, *sizes)).reshape(-1, width)

    def combine(matrix: Array, rows: Array, updates: Array) -> Array:
        return lib.combine_rows(matrix, rows, updates, how)

    rows = rows.reshape(-1)
    if how == "set":
        matrix = _set(lib, matrix, [rows], updates)
    else:
        matrix = native(combine, matrix.shape, x.dtype, matrix, rows, updates)
    return matrix[:height].reshape(x.shape).transpose(inverse(where.order))


@rule("scatter")
def _scatter(op: Op) -> Recipe:
    def apply(x: Any, indices: Any, updates: Any) -> Any:
        """`x.at[...].apply(f)`, which applies `f` once for each time a place is hit."""
        ones = jnp.ones(updates.shape, np.int64)
        hits = _scattered(op, "add", jnp.zeros(x.shape, np.int64), indices, ones)
        function = elementwise(jaxpr, op["update_consts"], x.ndim)
        return lax.fori_loop(
            0, hits.max(), lambda i, x: jnp.where(i < hits, function(x, x)[0], x), x
        )

    jaxpr = op["update_jaxpr"]
    if not op.ins[2].size:
        return View()
    if jaxpr is None or jaxpr.outvars[0] is jaxpr.invars[1]:
        return Rewrite(lambda *operands: _scattered(op, "set", *operands))
    if jaxpr.invars[1] in Graph.computing(jaxpr.eqns, jaxpr.outvars).invars:
        raise UnsupportedError("with an update function of its own")
    return Rewrite(apply)


@rule("scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter_combining(op: Op) -> Recipe:
    how = op.name.removeprefix("scatter-")
    compares = how in ("min", "max")

    def scatter(x: Any, indices: Any, updates: Any) -> Any:
        if compares and (op.dtype == np.bool_ or op.lib.lacks(op.dtype)):
            return in_signed_order(op, x, _index(indices), updates)
        if is_narrow_float(op.dtype):
            x, updates = x.astype(np.float32), updates.astype(np.float32)
        if how == "sub":
            return _scattered(op, "add", x, indices, -updates).astype(op.dtype)
        return _scattered(op, how, x, indices, updates).astype(op.dtype)

    if compares and kind(op.dtype) == "c":
        raise UnsupportedError(f"on {op.dtype}")
    return Rewrite(scatter) if op.ins[2].size else View()

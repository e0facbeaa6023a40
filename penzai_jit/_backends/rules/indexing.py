"""Moving data by positions that are computed.

No rule reads an index back into Python, so none waits for a GPU or stops an export.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base.aliases import Arrays, Axes, Ints
from ..._graph.graph import Graph
from ..._interop.libraries.base import Library, Stored, UnsupportedError
from ..._tree.flatten import is_key
from ..table import Implementation, Op, Rewrite, View, native, rewrite, rule
from .common import category, elementwise, in_signed_order, inverse, others

_Starts = dict[int, Array]


def _index(start: Array) -> Array:
    if start.dtype == np.uint64:
        start = lax.min(start, np.uint64(2**62))
    return start.astype(np.int64)


def _clamped(start: Array, limit: int) -> Array:
    return lax.clamp(np.int64(0), start, np.int64(limit))


class _Windows:
    """Where a batch of windows lies in an array of some `shape`.

    `starts` has, for some axes, a vector with each window's start. Others start at 0.

    Attributes:
        axes: The axes that need indexing, because a window does not span them.
        order: Those axes, then the rest.
        grid: The number of windows, and their sizes along `axes`.
        rest: The sizes of the other axes.
        indices: For each of `axes` an array that broadcasts to `grid`. Windows that
            would stick out are moved inside.
        fits: For each window, whether it was inside already.
    """

    def __init__(self, shape: Ints, sizes: Ints, starts: _Starts, count: int) -> None:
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

    def read(self, x: Array) -> Array:
        """The windows, along a new first axis."""
        if not self.axes:
            return jnp.broadcast_to(x, (self.grid[0], *x.shape))
        x = x.transpose(self.order)
        shape = self.grid + self.rest
        windows = native(lambda x, *index: x[index], shape, x.dtype, x, *self.indices)
        return windows.transpose(0, *(1 + i for i in inverse(self.order)))

    def arranged(self, windows: Array) -> Array:
        """Windows along a first axis, with their other axes in `order`."""
        return windows.transpose(0, *(1 + axis for axis in self.order))


def _starts(indices: Array, axes: Ints, batching: tuple[Axes, Axes]) -> _Starts:
    """The starts that the indices of a gather or scatter give, by operand axis."""
    batch = indices.shape[:-1]
    indices = _index(indices)
    starts = {
        axis: lax.index_in_dim(indices, i, -1).ravel() for i, axis in enumerate(axes)
    }
    for axis, source in zip(*batching, strict=True):
        starts[axis] = lax.broadcasted_iota(np.int64, batch, source).reshape(-1)
    return starts


def _set(lib: Library, x: Array, indices: Arrays, updates: Array) -> Array:
    def assign(x: Stored, updates: Stored, *index: Stored) -> Stored:
        result = lib.copy(x)
        result[index] = updates
        return result

    return native(assign, x.shape, x.dtype, x, updates, *indices)


@rewrite("dynamic_slice")
def _dynamic_slice(op: Op, x: Array, *starts: Array) -> Array:
    def take(x: Array, axis: int, index: Array) -> Array:
        shape = (*x.shape[:axis], len(index), *x.shape[axis + 1 :])
        lib = op.lib
        return native(lambda x, i: lib.take(x, i, axis), shape, x.dtype, x, index)

    for axis, size in enumerate(op.out.shape):
        if size != x.shape[axis]:
            start = _clamped(_index(starts[axis]), x.shape[axis] - size)
            x = take(x, axis, lax.add(start, np.arange(size, dtype=np.int64)))
    return x


@rule("dynamic_update_slice")
def _dynamic_update_slice(op: Op) -> Implementation:
    def update_slice(x: Array, update: Array, *starts: Array) -> Array:
        if update.shape == x.shape:
            return update
        vectors = {axis: _index(start)[None] for axis, start in enumerate(starts)}
        where = _Windows(x.shape, update.shape, vectors, 1)
        updates = where.arranged(update[None])
        x = _set(op.lib, x.transpose(where.order), where.indices, updates)
        return x.transpose(inverse(where.order))

    return Rewrite(update_slice) if op.ins[1].size else View()


@rewrite("gather")
def _gather(op: Op, x: Array, indices: Array) -> Array:
    numbers = op["dimension_numbers"]
    sizes = op["slice_sizes"]
    batching = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    batch = indices.shape[:-1]
    starts = _starts(indices, numbers.start_index_map, batching)
    where = _Windows(x.shape, sizes, starts, math.prod(batch))
    gathered = where.read(x)
    if op["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        fill = np.asarray(-1 if is_key(op.dtype) else op["fill_value"])
        fits = where.fits.reshape(-1, *[1] * x.ndim)
        gathered = jnp.where(fits, gathered, fill.astype(x.dtype))
    kept = others(x.ndim, numbers.collapsed_slice_dims, batching[0])
    gathered = gathered.reshape(*batch, *(sizes[axis] for axis in kept))
    offsets = numbers.offset_dims
    return gathered.transpose(inverse([*others(gathered.ndim, offsets), *offsets]))


def _scattered(
    op: Op, operation: str, x: Array, indices: Array, updates: Array
) -> Array:
    """Works on `x` as a matrix, with a row for each place that a window can start."""
    lib = op.lib
    numbers = op["dimension_numbers"]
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
    x = x.transpose(where.order)
    width = math.prod(where.rest)
    matrix = x.reshape(-1, width)
    height = len(matrix)
    if op["mode"] != lax.GatherScatterMode.CLIP:  # A spare row takes what is dropped.
        rows = jnp.where(where.fits.reshape(-1, *[1] * len(where.axes)), rows, height)
        matrix = lax.concatenate([matrix, matrix[:1]], 0)
    updates = updates.transpose(*others(updates.ndim, window), *window)
    updates = where.arranged(updates.reshape(count, *sizes)).reshape(-1, width)

    def combine(matrix: Stored, rows: Stored, updates: Stored) -> Stored:
        return lib.combine_rows(matrix, rows, updates, operation)

    rows = rows.reshape(-1)
    if operation == "set":
        matrix = _set(lib, matrix, [rows], updates)
    else:
        matrix = native(combine, matrix.shape, x.dtype, matrix, rows, updates)
    return matrix[:height].reshape(x.shape).transpose(inverse(where.order))


@rule("scatter")
def _scatter(op: Op) -> Implementation:
    def apply(x: Array, indices: Array, updates: Array) -> Array:
        """`x.at[...].apply(f)`, which applies `f` once for each time a place is hit."""
        ones = jnp.ones(updates.shape, np.int64)
        hits = _scattered(op, "add", jnp.zeros(x.shape, np.int64), indices, ones)
        function = elementwise(jaxpr, op["update_consts"], x.ndim)

        def apply_once(i: Array, x: Array) -> Array:
            return jnp.where(i < hits, function(x, x)[0], x)

        return lax.fori_loop(0, hits.max(), apply_once, x)

    jaxpr = op["update_jaxpr"]
    if not op.ins[2].size:
        return View()
    if jaxpr is None or jaxpr.outvars[0] is jaxpr.invars[1]:
        return Rewrite(lambda *operands: _scattered(op, "set", *operands))
    if jaxpr.invars[1] in Graph.computing(jaxpr.eqns, jaxpr.outvars).invars:
        raise UnsupportedError("with an update function of its own")
    return Rewrite(apply)


@rule("scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter_combining(op: Op) -> Implementation:
    operation = op.name.removeprefix("scatter-")
    compares = operation in ("min", "max")

    def scatter(x: Array, indices: Array, updates: Array) -> Array:
        if compares and (op.dtype == np.bool_ or op.lib.lacks(op.dtype)):
            return in_signed_order(op, x, _index(indices), updates)
        if category(op.dtype) == "f" and op.dtype.itemsize < 4:
            x = x.astype(np.float32)
            updates = updates.astype(np.float32)
        if operation == "sub":
            return _scattered(op, "add", x, indices, -updates).astype(op.dtype)
        return _scattered(op, operation, x, indices, updates).astype(op.dtype)

    if compares and category(op.dtype) == "c":
        raise UnsupportedError(f"on {op.dtype}")
    return Rewrite(scatter) if op.ins[2].size else View()

"""Runs one equation on padded arrays, so that its real entries are as without padding.

Every rule keeps one invariant: padding repeats the last real entry. So padding is
finite whenever the real entries are, and its zero cotangent meets no infinite slope
that would turn a gradient into NaN.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._base.aliases import Arrays, Axes, Eqn
from ..._graph.cotangents import without_cotangent
from ..._graph.delta_rule.primitive import DELTA_RULE
from ..._graph.dimensions.labels import CUMULATIVE, REDUCTIONS, SCATTERS
from ..._graph.experts.product import EXPERT_PRODUCT
from ..._graph.graph import shape_of

_PROMISED = lax.GatherScatterMode.PROMISE_IN_BOUNDS


class PaddedEqn(NamedTuple):
    """An equation, with the padded dimensions of each operand and result."""

    eqn: Eqn
    operand_axes: list[Axes]
    result_axes: list[Axes]
    result_shapes: list[Axes]  # With the padding.
    padding: jax.Array  # How many of each such dimension's last entries are padding.

    def bind(self, *operands: jax.Array, **params: object) -> Arrays:
        results = self.eqn.primitive.bind(*operands, **self.eqn.params | params)
        return results if self.eqn.primitive.multiple_results else [results]

    def masked(
        self, x: jax.Array, axes: Sequence[int], *, fill: object, operand: int = 0
    ) -> jax.Array:
        """`x` with `fill` for its padding, along those `axes` that have any.

        `operand` says which of the equation's operands `x` is.
        """
        for axis in sorted(set(axes).intersection(self.operand_axes[operand])):
            index = lax.broadcasted_iota(np.int32, x.shape, axis)
            is_real = index < x.shape[axis] - self.padding
            x = lax.select(is_real, x, lax.full_like(x, np.asarray(fill, x.dtype)))
        return x

    def indices(self, axis: int, *, result: int = 0) -> jax.Array:
        """The index of each entry of a result. Padding has the last real entry's."""
        size = self.result_shapes[result][axis]
        index = lax.iota(np.int32, size)
        if axis not in self.result_axes[result]:
            return index
        return lax.min(index, size - 1 - self.padding)

    def refilled(self, result: jax.Array, axes: Sequence[int]) -> jax.Array:
        """Restores the invariant along those `axes` of a result that are padded."""
        for axis in sorted(set(axes).intersection(self.result_axes[0])):
            result = take(result, self.indices(axis), axis)
        return result

    def last_start(self, x: jax.Array, axis: int, size: int) -> jax.Array:
        """Where the last window of real entries starts, in a padded dimension."""
        return x.shape[axis] - size - self.padding


def take(x: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    return jnp.take(x, indices, axis, mode="clip")


def _neutral(name: str, dtype: np.dtype) -> object:
    """The value that a reduction ignores."""
    if name.endswith(("max", "min", "logsumexp")):
        lowest, highest = _range_of(dtype)
        return highest if name.endswith("min") else lowest
    if name.endswith("and"):
        return ~np.zeros((), dtype)
    return 1 if name.endswith("prod") else 0


def _range_of(dtype: np.dtype) -> tuple[object, object]:
    """The lowest and the highest value of a dtype."""
    if dtype == np.bool_:
        return False, True
    if jnp.issubdtype(dtype, np.integer):
        return jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    has_infinity = np.isinf(np.asarray(np.inf).astype(dtype))
    if not has_infinity:  # As with most 8-bit floats.
        return jnp.finfo(dtype).min, jnp.finfo(dtype).max
    return -np.inf, np.inf


def _reduce(op: PaddedEqn, operands: Arrays) -> Arrays:
    fill = _neutral(op.eqn.primitive.name, operands[0].dtype)
    return op.bind(op.masked(operands[0], op.eqn.params["axes"], fill=fill))


def _extreme(op: PaddedEqn, operands: Arrays) -> Arrays:
    """A maximum or a minimum, whose derivative is the mean over the entries that tie.

    If the real entries are all as infinite as the fill, the padding ties too, and
    dilutes that mean. A factor makes up for it, and leaves the value infinite.
    """
    (x,) = operands
    (result,) = _reduce(op, operands)
    fill = np.asarray(_neutral(op.eqn.primitive.name, x.dtype), x.dtype)
    sizes = [x.shape[i] for i in op.eqn.params["axes"] if i in op.operand_axes[0]]
    if not (sizes and jnp.issubdtype(x.dtype, np.floating) and np.isinf(fill)):
        return [result]
    dilution = math.prod(size / (size - op.padding) for size in sizes)
    correction = lax.full_like(result, dilution)
    factor = lax.select(lax.eq(result, fill), correction, lax.full_like(result, 1))
    return [lax.mul(result, factor)]


def _accumulate(op: PaddedEqn, operands: Arrays) -> Arrays:
    """Always starts at the real entries.

    JAX's derivative combines entries in a tree. Padding ahead of them would change that
    tree, and so how a running maximum shares its derivative among ties.
    """
    axis = op.eqn.params["axis"]
    fill = _neutral(op.eqn.primitive.name, operands[0].dtype)
    if not (op.eqn.params["reverse"] and axis in op.operand_axes[0]):
        return op.bind(op.masked(operands[0], [axis], fill=fill))
    flipped = _flipped(op, operands[0], axis)
    (result,) = op.bind(op.masked(flipped, [axis], fill=fill), reverse=False)
    return [_flipped(op, result, axis)]


def _dot(op: PaddedEqn, operands: Arrays) -> Arrays:
    # Both sides are masked, because zero times an infinite entry is NaN.
    (left_axes, right_axes), _ = op.eqn.params["dimension_numbers"]
    left = op.masked(operands[0], left_axes, fill=0, operand=0)
    right = op.masked(operands[1], right_axes, fill=0, operand=1)
    return op.bind(left, right)


def _expert_product(op: PaddedEqn, operands: Arrays) -> Arrays:
    """A sum over the tokens, in which padding chooses no expert."""
    chosen, *factors = operands
    tokens = range(op.eqn.params["product"].stack_rank, chosen.ndim - 1)
    return op.bind(op.masked(chosen, tokens, fill=-1), *factors)


def _delta_rule(op: PaddedEqn, operands: Arrays) -> Arrays:
    """Tokens that are all zeros change neither the state nor any derivative."""
    axis = operands[0].ndim - 2
    masked = [op.masked(x, [axis], fill=0, operand=i) for i, x in enumerate(operands)]
    return [
        take(y, op.indices(axis, result=i), axis) if axis in op.result_axes[i] else y
        for i, y in enumerate(op.bind(*masked))
    ]


def _iota(op: PaddedEqn, operands: Arrays) -> Arrays:
    axis = op.eqn.params["dimension"]
    shape = op.result_shapes[0]
    index = op.indices(axis).astype(op.eqn.params["dtype"])
    return [lax.broadcast_in_dim(index, shape, [axis])]


def _sliced(
    op: PaddedEqn, x: jax.Array, starts: Axes, steps: Axes, *, result: int = 0
) -> jax.Array:
    """One of an equation's results, which is a slice of its operand `x`."""
    old = shape_of(op.eqn.invars[0])
    new = shape_of(op.eqn.outvars[result])
    padded = {*op.operand_axes[0], *op.result_axes[result]}
    for axis, (start, step) in enumerate(zip(starts, steps, strict=True)):
        if new[axis] == old[axis]:
            continue
        if axis in padded:
            x = take(x, start + op.indices(axis, result=result), axis)
        else:
            end = min(start + new[axis] * step, old[axis])
            x = lax.slice_in_dim(x, start, end, stride=step, axis=axis)
    return x


def _slice(op: PaddedEqn, operands: Arrays) -> Arrays:
    starts = op.eqn.params["start_indices"]
    steps = op.eqn.params["strides"] or (1,) * len(starts)
    return [_sliced(op, operands[0], starts, steps)]


def _split(op: PaddedEqn, operands: Arrays) -> Arrays:
    (x,) = operands
    axis = op.eqn.params["axis"]
    results = []
    start = 0
    for index, size in enumerate(op.eqn.params["sizes"]):
        starts = tuple(start if i == axis else 0 for i in range(x.ndim))
        results.append(_sliced(op, x, starts, steps=(1,) * x.ndim, result=index))
        start += int(size)
    return results


def _flipped(op: PaddedEqn, x: jax.Array, axis: int) -> jax.Array:
    """Reverses the real entries of a dimension, and leaves its padding at the end."""
    is_padded = axis in op.operand_axes[0]
    last = op.last_start(x, axis, size=1) if is_padded else x.shape[axis] - 1
    return take(x, last - op.indices(axis), axis)


def _reverse(op: PaddedEqn, operands: Arrays) -> Arrays:
    (x,) = operands
    for axis in op.eqn.params["dimensions"]:
        x = _flipped(op, x, axis)
    return [x]


def _where_along(axis: int, mask: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(mask, a.shape, [axis]), a, b)


def _concatenate(op: PaddedEqn, operands: Arrays) -> Arrays:
    axis = op.eqn.params["dimension"]
    if not any(axis in axes for axes in (*op.operand_axes, *op.result_axes)):
        return op.bind(*operands)
    index = op.indices(axis)
    result = take(operands[0], index, axis)
    for before, axes, x in zip(operands, op.operand_axes, operands[1:], strict=False):
        index -= before.shape[axis] - (op.padding if axis in axes else 0)
        result = _where_along(axis, index >= 0, take(x, index, axis), result)
    return [result]


def _pad(op: PaddedEqn, operands: Arrays) -> Arrays:
    x, fill = operands
    config = op.eqn.params["padding_config"]
    padded = {*op.operand_axes[0], *op.result_axes[0]}
    fixed = [(0, 0, 0) if i in padded else widths for i, widths in enumerate(config)]
    x = lax.pad(x, fill, fixed)
    for axis in sorted(i for i in padded if any(config[i])):
        index = op.indices(axis) - int(config[axis][0])
        size = x.shape[axis] - (op.padding if axis in op.operand_axes[0] else 0)
        x = take(x, index, axis)
        fills = lax.broadcast(fill, x.shape)
        x = _where_along(axis, (index >= 0) & (index < size), x, fills)
    return [x]


def _window_sizes(op: PaddedEqn, x: jax.Array, sizes: Sequence[int]) -> Axes:
    """A window that spans a dimension spans its padding too."""
    old = shape_of(op.eqn.invars[0])
    spanned = [size == old[i] for i, size in enumerate(sizes)]
    return tuple(x.shape[i] if spanned[i] else size for i, size in enumerate(sizes))


def _clamped(op: PaddedEqn, x: jax.Array, starts: Arrays, sizes: Axes) -> Arrays:
    """XLA moves a window back into the array, which must not include the padding."""
    return [
        lax.min(start.astype(np.int32), op.last_start(x, i, sizes[i]))
        if i in op.operand_axes[0]
        else start.astype(np.int32)
        for i, start in enumerate(starts)
    ]


def _dynamic_slice(op: PaddedEqn, operands: Arrays) -> Arrays:
    x, *starts = operands
    sizes = _window_sizes(op, x, op.eqn.params["slice_sizes"])
    return op.bind(x, *_clamped(op, x, starts, sizes), slice_sizes=sizes)


def _dynamic_update(op: PaddedEqn, operands: Arrays) -> Arrays:
    x, update, *starts = operands
    (result,) = op.bind(x, update, *_clamped(op, x, starts, update.shape))
    partial = [i for i in range(x.ndim) if update.shape[i] < x.shape[i]]
    return [op.refilled(result, partial)]


def _bounded(
    op: PaddedEqn, x: jax.Array, indices: jax.Array, axes: Axes, sizes: Sequence[int]
) -> jax.Array:
    """Indices that treat the end of the real entries as the end of the array."""
    if set(axes).isdisjoint(op.operand_axes[0]):
        return indices
    wide_indices = indices.astype(jnp.promote_types(indices.dtype, np.int32))
    columns = list(jnp.unstack(wide_indices, axis=-1))
    # Where an index breaks its promise, XLA's gather clips and its scatter drops.
    mode = op.eqn.params["mode"]
    is_dropped = mode == lax.GatherScatterMode.FILL_OR_DROP or (
        mode == _PROMISED and op.eqn.primitive.name in SCATTERS
    )
    for column, axis in enumerate(axes):
        if axis in op.operand_axes[0]:
            index = columns[column]
            last = op.last_start(x, axis, sizes[axis])
            beyond = x.shape[axis] if is_dropped else last
            columns[column] = jnp.where(index > last, beyond, index)
    return jnp.stack(columns, axis=-1)


def _gather(op: PaddedEqn, operands: Arrays) -> Arrays:
    x, indices = operands
    sizes = op.eqn.params["slice_sizes"]
    numbers = op.eqn.params["dimension_numbers"]
    indexed = numbers.start_index_map
    wide = _window_sizes(op, x, sizes)
    sizes = tuple(sizes[i] if i in indexed else size for i, size in enumerate(wide))
    bounded = _bounded(op, x, indices, indexed, sizes)
    # Repeated padding breaks both promises, and a gradient's scatter relies on them.
    (result,) = op.bind(
        x, bounded, slice_sizes=sizes, unique_indices=False, indices_are_sorted=False
    )
    is_differentiable = jnp.issubdtype(x.dtype, np.inexact)
    is_promised = op.eqn.params["mode"] == _PROMISED
    if bounded is indices or not (is_promised and is_differentiable):
        return [result]
    points = [i for i in range(result.ndim) if i not in numbers.offset_dims]
    leading = range(len(points))
    windows = jnp.moveaxis(result, points, leading)
    windows = without_cotangent(windows, (bounded != indices).any(-1))
    return [jnp.moveaxis(windows, leading, points)]


def _scatter(op: PaddedEqn, operands: Arrays) -> Arrays:
    x, indices, updates = operands
    numbers = op.eqn.params["dimension_numbers"]
    window_axes, dropped, indexed, batched, index_batched = numbers
    window = (updates.shape[i] for i in window_axes)
    sizes = [1 if i in (*dropped, *batched) else next(window) for i in range(x.ndim)]
    indices = _bounded(op, x, indices, indexed, sizes)
    params = {"indices_are_sorted": False}
    rows = [i for i in range(updates.ndim) if i not in window_axes]
    summed = [axis for i, axis in enumerate(rows) if i not in index_batched]
    if not set(summed).isdisjoint(op.operand_axes[2]):
        # Only a sum gets here. Adding -0.0 changes no number, not even its sign.
        updates = op.masked(updates, summed, fill=-0.0, operand=2)
        params["unique_indices"] = False
    (result,) = op.bind(x, indices, updates, **params)
    partial = [i for i in range(x.ndim) if sizes[i] < x.shape[i] and i not in batched]
    return [op.refilled(result, partial)]


Rule = Callable[[PaddedEqn, Arrays], Arrays]

INDEXING: dict[str, Rule] = {
    **dict.fromkeys(SCATTERS, _scatter),
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "rev": _reverse,
    "slice": _slice,
}
"""These need their rules wherever an array is padded, if only for their parameters."""

RULES: dict[str, Rule] = {
    **INDEXING,
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(CUMULATIVE, _accumulate),
    EXPERT_PRODUCT: _expert_product,
    DELTA_RULE: _delta_rule,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "reduce_max": _extreme,
    "reduce_min": _extreme,
    "split": _split,
}
"""For an equation that does something along a padded dimension.

Any other primitive that has labels runs on padded arrays as it is.
"""

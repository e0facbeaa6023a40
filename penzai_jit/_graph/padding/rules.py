"""Runs one equation on padded arrays, so that its real entries are as without padding.

Every rule keeps one invariant: padding repeats the last real entry. So padding is
finite whenever the real entries are, and its zero cotangent meets no infinite slope
that would turn a gradient into NaN.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._base.aliases import Arrays, Axes, Eqn
from ..graph import shape_of
from .labels import CUMULATIVE, REDUCTIONS, SCATTERS


class PaddedEqn(NamedTuple):
    """An equation, with the padded dimensions of each operand and result."""

    eqn: Eqn
    operand_axes: list[Axes]
    result_axes: list[Axes]
    result_shapes: list[Axes]  # With the padding.
    padding: jax.Array  # How many entries at the end of each such dimension it is.

    def bind(self, *operands: jax.Array, **params: object) -> Arrays:
        found = self.eqn.primitive.bind(*operands, **self.eqn.params | params)
        return found if self.eqn.primitive.multiple_results else [found]

    def masked(
        self, operands: Arrays, which: int, axes: Sequence[int], fill: Any
    ) -> jax.Array:
        """An operand with `fill` for its padding, along those `axes` that have any."""
        x = operands[which]
        for axis in sorted(set(axes).intersection(self.operand_axes[which])):
            index = lax.broadcasted_iota(np.int32, x.shape, axis)
            is_real = index < x.shape[axis] - self.padding
            x = lax.select(is_real, x, lax.full_like(x, np.asarray(fill, x.dtype)))
        return x

    def indices(self, axis: int, which: int = 0) -> jax.Array:
        """The index of each entry of a result. Padding has the last real entry's."""
        size = self.result_shapes[which][axis]
        index = lax.iota(np.int32, size)
        if axis not in self.result_axes[which]:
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
        ends: tuple[object, object] = -np.inf, np.inf
        if dtype == np.bool_:
            ends = False, True
        elif jnp.issubdtype(dtype, np.integer):
            ends = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
        return ends[name.endswith("min")]
    return ~np.zeros((), dtype) if name.endswith("and") else int(name.endswith("prod"))


def _reduce(op: PaddedEqn, operands: Arrays) -> Arrays:
    fill = _neutral(op.eqn.primitive.name, operands[0].dtype)
    return op.bind(op.masked(operands, 0, op.eqn.params["axes"], fill))


def _accumulate(op: PaddedEqn, operands: Arrays) -> Arrays:
    fill = _neutral(op.eqn.primitive.name, operands[0].dtype)
    axes = [op.eqn.params["axis"]]
    (result,) = op.bind(op.masked(operands, 0, axes, fill))
    return [op.refilled(result, axes) if op.eqn.params["reverse"] else result]


def _dot(op: PaddedEqn, operands: Arrays) -> Arrays:
    # Both sides are masked, because zero times an infinite entry is NaN.
    contracted = op.eqn.params["dimension_numbers"][0]
    return op.bind(*(op.masked(operands, i, contracted[i], 0) for i in (0, 1)))


def _iota(op: PaddedEqn, operands: Arrays) -> Arrays:
    axis, shape = op.eqn.params["dimension"], op.result_shapes[0]
    index = op.indices(axis).astype(op.eqn.params["dtype"])
    return [lax.broadcast_in_dim(index, shape, [axis])]


def _sliced(op: PaddedEqn, x: jax.Array, which: int, starts: Axes, steps: Axes) -> Any:
    """The result at `which`, which is a slice of the operand `x`."""
    old, new = shape_of(op.eqn.invars[0]), shape_of(op.eqn.outvars[which])
    padded = {*op.operand_axes[0], *op.result_axes[which]}
    for axis, (start, step) in enumerate(zip(starts, steps, strict=True)):
        if new[axis] != old[axis] and axis in padded:
            x = take(x, start + op.indices(axis, which), axis)
        elif new[axis] != old[axis]:
            end = min(start + new[axis] * step, old[axis])
            x = lax.slice_in_dim(x, start, end, step, axis)
    return x


def _slice(op: PaddedEqn, operands: Arrays) -> Arrays:
    starts, steps = op.eqn.params["start_indices"], op.eqn.params["strides"]
    return [_sliced(op, operands[0], 0, starts, steps or (1,) * len(starts))]


def _split(op: PaddedEqn, operands: Arrays) -> Arrays:
    (x,), axis, results, start = operands, op.eqn.params["axis"], [], 0
    for which, size in enumerate(op.eqn.params["sizes"]):
        starts = tuple(start * (i == axis) for i in range(x.ndim))
        results.append(_sliced(op, x, which, starts, (1,) * x.ndim))
        start += int(size)
    return results


def _reverse(op: PaddedEqn, operands: Arrays) -> Arrays:
    (x,) = operands
    for axis in op.eqn.params["dimensions"]:
        is_padded = axis in op.operand_axes[0]
        last = op.last_start(x, axis, 1) if is_padded else x.shape[axis] - 1
        x = take(x, last - op.indices(axis), axis)
    return [x]


def _where_along(axis: int, mask: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.select(lax.broadcast_in_dim(mask, a.shape, [axis]), a, b)


def _concatenate(op: PaddedEqn, operands: Arrays) -> Arrays:
    axis = op.eqn.params["dimension"]
    if not any(axis in own for own in (*op.operand_axes, *op.result_axes)):
        return op.bind(*operands)
    index = op.indices(axis)
    result = take(operands[0], index, axis)
    for before, own, x in zip(operands, op.operand_axes, operands[1:], strict=False):
        index -= before.shape[axis] - (op.padding if axis in own else 0)
        result = _where_along(axis, index >= 0, take(x, index, axis), result)
    return [result]


def _pad(op: PaddedEqn, operands: Arrays) -> Arrays:
    (x, fill), config = operands, op.eqn.params["padding_config"]
    padded = {*op.operand_axes[0], *op.result_axes[0]}
    fixed = [(0, 0, 0) if i in padded else own for i, own in enumerate(config)]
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
    return [
        op.refilled(result, np.flatnonzero(np.less(update.shape, x.shape)).tolist())
    ]


def _bounded(
    op: PaddedEqn, x: jax.Array, indices: jax.Array, axes: Axes, sizes: Sequence[int]
) -> jax.Array:
    """Indices that treat the end of the real entries as the end of the array."""
    if set(axes).isdisjoint(op.operand_axes[0]):
        return indices
    columns = list(
        jnp.unstack(indices.astype(jnp.promote_types(indices.dtype, np.int32)), axis=-1)
    )
    is_dropped = op.eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    for column, axis in enumerate(axes):
        if axis in op.operand_axes[0]:
            index, last = columns[column], op.last_start(x, axis, sizes[axis])
            beyond = x.shape[axis] if is_dropped else last
            columns[column] = jnp.where(index > last, beyond, index)
    return jnp.stack(columns, axis=-1)


def _gather(op: PaddedEqn, operands: Arrays) -> Arrays:
    (x, indices), sizes = operands, op.eqn.params["slice_sizes"]
    indexed = op.eqn.params["dimension_numbers"].start_index_map
    wide = _window_sizes(op, x, sizes)
    sizes = tuple(sizes[i] if i in indexed else size for i, size in enumerate(wide))
    indices = _bounded(op, x, indices, indexed, sizes)
    # Repeated padding breaks both promises, and a gradient's scatter relies on them.
    promises = {"unique_indices": False, "indices_are_sorted": False}
    return op.bind(x, indices, slice_sizes=sizes, **promises)


def _scatter(op: PaddedEqn, operands: Arrays) -> Arrays:
    x, indices, updates = operands
    window_axes, dropped, indexed, batched, _ = op.eqn.params["dimension_numbers"]
    window = (updates.shape[i] for i in window_axes)
    sizes = [1 if i in (*dropped, *batched) else next(window) for i in range(x.ndim)]
    indices = _bounded(op, x, indices, indexed, sizes)
    (result,) = op.bind(x, indices, updates, indices_are_sorted=False)
    partial = [i for i in range(x.ndim) if sizes[i] < x.shape[i] and i not in batched]
    return [op.refilled(result, partial)]


def _with_shape(name: str, op: PaddedEqn, operands: Arrays) -> Arrays:
    return op.bind(*operands, **{name: op.result_shapes[0]})


RULES: dict[str, Callable[[PaddedEqn, Arrays], Arrays]] = {
    **dict.fromkeys(REDUCTIONS, _reduce),
    **dict.fromkeys(CUMULATIVE, _accumulate),
    **dict.fromkeys(SCATTERS, _scatter),
    "broadcast_in_dim": functools.partial(_with_shape, "shape"),
    "concatenate": _concatenate,
    "dot_general": _dot,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update,
    "gather": _gather,
    "iota": _iota,
    "pad": _pad,
    "reshape": functools.partial(_with_shape, "new_sizes"),
    "rev": _reverse,
    "slice": _slice,
    "split": _split,
}
"""Any other primitive that has labels runs on padded arrays as it is."""

"""The pass that keeps XLA's CPU backend from copying the weights in each matmul.

A weight with the axes `(heads, projection, embedding)` is already a matrix in memory,
but XLA transposes any operand with more than two axes on every run. Reshaping it to two
axes first is free, and avoids that. A model compiled as a whole overlaps the copies
with other work. A region has no such work, and would run about 10% slower.

XLA's kernels also want one order of the operands. A matrix that is stored as
`(inputs, outputs)` must come second, or the product takes several times as long. One
that is stored as `(outputs, inputs)` is repacked on every run if it comes second, which
for a few tokens adds up to as much again.
"""

import math
from typing import NamedTuple

import jax
import numpy as np

from ..._base.aliases import Arrays, Axes, Eqn, Ints
from ..graph import Graph, avals_of
from .bodies import replaced, rewritten

_MOST_ROWS = 64  # With more, the product itself hides the repacking.
_LEAST_WEIGHTS = 1 << 16


class _Matrix(NamedTuple):
    """An operand of a product, seen as a matrix."""

    shape: tuple[int, int]
    contracted_axis: int

    @property
    def free_size(self) -> int:
        return self.shape[1 - self.contracted_axis]


def _as_matrix(shape: Axes, contracted: Ints) -> _Matrix | None:
    """Returns an operand's shape as a matrix, and which of the two axes is contracted.

    For example, `(2, 3, 4)` contracted over `[1, 2]` gives `((2, 12), 1)`. The result
    is None if a reshape is not enough, because the contracted axes are neither the
    leading nor the trailing ones, in order.
    """
    count = len(contracted)
    if list(contracted) == list(range(count)):
        return _Matrix(
            (math.prod(shape[:count]), math.prod(shape[count:])), contracted_axis=0
        )
    free = len(shape) - count
    if list(contracted) == list(range(free, len(shape))):
        return _Matrix(
            (math.prod(shape[:free]), math.prod(shape[free:])), contracted_axis=1
        )
    return None


def _best_side(eqn: Eqn, big: int, weights: _Matrix) -> int | None:
    """Which operand the larger one should be, or None if XLA may choose."""
    (result,) = avals_of(eqn.outvars)
    is_float32 = all(x.dtype == np.float32 for x in [*avals_of(eqn.invars), result])
    has_algorithm = isinstance(eqn.params["precision"], jax.lax.DotAlgorithm)
    if has_algorithm or not is_float32 or math.prod(weights.shape) < _LEAST_WEIGHTS:
        return None
    if not 1 < result.size // weights.free_size <= _MOST_ROWS:
        return None
    if weights.contracted_axis == 1:
        return 0
    return 1 if big == 0 else None


def _rewrite(eqn: Eqn) -> list[Eqn]:
    """Returns the equations that replace `eqn`, which may be just `[eqn]`.

    A `dot_general` is rewritten if it contracts some axis, has no batch axes and no
    mesh, and the larger operand can be reshaped to a matrix.
    """
    if eqn.primitive.name != "dot_general":
        return [eqn]
    contracted, batch = eqn.params["dimension_numbers"]
    avals = avals_of(eqn.invars)
    big = max((0, 1), key=lambda side: avals[side].size)
    # The pairs of contracted axes may come in any order. Sort them as the larger
    # operand stores them, so that it needs no transpose.
    order = sorted(range(len(contracted[big])), key=contracted[big].__getitem__)
    contracted = [[axes[i] for i in order] for axes in contracted]
    weights = _as_matrix(avals[big].shape, contracted[big])
    has_mesh = any(not aval.sharding.mesh.empty for aval in avals)
    if batch[0] or not contracted[0] or weights is None or has_mesh:
        return [eqn]
    best_side = _best_side(eqn, big, weights)
    if best_side is None and all(aval.ndim <= 2 for aval in avals):
        return [eqn]
    is_swapped = best_side not in (None, big)

    def product(*operands: jax.Array) -> Arrays:
        matrices = []
        axes = []
        for operand, aval, summed in zip(operands, avals, contracted, strict=True):
            layout = _as_matrix(aval.shape, summed)
            if layout is None:  # Only the smaller operand can need a transpose.
                free = [axis for axis in range(aval.ndim) if axis not in summed]
                operand = jax.lax.transpose(operand, [*free, *summed])
                layout = _as_matrix(operand.shape, range(len(free), aval.ndim))
                assert layout is not None
            matrices.append(jax.lax.reshape(operand, layout.shape))
            axes.append((layout.contracted_axis,))
        params = dict(eqn.params)
        if is_swapped:
            matrices.reverse()
            axes.reverse()
            if isinstance(params["precision"], tuple):
                params["precision"] = params["precision"][::-1]
        params["dimension_numbers"] = tuple(axes), ((), ())
        result = eqn.primitive.bind(*matrices, **params)
        if best_side is not None:  # XLA would swap the operands to save a transpose.
            result = jax.lax.optimization_barrier(result)
        if is_swapped:
            result = result.T
        return [jax.lax.reshape(result, avals_of(eqn.outvars)[0].shape)]

    return replaced(eqn, product)


def use_plain_matrices(graph: Graph) -> Graph:
    """Reshapes the operands of matrix products to two axes where it helps."""
    return rewritten(graph, _rewrite)

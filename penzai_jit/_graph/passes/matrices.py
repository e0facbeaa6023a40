"""The pass that keeps XLA's CPU backend from copying the weights in each matmul.

A weight with the axes `(heads, projection, embedding)` is already a matrix in memory,
but XLA transposes any operand with more than two axes on every run. Reshaping it to two
axes first is free, and avoids that. A model compiled as a whole overlaps the copies
with other work. A region has no such work, and would run about 10% slower.
"""

import math
from typing import NamedTuple

import jax

from ..._base.aliases import Arrays, Axes, Eqn, Ints
from ..graph import Graph, avals_of
from .bodies import replaced, rewritten


class _Matrix(NamedTuple):
    """An operand of a product, seen as a matrix."""

    shape: tuple[int, int]
    contracted_axis: int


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


def _rewrite(eqn: Eqn) -> list[Eqn]:
    """Returns the equations that replace `eqn`, which may be just `[eqn]`.

    A `dot_general` is rewritten if it contracts some axis, has no batch axes and no
    mesh, an operand has over two axes, and the larger one can be reshaped to a matrix.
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
    if (
        batch[0]
        or not contracted[0]
        or all(aval.ndim <= 2 for aval in avals)
        or _as_matrix(avals[big].shape, contracted[big]) is None
        or any(not aval.sharding.mesh.empty for aval in avals)
    ):
        return [eqn]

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
        params = eqn.params | {"dimension_numbers": (tuple(axes), ((), ()))}
        result = eqn.primitive.bind(*matrices, **params)
        return [jax.lax.reshape(result, avals_of(eqn.outvars)[0].shape)]

    return replaced(eqn, product)


def use_plain_matrices(graph: Graph) -> Graph:
    """Reshapes the operands of matrix products to two axes where it helps."""
    return rewritten(graph, _rewrite)

"""Spares XLA's CPU compiler a copy of the weights in each matrix product.

A weight with the axes `(heads, projection, embedding)` is already a matrix in memory,
but XLA transposes any operand of over two axes on every run. A fused model hides those
copies behind other work. A region has no other work, and would run a tenth slower.
"""

import math

import jax

from ..._base.aliases import Axes, Eqn, Ints
from ..._base.internals import settings_of
from ..graph import Graph, avals_of
from .bodies import spliced


def _as_matrix(shape: Axes, contracted: Ints) -> tuple[tuple[int, int], int] | None:
    """The shape and contracted axis of an operand as a matrix, if no data must move."""
    count = len(contracted)
    if list(contracted) == list(range(count)):
        return (math.prod(shape[:count]), math.prod(shape[count:])), 0
    free = len(shape) - count
    if list(contracted) == list(range(free, len(shape))):
        return (math.prod(shape[:free]), math.prod(shape[free:])), 1
    return None


def _rewrite(eqn: Eqn) -> list[Eqn]:
    if eqn.primitive.name != "dot_general":
        return [eqn]
    contracted, batch = eqn.params["dimension_numbers"]
    avals = avals_of(eqn.invars)
    big = max((0, 1), key=lambda side: avals[side].size)
    order = sorted(range(len(contracted[big])), key=contracted[big].__getitem__)
    contracted = [[axes[i] for i in order] for axes in contracted]
    if (
        batch[0]
        or not contracted[0]
        or avals[big].ndim <= 2
        or _as_matrix(avals[big].shape, contracted[big]) is None
        or any(not aval.sharding.mesh.empty for aval in avals)
    ):
        return [eqn]

    def product(*operands: jax.Array) -> jax.Array:
        matrices, axes = [], []
        for operand, aval, summed in zip(operands, avals, contracted, strict=True):
            form = _as_matrix(aval.shape, summed)
            if form is None:  # The smaller operand, which is cheap to move.
                free = [axis for axis in range(aval.ndim) if axis not in summed]
                operand = jax.lax.transpose(operand, [*free, *summed])
                form = _as_matrix(operand.shape, range(len(free), aval.ndim))
                assert form is not None
            matrices.append(jax.lax.reshape(operand, form[0]))
            axes.append((form[1],))
        params = eqn.params | {"dimension_numbers": (tuple(axes), ((), ()))}
        result = eqn.primitive.bind(*matrices, **params)
        return jax.lax.reshape(result, avals_of(eqn.outvars)[0].shape)

    with settings_of(eqn):
        new = Graph.of(jax.make_jaxpr(product)(*avals))
    return [line.replace(source_info=eqn.source_info) for line in spliced(eqn, new)]


def use_plain_matrices(graph: Graph) -> Graph:
    """The same computation, with the operands of products reshaped to two axes."""
    if jax.default_backend() != "cpu":
        return graph
    return graph.with_eqns([new for eqn in graph.eqns for new in _rewrite(eqn)])

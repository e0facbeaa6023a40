"""The pass that lets stretches of glue that differ in an index share a program."""

import jax

from ..._base.aliases import Eqn
from ..graph import Graph, avals_of
from ..region_calls import split_at_regions
from .bodies import spliced


def share_slices(graph: Graph) -> Graph:
    """Turns the slices between regions into dynamic ones, whose starts are scalars.

    Suppose that a model takes `keys[i]` before block `i`. A slice's start is part of
    its program, so each block would cost a compile. A scalar can become an input.
    """
    glue, _ = split_at_regions(graph)
    between = {
        id(eqn) for eqns in glue[1:-1] for eqn in eqns if eqn.primitive.name == "slice"
    }
    if len(between) < 2:
        return graph
    eqns = []
    for eqn in graph.eqns:
        eqns += _dynamic(eqn) if id(eqn) in between else [eqn]
    return graph.with_eqns(eqns)


def _dynamic(eqn: Eqn) -> list[Eqn]:
    operand, result = avals_of([*eqn.invars, *eqn.outvars])
    if set(eqn.params["strides"] or ()) - {1} or not operand.sharding.mesh.empty:
        return [eqn]

    def sliced(x: jax.Array) -> list[jax.Array]:
        starts = eqn.params["start_indices"]
        part = jax.lax.dynamic_slice(
            x, starts, result.shape, allow_negative_indices=False
        )
        return [part]

    return spliced(eqn, Graph.traced(sliced, [operand]))

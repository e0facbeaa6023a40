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
        id(x) for eqns in glue[1:-1] for x in eqns if x.primitive.name == "slice"
    }
    if len(between) < 2:
        return graph
    rewritten = (_dynamic(x) if id(x) in between else [x] for x in graph.eqns)
    return graph.with_eqns([eqn for eqns in rewritten for eqn in eqns])


def _dynamic(eqn: Eqn) -> list[Eqn]:
    operand, result = avals_of([*eqn.invars, *eqn.outvars])
    if set(eqn.params["strides"] or ()) - {1} or not operand.sharding.mesh.empty:
        return [eqn]

    def sliced(x: jax.Array) -> list[jax.Array]:
        given = x, eqn.params["start_indices"], result.shape
        return [jax.lax.dynamic_slice(*given, allow_negative_indices=False)]

    return spliced(eqn, Graph.traced(sliced, [operand]))

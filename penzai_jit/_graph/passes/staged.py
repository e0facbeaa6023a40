"""The pass that turns an inner wrapper's transformed pieces into regions.

When a body calls another wrapper under `grad` or `vmap`, the outer graph gets a single
`STAGED_CALL` equation that holds all the inner wrapper's pieces. Left like that, they
would be compiled as one piece of glue, and equal blocks would not share an executable.
"""

import functools

import jax

from ..._base.aliases import Arrays, Eqn
from ..._base.caches import per_object
from ..graph import STAGED_CALL, Graph, avals_of
from ..plan import Instruction, Plan
from ..region_calls import as_region_call, path_of, region_scope
from .bodies import rewritten, spliced

# Cached, so that pieces with the same graph call the same `jit` and are traced once.
_region_call = per_object(functools.partial(as_region_call, is_cut=False))


def open_staged_calls(graph: Graph) -> Graph:
    """Replaces each `STAGED_CALL` equation with one region call for each piece."""
    if all(eqn.primitive.name != STAGED_CALL for eqn in graph.eqns):
        return graph
    return rewritten(graph, _as_region_calls)


def _as_region_calls(eqn: Eqn) -> list[Eqn]:
    if eqn.primitive.name != STAGED_CALL:
        return [eqn]
    pieces = eqn.params["call"].pieces
    prefix = path_of(eqn)

    def call(graph: Graph, path: str, *inputs: jax.Array) -> Arrays:
        with region_scope(prefix + path):
            return _region_call(graph).run(inputs)

    code = [
        Instruction(functools.partial(call, piece.graph, piece.path), piece.inputs)
        for piece in pieces.in_order
    ]
    plan = Plan(len(eqn.invars), code, pieces.outputs)
    return spliced(eqn, Graph.traced(lambda *xs: plan.run(xs), avals_of(eqn.invars)))

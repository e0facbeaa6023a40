"""Makes regions of the pieces of an inner wrapper that was differentiated or mapped."""

import functools

import jax

from ..._base.aliases import Arrays, Eqn
from ..._base.caches import per_object
from ..graph import STAGED_CALL, Graph, avals_of
from ..plan import Instruction, Plan
from ..region_calls import as_region_call, path_of, region_scope
from .bodies import spliced

_region_call = per_object(functools.partial(as_region_call, is_cut=False))


def open_staged_calls(graph: Graph) -> Graph:
    if all(eqn.primitive.name != STAGED_CALL for eqn in graph.eqns):
        return graph
    return graph.with_eqns([new for eqn in graph.eqns for new in _opened(eqn)])


def _opened(eqn: Eqn) -> list[Eqn]:
    if eqn.primitive.name != STAGED_CALL:
        return [eqn]
    pieces, prefix = eqn.params["call"].pieces, path_of(eqn)

    def call(graph: Graph, path: str, *inputs: jax.Array) -> Arrays:
        with region_scope(prefix + path):
            return _region_call(graph).run(inputs)

    code = [
        Instruction(functools.partial(call, piece.graph, piece.path), piece.inputs)
        for piece in pieces.in_order
    ]
    plan = Plan(len(eqn.invars), code, pieces.outputs)
    return spliced(eqn, Graph.traced(lambda *xs: plan.run(xs), avals_of(eqn.invars)))

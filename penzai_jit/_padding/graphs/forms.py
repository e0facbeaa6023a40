"""Tells whether two graphs compute the same thing at two lengths.

A graph's *form* is its fingerprint. To compare a trace of 16 tokens with one of 5, we
take the form that the first would have if its 16s along the tokens were 5s.
"""

from collections.abc import Mapping, Sequence

from jax.extend import core as jex_core

from ..._base.aliases import Eqn, Operand
from ..._graph.dimensions.joining import Group, body_of, dimensions_of
from ..._graph.dimensions.labels import SHAPE_PARAMS
from ..._graph.fingerprint import Fingerprint, fingerprint
from ..._graph.graph import Graph, avals_of, shape_of
from ..._graph.inlining import inlined

# These parameters only repeat the shape of an equation's result.
_SIZE_PARAMS = {
    **SHAPE_PARAMS,
    "dynamic_slice": "slice_sizes",
    "gather": "slice_sizes",
    "iota": "shape",
    "slice": "limit_indices",
}


def without_calls(graph: Graph) -> Graph:
    """The graph with its calls opened. It has the same values, but no custom rules."""
    return inlined(graph, _called_graph)


def _called_graph(eqn: Eqn) -> Graph | None:
    return None if eqn.primitive.name == "scan" else body_of(eqn)


def form_of(graph: Graph, sizes: Mapping[Group, int]) -> Fingerprint:
    """The form that a graph without calls has, with new sizes for some dimensions.

    JAX leaves out a broadcast or reshape that changes nothing, which happens more often
    at a length of 1. So no form has those.
    """
    eqns: list[Eqn] = []

    def resized(var: Operand) -> jex_core.Var:
        if not sizes or not shape_of(var):
            return jex_core.Var(var.aval)
        groups = dimensions_of(graph).of(var)
        shape = tuple(map(sizes.get, groups, shape_of(var)))
        return jex_core.Var(avals_of([var])[0].update(shape=shape))

    def add(eqn: Eqn, operands: list[Operand]) -> Sequence[Operand]:
        results = list(map(resized, eqn.outvars))
        if _changes_nothing(eqn, operands, results):
            return operands
        params = dict(eqn.params)
        params.pop(_SIZE_PARAMS.get(eqn.primitive.name, ""), None)
        eqns.append(eqn.replace(invars=operands, outvars=results, params=params))
        return results

    inputs = list(map(resized, graph.invars))
    outputs: list[Operand] = graph.interpret(inputs, lambda literal: literal, add)
    return fingerprint(Graph(inputs, eqns, outputs))


def _changes_nothing(
    eqn: Eqn, operands: Sequence[Operand], results: Sequence[Operand]
) -> bool:
    name = eqn.primitive.name
    is_reshape = name == "reshape" and eqn.params["dimensions"] is None
    keeps_order = is_reshape or name in ("broadcast_in_dim", "copy")
    return keeps_order and avals_of(operands) == avals_of(results)

"""Puts the equations of a graph's calls in the place of those calls."""

from collections.abc import Callable, Sequence

from jax.extend import core as jex_core

from .._base.aliases import Eqn, Operand
from .graph import Graph


def inlined(graph: Graph, body_of: Callable[[Eqn], Graph | None]) -> Graph:
    """A graph without the calls for which `body_of` gives a body, at any depth.

    Each equation gets new variables, because one body may be called in several places.
    """
    eqns: list[Eqn] = []

    def add_graph(inner: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        return inner.interpret(inputs, lambda literal: literal, add_equation)

    def add_equation(eqn: Eqn, operands: list[Operand]) -> Sequence[Operand]:
        body = body_of(eqn)
        if body is not None:
            return add_graph(body, operands)
        results = [jex_core.Var(x.aval) for x in eqn.outvars]
        eqns.append(eqn.replace(invars=operands, outvars=results))
        return results

    outputs = add_graph(graph, graph.invars)
    return Graph(graph.invars, eqns, outputs)

"""Builds a graph from the equations of others, without tracing them again."""

from collections.abc import Callable, Sequence

from jax.extend import core as jex_core

from .._base.aliases import Arrays, Eqn, Operand
from .graph import Graph, avals_of


class EqnList:
    """The equations of a new graph. Each method adds some, and returns their results.

    Each gets new variables, because one graph may be added in several places.

    Args:
        body_of: Gives the body of a call that is to be opened, or else None.
    """

    def __init__(self, body_of: Callable[[Eqn], Graph | None] = lambda _: None) -> None:
        self.eqns: list[Eqn] = []
        self._body_of = body_of

    def add_equation(self, eqn: Eqn, operands: list[Operand]) -> Sequence[Operand]:
        body = self._body_of(eqn)
        if body is not None:
            return self.add_graph(body, operands)
        results = [jex_core.Var(x.aval) for x in eqn.outvars]
        self.eqns.append(eqn.replace(invars=operands, outvars=results))
        return results

    def add_graph(self, graph: Graph, inputs: Sequence[Operand]) -> list[Operand]:
        return graph.interpret(inputs, lambda literal: literal, self.add_equation)

    def add_function(
        self, function: Callable[..., Arrays], inputs: Sequence[Operand]
    ) -> list[Operand]:
        return self.add_graph(Graph.traced(function, avals_of(inputs)), inputs)


def inlined(graph: Graph, body_of: Callable[[Eqn], Graph | None]) -> Graph:
    """A graph without the calls for which `body_of` gives a body, at any depth."""
    new = EqnList(body_of)
    outputs = new.add_graph(graph, graph.invars)
    return Graph(graph.invars, new.eqns, outputs)

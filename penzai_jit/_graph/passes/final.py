"""The pass that makes the derivative of a compiled program an error.

The passes before a compile keep a graph's values only. They drop custom rules, and take
shortcuts that have other derivatives. A graph is differentiated before they run.
"""

from typing import NoReturn

import jax
from jax.extend import core as jex_core

from ..._base.aliases import Operand
from ..graph import Graph, avals_of, is_inexact, variables_in
from ..region_calls import is_passable

_NO_DERIVATIVE = """\
A program that penzai_jit has prepared for XLA cannot be differentiated.
Differentiate the call of the wrapper."""


@jax.custom_jvp
def _program_outputs(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    return arrays


@_program_outputs.defjvp
def _refuse(*_: object) -> NoReturn:
    raise TypeError(_NO_DERIVATIVE)


def forbid_derivatives(graph: Graph) -> Graph:
    """Passes a graph's float outputs through an identity whose derivative raises."""
    variables = list(dict.fromkeys(variables_in(graph.outvars)))
    pairs = zip(variables, avals_of(variables), strict=True)
    floats = [var for var, aval in pairs if is_passable(aval) and is_inexact(aval)]
    if not floats:
        return graph
    (identity,) = Graph.traced(_program_outputs, avals_of(floats)).eqns
    guarded = [jex_core.Var(var.aval) for var in floats]
    renamed: dict[int, Operand] = dict(zip(map(id, floats), guarded, strict=True))
    return Graph(
        graph.invars,
        [*graph.eqns, identity.replace(invars=[*floats], outvars=guarded)],
        [renamed.get(id(x), x) for x in graph.outvars],
    )

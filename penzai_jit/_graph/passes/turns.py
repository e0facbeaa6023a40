"""Makes hooks run in the order of the graph, and once on each step of a loop.

XLA orders operations only by their data. JAX's ordered effects would add that, but they
fail on several devices, and give wrong results in the test of a batched `while_loop`.
"""

import functools

import jax
import jax.numpy as jnp

from ..._base.aliases import Arrays, Eqn
from ..graph import HOST_CALL, Graph, avals_of, consts_of
from ..scalars import open_jaxprs
from .bodies import alone, with_bodies


def order_host_calls(graph: Graph) -> Graph:
    """Each host call that has an effect takes a number from the last, and gives one."""
    if not _may_have_hooks(graph):
        return graph

    def function(*args: jax.Array) -> Arrays:
        # JAX carries a reference through loops and branches, as a value.
        return _evaluate(graph, jax.new_ref(jnp.zeros((), jnp.int32)), *args)

    return Graph.traced(function, avals_of(graph.invars))


def _may_have_hooks(graph: Graph) -> bool:
    return graph.traits.calls_host and graph.traits.has_effects


def _evaluate(graph: Graph, turn: jax.Ref, *args: jax.Array) -> Arrays:
    def apply(eqn: Eqn, operands: Arrays) -> Arrays:
        if eqn.primitive.name == HOST_CALL and eqn.effects:
            *results, turn[...] = eqn.params["call"].bind_in_turn(*operands, turn[...])
            return results
        inner = open_jaxprs(eqn)
        if not any(_may_have_hooks(Graph.of(x)) for x in inner):
            return alone(eqn)(*operands)
        bodies = [
            functools.partial(_evaluate, Graph.of(x), turn, *consts_of(x))
            for x in inner
        ]
        return with_bodies(eqn, bodies, operands)

    return graph.interpret(args, lambda literal: literal.val, apply)

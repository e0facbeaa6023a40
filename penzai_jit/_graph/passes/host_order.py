"""The pass that makes host calls with effects, such as hooks, run in program order.

XLA orders operations only by their data dependencies, so it could swap two hooks, or
move one out of its loop. Under a plain `jax.jit`, JAX's ordered effects prevent that.
They cost two more callbacks for each hook, so our own programs do without them.
"""

import functools

import jax
import jax.numpy as jnp

from ..._base.aliases import Arrays, Eqn
from ..graph import HOST_CALL, Graph, avals_of, consts_of
from ..scalars import open_jaxprs
from .bodies import alone, with_bodies


def order_host_calls(graph: Graph) -> Graph:
    """Passes a dummy value from each host call that has an effect to the next.

    The data dependency keeps XLA from reordering the calls, and makes a call in a loop
    run once on every step.
    """
    if not _may_have_hooks(graph):
        return graph

    def function(*args: jax.Array) -> Arrays:
        # The dummy lives in a `Ref`, which JAX threads through loops and branches for
        # us.
        return _evaluate(graph, jax.new_ref(jnp.zeros((), jnp.int32)), *args)

    return Graph.traced(function, avals_of(graph.invars))


def _may_have_hooks(graph: Graph) -> bool:
    return graph.traits.calls_host and graph.traits.has_effects


def _evaluate(graph: Graph, token: jax.Ref, *args: jax.Array) -> Arrays:
    """Evaluates a graph, with each effectful host call reading and writing `token`."""

    def apply(eqn: Eqn, operands: Arrays) -> Arrays:
        if eqn.primitive.name == HOST_CALL and eqn.effects:
            host_call = eqn.params["call"]
            next_token, *results = host_call.bind_in_turn(token[...], *operands)
            token[...] = next_token
            return results
        inner = open_jaxprs(eqn)
        if not any(_may_have_hooks(Graph.of(x)) for x in inner):
            return alone(eqn)(*operands)
        bodies = [
            functools.partial(_evaluate, Graph.of(x), token, *consts_of(x))
            for x in inner
        ]
        return with_bodies(eqn, bodies, operands)

    return graph.interpret(args, lambda literal: literal.val, apply)

"""Passes that change what a graph takes as inputs."""

import functools

import jax
import jax.numpy as jnp
from jax.extend import core as jex_core

from ..._base.aliases import Arrays, Eqn, Sparse
from ..._base.internals import with_weak_type
from ..fingerprint import fingerprint
from ..graph import Graph, avals_of
from ..scalars import Lifted, open_graphs, pack, scalar_of
from .bodies import alone, with_bodies


def lift_scalars(graph: Graph, lifted: Lifted) -> Graph:
    """Reads scalar constants from further inputs: the vectors of `scalars.pack`."""
    if lifted == "none":
        return graph
    scalars, count = fingerprint(graph).scalars, len(graph.invars)
    vectors = pack(scalars, lifted)

    def function(*args: jax.Array) -> Arrays:
        rows = zip(vectors, args[count:], strict=True)
        items = {vector.dtype: iter(jnp.unstack(row)) for vector, row in rows}
        given = [next(items[x.dtype]) if x.dtype in items else None for x in scalars]
        return _evaluate(graph, given, *args[:count])

    return Graph.traced(function, [*avals_of(graph.invars), *vectors])


def _evaluate(graph: Graph, scalars: Sparse, *args: jax.Array) -> Arrays:
    """Runs a graph with each of its scalars replaced, except by None."""
    remaining = iter(scalars)

    def literal(item: jex_core.Literal) -> jax.Array:
        if not scalar_of(item) or (given := next(remaining)) is None:
            return item.val
        (aval,) = avals_of([item])
        return with_weak_type(given, aval.weak_type)

    def apply(eqn: Eqn, operands: Arrays) -> Arrays:
        bodies = []
        for inner in open_graphs(eqn):
            own = [next(remaining) for _ in fingerprint(inner).scalars]
            bodies.append(functools.partial(_evaluate, inner, own))
        return with_bodies(eqn, bodies, operands) if bodies else alone(eqn)(*operands)

    return graph.interpret(args, literal, apply)

"""The pass that turns a graph's scalar constants into inputs."""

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
    """Returns a graph that reads the scalars selected by `lifted` from extra inputs.

    Those inputs follow the original ones, and are the vectors that `scalars.pack`
    makes. For example, `lambda x: x * 2.0 + 1.0` becomes `lambda x, floats: x *
    floats[0] + floats[1]`.

    Custom derivative rules are dropped, as they would keep the old scalars. So a caller
    must refuse to differentiate the result if `graph` has any.
    """
    if lifted == "none":
        return graph
    scalars = fingerprint(graph).scalars
    count = len(graph.invars)
    vectors = pack(scalars, lifted)

    def function(*args: jax.Array) -> Arrays:
        rows = zip(vectors, args[count:], strict=True)
        items = {vector.dtype: iter(jnp.unstack(row)) for vector, row in rows}
        replacements = [
            next(items[x.dtype]) if x.dtype in items else None for x in scalars
        ]
        return _evaluate(graph, replacements, *args[:count])

    return Graph.traced(function, [*avals_of(graph.invars), *vectors])


def _evaluate(graph: Graph, scalars: Sparse, *args: jax.Array) -> Arrays:
    """Evaluates a graph with other values in place of its scalar constants.

    `scalars` has one entry for each of `fingerprint(graph).scalars`, in that order. An
    entry of None keeps the constant.
    """
    remaining = iter(scalars)

    def literal(item: jex_core.Literal) -> jax.Array:
        replacement = next(remaining) if scalar_of(item) else None
        if replacement is None:
            return item.val
        (aval,) = avals_of([item])
        return with_weak_type(replacement, aval.weak_type)

    def apply(eqn: Eqn, operands: Arrays) -> Arrays:
        bodies = []
        for inner in open_graphs(eqn):
            inner_scalars = [next(remaining) for _ in fingerprint(inner).scalars]
            bodies.append(functools.partial(_evaluate, inner, inner_scalars))
        return with_bodies(eqn, bodies, operands) if bodies else alone(eqn)(*operands)

    return graph.interpret(args, literal, apply)

"""Passes that change what a graph takes as inputs."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core as jex_core

from ..._base.aliases import Arrays, Eqn, Mask, Sparse
from ..._base.internals import scan_counts, settings_of, with_weak_type
from ..fingerprint import fingerprint
from ..graph import Graph, avals_of
from ..scalars import Lifted, open_graphs, pack, scalar_of

_Body = Callable[..., Arrays]


def add_batch_axis(graph: Graph, mask: Mask, operands: Arrays) -> Graph:
    """Maps a graph over the first axis of those `operands` that `mask` chooses."""
    axes = [0 if is_batched else None for is_batched in mask]
    return Graph.traced(jax.vmap(graph.evaluate, axes), operands)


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
        if bodies:
            with settings_of(eqn):
                return _with_bodies(eqn, bodies, operands)
        inputs = [jex_core.Var(x.aval) for x in eqn.invars]
        alone = Graph(inputs, [eqn.replace(invars=[*inputs])], eqn.outvars)
        return alone.evaluate(*operands)

    return graph.interpret(args, literal, apply)


def _with_bodies(eqn: Eqn, bodies: Sequence[_Body], operands: Arrays) -> Arrays:
    """An equation's results, with functions in place of the graphs inside it."""
    name, params, body = eqn.primitive.name, eqn.params, bodies[-1]
    if name == "cond":
        return jax.lax.switch(operands[0], bodies, *operands[1:])
    if name == "while":
        first = params["cond_nconsts"]
        second = first + params["body_nconsts"]
        test = functools.partial(bodies[0], *operands[:first])
        step = functools.partial(body, *operands[first:second])
        return _loop(test, step, operands[second:])
    if name != "scan":
        # A compiled program is never differentiated, so a derivative rule can go.
        return body(*operands)
    fixed, carried = scan_counts(eqn)

    def scanned(carry: Arrays, items: Arrays) -> tuple[Arrays, Arrays]:
        results = body(*operands[:fixed], *carry, *items)
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    initial, items = operands[fixed : fixed + carried], operands[fixed + carried :]
    carry, stacked = jax.lax.scan(scanned, initial, items, **options)
    return [*carry, *stacked]


def _loop(test: _Body, step: _Body, initial: Arrays) -> Arrays:
    """Under `vmap` the test is an array, and each element stops on its own."""

    def advance(carry: Arrays) -> Arrays:
        (goes_on,), results = test(*carry), step(*carry)
        if not goes_on.ndim:
            return results
        axes = tuple(range(goes_on.ndim))
        return [
            jax.lax.select(jax.lax.broadcast_in_dim(goes_on, old.shape, axes), new, old)
            for new, old in zip(results, carry, strict=True)
        ]

    return jax.lax.while_loop(lambda x: jnp.any(test(*x)[0]), advance, initial)

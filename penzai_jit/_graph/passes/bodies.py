"""Traces one equation again, as it is or with other code inside it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex_core

from ..._base.aliases import Arrays, Eqn
from ..._base.internals import scan_counts, settings_of
from ..graph import Graph, avals_of

FlatFunction = Callable[..., Arrays]


def alone(eqn: Eqn) -> FlatFunction:
    inputs = [jex_core.Var(x.aval) for x in eqn.invars]
    return Graph(inputs, [eqn.replace(invars=[*inputs])], eqn.outvars).evaluate


def spliced(eqn: Eqn, graph: Graph) -> list[Eqn]:
    """The equations of a graph, on the operands and results of the one it replaces."""
    renamed: dict[int, Any] = dict(zip(map(id, graph.invars), eqn.invars, strict=True))
    copies = []
    for own, result in zip(graph.outvars, eqn.outvars, strict=True):
        if id(own) in renamed or isinstance(own, jex_core.Literal):
            (copy,) = Graph.traced(lambda x: [x.copy()], avals_of([own])).eqns
            copies.append(copy.replace(invars=[own], outvars=[result]))
        else:
            renamed[id(own)] = result
    return [
        line.replace(
            invars=[renamed.get(id(x), x) for x in line.invars],
            outvars=[renamed.get(id(x), x) for x in line.outvars],
        )
        for line in [*graph.eqns, *copies]
    ]


def with_bodies(eqn: Eqn, bodies: Sequence[FlatFunction], operands: Arrays) -> Arrays:
    """An equation's results, with functions in place of its `open_jaxprs`.

    Only control flow stays. A checkpoint or a derivative rule around a body is dropped.
    """
    with settings_of(eqn):
        return _rebuilt(eqn, bodies, operands)


def _rebuilt(eqn: Eqn, bodies: Sequence[FlatFunction], operands: Arrays) -> Arrays:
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
        return body(*operands)
    fixed, carried = scan_counts(eqn)

    def scanned(carry: Arrays, items: Arrays) -> tuple[Arrays, Arrays]:
        results = body(*operands[:fixed], *carry, *items)
        return results[:carried], results[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    initial, items = operands[fixed : fixed + carried], operands[fixed + carried :]
    carry, stacked = jax.lax.scan(scanned, initial, items, **options)
    return [*carry, *stacked]


def _loop(test: FlatFunction, step: FlatFunction, initial: Arrays) -> Arrays:
    """The test's outcome is carried, so that it runs once a step and may have effects.

    Under `vmap` it is an array, and each element stops on its own.
    """

    def advance(state: Arrays) -> Arrays:
        goes_on, *carry = state
        results, axes = step(*carry), tuple(range(goes_on.ndim))
        if axes:
            results = [
                jax.lax.select(jax.lax.broadcast_in_dim(goes_on, x.shape, axes), new, x)
                for new, x in zip(results, carry, strict=True)
            ]
        return [*test(*results), *results]

    first: Arrays = [*test(*initial), *initial]
    return jax.lax.while_loop(lambda state: jnp.any(state[0]), advance, first)[1:]

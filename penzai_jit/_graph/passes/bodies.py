"""Helpers with which passes replay an equation, replace it, or replace its jaxprs."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax.extend import core as jex_core

from ..._base.aliases import Arrays, Eqn, Operand
from ..._base.internals import is_jaxs_softmax, scan_counts, settings_of
from ..graph import Graph, avals_of, variables_in

FlatFunction = Callable[..., Arrays]

HAVE_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Replaceable(Protocol):
    """Something that reads operands and defines results: an equation or a graph."""

    @property
    def invars(self) -> Sequence[Operand]: ...

    @property
    def outvars(self) -> Sequence[Operand]: ...


def needs_its_rule(eqn: Eqn) -> bool:
    """Whether an equation has a custom derivative that may differ from its body's.

    The rule of `jax.nn.softmax` is its body's derivative, unless it is given `where=`.
    Then the two differ on a row that is all masked, and in where they carry a NaN.
    """
    name = eqn.primitive.name
    if name == "custom_jvp_call" and is_jaxs_softmax(eqn):
        return "select_n" in Graph.of(eqn.params["call_jaxpr"]).traits.primitives
    return name in HAVE_RULES


def alone(eqn: Eqn) -> FlatFunction:
    """Returns a function that applies one equation to the operands that it is given."""
    inputs = [jex_core.Var(x.aval) for x in eqn.invars]
    return Graph(inputs, [eqn.replace(invars=[*inputs])], eqn.outvars).evaluate


def spliced(eqn: Replaceable, graph: Graph) -> list[Eqn]:
    """Returns `graph`'s equations, renamed so that they can stand in for `eqn`.

    They read `eqn`'s operands and define its result variables.
    """
    renamed: dict[int, Operand] = dict(
        zip(map(id, graph.invars), eqn.invars, strict=True)
    )
    results: dict[int, jex_core.Var] = {}
    copies = []
    for output, result in zip(graph.outvars, variables_in(eqn.outvars), strict=True):
        # An output that is an input, a repeat or a literal has no equation of its own
        # to rename, so a `copy` has to define the result.
        if id(output) in renamed or isinstance(output, jex_core.Literal):
            (copy,) = Graph.traced(lambda x: [x.copy()], avals_of([output])).eqns
            copies.append(copy.replace(invars=[output], outvars=[result]))
        else:
            renamed[id(output)] = result
            results[id(output)] = result
    return [
        new_eqn.replace(
            invars=[renamed.get(id(x), x) for x in new_eqn.invars],
            outvars=[results.get(id(x), x) for x in new_eqn.outvars],
        )
        for new_eqn in [*graph.eqns, *copies]
    ]


def replaced(eqn: Eqn, function: FlatFunction) -> list[Eqn]:
    """Returns equations that compute `eqn`'s results as `function` of its operands."""
    with settings_of(eqn):
        new = Graph.traced(function, avals_of(eqn.invars))
    return [line.replace(source_info=eqn.source_info) for line in spliced(eqn, new)]


def rewritten(graph: Graph, rewrite: Callable[[Eqn], list[Eqn]]) -> Graph:
    """Returns a graph with the equations that `rewrite` gives in place of each one."""
    return graph.with_eqns([new for eqn in graph.eqns for new in rewrite(eqn)])


def with_bodies(eqn: Eqn, bodies: Sequence[FlatFunction], operands: Arrays) -> Arrays:
    """Applies `eqn` to `operands`, with `bodies` in place of its `open_jaxprs`.

    A `cond`, `while` or `scan` is rebuilt around the new functions. For a `jit`, a
    checkpoint or a function with a custom derivative, the new function is called
    directly, so the checkpoint or the derivative rule is lost.
    """
    with settings_of(eqn):
        return _rebuilt(eqn, bodies, operands)


def _rebuilt(eqn: Eqn, bodies: Sequence[FlatFunction], operands: Arrays) -> Arrays:
    name = eqn.primitive.name
    params = eqn.params
    body = bodies[-1]
    if name == "cond":
        return jax.lax.switch(operands[0], bodies, *operands[1:])
    if name == "while":
        cond_end = params["cond_nconsts"]
        consts_end = cond_end + params["body_nconsts"]
        condition = functools.partial(bodies[0], *operands[:cond_end])
        step = functools.partial(body, *operands[cond_end:consts_end])
        return _while_loop(condition, step, operands[consts_end:])
    if name == "scan":
        return _scan(eqn, body, operands)
    return body(*operands)


def _scan(eqn: Eqn, body: FlatFunction, operands: Arrays) -> Arrays:
    num_consts, num_carry = scan_counts(eqn)

    def scanned(carry: Arrays, items: Arrays) -> tuple[Arrays, Arrays]:
        results = body(*operands[:num_consts], *carry, *items)
        return results[:num_carry], results[num_carry:]

    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    initial = operands[num_consts : num_consts + num_carry]
    items = operands[num_consts + num_carry :]
    carry, stacked = jax.lax.scan(scanned, initial, items, **options)
    return [*carry, *stacked]


def _while_loop(condition: FlatFunction, step: FlatFunction, initial: Arrays) -> Arrays:
    """A `while_loop` that evaluates `condition` in its body and carries the result.

    That way the condition runs exactly once for each step, and may have effects. If the
    loop was batched by `vmap`, the condition is an array: the loop runs while any
    element is true, and the elements that have finished keep their values.
    """

    def advance(state: Arrays) -> Arrays:
        is_running, *carry = state
        results = step(*carry)
        if is_running.ndim:
            pairs = zip(results, carry, strict=True)
            results = [_where_running(is_running, new, old) for new, old in pairs]
        return [*condition(*results), *results]

    first: Arrays = [*condition(*initial), *initial]
    return jax.lax.while_loop(lambda state: jnp.any(state[0]), advance, first)[1:]


def _where_running(is_running: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    leading_axes = tuple(range(is_running.ndim))
    mask = jax.lax.broadcast_in_dim(is_running, old.shape, leading_axes)
    return jax.lax.select(mask, new, old)

"""Lets a derivative rule close over traced arrays, as it may over real ones.

Eagerly, a `custom_jvp` or `custom_vjp` rule may use a weight without taking it as an
argument. In a trace that weight is a tracer, and JAX runs the rule later, when the
tracer is dead. So we add the jaxpr variable that it stood for to the operands. A new
rule then traces the old one, and puts that operand wherever it finds the dead tracer.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from ..._base.aliases import Arrays, Eqn, Mask
from ..._base.caches import per_object
from ..._base.internals import disown, var_of
from ..._base.sequences import chosen, spread
from ..graph import Graph, avals_of, consts_of, is_inexact
from ..rules import instances_in
from ..scalars import open_graphs
from .bodies import FlatFunction, alone, with_bodies

_Pair = tuple[Arrays, Arrays]
_Values = Mapping[object, jax.Array]
"""The value of each variable that has been computed so far."""


def pass_closed_values(graph: Graph) -> Graph:
    if not (closed := closed_over(graph)) or closed.isdisjoint(_variables_of(graph)):
        return graph
    return Graph.traced(functools.partial(_evaluate, graph, {}), avals_of(graph.invars))


def _variables_of(graph: Graph) -> list[object]:
    return [*graph.invars, *(var for eqn in graph.eqns for var in eqn.outvars)]


def _tracers_of(eqn: Eqn) -> list[jax.core.Tracer]:
    return instances_in(Graph([], [eqn], []).rules, jax.core.Tracer)


def _closed_by(eqn: Eqn) -> set[object]:
    """The variables that its rules close over, and those of the graphs inside it."""
    if eqn.primitive.name in _REMAKERS:
        # A block's graph may have had this pass already, before it was cut out.
        remade = instances_in(Graph([], [eqn], []).rules, _Original)
        passed = (var for original in remade for var in original.closed)
        return set[object](map(var_of, _tracers_of(eqn))).difference(passed)
    return set().union(*map(closed_over, open_graphs(eqn)))


@per_object
def closed_over(graph: Graph) -> set[object]:
    """The variables that the graph's rules use without getting them as operands."""
    return set().union(*map(_closed_by, graph.eqns if graph.rules else ()))


def _evaluate(graph: Graph, outer: _Values, *args: jax.Array) -> Arrays:
    values = dict(outer)
    values.update(zip(graph.invars, args, strict=True))

    def apply(eqn: Eqn, operands: Arrays) -> Arrays:
        closed = _closed_by(eqn)
        wanted = [var for var in values if var in closed] if closed else []
        if not wanted:
            results = alone(eqn)(*operands)
        elif remake := _REMAKERS.get(eqn.primitive.name):
            inner = eqn.params["call_jaxpr"]
            primal = functools.partial(Graph.of(inner).evaluate, *consts_of(inner))
            function = remake(lambda _, xs: primal(*xs), _Original(eqn, wanted))
            results = function([values[var] for var in wanted], operands)
        else:
            bodies = [functools.partial(_evaluate, x, values) for x in open_graphs(eqn)]
            results = with_bodies(eqn, list(map(_as_before(eqn), bodies)), operands)
        values.update(zip(eqn.outvars, results, strict=True))
        return results

    return graph.interpret(args, lambda literal: literal.val, apply)


def _as_before(eqn: Eqn) -> Callable[[FlatFunction], FlatFunction]:
    """Puts back the checkpoint around a body, which `with_bodies` would drop."""
    if eqn.primitive.name != "remat2":
        return lambda body: body
    options = {name: eqn.params[name] for name in ("policy", "prevent_cse")}
    return functools.partial(jax.checkpoint, **options)


class _Original:
    """An equation with rules, and the variables that those close over."""

    def __init__(self, eqn: Eqn, closed: list[object]) -> None:
        self._eqn, self.closed = eqn, closed
        for tracer in _tracers_of(eqn):
            if var_of(tracer) in closed:
                disown(tracer)
        self.out_avals = avals_of(eqn.outvars)
        self.inexact = list(map(is_inexact, self.out_avals))

    def of_active(self, active: Mask, operands: Arrays) -> Callable[..., _Pair]:
        """The inexact results and all results, as a function of some operands."""

        def function(*values: jax.Array) -> _Pair:
            results = alone(self._eqn)(*spread(active, values, operands))
            return chosen(self.inexact, results), results

        return function

    def run(
        self, closed: Arrays, function: Callable[..., object], *args: object
    ) -> Any:
        """`function(*args)`, with the `closed` values in place of dead tracers."""
        jaxpr, shape = jax.make_jaxpr(function, return_shape=True)(*args)
        values = dict(zip(self.closed, closed, strict=True))
        consts = [
            values.get(var_of(x), x) if isinstance(x, jax.core.Tracer) else x
            for x in jaxpr.consts
        ]
        leaves = _evaluate(Graph.of(jaxpr), values, *consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(shape), leaves)


def _with_jvp(primal: FlatFunction, original: _Original) -> FlatFunction:
    def rule(primals: _Pair, tangents: _Pair) -> _Pair:
        active = [type(x) is not SymbolicZero for x in tangents[1]]

        def jvp(operands: Arrays, given: Arrays) -> object:
            function = original.of_active(active, operands)
            return jax.jvp(function, chosen(active, operands), given, has_aux=True)[1:]

        closed, operands = primals
        found, results = original.run(
            closed, jvp, operands, chosen(active, tangents[1])
        )
        zeros = [SymbolicZero(aval.to_tangent_aval()) for aval in original.out_avals]
        return results, spread(original.inexact, found, zeros)

    function = jax.custom_jvp(primal)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(primal: FlatFunction, original: _Original) -> FlatFunction:
    def forward(marked_closed: object, marked: list[Any]) -> tuple[Arrays, object]:
        active = [x.perturbed for x in marked]

        def vjp(operands: Arrays) -> object:
            function = original.of_active(active, operands)
            return jax.vjp(function, *chosen(active, operands), has_aux=True)[1:]

        closed, operands = custom_vjp_primal_tree_values((marked_closed, marked))
        pullback, results = original.run(closed, vjp, operands)
        # A residual can only hold arrays, so the mask is kept as a tree's structure.
        return results, (closed, pullback, [() if flag else None for flag in active])

    def backward(
        saved: tuple[Arrays, Any, list[object]], cotangents: Arrays
    ) -> tuple[None, Arrays]:
        closed, pullback, marks = saved
        given = [
            ad.zeros_like_aval(x.aval) if type(x) is SymbolicZero else x
            for x in chosen(original.inexact, cotangents)
        ]
        found = original.run(closed, lambda f, xs: f(xs), pullback, given)
        return None, spread([mark is not None for mark in marks], found)

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


_REMAKERS = {"custom_jvp_call": _with_jvp, "custom_vjp_call": _with_vjp}

"""Lets a derivative rule close over traced arrays, as it may over real ones.

Eagerly, a `custom_jvp` or `custom_vjp` rule may use a weight without taking it as an
argument. In a trace that weight is a tracer, and JAX runs the rule later, when the
tracer is dead. So we add the jaxpr variable that it stood for to the operands. A new
rule then traces the old one, and puts that operand wherever it finds the dead tracer.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
from jax.custom_derivatives import (
    CustomVJPPrimal,
    SymbolicZero,
    custom_vjp_primal_tree_values,
)
from jax.interpreters import ad

from ..._base.aliases import Arrays, Eqn, Mask
from ..._base.caches import per_object
from ..._base.internals import disown, var_of
from ..._base.sequences import chosen, spread
from ..graph import Graph, avals_of, consts_of, is_inexact
from ..rules import instances_in
from ..scalars import open_graphs
from .bodies import FlatFunction, alone, with_bodies

T = TypeVar("T")

_Pair = tuple[Arrays, Arrays]
_Pullback = Callable[[Arrays], Arrays]
_Values = Mapping[object, jax.Array]
"""The value of each variable that has been computed so far."""


def pass_closed_values(graph: Graph) -> Graph:
    """Makes operands of the graph's variables that its derivative rules close over."""
    closed = closed_over(graph)
    if not closed or closed.isdisjoint(_variables_of(graph)):
        return graph
    return Graph.traced(functools.partial(_evaluate, graph, {}), avals_of(graph.invars))


def _variables_of(graph: Graph) -> list[object]:
    return [*graph.invars, *(var for eqn in graph.eqns for var in eqn.outvars)]


def _held_by_rules(eqn: Eqn, cls: type[T]) -> list[T]:
    """The instances of a class that an equation's rules refer to."""
    return instances_in(Graph([], [eqn], []).rules, cls)


def _closed_by(eqn: Eqn) -> set[object]:
    """The variables that an equation's rules close over, or those of its graphs."""
    if eqn.primitive.name in _REMAKERS:
        # A block's graph may have had this pass already, before it was cut out.
        remade = _held_by_rules(eqn, _Original)
        passed = (var for original in remade for var in original.closed)
        tracers = _held_by_rules(eqn, jax.core.Tracer)
        return set[object](map(var_of, tracers)).difference(passed)
    return set().union(*map(closed_over, open_graphs(eqn)))


@per_object
def closed_over(graph: Graph) -> set[object]:
    """The variables that the graph's rules use without getting them as operands."""
    if not graph.rules:
        return set()
    return set().union(*map(_closed_by, graph.eqns))


def _evaluate(graph: Graph, outer: _Values, *args: jax.Array) -> Arrays:
    """Evaluates a graph, remaking the rules that close over a value computed so far."""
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
            bodies = [
                _keeping_checkpoint(eqn, functools.partial(_evaluate, body, values))
                for body in open_graphs(eqn)
            ]
            results = with_bodies(eqn, bodies, operands)
        values.update(zip(eqn.outvars, results, strict=True))
        return results

    return graph.interpret(args, lambda literal: literal.val, apply)


def _keeping_checkpoint(eqn: Eqn, body: FlatFunction) -> FlatFunction:
    """Puts back the checkpoint around a body, which `with_bodies` would drop."""
    if eqn.primitive.name != "remat2":
        return body
    return jax.checkpoint(
        body, policy=eqn.params["policy"], prevent_cse=eqn.params["prevent_cse"]
    )


class _Original:
    """An equation with rules, and the variables that those close over."""

    def __init__(self, eqn: Eqn, closed: list[object]) -> None:
        self._eqn = eqn
        self.closed = closed
        for tracer in _held_by_rules(eqn, jax.core.Tracer):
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

    def run(self, closed: Arrays, function: Callable[..., T], *args: object) -> T:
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
    """A `custom_jvp` of `(closed values, operands)`, with the original's rule."""

    def rule(primals: _Pair, tangents: _Pair) -> _Pair:
        closed, operands = primals
        _, operand_tangents = tangents
        active = [type(x) is not SymbolicZero for x in operand_tangents]

        def jvp(operands: Arrays, in_tangents: Arrays) -> _Pair:
            function = original.of_active(active, operands)
            _, out_tangents, results = jax.jvp(
                function, chosen(active, operands), in_tangents, has_aux=True
            )
            return out_tangents, results

        in_tangents = chosen(active, operand_tangents)
        out_tangents, results = original.run(closed, jvp, operands, in_tangents)
        zeros = [SymbolicZero(aval.to_tangent_aval()) for aval in original.out_avals]
        return results, spread(original.inexact, out_tangents, zeros)

    function = jax.custom_jvp(primal)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(primal: FlatFunction, original: _Original) -> FlatFunction:
    """A `custom_vjp` of `(closed values, operands)`, with the original's rules."""

    def forward(
        marked_closed: list[CustomVJPPrimal], marked: list[CustomVJPPrimal]
    ) -> tuple[Arrays, object]:
        active = [x.perturbed for x in marked]

        def vjp(operands: Arrays) -> tuple[_Pullback, Arrays]:
            function = original.of_active(active, operands)
            _, pullback, results = jax.vjp(
                function, *chosen(active, operands), has_aux=True
            )
            return pullback, results

        closed, operands = custom_vjp_primal_tree_values((marked_closed, marked))
        pullback, results = original.run(closed, vjp, operands)
        # A residual can only hold arrays, so the mask is kept as a tree's structure.
        marks = [() if flag else None for flag in active]
        return results, (closed, pullback, marks)

    def backward(
        saved: tuple[Arrays, _Pullback, list[object]], cotangents: Arrays
    ) -> tuple[None, Arrays]:
        closed, pullback, marks = saved
        out_cotangents = [
            ad.zeros_like_aval(x.aval) if type(x) is SymbolicZero else x
            for x in chosen(original.inexact, cotangents)
        ]
        in_cotangents = original.run(closed, _pulled_back, pullback, out_cotangents)
        active = [mark is not None for mark in marks]
        return None, spread(active, in_cotangents)

    function = jax.custom_vjp(primal)
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


def _pulled_back(pullback: _Pullback, cotangents: Arrays) -> Arrays:
    return pullback(cotangents)


_REMAKERS = {"custom_jvp_call": _with_jvp, "custom_vjp_call": _with_vjp}

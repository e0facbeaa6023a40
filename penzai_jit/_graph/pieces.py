"""Cuts a graph at its region calls, into pieces that each become a program.

An inner `jax.jit` would not save a compile: XLA inlines it and compiles each copy.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend import core as jex_core

from .._base.aliases import Arrays, Avals, Eqn, Ints, Operand
from . import passes
from .graph import Graph, avals_of
from .passes import Passes
from .plan import Instruction, Plan
from .region_calls import Glue, Region, is_passable, split_at_regions


class Piece(NamedTuple):
    """A region or a stretch of glue, and the registers of a `Plan` that it uses."""

    graph: Graph
    inputs: list[int]
    outputs: range
    path: str  # The region's, from the body. For glue, that of the region around it.


class Pieces:
    """A line of pieces, from the first registers to those in `outputs`."""

    def __init__(self, in_avals: Avals) -> None:
        self.in_avals, self.avals = in_avals, list(in_avals)  # One for each register.
        self.in_order: list[Piece] = []
        self.outputs: list[int] = []

    def add(self, graph: Graph, inputs: list[int], path: str) -> range:
        outputs = range(len(self.avals), len(self.avals) + len(graph.outvars))
        self.avals += avals_of(graph.outvars)
        self.in_order.append(Piece(graph, inputs, outputs, path))
        return outputs

    def call(self, graph: Graph, inputs: list[int], path: str) -> list[int]:
        """As `add`, but an output that is an input or a repeat gets no new register."""
        inner, used, sources = graph.trimmed
        if inner.eqns or inner.outvars:
            inputs = [*inputs, *self.add(inner, [inputs[i] for i in used], path)]
        return [inputs[i] for i in sources]

    def evaluate(self, *args: jax.Array) -> Arrays:
        """Runs them in JAX, which under a transformation adds them to that trace."""
        code = [Instruction(x.graph.evaluate, x.inputs) for x in self.in_order]
        return Plan(len(args), code, self.outputs).run(args)


def cut(graph: Graph, is_cut: bool, rewrites: Passes = ()) -> Pieces:
    """Each graph gets the `rewrites` before its cut, which only `is_cut` allows."""
    pieces = Pieces(avals_of(graph.invars))

    def add(graph: Graph, inputs: Ints, path: str, is_cut: bool) -> list[int]:
        glue: Glue = [list(graph.eqns)]
        calls: list[Eqn] = []
        if is_cut:
            glue, calls = split_at_regions(passes.run(rewrites, graph))
        exports = _exports(graph, glue, calls)
        if is_cut and not all(map(is_passable, avals_of(itertools.chain(*exports)))):
            return add(graph, inputs, path, is_cut=False)

        registers = dict(zip(map(id, graph.invars), inputs, strict=True))
        for eqns, outvars, call in zip(glue, exports, [*calls, None], strict=True):
            if eqns or outvars:
                piece = Graph.computing(eqns, outvars)
                made = pieces.add(piece, [registers[id(x)] for x in piece.invars], path)
                registers.update(zip(map(id, outvars), made, strict=True))
            if call:
                region = Region.of(call)
                given = [registers[id(call.invars[i])] for i in region.positions]
                place = region.graph, given, path + region.path
                results = add(*place, True) if region.is_cut else pieces.add(*place)
                registers.update(zip(map(id, call.outvars), results, strict=True))
        return [registers[id(x)] for x in graph.outvars]

    pieces.outputs = add(graph, range(len(graph.invars)), "", is_cut)
    return pieces


def _exports(graph: Graph, glue: Glue, calls: list[Eqn]) -> list[list[Operand]]:
    """What each stretch of glue must return. The graph's own outputs come first."""
    maker = {x: i for i, eqns in enumerate(glue) for eqn in eqns for x in eqn.outvars}
    exports: list[dict[int, Operand]] = [{} for _ in glue]

    def use(used: Sequence[Operand], user: int | None, literals: int | None) -> None:
        for x in used:
            index = literals if isinstance(x, jex_core.Literal) else maker.get(x)
            if index is not None and index != user:
                exports[index][id(x)] = x

    use(graph.outvars, user=None, literals=len(glue) - 1)
    for index, eqns in enumerate(glue):
        for eqn in eqns:
            use(eqn.invars, user=index, literals=None)
        if index < len(calls):
            use(calls[index].invars, user=None, literals=0)
    return [list(operands.values()) for operands in exports]

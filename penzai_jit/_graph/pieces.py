"""Cuts a graph at its region calls, into pieces that each become a program.

An inner `jax.jit` would not save a compile: XLA inlines it and compiles each copy.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend import core as jex_core

from .._base.aliases import Eqn, Ints, Operand
from . import passes
from .graph import Graph, avals_of
from .passes import Passes
from .region_calls import Glue, Region, is_passable, split_at_regions


class Piece(NamedTuple):
    """A region or a stretch of glue, and the registers of a `Plan` that it uses."""

    graph: Graph
    inputs: list[int]
    outputs: range
    path: str  # The region's, from the body. For glue, that of the region around it.


class Pieces:
    """The pieces of a graph, from the first registers to those in `outputs`.

    Each graph gets the `rewrites` before it is cut. Without `is_cut` it stays whole.
    """

    def __init__(self, graph: Graph, is_cut: bool, rewrites: Passes = ()) -> None:
        self.in_order: list[Piece] = []
        self._rewrites, self._next_register = rewrites, len(graph.invars)
        self.outputs = self._cut(graph, range(len(graph.invars)), "", is_cut)

    def add(self, graph: Graph, inputs: list[int], path: str) -> range:
        outputs = range(self._next_register, self._next_register + len(graph.outvars))
        self._next_register = outputs.stop
        self.in_order.append(Piece(graph, inputs, outputs, path))
        return outputs

    def _cut(self, graph: Graph, inputs: Ints, path: str, is_cut: bool) -> list[int]:
        glue: Glue = [list(graph.eqns)]
        calls: list[Eqn] = []
        if is_cut:
            glue, calls = split_at_regions(passes.run(self._rewrites, graph))
        exports = _exports(graph, glue, calls)
        if is_cut and not all(map(is_passable, avals_of(itertools.chain(*exports)))):
            return self._cut(graph, inputs, path, is_cut=False)

        registers = dict(zip(map(id, graph.invars), inputs, strict=True))
        for eqns, outvars, call in zip(glue, exports, [*calls, None], strict=True):
            if eqns or outvars:
                piece = Graph.computing(eqns, outvars)
                made = self.add(piece, [registers[id(x)] for x in piece.invars], path)
                registers.update(zip(map(id, outvars), made, strict=True))
            if call:
                region = Region.of(call)
                given = [registers[id(call.invars[i])] for i in region.positions]
                place = region.graph, given, path + region.path
                results = self._cut(*place, True) if region.is_cut else self.add(*place)
                registers.update(zip(map(id, call.outvars), results, strict=True))
        return [registers[id(x)] for x in graph.outvars]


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

"""Cuts a graph at its region calls into pieces, each of which is compiled separately.

An inner `jax.jit` would not save compile time, because XLA inlines it and compiles
every copy. A model with two equal blocks is cut into

    glue (embedding), region (block), region (block), glue (head)

and the two regions share one executable.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend import core as jex_core

from .._base.aliases import Arrays, Avals, Eqn, Ints, Operand
from .._base.caches import per_object
from . import passes
from .graph import Graph, avals_of
from .passes import Passes
from .plan import Instruction, Plan
from .region_calls import Glue, Region, is_passable, split_at_regions


class Piece(NamedTuple):
    """One region or stretch of glue, and the registers that it reads and writes."""

    graph: Graph
    inputs: list[int]
    outputs: range
    path: str  # The region's path in the body. Glue has its enclosing region's path.


class Pieces:
    """A computation as a sequence of pieces, which pass values through registers.

    Registers are numbered as in a `Plan`: first the inputs, then the results of each
    piece in order. `outputs` lists the registers that the whole computation returns.

    With `has_varying_glue`, other calls are expected to differ in the scalars of the
    outermost glue, as other lengths do after padding.
    """

    def __init__(self, in_avals: Avals, *, has_varying_glue: bool = False) -> None:
        self.has_varying_glue = has_varying_glue
        self.in_avals = in_avals
        self.avals = list(in_avals)  # One for each register.
        self.in_order: list[Piece] = []
        self.outputs: list[int] = []

    def derived(self, in_avals: Avals) -> "Pieces":
        """Empty pieces, for a transformed version of these."""
        return Pieces(in_avals, has_varying_glue=self.has_varying_glue)

    def add(self, graph: Graph, inputs: list[int], path: str) -> range:
        """Appends a piece that reads `inputs`, and returns its results' registers."""
        outputs = range(len(self.avals), len(self.avals) + len(graph.outvars))
        self.avals += avals_of(graph.outvars)
        self.in_order.append(Piece(graph, inputs, outputs, path))
        return outputs

    def call(self, graph: Graph, inputs: list[int], path: str) -> list[int]:
        """Like `add`, but trims the graph first.

        An output that is just an input, or repeats another output, reuses that
        register, where an executable would have returned a copy. If the graph computes
        nothing, no piece is added.
        """
        inner, used, sources = graph.trimmed
        if inner.eqns or inner.outvars:
            inputs = [*inputs, *self.add(inner, [inputs[i] for i in used], path)]
        return [inputs[i] for i in sources]

    def evaluate(self, *args: jax.Array) -> Arrays:
        """Runs each piece with `eval_jaxpr`, eagerly or as part of an outer trace."""
        code = [Instruction(x.graph.evaluate, x.inputs) for x in self.in_order]
        return Plan(len(args), code, self.outputs).run(args)


def cut(
    graph: Graph, is_cut: bool, rewrites: Passes = (), *, has_varying_glue: bool = False
) -> Pieces:
    """Splits a graph into glue and regions, and splits nested regions likewise.

    Args:
        graph: The graph of a trace.
        is_cut: Whether to split at all. If false, the whole graph is one piece.
        rewrites: Passes to run on each graph just before it is split.
        has_varying_glue: As for `Pieces`.
    """
    pieces = Pieces(avals_of(graph.invars), has_varying_glue=has_varying_glue)
    inputs = range(len(graph.invars))
    pieces.outputs = _add_graph(
        pieces, graph, inputs, path="", is_cut=is_cut, rewrites=rewrites
    )
    return pieces


def _add_graph(
    pieces: Pieces,
    graph: Graph,
    inputs: Ints,
    *,
    path: str,
    is_cut: bool,
    rewrites: Passes,
) -> list[int]:
    """Appends a graph's pieces, and returns the registers of its outputs."""
    registers = dict(zip(map(id, graph.invars), inputs, strict=True))
    results: Ints
    for piece, call in _stretches(graph, is_cut=is_cut, rewrites=rewrites):
        if piece:
            operands = [registers[id(x)] for x in piece.invars]
            results = pieces.add(piece, operands, path)
            registers.update(zip(map(id, piece.outvars), results, strict=True))
        if call:
            region = Region.of(call)
            operands = [registers[id(call.invars[i])] for i in region.positions]
            if region.is_cut:
                results = _add_graph(
                    pieces,
                    region.graph,
                    operands,
                    path=path + region.path,
                    is_cut=True,
                    rewrites=rewrites,
                )
            else:
                results = pieces.add(region.graph, operands, path + region.path)
            registers.update(zip(map(id, call.outvars), results, strict=True))
    return [registers[id(x)] for x in graph.outvars]


_Stretch = tuple[Graph | None, Eqn | None]
"""A piece of glue, if there is any, and the region call after it, if there is one."""


@per_object
def _known_stretches(_: Graph) -> dict[tuple[bool, Passes], list[_Stretch]]:
    """An edited block is cut once, so its halves keep their fingerprints."""
    return {}


def _stretches(graph: Graph, *, is_cut: bool, rewrites: Passes) -> list[_Stretch]:
    known = _known_stretches(graph)
    key = (is_cut, rewrites)
    if key not in known:
        glue, calls, outputs = _split(graph, rewrites) if is_cut else _whole(graph)
        pieces = [
            Graph.computing(eqns, outvars) if eqns or outvars else None
            for eqns, outvars in zip(glue, outputs, strict=True)
        ]
        known[key] = list(zip(pieces, [*calls, None], strict=True))
    return known[key]


class _Split(NamedTuple):
    """One graph's stretches of glue, and the region calls between them."""

    glue: Glue
    calls: list[Eqn]
    glue_outputs: list[list[Operand]]  # What is needed outside each stretch.


def _split(graph: Graph, rewrites: Passes) -> _Split:
    glue, calls = split_at_regions(passes.run(rewrites, graph))
    glue_outputs = _glue_outputs(graph, glue, calls)
    # A value such as a reference or a token cannot pass from one executable to the
    # next. If one would have to, keep this graph in one piece.
    if not all(map(is_passable, avals_of(itertools.chain(*glue_outputs)))):
        return _whole(graph)
    return _Split(glue, calls, glue_outputs)


def _whole(graph: Graph) -> _Split:
    glue = [list(graph.eqns)]
    return _Split(glue, calls=[], glue_outputs=_glue_outputs(graph, glue, calls=[]))


def _glue_outputs(graph: Graph, glue: Glue, calls: list[Eqn]) -> list[list[Operand]]:
    """Returns, for each stretch of glue, the values that are needed outside it.

    Outputs of the whole graph come first in each list. Regions read only registers, so
    a literal that is passed to a region is returned by the first stretch, and a literal
    that the graph returns by the last.
    """
    producer = {
        x: i for i, eqns in enumerate(glue) for eqn in eqns for x in eqn.outvars
    }
    glue_outputs: list[dict[int, Operand]] = [{} for _ in glue]

    def use(
        used: Sequence[Operand], *, consumer: int | None, literal_producer: int | None
    ) -> None:
        for x in used:
            if isinstance(x, jex_core.Literal):
                index = literal_producer
            else:
                index = producer.get(x)
            if index is not None and index != consumer:
                glue_outputs[index][id(x)] = x

    use(graph.outvars, consumer=None, literal_producer=len(glue) - 1)
    for index, eqns in enumerate(glue):
        for eqn in eqns:
            use(eqn.invars, consumer=index, literal_producer=None)
        if index < len(calls):
            use(calls[index].invars, consumer=None, literal_producer=0)
    return [list(operands.values()) for operands in glue_outputs]

"""Changes where a graph ends: at some earlier values, or after another graph."""

from collections.abc import Sequence

import jax
from jax.extend import core as jex_core

from .._base.aliases import Arrays, Eqn, Operand
from .._base.caches import per_object
from .graph import Graph, avals_of, variables_in
from .narrowing import narrowed
from .passes.bodies import alone, spliced
from .passes.order import drop_dead_code
from .plan import Plan
from .region_calls import (
    Region,
    as_region_call,
    call_graph,
    is_region,
    region_scope,
    split_at_regions,
)


def cut_short(graph: Graph, outvars: Sequence[Operand]) -> Graph:
    """A graph that stops once it has these values, even if hooks would follow.

    The region that makes the last of them stays whole, so that it shares its program,
    unless it has a callback or holds other regions.
    """
    wanted = set(variables_in(outvars))
    makers = (
        index
        for index, eqn in enumerate(graph.eqns)
        if not wanted.isdisjoint(eqn.outvars)
    )
    eqns = list(graph.eqns[: max(makers, default=-1) + 1])
    if eqns and is_region(eqns[-1]):
        region = Region.of(eqns[-1])
        if region.is_cut or not region.graph.traits.is_pure:
            eqns[-1:] = _call_cut_short(eqns[-1], region, wanted)
    return drop_dead_code(Graph(graph.invars, eqns, outvars))


@per_object
def _short_calls(_: Graph) -> dict[tuple[tuple[int, ...], bool], Graph]:
    """Calls of a region that make only some outputs. Equal blocks share them."""
    return {}


def _call_cut_short(call: Eqn, region: Region, wanted: set[jex_core.Var]) -> list[Eqn]:
    """A region's call that makes only the wanted results. Its pieces stay the same."""
    kept = tuple(i for i, x in enumerate(call.outvars) if x in wanted)
    calls = _short_calls(region.graph)
    key = kept, region.is_cut
    if key not in calls:
        short = cut_short(region.graph, [region.graph.outvars[i] for i in kept])
        calls[key] = call_graph(short, is_cut=region.is_cut)
    narrowed_call = call.replace(
        invars=[call.invars[i] for i in region.positions],
        outvars=[call.outvars[i] for i in kept],
    )
    eqns = spliced(narrowed_call, calls[key])
    return [x.replace(source_info=call.source_info) for x in eqns]  # It has the path.


def followed_by(
    graph: Graph, then: Graph, sources: Sequence[int | None], kept: Sequence[int]
) -> Graph:
    """Joins two graphs, and leaves out what the last product computes in vain.

    Args:
        graph: The first graph.
        then: The second.
        sources: For each input of `then`, the output of `graph` that it is. One with
            None becomes an input of the result, after those of `graph`.
        kept: The outputs of `graph` that the result returns, before those of `then`.
    """
    glue, calls = split_at_regions(graph)
    if calls and Region.of(calls[-1]).is_cut:  # A wrapper in a wrapper has the head.
        before = graph.eqns[: -len(glue[-1]) - 1]
        opened = graph.with_eqns([*before, *_opened(calls[-1]), *glue[-1]])
        return followed_by(opened, then, sources, kept)
    tail = Graph.computing(glue[-1], graph.outvars)
    extra = [x for x, i in zip(then.invars, sources, strict=True) if i is None]
    end = narrowed(tail, then, tuple(sources), tuple(kept))
    # `end` is shared with other graphs, and so has variables of its own.
    renamed = dict(zip(map(id, end.invars), [*tail.invars, *extra], strict=True))

    def rename(operands: Sequence[Operand]) -> list[Operand]:
        return [renamed.get(id(x), x) for x in operands]

    eqns = list(graph.eqns[: len(graph.eqns) - len(tail.eqns)])
    eqns += [eqn.replace(invars=rename(eqn.invars)) for eqn in end.eqns]
    return drop_dead_code(Graph([*graph.invars, *extra], eqns, rename(end.outvars)))


@per_object
def _calls_of(graph: Graph) -> dict[bool, Plan]:
    """A graph's region calls, by whether they are cut.

    Cached, so that equal blocks call the same `jit` and are traced once.
    """
    return {is_cut: as_region_call(graph, is_cut=is_cut) for is_cut in (False, True)}


def _opened(call: Eqn) -> list[Eqn]:
    """The equations inside a region. Its own regions keep their whole paths."""
    outer = Region.of(call)

    def apply(eqn: Eqn, operands: Arrays) -> Arrays:
        if not is_region(eqn):
            return alone(eqn)(*operands)
        inner = Region.of(eqn)
        with region_scope(outer.path + inner.path):
            inputs = [operands[i] for i in inner.positions]
            return _calls_of(inner.graph)[inner.is_cut].run(inputs)

    def function(*args: jax.Array) -> Arrays:
        inputs = [args[i] for i in outer.positions]
        return outer.graph.interpret(inputs, lambda x: x.val, apply)

    return spliced(call, Graph.traced(function, avals_of(call.invars)))

"""Passes that remove or reorder equations."""

from jax.extend import core as jex_core

from ..._base.aliases import Eqn, Operand
from ..graph import Graph, avals_of, variables_in
from ..region_calls import is_passable, is_region, split_at_regions

# In elements. A hoisted value stays in memory while the regions before its use run.
_MAX_HOISTED_SIZE = 1024


def drop_dead_code(graph: Graph) -> Graph:
    """Removes equations that have no effect and whose results no output needs.

    Unused work would give different fingerprints to graphs that compute the same thing.
    """
    live = set(variables_in(graph.outvars))
    kept = []
    for eqn in reversed(graph.eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            kept.append(eqn)
            live.update(variables_in(eqn.invars))
    return graph.with_eqns(kept[::-1])


def drop_copies(graph: Graph) -> Graph:
    """Removes `copy` equations, except those that copy a literal or make an output.

    Penzai copies every array that it names, and a gradient would save those copies as
    residuals.
    """
    outputs = set(variables_in(graph.outvars))
    kept = []
    sources: dict[int, Operand] = {}
    for eqn in graph.eqns:
        if not sources.keys().isdisjoint(map(id, eqn.invars)):
            eqn = eqn.replace(invars=[sources.get(id(x), x) for x in eqn.invars])
        is_copy = eqn.primitive.name == "copy" and variables_in(eqn.invars)
        if is_copy and eqn.outvars[0] not in outputs:
            sources[id(eqn.outvars[0])] = eqn.invars[0]
        else:
            kept.append(eqn)
    return graph.with_eqns(kept)


def hoist_glue(graph: Graph) -> Graph:
    """Moves small, pure glue that needs no region's result before the first region.

    Suppose that a model slices out `keys[i]` before block `i`. Each slice would be a
    different piece of glue between two blocks, and cost a compile of its own. Once
    hoisted, all the slices are in the first piece.
    """
    front: list[Eqn] = []
    rest: list[Eqn] = []
    early = set(graph.invars)
    for eqn in graph.eqns:
        if is_region(eqn) or (rest and not _can_hoist(eqn, early)):
            rest.append(eqn)
        else:
            front.append(eqn)
            early.update(eqn.outvars)
    return graph.with_eqns(front + rest)


def _can_hoist(eqn: Eqn, early: set[jex_core.Var]) -> bool:
    """Whether an equation is pure, has small results, and reads only `early` values."""
    avals = avals_of(eqn.outvars)
    is_small = all(is_passable(x) and x.size <= _MAX_HOISTED_SIZE for x in avals)
    return is_small and not eqn.effects and early.issuperset(variables_in(eqn.invars))


def sink_glue(graph: Graph) -> Graph:
    """Moves pure equations from the first glue to the last, if only that needs them.

    Their results would otherwise be outputs of the first executable, and stay in memory
    while every region runs.
    """
    glue, calls = split_at_regions(graph)
    first = glue[0]
    last = glue[-1]
    if len(calls) < 2 or not last:
        return graph
    middle = graph.eqns[len(first) : -len(last)]
    needed = [x for eqn in middle for x in eqn.invars]
    kept = drop_dead_code(Graph(graph.invars, first, needed)).eqns
    staying = set(map(id, kept))
    sunk = [eqn for eqn in first if id(eqn) not in staying]
    return graph.with_eqns([*kept, *middle, *sunk, *last])

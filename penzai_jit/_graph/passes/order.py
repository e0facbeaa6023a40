"""Passes that drop or move equations."""

from jax.extend import core as jex_core

from ..._base.aliases import Eqn, Operand
from ..graph import Graph, avals_of, variables_in
from ..region_calls import is_passable, is_region, split_at_regions

_MAX_HOISTED_SIZE = 1024


def drop_dead_code(graph: Graph) -> Graph:
    live = set(variables_in(graph.outvars))
    kept = []
    for eqn in reversed(graph.eqns):
        if eqn.effects or not live.isdisjoint(eqn.outvars):
            kept.append(eqn)
            live.update(variables_in(eqn.invars))
    return graph.with_eqns(kept[::-1])


def drop_copies(graph: Graph) -> Graph:
    """Penzai copies every array that it names. A gradient would save the copies."""
    outputs, kept = set(variables_in(graph.outvars)), []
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
    """Moves small glue that needs no region's result to the front.

    A different key sliced out before each block would otherwise be a compile per block.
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
    avals = avals_of(eqn.outvars)
    is_small = all(is_passable(x) and x.size <= _MAX_HOISTED_SIZE for x in avals)
    return is_small and not eqn.effects and early.issuperset(variables_in(eqn.invars))


def sink_glue(graph: Graph) -> Graph:
    """Moves to the last glue what only that needs, to save passing it on."""
    (first, *others), calls = split_at_regions(graph)
    if len(calls) < 2 or not others[-1]:
        return graph
    middle = graph.eqns[len(first) : -len(others[-1])]
    needed = [x for eqn in middle for x in eqn.invars]
    kept = drop_dead_code(Graph(graph.invars, first, needed)).eqns
    staying = set(map(id, kept))
    sunk = [eqn for eqn in first if id(eqn) not in staying]
    return graph.with_eqns([*kept, *middle, *sunk, *others[-1]])

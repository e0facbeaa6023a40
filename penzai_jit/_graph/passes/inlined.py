"""Makes a region of a block that ran as part of its parent's trace.

Such a block ran under a `jax.named_scope`, which JAX stores on each equation. The
equations of that scope become a graph of their own, and a region call takes their
place. It has the same fingerprint as the graph of an equal block that was traced alone,
so the two share an executable.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
from jax.extend import core as jex_core

from ..._base.aliases import Arrays, Eqn
from ..._base.internals import scope_names
from ..graph import Graph, avals_of, variables_in
from ..region_calls import as_region_call, is_passable, region_scope
from .bodies import spliced
from .closures import closed_over, pass_closed_values
from .order import drop_copies, drop_dead_code
from .staged import open_staged_calls


class InlinedBlock(NamedTuple):
    """A block that ran as part of its parent's trace.

    Attributes:
        path: The block's path from its parent.
        results: What the block returned or wrote. Its graph gives all of these, even
            the unused, as an equal block's graph does.
        inner: The regions in it that ran in the same way, by their scopes' names.
    """

    path: str
    results: Sequence[jex_core.Var | None]
    inner: "Mapping[str, InlinedBlock]"


def cut_out_blocks(graph: Graph, blocks: Mapping[str, InlinedBlock]) -> Graph:
    """Replaces each block's equations by a region call. The keys name their scopes."""

    def block_of(eqn: Eqn) -> str | None:
        return next((name for name in scope_names(eqn) if name in blocks), None)

    if not blocks:
        return graph
    # Under `grad` a block has several stretches, and each becomes a region.
    stretches = [
        (name, list(eqns)) for name, eqns in itertools.groupby(graph.eqns, block_of)
    ]
    needed_later = set[object](variables_in(graph.outvars))
    rewritten: list[list[Eqn]] = []
    for name, eqns in reversed(stretches):
        stretch = Graph.computing(eqns, [])
        closed = closed_over(stretch)  # A rule uses these without an operand.
        if name:
            wanted = needed_later.union(blocks[name].results)
            earlier = _variables_before(graph, eqns[0]) if closed else []
            closed_inputs = [var for var in earlier if var in closed]
            inputs = list(dict.fromkeys([*stretch.invars, *closed_inputs]))
            outputs = [var for eqn in eqns for var in eqn.outvars if var in wanted]
            block = cut_out_blocks(Graph(inputs, eqns, outputs), blocks[name].inner)
            eqns = _as_region(block, blocks[name].path)
        needed_later.update(stretch.invars, closed)
        rewritten.append(eqns)
    return graph.with_eqns([eqn for eqns in reversed(rewritten) for eqn in eqns])


def _variables_before(graph: Graph, end: Eqn) -> list[jex_core.Var]:
    eqns = itertools.takewhile(lambda eqn: eqn is not end, graph.eqns)
    return [*graph.invars, *(var for eqn in eqns for var in eqn.outvars)]


def _as_region(block: Graph, path: str) -> list[Eqn]:
    if not all(map(is_passable, avals_of(block.outvars))):
        return list(block.eqns)
    inner = open_staged_calls(pass_closed_values(block))
    plan = as_region_call(drop_dead_code(drop_copies(inner)), is_cut=True)

    def function(*inputs: jax.Array) -> Arrays:
        with region_scope(path):
            return plan.run(inputs)

    call = Graph.traced(function, avals_of(block.invars))
    return spliced(block, call)

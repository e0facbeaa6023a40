"""The pass that runs a long attention without ever holding all of its scores.

`formula.py` reads an attention out of a graph, whichever layers made it. `tiles.py`
computes that a few queries at a time, and `fused.py` with cuDNN. A graph that returns
the scores or the pattern, or uses them for anything else, is left as it is.
"""

import functools
from collections.abc import Callable, Iterator

import jax

from ...._base.aliases import Arrays, Eqn, Operand
from ...graph import Graph, consts_of, size_of
from ...inlining import inlined
from ...scalars import open_jaxprs
from ..bodies import HAVE_RULES, needs_its_rule, replaced
from ..order import drop_dead_code
from . import fused, tiles
from .evaluation import labelled, laid_out
from .formula import Attention, Finder


def shrink_attention(graph: Graph, is_final: bool = True) -> Graph:
    """Rewrites each long attention in a graph.

    Args:
        graph: The graph.
        is_final: Whether the result will only be compiled. It then has the graph's
            values, but need not have its derivatives.
    """
    if not {"exp", "dot_general"} <= graph.traits.primitives:
        return graph
    body_of = functools.partial(_body_of, is_final=is_final)
    if max(map(size_of, _results(graph, body_of))) < tiles.MIN_SCORES:
        return graph
    flat = inlined(graph, body_of)
    finder = Finder(flat)
    replacements = [
        _replacement(attention, is_final=is_final) if attention else None
        for attention in map(finder.attention_ending_in, flat.eqns)
    ]
    if not any(replacements):
        return graph
    pairs = zip(flat.eqns, replacements, strict=True)
    eqns = [eqn for old, new in pairs for eqn in new or [old]]
    return drop_dead_code(flat.with_eqns(eqns))


def _body_of(eqn: Eqn, *, is_final: bool) -> Graph | None:
    """What a call does, if putting that in its place loses no rule that is needed."""
    if eqn.effects or eqn.primitive.name not in ("jit", *HAVE_RULES):
        return None
    if not is_final and needs_its_rule(eqn):
        return None
    return next((Graph.of(x) for x in open_jaxprs(eqn) if not consts_of(x)), None)


def _results(graph: Graph, body_of: Callable[[Eqn], Graph | None]) -> Iterator[Operand]:
    """The variables that a graph defines, and those of the calls to be inlined."""
    for eqn in graph.eqns:
        yield from eqn.outvars
        if body := body_of(eqn):
            yield from _results(body, body_of)


def _replacement(attention: Attention, *, is_final: bool) -> list[Eqn] | None:
    """The equations that stand in for an attention's last, or None if it is to stay."""
    in_tiles = functools.partial(tiles.in_tiles, attention, is_final=is_final)
    with_kernel = fused.with_cudnn(attention, in_tiles) if is_final else None
    if not (with_kernel or tiles.is_worth_it(attention)):
        return None
    body = with_kernel or in_tiles

    def compute(*arrays: jax.Array) -> Arrays:
        pairs = zip(attention.leaves, arrays, strict=True)
        leaves = {leaf: labelled(leaf, array) for leaf, array in pairs}
        return [laid_out(attention.result, body(leaves))]

    operands = [leaf.var for leaf in attention.leaves]
    return replaced(attention.last.replace(invars=operands), compute)

"""The pass that runs a long attention without ever holding all of its scores.

`formula.py` reads an attention out of a graph, whichever layers made it. `tiles.py`
computes that a few queries at a time, and `fused.py` with cuDNN. A graph that returns
the scores or the pattern, or uses them for anything else, is left as it is.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend import core as jex_core

from ...._base.aliases import Arrays, Eqn, Operand
from ...._base.internals import is_jaxs_softmax
from ...graph import Graph, consts_of, size_of
from ...scalars import open_jaxprs
from ..bodies import replaced
from ..order import drop_dead_code
from . import fused, tiles
from .evaluation import labelled, laid_out
from .formula import Attention, Finder


def shrink_attention(graph: Graph, is_final: bool = True) -> Graph:
    """`is_final` is false for a graph that is yet to be differentiated."""
    if not {"exp", "dot_general"} <= graph.traits.primitives:
        return graph
    if max(map(size_of, _results(graph))) < tiles.MIN_SCORES:
        return graph
    eqns: list[Eqn] = []
    flat = Graph(graph.invars, eqns, _inlined(graph, graph.invars, eqns))
    finder = Finder(flat)
    found = [finder.attention_ending_in(eqn) for eqn in eqns]
    new = [_replacement(x, is_final) if x else None for x in found]
    if not any(new):
        return graph
    lines = [x for old, own in zip(eqns, new, strict=True) for x in own or [old]]
    return drop_dead_code(flat.with_eqns(lines))


def _body(eqn: Eqn) -> Graph | None:
    """What a call does, if putting that in its place loses no derivative rule."""
    name = eqn.primitive.name
    is_softmax = name == "custom_jvp_call" and is_jaxs_softmax(eqn)
    if eqn.effects or not (name == "jit" or is_softmax):
        return None
    return next((Graph.of(x) for x in open_jaxprs(eqn) if not consts_of(x)), None)


def _results(graph: Graph) -> Iterator[Operand]:
    for eqn in graph.eqns:
        yield from eqn.outvars
        if body := _body(eqn):
            yield from _results(body)


def _inlined(graph: Graph, inputs: Sequence[Operand], eqns: list[Eqn]) -> list[Operand]:
    """Adds a graph's equations to `eqns`, with new variables. Returns its outputs."""

    def add(eqn: Eqn, operands: list[Any]) -> Sequence[Operand]:
        if body := _body(eqn):
            return _inlined(body, operands, eqns)
        results = [jex_core.Var(x.aval) for x in eqn.outvars]
        eqns.append(eqn.replace(invars=operands, outvars=results))
        return results

    return graph.interpret(inputs, lambda literal: literal, add)


def _replacement(attention: Attention, is_final: bool) -> list[Eqn] | None:
    eqn, operands = attention.last, [x.var for x in attention.leaves]
    plain = functools.partial(tiles.in_tiles, attention, is_final)
    function = is_final and fused.with_cudnn(attention, plain)
    if not (function or tiles.is_worth_it(attention)):
        return None

    def compute(*arrays: jax.Array) -> Arrays:
        pairs = zip(attention.leaves, arrays, strict=True)
        leaves = {leaf: labelled(leaf, array) for leaf, array in pairs}
        return [laid_out(attention.result, (function or plain)(leaves))]

    return replaced(eqn.replace(invars=operands), compute)

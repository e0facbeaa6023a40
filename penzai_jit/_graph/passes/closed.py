"""Adds the closed blocks to a graph that was traced without their weights.

JAX's work for each input and each operand would make a trace cost as much for a block
that has not changed as for one that has. So the weights of closed blocks are no inputs
of the trace, and two placeholders stand in it for what uses them.
"""

import dataclasses
from collections.abc import Sequence

import jax
from jax.extend import core as jex_core

from ..._base.aliases import Arrays, Aval, Avals, Eqn, Operand
from ..graph import Graph, avals_of


@dataclasses.dataclass(frozen=True, eq=False)
class RegionTemplate:
    """A region call, to be repeated on other operands.

    Attributes:
        eqn: The call.
        sources: For each of its operands, the position among the region's inputs.
        outputs: For each of the region's outputs, the position among its results.
    """

    eqn: Eqn
    sources: list[int]
    outputs: list[int]

    @staticmethod
    def of(graph: Graph) -> "RegionTemplate | None":
        """The template of a graph that is one such call, or None for any other."""
        if len(graph.eqns) != 1:
            return None
        (eqn,) = graph.eqns
        sources = _positions_among(graph.invars, eqn.invars)
        outputs = _positions_among(eqn.outvars, graph.outvars)
        if eqn.effects or sources is None or outputs is None:
            return None
        return RegionTemplate(eqn, sources, outputs)


def _positions_among(
    candidates: Sequence[Operand], operands: Sequence[Operand]
) -> list[int] | None:
    """The position of each operand, or None if one is no candidate."""
    positions = {id(var): position for position, var in enumerate(candidates)}
    if all(id(operand) in positions for operand in operands):
        return [positions[id(operand)] for operand in operands]
    return None


_call_p = jex_core.Primitive("penzai_jit_closed_call")
_call_p.multiple_results = True
_weights_p = jex_core.Primitive("penzai_jit_closed_weights")
_weights_p.multiple_results = True


@_call_p.def_abstract_eval
def _call_types(*_: Aval, template: RegionTemplate, weights: range) -> Avals:
    return avals_of(template.eqn.outvars)


@_weights_p.def_abstract_eval
def _weight_types(_: Aval, *, weights: range, avals: tuple[Aval, ...]) -> Avals:
    return avals


def closed_call(template: RegionTemplate, weights: range, others: Arrays) -> Arrays:
    """Stands for a region call on the inputs at these positions, and some others."""
    results = _call_p.bind(*others, template=template, weights=weights)
    return [results[position] for position in template.outputs]


def closed_weights(weights: range, avals: Avals, anchor: jax.Array) -> Arrays:
    """Tracers for the inputs at these positions, for a block that has to be built.

    `anchor` is any tracer of the trace. Without an operand, JAX might try to compute
    the results at once.
    """
    return _weights_p.bind(anchor, weights=weights, avals=tuple(avals))


def add_closed_blocks(graph: Graph, avals: Avals, traced: Sequence[int]) -> Graph:
    """Gives a graph all the call's arrays as inputs, and replaces the placeholders.

    Args:
        graph: The trace, whose first inputs are its constants.
        avals: The type of each of the call's arrays.
        traced: The positions of the arrays that were inputs of the trace.
    """
    constant_count = len(graph.invars) - len(traced)
    known = dict(zip(traced, graph.invars[constant_count:], strict=True))
    for eqn in graph.eqns:
        if eqn.primitive is _weights_p:
            pairs = zip(eqn.params["weights"], eqn.outvars, strict=True)
            known |= {i: var for i, var in pairs if type(var) is jex_core.Var}
    inputs = [known.get(i) or jex_core.Var(aval) for i, aval in enumerate(avals)]
    eqns = []
    for eqn in graph.eqns:
        if eqn.primitive is _call_p:
            eqns.append(_region_call(eqn, inputs))
        elif eqn.primitive is not _weights_p:
            eqns.append(eqn)
    return Graph([*graph.invars[:constant_count], *inputs], eqns, graph.outvars)


def _region_call(placeholder: Eqn, inputs: Sequence[jex_core.Var]) -> Eqn:
    template = placeholder.params["template"]
    weights = placeholder.params["weights"]
    operands = [*inputs[weights.start : weights.stop], *placeholder.invars]
    return template.eqn.replace(
        invars=[operands[position] for position in template.sources],
        outvars=placeholder.outvars,
        source_info=placeholder.source_info,  # It has the region's path.
    )

"""The JVP, linearization, transpose and batched version of a graph that has been cut.

Each function takes `Pieces` and builds new `Pieces`. `graphs.py` transforms the pieces
one at a time, so equal blocks are transformed once, and after an edit only the changed
piece is transformed again. This module connects the results.

Throughout, values are register numbers and not arrays. A list such as `values` or
`tangents` is indexed by a register of the old pieces, and holds a register of the new
ones. A tangent of None is known to be zero.
"""

from typing import NamedTuple

from ..._base.aliases import Avals
from ..._base.sequences import chosen, present, spread
from ..graph import Graph
from ..pieces import Piece, Pieces
from . import graphs
from .graphs import Axis, Flags
from .masks import BatchAxes


class _LinearStep(NamedTuple):
    """The linear half of one piece that a tangent reaches."""

    piece: Piece  # The old piece.
    graph: Graph  # Its linear graph.
    active: Flags  # Which of the old piece's inputs have a tangent.
    residuals: list[int]  # Registers of the forward pieces.


class Transformed(NamedTuple):
    """Transformed pieces, and a mask that says how to read their outputs."""

    pieces: Pieces
    mask: Flags  # Which outputs have a tangent, or which linear inputs a cotangent.


def _tangent_avals(pieces: Pieces, active: Flags) -> Avals:
    return [aval.to_tangent_aval() for aval in chosen(active, pieces.in_avals)]


def pushed_forward(old: Pieces, active: Flags) -> Transformed:
    """Returns the JVP, `(*inputs, *tangents) -> (*outputs, *output tangents)`."""
    new = old.derived([*old.in_avals, *_tangent_avals(old, active)])
    values = list(range(len(active)))
    tangents = spread(active, range(len(active), len(new.avals)))
    for graph, inputs, outputs, path in old.in_order:
        operands = [values[i] for i in inputs]
        in_tangents = [tangents[i] for i in inputs]
        if present(in_tangents):
            jvp_graph, mask = graphs.pushed_forward(
                graphs.prepared(graph), _are_present(in_tangents)
            )
            produced = new.call(jvp_graph, operands + present(in_tangents), path)
            values += produced[: len(outputs)]
            tangents += spread(mask, produced[len(outputs) :])
        else:
            values += new.add(graph, operands, path)
            tangents += [None] * len(outputs)
    results = [tangents[i] for i in old.outputs]
    new.outputs = [values[i] for i in old.outputs] + present(results)
    return Transformed(new, _are_present(results))


def linearized(old: Pieces, active: Flags) -> tuple[Pieces, Transformed]:
    """Splits the JVP into forward pieces and pieces that are linear in the tangents.

    Returns:
        The forward pieces, `(*inputs) -> (*outputs, *residuals)`, and the linear ones,
        `(*residuals, *active tangents) -> (*nonzero tangents)`, with their mask.
    """
    forward = old.derived(old.in_avals)
    values = list(range(len(active)))
    is_active = list(active)  # For each old register, whether it has a tangent.
    steps: list[_LinearStep] = []
    for piece in old.in_order:
        graph, inputs, outputs, path = piece
        operands = [values[i] for i in inputs]
        flags = tuple(is_active[i] for i in inputs)
        if any(flags):
            halves = graphs.linearized(graphs.prepared(graph), flags)
            produced = forward.call(halves.forward, operands, path)
            values += produced[: len(outputs)]
            is_active += halves.mask
            saved = produced[len(outputs) :]
            steps.append(_LinearStep(piece, halves.linear, flags, saved))
        else:
            values += forward.add(graph, operands, path)
            is_active += [False] * len(outputs)
    residuals = list(dict.fromkeys(x for step in steps for x in step.residuals))
    forward.outputs = [values[i] for i in old.outputs] + residuals

    # Build the linear pieces, whose first inputs are those residuals.
    residual_index = {register: index for index, register in enumerate(residuals)}
    residual_avals = [forward.avals[i] for i in residuals]
    linear = old.derived([*residual_avals, *_tangent_avals(old, active)])
    active_inputs = chosen(active, range(len(active)))
    tangent_inputs = range(len(residuals), len(linear.avals))
    tangents = dict(zip(active_inputs, tangent_inputs, strict=True))
    for step in steps:
        operands = [residual_index[i] for i in step.residuals]
        operands += [tangents[i] for i in chosen(step.active, step.piece.inputs)]
        produced = linear.call(step.graph, operands, step.piece.path)
        active_outputs = [i for i in step.piece.outputs if is_active[i]]
        tangents.update(zip(active_outputs, produced, strict=True))
    mask = tuple(is_active[i] for i in old.outputs)
    linear.outputs = [tangents[i] for i in chosen(mask, old.outputs)]
    return forward, Transformed(linear, mask)


def transposed(old: Pieces, linear: Flags, has_cotangent: Flags) -> Transformed:
    """Returns the transpose of pieces that are linear in some of their inputs.

    The new pieces compute `(*nonlinear inputs, *output cotangents) -> (*input
    cotangents)`. The arguments and the mask are as for `graphs.transposed`.
    """
    nonlinear = [not flag for flag in linear]
    seeded_outputs = chosen(has_cotangent, old.outputs)
    avals = [old.avals[i].to_ct_aval() for i in seeded_outputs]
    new = old.derived([*chosen(nonlinear, old.in_avals), *avals])
    # Pieces that read no linear value run forward, as they are. In `known`, None marks
    # a register that depends on a linear input.
    known = spread(nonlinear, range(sum(nonlinear)))
    linear_pieces: list[Piece] = []
    for piece in old.in_order:
        operands = [known[i] for i in piece.inputs]
        if None in operands:
            known += [None] * len(piece.outputs)
            linear_pieces.append(piece)
        else:
            known += new.add(piece.graph, operands, piece.path)

    cotangents: dict[int, int] = {}

    def accumulate(register: int, part: int, path: str) -> None:
        """Adds the new register `part` to the cotangent of the old `register`."""
        if register in cotangents:
            addition = graphs.addition(new.avals[part])
            (part,) = new.add(addition, [cotangents[register], part], path)
        cotangents[register] = part

    # The backward pass: seed the outputs, then transpose the linear pieces in reverse.
    for part, register in enumerate(seeded_outputs, sum(nonlinear)):
        accumulate(register, part, path="")
    for graph, inputs, outputs, path in reversed(linear_pieces):
        out_cotangents = [cotangents.get(i) for i in outputs]
        operands = [known[i] for i in inputs]
        if present(out_cotangents):
            flags = tuple(x is None for x in operands)
            backward, mask = graphs.transposed(
                graph, flags, _are_present(out_cotangents)
            )
            produced = new.call(
                backward, present(operands) + present(out_cotangents), path
            )
            reached = chosen(mask, chosen(flags, inputs))
            for register, part in zip(reached, produced, strict=True):
                accumulate(register, part, path)
    results = [cotangents.get(i) for i in chosen(linear, range(len(linear)))]
    new.outputs = present(results)
    return Transformed(new, _are_present(results))


def batched(
    old: Pieces, axis: Axis, avals: Avals, in_axes: BatchAxes
) -> tuple[Pieces, BatchAxes]:
    """Returns the pieces under `vmap`, and the batch axis of each output or None.

    `avals` are the inputs' types with their batch axes, which `in_axes` locates. A
    piece that has no batched input and uses no named axis is kept as it is.
    """
    new = old.derived(avals)
    values = list(range(len(avals)))
    axes = list(in_axes)
    for graph, inputs, outputs, path in old.in_order:
        operands = [values[i] for i in inputs]
        operand_axes = tuple(axes[i] for i in inputs)
        if present(operand_axes) or graphs.uses_axis(graph):
            types = tuple(new.avals[i] for i in operands)
            mapped, mask = graphs.batched(graph, axis, types, operand_axes)
            values += new.call(mapped, operands, path)
            axes += [0 if flag else None for flag in mask]
        else:
            values += new.add(graph, operands, path)
            axes += [None] * len(outputs)
    new.outputs = [values[i] for i in old.outputs]
    return new, [axes[i] for i in old.outputs]


def _are_present(registers: list[int | None]) -> Flags:
    return tuple(register is not None for register in registers)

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
from ..pieces import Piece, Pieces
from . import graphs
from .graphs import Axis, Flags
from .masks import BatchAxes


class Transformed(NamedTuple):
    pieces: Pieces
    mask: Flags  # Which outputs have a tangent, or which linear inputs a cotangent.


def _tangent_avals(pieces: Pieces, active: Flags) -> Avals:
    return [aval.to_tangent_aval() for aval in chosen(active, pieces.in_avals)]


def pushed_forward(old: Pieces, active: Flags) -> Transformed:
    """Returns the JVP, `(*inputs, *tangents) -> (*outputs, *output tangents)`."""
    new, count = Pieces([*old.in_avals, *_tangent_avals(old, active)]), len(active)
    values, tangents = list(range(count)), spread(active, range(count, len(new.avals)))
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
    # Build the forward pieces. For each piece that a tangent reaches, `steps` keeps its
    # linear graph, which of its inputs are active, and its residuals' registers.
    forward, values = Pieces(old.in_avals), list(range(len(active)))
    is_active, steps = list(active), list[tuple[Piece, Flags, list[int]]]()
    for piece in old.in_order:
        graph, inputs, outputs, path = piece
        operands = [values[i] for i in inputs]
        flags = tuple(is_active[i] for i in inputs)
        if any(flags):
            forward_graph, linear_graph, mask = graphs.linearized(
                graphs.prepared(graph), flags
            )
            produced = forward.call(forward_graph, operands, path)
            values += produced[: len(outputs)]
            is_active += mask
            steps.append(
                (piece._replace(graph=linear_graph), flags, produced[len(outputs) :])
            )
        else:
            values += forward.add(graph, operands, path)
            is_active += [False] * len(outputs)
    residuals = list(dict.fromkeys(x for _, _, saved in steps for x in saved))
    forward.outputs = [values[i] for i in old.outputs] + residuals

    # Build the linear pieces, whose first inputs are those residuals.
    residual_index = {register: index for index, register in enumerate(residuals)}
    avals = [forward.avals[i] for i in residuals]
    linear = Pieces([*avals, *_tangent_avals(old, active)])
    active_inputs = chosen(active, range(len(active)))
    tangents = dict(
        zip(active_inputs, range(len(avals), len(linear.avals)), strict=True)
    )
    for (graph, inputs, outputs, path), flags, saved in steps:
        operands = [residual_index[i] for i in saved] + [
            tangents[i] for i in chosen(flags, inputs)
        ]
        active_outputs = [i for i in outputs if is_active[i]]
        tangents.update(
            zip(active_outputs, linear.call(graph, operands, path), strict=True)
        )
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
    new = Pieces([*chosen(nonlinear, old.in_avals), *avals])
    # Pieces that read no linear value run forward, as they are. In `known`, None marks
    # a register that depends on a linear input.
    known, linear_pieces = spread(nonlinear, range(sum(nonlinear))), list[Piece]()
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
        accumulate(register, part, "")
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
    new, values, axes = Pieces(avals), list(range(len(avals))), list(in_axes)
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

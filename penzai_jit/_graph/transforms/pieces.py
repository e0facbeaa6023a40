"""JAX's transformations of a graph that has been cut, as other such graphs.

Each piece is transformed on its own, so that after an edit only a new piece is. What is
left to do here is to keep track of the registers.
"""

from typing import NamedTuple

from ..._base.aliases import Avals
from ..._base.sequences import chosen, present, spread
from ..pieces import Piece, Pieces
from . import graphs
from .graphs import Axis, Flags
from .peek import BatchAxes


class Transformed(NamedTuple):
    pieces: Pieces
    mask: Flags  # As for a `Derived` graph.


def _tangent_avals(pieces: Pieces, active: Flags) -> Avals:
    return [aval.to_tangent_aval() for aval in chosen(active, pieces.in_avals)]


def pushed_forward(old: Pieces, active: Flags) -> Transformed:
    """From the inputs and their tangents, to the outputs and theirs."""
    new, count = Pieces([*old.in_avals, *_tangent_avals(old, active)]), len(active)
    values, tangents = list(range(count)), spread(active, range(count, len(new.avals)))
    for graph, inputs, outputs, path in old.in_order:
        given, seeds = [values[i] for i in inputs], [tangents[i] for i in inputs]
        if present(seeds):
            both, mask = graphs.pushed_forward(graph, _are_present(seeds))
            found = new.call(both, given + present(seeds), path)
            values += found[: len(outputs)]
            tangents += spread(mask, found[len(outputs) :])
        else:
            values += new.add(graph, given, path)
            tangents += [None] * len(outputs)
    results = [tangents[i] for i in old.outputs]
    new.outputs = [values[i] for i in old.outputs] + present(results)
    return Transformed(new, _are_present(results))


def linearized(old: Pieces, active: Flags) -> tuple[Pieces, Transformed]:
    """Pieces for the outputs and then residuals, and for the tangents from those."""
    forward, values = Pieces(old.in_avals), list(range(len(active)))
    is_active, steps = list(active), list[tuple[Piece, Flags, list[int]]]()
    for piece in old.in_order:
        graph, inputs, outputs, path = piece
        given, flags = [values[i] for i in inputs], tuple(is_active[i] for i in inputs)
        if any(flags):
            first, second, mask = graphs.linearized(graph, flags)
            found = forward.call(first, given, path)
            values += found[: len(outputs)]
            is_active += mask
            steps.append((piece._replace(graph=second), flags, found[len(outputs) :]))
        else:
            values += forward.add(graph, given, path)
            is_active += [False] * len(outputs)
    residuals = list(dict.fromkeys(x for _, _, saved in steps for x in saved))
    forward.outputs = [values[i] for i in old.outputs] + residuals

    places = {register: place for place, register in enumerate(residuals)}
    avals = [forward.avals[i] for i in residuals]
    linear = Pieces([*avals, *_tangent_avals(old, active)])
    seeded = chosen(active, range(len(active)))
    tangents = dict(zip(seeded, range(len(avals), len(linear.avals)), strict=True))
    for (graph, inputs, outputs, path), flags, saved in steps:
        given = [places[i] for i in saved] + [
            tangents[i] for i in chosen(flags, inputs)
        ]
        made = [i for i in outputs if is_active[i]]
        tangents.update(zip(made, linear.call(graph, given, path), strict=True))
    mask = tuple(is_active[i] for i in old.outputs)
    linear.outputs = [tangents[i] for i in chosen(mask, old.outputs)]
    return forward, Transformed(linear, mask)


def transposed(old: Pieces, linear: Flags, given: Flags) -> Transformed:
    """From the other inputs and the `given` cotangents, to the `linear` inputs'."""
    fixed, seeded = [not flag for flag in linear], chosen(given, old.outputs)
    avals = [old.avals[i].to_ct_aval() for i in seeded]
    new = Pieces([*chosen(fixed, old.in_avals), *avals])
    known, later = spread(fixed, range(sum(fixed))), list[Piece]()
    for piece in old.in_order:
        operands = [known[i] for i in piece.inputs]
        if None in operands:
            known += [None] * len(piece.outputs)
            later.append(piece)
        else:
            known += new.add(piece.graph, operands, piece.path)

    cotangents: dict[int, int] = {}

    def accumulate(register: int, part: int, path: str) -> None:
        if register in cotangents:
            addition = graphs.addition(new.avals[part])
            (part,) = new.add(addition, [cotangents[register], part], path)
        cotangents[register] = part

    for part, register in enumerate(seeded, sum(fixed)):
        accumulate(register, part, "")
    for graph, inputs, outputs, path in reversed(later):
        seeds, operands = (
            [cotangents.get(i) for i in outputs],
            [known[i] for i in inputs],
        )
        if present(seeds):
            flags = tuple(x is None for x in operands)
            backward, mask = graphs.transposed(graph, flags, _are_present(seeds))
            found = new.call(backward, present(operands) + present(seeds), path)
            reached = chosen(mask, chosen(flags, inputs))
            for register, part in zip(reached, found, strict=True):
                accumulate(register, part, path)
    results = [cotangents.get(i) for i in chosen(linear, range(len(linear)))]
    new.outputs = present(results)
    return Transformed(new, _are_present(results))


def batched(
    old: Pieces, axis: Axis, avals: Avals, in_axes: BatchAxes
) -> tuple[Pieces, BatchAxes]:
    """Pieces for inputs with these batch axes, and the axes of their outputs."""
    new, values, axes = Pieces(avals), list(range(len(avals))), list(in_axes)
    for graph, inputs, outputs, path in old.in_order:
        given, own = [values[i] for i in inputs], tuple(axes[i] for i in inputs)
        if present(own) or graphs.uses_axis(graph):
            types = tuple(new.avals[i] for i in given)
            mapped, mask = graphs.batched(graph, axis, types, own)
            values += new.call(mapped, given, path)
            axes += [0 if flag else None for flag in mask]
        else:
            values += new.add(graph, given, path)
            axes += [None] * len(outputs)
    new.outputs = [values[i] for i in old.outputs]
    return new, [axes[i] for i in old.outputs]


def _are_present(registers: list[int | None]) -> Flags:
    return tuple(register is not None for register in registers)

"""Links the pieces of a trace into a plan of shared executables."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax

from .._base.aliases import Arrays
from .._graph import passes
from .._graph.pieces import Pieces, cut
from .._graph.plan import Instruction, Plan
from .._trace.trace import Trace
from . import recipes
from .donation import Offer, donations
from .executable import Executable, executable_for
from .meshes import run_on_mesh


class Launch(NamedTuple):
    """One run of an executable: on some registers, and then on its packed scalars."""

    executable: Executable
    inputs: list[int]
    scalars: Arrays
    path: str
    outputs: range
    recipe: bytes  # Stands for the executable with these scalars.
    copied: list[int] | None
    """On a mesh, the positions of the operands that may be kept on every device."""

    def function(self) -> Callable[..., Arrays]:
        """Takes the values of the registers in `inputs`."""
        run, scalars = self.executable.run, self.scalars
        if self.copied is not None:
            run = functools.partial(run_on_mesh, run, self.copied)
        return (lambda *args: run(*args, *scalars)) if scalars else run


class Linked:
    """Pieces that are ready to run on real arrays.

    `gifts` maps registers of inputs to those of outputs. `donated` has the inputs
    whose memory could really be given.
    """

    def __init__(self, pieces: Pieces, gifts: Mapping[int, int]) -> None:
        self.outputs = outputs = pieces.outputs
        last_user = {reg: piece for piece in pieces.in_order for reg in piece.inputs}
        self.donated: list[int] = []
        self.launches: list[Launch] = []
        for piece in pieces.in_order:
            # JAX pairs donated inputs with outputs in order, so they follow those.
            given_up = [
                (gifts[register], position)
                for position, register in enumerate(piece.inputs)
                if register in gifts
                and last_user[register] is piece
                and piece.inputs.count(register) == 1
                and gifts[register] in piece.outputs
            ]
            positions = tuple(position for _, position in sorted(given_up))
            self.donated += [piece.inputs[position] for position in positions]
            executable, vectors = executable_for(piece.graph, positions)
            inputs = [piece.inputs[position] for position in executable.order]
            with jax.core.eval_context():
                scalars = list(map(jax.device_put, vectors))
            recipe = recipes.digest(executable.serial, *vectors)
            copied = None
            if executable.is_on_mesh:
                # The call's own inputs that are not donated, and then the scalars.
                kept = range(len(positions), len(inputs))
                copied = [i for i in kept if inputs[i] < len(pieces.in_avals)]
                copied += range(len(inputs), len(inputs) + len(scalars))
            place = piece.path, piece.outputs
            self.launches.append(
                Launch(executable, inputs, scalars, *place, recipe, copied)
            )
        code = [Instruction(x.function(), x.inputs) for x in self.launches]
        self.plan = Plan(len(pieces.in_avals), code, outputs)
        self.is_compiled = False  # For at least one placement of the inputs.


def pieces_of(trace: Trace, reuses: bool) -> Pieces:
    rewrites = passes.BEFORE_CUT_FOR_REUSE if reuses else passes.BEFORE_CUT
    return cut(trace.graph, trace.is_cut, rewrites)


def link(trace: Trace, offer: Offer | None, reuses: bool) -> Linked:
    pieces = pieces_of(trace, reuses)
    return Linked(pieces, donations(pieces, trace, offer) if offer else {})

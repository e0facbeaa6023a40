"""Links the pieces of a trace into a plan of shared executables."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from .._base.aliases import Arrays
from .._graph import passes
from .._graph.graph import Graph
from .._graph.pieces import Piece, Pieces, cut
from .._graph.plan import Instruction, Plan
from .._trace.trace import Trace
from . import recipes
from .donation import DonationPolicy, choose_donations
from .executable import Executable, executable_for
from .meshes import run_on_mesh


class Launch(NamedTuple):
    """One run of an executable, which stands for one piece in a plan.

    Attributes:
        executable: The piece's program.
        inputs: The registers that it reads, in the order in which it takes them.
        scalars: The packed scalars, which it takes after those.
        path: The piece's path from the body.
        outputs: The registers that it fills.
        recipe: Stands for the executable with these scalars.
        replicated: On a mesh, the positions of the operands that may be kept on every
            device. Otherwise None.
    """

    executable: Executable
    inputs: list[int]
    scalars: Arrays
    path: str
    outputs: range
    recipe: bytes
    replicated: list[int] | None

    def function(self) -> Callable[..., Arrays]:
        """Returns a function of the values of the registers in `inputs`."""
        run = self.executable.run
        scalars = self.scalars
        if self.replicated is not None:
            run = functools.partial(run_on_mesh, run, self.replicated)
        if not scalars:
            return run
        return lambda *args: run(*args, *scalars)


class Linked:
    """Pieces that are ready to run on real arrays.

    Args:
        pieces: A graph, cut into programs.
        donations: From the register of each input that may be donated, to that of the
            output which would get its memory.

    Attributes:
        launches: One for each piece, in order.
        plan: Runs the launches.
        outputs: The registers of the graph's outputs.
        donated: The registers of the inputs that are really donated.
        is_compiled: Whether it is compiled for at least one placement of the inputs.
    """

    def __init__(self, pieces: Pieces, donations: Mapping[int, int]) -> None:
        self.outputs = pieces.outputs
        self.donated: list[int] = []
        self.launches: list[Launch] = []
        input_count = len(pieces.in_avals)
        last_reader = {
            register: piece for piece in pieces.in_order for register in piece.inputs
        }
        program_for = functools.cache(_program_for)  # Equal blocks have one graph.
        for piece in pieces.in_order:
            positions = _donated_positions(piece, donations, last_reader)
            self.donated += [piece.inputs[position] for position in positions]
            varies = pieces.has_varying_glue and not piece.path
            program = program_for(piece.graph, positions, varies=varies)
            self.launches.append(
                _launch_of(piece, program, len(positions), input_count)
            )
        code = [
            Instruction(launch.function(), launch.inputs) for launch in self.launches
        ]
        self.plan = Plan(input_count, code, self.outputs)
        self.is_compiled = False


def _donated_positions(
    piece: Piece, donations: Mapping[int, int], last_reader: Mapping[int, Piece]
) -> tuple[int, ...]:
    """The positions of the inputs that a piece can donate to its own outputs."""
    if not donations:
        return ()
    pairs = [
        (donations[register], position)
        for position, register in enumerate(piece.inputs)
        if register in donations
        and last_reader[register] is piece
        and piece.inputs.count(register) == 1
        and donations[register] in piece.outputs
    ]
    # JAX pairs donated inputs with outputs in order, so they follow those.
    return tuple(position for _, position in sorted(pairs))


class _Program(NamedTuple):
    """An executable with one graph's scalars, and the recipe that stands for both."""

    executable: Executable
    scalars: Arrays
    recipe: bytes


def _program_for(graph: Graph, donated: tuple[int, ...], *, varies: bool) -> _Program:
    executable, packed = executable_for(graph, donated, varies=varies)
    with jax.core.eval_context():
        scalars = list(map(jax.device_put, packed))
    recipe = recipes.digest(executable.serial, *map(np.ndarray.tobytes, packed))
    return _Program(executable, scalars, recipe)


def _launch_of(
    piece: Piece, program: _Program, donated_count: int, input_count: int
) -> Launch:
    """A piece's launch. The first `input_count` registers are the call's."""
    executable, scalars, recipe = program
    inputs = [piece.inputs[position] for position in executable.order]
    replicated = None
    if executable.is_on_mesh:
        # The call's own inputs that are not donated, and then the scalars.
        not_donated = range(donated_count, len(inputs))
        replicated = [i for i in not_donated if inputs[i] < input_count]
        replicated += range(len(inputs), len(inputs) + len(scalars))
    return Launch(
        executable=executable,
        inputs=inputs,
        scalars=scalars,
        path=piece.path,
        outputs=piece.outputs,
        recipe=recipe,
        replicated=replicated,
    )


def pieces_of(trace: Trace, reuses: bool) -> Pieces:
    rewrites = passes.BEFORE_CUT_FOR_REUSE if reuses else passes.BEFORE_CUT
    return cut(
        trace.graph, trace.is_cut, rewrites, has_varying_glue=trace.has_varying_glue
    )


def link(trace: Trace, policy: DonationPolicy | None, *, reuses: bool) -> Linked:
    pieces = pieces_of(trace, reuses=reuses)
    donations = choose_donations(pieces, trace, policy) if policy else {}
    return Linked(pieces, donations)

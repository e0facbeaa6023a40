"""Links the pieces of a trace into a plan of shared executables."""

import collections
from typing import NamedTuple

import jax
from jax.extend import core as jex_core

from .._base.aliases import Arrays
from .._graph import passes
from .._graph.graph import Graph
from .._graph.pieces import Pieces
from .._graph.plan import Instruction, Plan
from .._trace.trace import Trace
from .executable import Executable, executable_for


class Launch(NamedTuple):
    """One run of an executable: on some registers, and then on its packed scalars."""

    executable: Executable
    inputs: list[int]
    scalars: Arrays
    path: str

    def instruction(self) -> Instruction:
        run, scalars = self.executable.run, self.scalars
        function = (lambda *args: run(*args, *scalars)) if scalars else run
        return Instruction(function, self.inputs)


class Linked:
    """A trace that is ready to run on real arrays.

    If it `donates`, the inputs in `donated` give up their memory for the new state.
    """

    def __init__(self, trace: Trace, donates: bool) -> None:
        pieces = Pieces(trace.graph, trace.is_cut, passes.BEFORE_CUT)
        outputs, donations = pieces.outputs, trace.results.donations if donates else {}
        if donates:
            _unalias(pieces, trace)
        last_user = {reg: piece for piece in pieces.in_order for reg in piece.inputs}
        self.donated: list[int] = []
        self.launches: list[Launch] = []
        for piece in pieces.in_order:
            # JAX pairs donated inputs with outputs in order, so they follow those.
            given_up = [
                (outputs[donations[register]], position)
                for position, register in enumerate(piece.inputs)
                if register in donations
                and last_user[register] is piece
                and piece.inputs.count(register) == 1
                and outputs[donations[register]] in piece.outputs
            ]
            positions = tuple(position for _, position in sorted(given_up))
            self.donated += [piece.inputs[position] for position in positions]
            executable, vectors = executable_for(piece.graph, positions)
            inputs = [piece.inputs[position] for position in executable.order]
            with jax.core.eval_context():
                scalars = list(map(jax.device_put, vectors))
            self.launches.append(Launch(executable, inputs, scalars, piece.path))
        code = [launch.instruction() for launch in self.launches]
        self.plan = Plan(len(trace.graph.invars), code, outputs)
        self.is_compiled = False  # For at least one placement of the inputs.


def _unalias(pieces: Pieces, trace: Trace) -> None:
    """Copies new state that shares its buffer, and any result that is old state.

    A later call may donate the first, and this call donates the second.
    """
    graph, results, outputs = trace.graph, trace.results, pieces.outputs
    uses = collections.Counter([*outputs, *range(len(graph.invars))])
    aliased = [i for i in results.state_outputs if uses[outputs[i]] > 1]
    returned = (i for i, reg in enumerate(outputs) if reg in results.donations)
    if aliased := list(dict.fromkeys([*aliased, *returned])):
        invars = [jex_core.Var(graph.outvars[i].aval) for i in aliased]
        given = [outputs[i] for i in aliased]
        copies = pieces.add(Graph(invars, [], invars), given, "")
        for index, register in zip(aliased, copies, strict=True):
            outputs[index] = register

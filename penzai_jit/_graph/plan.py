"""A straight line of compiled steps, and the loop that runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._base.sequences import picker
from .._xla.executable import Executable


@dataclasses.dataclass(frozen=True)
class Step:
    """One call. Its results go to the next free registers."""

    function: Callable[..., list[Any]]
    inputs: Sequence[int]
    path: str = ""
    """The region's path from the body, or "" for the code between regions."""
    executable: Executable | None = None


class Plan:
    """Steps over registers. The first hold the inputs, then come the constants.

    Attributes:
        is_compiled: Whether the steps have been compiled ahead for some placement.
    """

    def __init__(
        self,
        input_count: int,
        constants: Sequence[Any],
        steps: Sequence[Step],
        outputs: Sequence[int],
    ) -> None:
        self.constants = constants
        self.steps = steps
        self.is_compiled = False
        given = input_count + len(constants)
        last_use = {reg: i for i, step in enumerate(steps) for reg in step.inputs}
        dead: list[list[int]] = [[] for _ in steps]
        kept = set(outputs)
        for register, index in last_use.items():
            if register >= given and register not in kept:
                dead[index].append(register)
        self._code = [
            (step.function, picker(step.inputs), freed)
            for step, freed in zip(steps, dead, strict=True)
        ]
        self._outputs = picker(outputs)
        self._forwarded = [reg for reg in kept if reg < input_count]

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        registers = [*inputs, *self.constants]
        for function, operands, freed in self._code:
            registers += function(*operands(registers))
            for register in freed:
                registers[register] = None
        for register in self._forwarded:
            if isinstance(registers[register], np.ndarray):
                registers[register] = jax.device_put(registers[register])
        return self._outputs(registers)

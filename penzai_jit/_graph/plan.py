"""Runs a fixed sequence of calls, such as the executables of one trace."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.aliases import Ints
from .._base.sequences import picker


class Instruction(NamedTuple):
    """A call of `function` on the values of the registers in `inputs`."""

    function: Callable[..., Iterable[object]]
    inputs: Ints


class Plan:
    """A sequence of instructions that pass values through numbered registers.

    The inputs fill the first registers, and each instruction appends its results. If
    `f` and `g` each return a list of one value, this computes `g(f(a), b)`:

        Plan(2, [Instruction(f, [0]), Instruction(g, [2, 1])], outputs=[3])
    """

    def __init__(
        self, input_count: int, code: Sequence[Instruction], outputs: Ints
    ) -> None:
        last_use = {reg: i for i, line in enumerate(code) for reg in line.inputs}
        dead: list[list[int]] = [[] for _ in code]
        kept = set(outputs)
        for register, index in last_use.items():
            if register >= input_count and register not in kept:
                dead[index].append(register)
        self._code = [
            (line.function, picker(line.inputs), freed)
            for line, freed in zip(code, dead, strict=True)
        ]
        self._outputs = picker(outputs)
        self._forwarded = [reg for reg in kept if reg < input_count]

    def replacing(
        self, functions: Sequence[Callable[..., Iterable[object]] | None]
    ) -> "Plan":
        """A copy with other functions for its instructions. None keeps the old one."""
        plan = copy.copy(self)
        plan._code = [
            (new or old, operands, freed)
            for new, (old, operands, freed) in zip(functions, self._code, strict=True)
        ]
        return plan

    def run(self, inputs: Sequence[object]) -> Sequence[Any]:
        """Returns the outputs, and frees each intermediate after its last use."""
        registers = list(inputs)
        for function, operands, freed in self._code:
            registers += function(*operands(registers))
            for register in freed:
                registers[register] = None
        for register in self._forwarded:
            registers[register] = on_device(registers[register])
        return self._outputs(registers)


def on_device(x: Any) -> jax.Array:
    """Converts a NumPy array to a JAX array, and returns anything else unchanged.

    An input that is returned as it is passes through no executable, but must still come
    back as a JAX array, as from `jax.jit`. `float0` arrays exist only in NumPy.
    """
    is_numpy = isinstance(x, np.ndarray) and x.dtype != jax.dtypes.float0
    return jax.device_put(x) if is_numpy else x

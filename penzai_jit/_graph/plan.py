"""A straight line of calls, and the loop that runs it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.aliases import Ints
from .._base.sequences import picker


class Instruction(NamedTuple):
    """One call on some registers. Its results go to the next free ones."""

    function: Callable[..., Iterable[object]]
    inputs: Ints


class Plan:
    """Instructions over registers, the first of which hold the inputs."""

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

    def run(self, inputs: Sequence[object]) -> Sequence[Any]:
        """The outputs. Each intermediate is freed after its last use."""
        registers = list(inputs)
        for function, operands, freed in self._code:
            registers += function(*operands(registers))
            for register in freed:
                registers[register] = None
        for register in self._forwarded:
            registers[register] = on_device(registers[register])
        return self._outputs(registers)


def on_device(x: Any) -> jax.Array:
    """An output that is only a NumPy input must still come back as a JAX array."""
    is_numpy = isinstance(x, np.ndarray) and x.dtype != jax.dtypes.float0
    return jax.device_put(x) if is_numpy else x

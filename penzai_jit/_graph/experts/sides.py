"""The three arrays that a product with chosen experts relates.

They are the factors of one sum, over each token `t` and each of its choices `k`:

    neurons[t, k] @ matrices[chosen[t, k]] @ embeddings[t]

A product is that sum's gradient by one side, computed from the other two. So each of
its transposes is one of the other two products.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from ..._base.aliases import Axes

T = TypeVar("T")


class Side(enum.Enum):
    """One of the three arrays. `chosen` has the shape `[*stack, *tokens, choices]`.

    Each entry of the stack has matrices of its own, which all its tokens share.
    """

    EMBEDDINGS = enum.auto()  # [*stack, *tokens, width]
    NEURONS = enum.auto()  # [*stack, *tokens, choices, neurons]
    MATRICES = enum.auto()  # [*stack, experts, neurons, width], or width first


class Product(NamedTuple):
    """Which product an equation is. It holds no size that padding could change.

    Attributes:
        result: The side that is computed.
        dtype: The result's. Sums are in at least float32, and are rounded once.
        matrices: The sizes `(experts, neurons, width)`.
        width_first: Whether each matrix is stored as `[width, neurons]`.
        stack_rank: How many dimensions the stack has.
        precision: As for `jax.default_matmul_precision`.
    """

    result: Side
    dtype: np.dtype
    matrices: Axes
    width_first: bool
    stack_rank: int
    precision: str | None

    @property
    def operands(self) -> list[Side]:
        """The sides that are given, in the order in which they follow `chosen`."""
        return [side for side in Side if side is not self.result]

    def dimensions(
        self, side: Side, *, chosen: Sequence[T], matrices: Sequence[T]
    ) -> tuple[T, ...]:
        """A side's sizes or labels, from those of `chosen` and of a set of matrices."""
        experts, neurons, width = matrices
        if side is Side.EMBEDDINGS:
            return *chosen[:-1], width
        if side is Side.NEURONS:
            return *chosen, neurons
        matrix = (width, neurons) if self.width_first else (neurons, width)
        return *chosen[: self.stack_rank], experts, *matrix

    def result_shape(self, chosen: Axes) -> Axes:
        return self.dimensions(self.result, chosen=chosen, matrices=self.matrices)

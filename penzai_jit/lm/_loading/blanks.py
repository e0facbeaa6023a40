"""Lets a family build its model without values, and notes where each would be."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray

from .._checkpoints.weights import Sizes, Stored


class Wanted(NamedTuple):
    """The stored pieces that make up a weight, and that weight's axes."""

    pieces: Sequence[Stored]
    axes: Sizes


class Blanks:
    """Stands in for a `Checkpoint`, and gives a parameter only a shape and a type."""

    def __init__(self) -> None:
        self.wanted: dict[int, Wanted] = {}  # By the id of what stands for the value.

    def parameter(
        self,
        label: str,
        pieces: Sequence[Stored],
        axes: Sizes,
        dtype: np.dtype,
        put: object,
    ) -> pz.ParameterValue[NamedArray]:
        spec = jax.ShapeDtypeStruct(tuple(axes.values()), dtype)
        blank = NamedArray(collections.OrderedDict(axes), spec)
        self.wanted[id(blank)] = Wanted(pieces, axes)
        return pz.ParameterValue(value=blank, label=label)

    def tie(self, table: Stored, head: Stored) -> bool:
        self.tied = table.key, head.key
        return False

    def ignore(self, key: str) -> None:
        pass

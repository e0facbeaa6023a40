"""Short names for the types that every folder uses."""

import enum
import types
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.extend import core as jex_core

Args = tuple[object, ...]
Kwargs = dict[str, object]
Arrays = Sequence[jax.Array]
"""Inputs may also be NumPy arrays or, if nothing is to run, `jax.ShapeDtypeStruct`s."""
Sparse = Sequence[jax.Array | None]
"""Arrays with None in some places, such as for a tangent that is zero."""
Mask = Sequence[bool]
Axes = tuple[int, ...]
Ints = Sequence[int]
AxisNames = tuple[str, ...]

Aval = jax.core.ShapedArray
"""JAX's type of an array: its shape, dtype, weak type and sharding."""
Avals = Sequence[Aval]
Effects = frozenset[jex_core.Effect]
Eqn = jex_core.JaxprEqn
Jaxpr = jex_core.Jaxpr | jex_core.ClosedJaxpr
Operand = jex_core.Var | jex_core.Literal

Types = type | types.UnionType | tuple[type, ...]
Regions = Literal["auto"] | Types | Callable[[Any], bool] | None
"""The `regions` option of a wrapper."""
EffectMode = Literal["carry", "error"]
DonateMode = Literal["none", "all", "all-except-first", "warn", "warn-except-first"]
Renderer = Callable[..., object]
"""What treescope passes to a node, to render that node's children."""


class OwnRegions(enum.Enum):
    """What we put in place of a wrapper's `regions` option, for a trace of our own."""

    NESTED = "nested"
    """For a region's own trace, in which only wrappers and edits are regions."""

    GLUE = "glue"
    """For a basic layer in or beside a block, such as a norm or the embedding.

    It gets no program of its own: its equations join its parent's. Its trace is cached
    only so that an edit elsewhere need not trace it again.
    """

    FINDING_NANS = "none while JAX looks for NaNs"
    """Under `jax.debug_nans`. Each equation then names its layer."""

    __hash__ = object.__hash__  # An enum's own is written in Python.

    def __repr__(self) -> str:
        return repr(self.value)

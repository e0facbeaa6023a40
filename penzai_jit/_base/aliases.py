"""Short names for the types that every folder uses."""

import types
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.extend import core as jex_core

Args = tuple[object, ...]
Kwargs = dict[str, object]
Arrays = Sequence[jax.Array]
"""Inputs may also be NumPy arrays or, if nothing is to run, `jax.ShapeDtypeStruct`s."""
Mask = Sequence[bool]
Axes = tuple[int, ...]
AxisNames = tuple[str, ...]

Aval = jax.core.ShapedArray
"""JAX's type of an array: its shape, dtype, weak type and sharding."""
Effects = frozenset[jex_core.Effect]
Eqn = jex_core.JaxprEqn
Jaxpr = jex_core.Jaxpr | jex_core.ClosedJaxpr
Operand = jex_core.Var | jex_core.Literal

Regions = (
    Literal["auto"]
    | type
    | types.UnionType
    | tuple[type, ...]
    | Callable[[Any], bool]
    | None
)
"""The `regions` option of a wrapper."""
EffectMode = Literal["carry", "error"]
Renderer = Callable[..., object]
"""What treescope passes to a node, to render that node's children."""

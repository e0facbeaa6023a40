"""Short names for the types that every folder uses."""

from collections.abc import Sequence

import jax
from jax.extend import core as jex_core

Args = tuple[object, ...]
Kwargs = dict[str, object]
Arrays = Sequence[jax.Array]
"""Inputs may also be NumPy arrays or, if nothing is to run, `jax.ShapeDtypeStruct`s."""
Mask = Sequence[bool]
Axes = tuple[int, ...]

Aval = jax.core.ShapedArray
"""JAX's type of an array: its shape, dtype, weak type and sharding."""
Eqn = jex_core.JaxprEqn
Jaxpr = jex_core.Jaxpr | jex_core.ClosedJaxpr
Operand = jex_core.Var | jex_core.Literal

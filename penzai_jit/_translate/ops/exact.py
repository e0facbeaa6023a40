"""Quotients and logarithms that are exact wherever torch's are.

An error in the last bit matters once a result is rounded down or compared. XLA would
make `41 / 41` less than 1, and `log2(8192)` less than 13.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .table import Array, cast, is_float, with_gradient


def quotient(a: Array, b: Array | np.ndarray | float) -> Array:
    """Divides floats with one rounding, also if the divisor is constant or repeated."""
    is_power_of_two = isinstance(b, (int, float)) and abs(math.frexp(b)[0]) == 0.5
    if is_power_of_two or not is_float(a.dtype):
        return a / cast(b, a.dtype)
    return _divide(*jnp.broadcast_arrays(a, cast(b, a.dtype)))


@jax.custom_jvp
def _divide(a: Array, b: Array) -> Array:
    # XLA multiplies by the reciprocal of a divisor that is a constant or a broadcast,
    # and merges quotients. So both operands go through a choice that is never taken,
    # which XLA cannot know. It depends on each entry's place, so that it is no
    # broadcast itself, and on the operands, so that it varies along a `vmap` too.
    infinity = lax.optimization_barrier(cast(math.inf, a.dtype))
    for axis in range(a.ndim):
        infinity += lax.broadcasted_iota(a.dtype, a.shape, axis)
    never = jnp.maximum(a, b) > infinity
    return jnp.where(never, 0, a) / jnp.where(never, 1, b)


@_divide.defjvp
def _divide_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    """JAX's own rule squares the divisor, which overflows for a tiny one."""
    a, b = primals
    a_tangent, b_tangent = tangents
    result = _divide(a, b)
    return result, (a_tangent - result * b_tangent) / b


def mean(x: Array, axes: Sequence[int], keepdims: bool = False) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    return quotient(x.sum(axes, keepdims=keepdims), count)


def logarithm(x: Array, *, base: int) -> Array:
    """The exponent of the nearest power of `base`, plus the logarithm of the rest."""
    estimate = jnp.log(x) / math.log(base)
    if not is_float(x.dtype):
        return estimate
    limit = int(-math.log(jnp.finfo(x.dtype).tiny, base))
    whole = jnp.round(lax.stop_gradient(estimate)).clip(-limit, limit)
    rest = quotient(lax.stop_gradient(x), cast(base, x.dtype) ** whole)
    return with_gradient(whole + jnp.log(rest) / math.log(base), estimate)

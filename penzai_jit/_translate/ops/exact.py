"""Quotients, sums and logarithms that are exact wherever torch's are.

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
    if not is_float(a.dtype):
        return a / cast(b, a.dtype)
    divisor = cast(b, a.dtype)
    result = _divide(*jnp.broadcast_arrays(a, lax.stop_gradient(divisor)))
    return result / _relative(divisor) if isinstance(b, jax.Array) else result


def _relative(x: Array) -> Array:
    """Ones, whose derivative is that of `x` over its value.

    JAX's derivative of a quotient squares the divisor, which overflows for a tiny one.
    A rule of our own would hide the step from the passes for attention and sweeps.
    """
    fixed = lax.stop_gradient(x)
    is_usual = jnp.isfinite(fixed) & (fixed != 0)
    return 1 + jnp.where(is_usual, x - fixed, 0) / jnp.where(is_usual, fixed, 1)


def _divide(a: Array, b: Array) -> Array:
    # XLA multiplies by the reciprocal of a divisor that is a constant or a broadcast,
    # and merges quotients. So both operands go through a choice that is never taken,
    # which XLA cannot know. It depends on each entry's place, so that it is no
    # broadcast itself, and on the operands, so that it varies along a `vmap` too.
    infinity = lax.optimization_barrier(cast(math.inf, a.dtype))
    for axis in range(a.ndim):
        infinity += lax.broadcasted_iota(a.dtype, a.shape, axis)
    never = jnp.maximum(a, b) > infinity
    result = jnp.where(never, 0, a) / jnp.where(never, 1, b)
    if a.dtype == np.float32 and jax.default_backend() != "cpu":
        return _corrected(result, a, b)
    return result


def _corrected(estimate: Array, a: Array, b: Array) -> Array:
    """Mends the last two bits of `a / b`, which a GPU's division gets wrong."""
    fixed = lax.stop_gradient(estimate)
    remainder = lax.stop_gradient(a)
    for factor in _halves(fixed):
        for divisor in _halves(b):
            remainder -= factor * divisor
    correction = remainder / b
    # After an overflow or an underflow it is no small number.
    is_valid = abs(correction) < abs(fixed) * 2.0**-21
    return estimate + jnp.where(is_valid, correction, -0.0)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two terms of 12 bits that add up to a float32. Their products are exact."""
    high = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=11)
    return high, x - high


def unmerged(term: Array) -> Array:
    """Keeps XLA from adding constants first, which undoes `(x + 2**23) - 2**23`."""
    is_number = not term.ndim and is_float(term.dtype)
    return lax.optimization_barrier(term) if is_number else term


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

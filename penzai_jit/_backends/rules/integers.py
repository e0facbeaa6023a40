"""Bits and integer division."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._interop.libraries.base import UnsupportedError
from ..table import Implementation, Op, Rewrite, formula, native, rewrite, rule
from .common import as_signed, as_unsigned, bits_of, category

rule("and or xor not")(lambda op: getattr(op.lib.xp, f"bitwise_{op.name}"))
# The libraries agree with XLA on shifts by the full width or more.
rule("shift_left")(lambda op: lambda x, count: x << count)


@rule("shift_right_arithmetic shift_right_logical")
def _shift_right(op: Op) -> Implementation:
    def masked(x: Array, count: Array) -> Array:
        x = as_signed(x)
        count = as_signed(count)
        sign = np.array(np.iinfo(x.dtype).min, x.dtype)
        copies = lax.shift_right_arithmetic(sign, count) << 1
        mask = jnp.where((count >= 0) & (count < bits_of(x.dtype)), ~copies, 0)
        return lax.bitcast_convert_type((x >> count) & mask, op.dtype)

    is_logical = op.name == "shift_right_logical"
    stored_unsigned = category(op.dtype) == "u" and not op.lib.lacks(op.dtype)
    if is_logical == stored_unsigned:
        return lambda x, count: x >> count
    if is_logical:
        return Rewrite(masked)
    return Rewrite(lambda x, count: as_unsigned(as_signed(x) >> as_signed(count)))


def divide(op: Op) -> Implementation:
    """`div` or `rem`. As in XLA, `x / 0` has all bits set and `x % 0` is `x`."""
    xp = op.lib.xp

    def exact(x: Array, y: Array) -> tuple[Array, Array]:
        if not op.lib.lacks(x.dtype):
            # Not `fmod`, which CuPy computes in floats.
            floor = native(xp.floor_divide, op.out.shape, x.dtype, x, y)
            is_below = (floor < 0) & (floor * y != x)
            quotient = floor + is_below.astype(x.dtype)
            return quotient, x - quotient * y
        # Half of `x` is a valid signed number, and doubling is then off by at most one.
        is_huge = as_signed(y) < 0
        half, _ = exact(as_signed(x >> 1), jnp.where(is_huge, 1, as_signed(y)))
        guess = jnp.where(is_huge, 0, as_unsigned(half) << 1)
        quotient = guess + (x - guess * y >= y).astype(x.dtype)
        return quotient, x - quotient * y

    def guarded(x: Array, y: Array) -> Array:
        traps = y == 0
        if category(op.dtype) == "i":
            traps |= y == -1  # The lowest integer over -1 overflows.
        quotient, rest = exact(x, jnp.where(traps, 1, y))
        if op.name == "rem":
            return jnp.where(y == 0, x, rest)
        return jnp.where(y == 0, ~np.zeros((), x.dtype), jnp.where(traps, -x, quotient))

    return Rewrite(guarded)


def _population_count(x: Array) -> Array:
    counts = as_unsigned(x)
    width = bits_of(x.dtype)
    size = 1
    while size < width:  # Adds neighbouring fields of `size` bits.
        mask = np.array((2**width - 1) // (2**size + 1), counts.dtype)
        counts = (counts & mask) + ((counts >> size) & mask)
        size *= 2
    return counts.astype(x.dtype)


def _leading_zeros(x: Array) -> Array:
    smeared = as_unsigned(x)
    size = 1
    while size < bits_of(x.dtype):
        smeared |= smeared >> size
        size *= 2
    return _population_count(~smeared).astype(x.dtype)


formula("population_count", _population_count)
formula("clz", _leading_zeros)


@rewrite("mulhi")
def _mulhi(op: Op, x: Array, y: Array) -> Array:
    if op.dtype.itemsize > 4:
        raise UnsupportedError(f"on {op.dtype}")
    product = x.astype(np.int64) * y.astype(np.int64)
    return (product >> bits_of(x.dtype)).astype(x.dtype)

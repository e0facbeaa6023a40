"""Changes of dtype."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._interop.libraries.base import is_narrow_float
from ..table import Implementation, Op, Rewrite, View, native, rewrite, rule
from .common import as_signed, as_unsigned, bits_of, category

_E4M3_LIMIT = 464  # Half a step above the largest number.


@rule("convert_element_type")
def _convert(op: Op) -> Implementation:
    lib = op.lib
    old = op.dtype
    new = op.out.dtype
    stored = lib.dtype(new)
    if old == new:
        return View()
    if new == np.bool_:
        return Rewrite(lambda x: x != 0)
    if category(old) == "c" and category(new) != "c":
        return Rewrite(lambda x: x.real.astype(new))
    if is_narrow_float(old) and new != np.float32:
        return Rewrite(lambda x: x.astype(np.float32).astype(new))
    if new == jnp.float8_e4m3fn and lib.name == "torch":
        return Rewrite(lambda x: _without_saturating(op, x))
    if category(old) == "f" and category(new) in "iu":
        return Rewrite(lambda x: _saturated(op, x))
    keeps_low_bits = category(new) in "iu" and new.itemsize <= old.itemsize
    if lib.lacks(old) and not keeps_low_bits:
        return Rewrite(lambda x: _from_unsigned(x, new))
    return lambda x: lib.cast(x, stored)


def _without_saturating(op: Op, x: Array) -> Array:
    """What rounds past the largest number is NaN in XLA, and that number in torch."""
    lib = op.lib
    stored = lib.dtype(op.out.dtype)
    x = x.astype(np.float32)
    x = jnp.where(abs(x) > _E4M3_LIMIT, np.nan, x)
    return native(lambda x: lib.cast(x, stored), x.shape, op.out.dtype, x)


def _saturated(op: Op, x: Array) -> Array:
    """XLA clamps a float to the integers' range and turns NaN into 0."""
    lib = op.lib
    new = op.out.dtype
    info = np.iinfo(new)
    int64 = lib.dtype(np.dtype(np.int64))
    too_high = x >= float(info.max + 1)
    too_low = x <= float(info.min)
    safe = jnp.where(too_high | too_low | (x != x), 0, x)
    if new == np.uint64:
        safe = jnp.where(safe >= 2.0**63, safe - 2.0**64, safe)
    whole = native(lambda x: lib.cast(x, int64), x.shape, np.int64, safe).astype(new)
    low = np.array(info.min, new)
    high = np.array(info.max, new)
    return jnp.where(too_high, high, jnp.where(too_low, low, whole))


def _from_unsigned(x: Array, new: np.dtype) -> Array:
    signed = as_signed(x)
    if x.dtype != np.uint64:
        return (signed.astype(np.int64) & int(np.iinfo(x.dtype).max)).astype(new)
    # Keeping the lowest bit makes the half round as the whole would.
    half = as_signed((x >> 1) | (x & 1)).astype(new)
    return jnp.where(signed < 0, half + half, signed.astype(new))


@rule("bitcast_convert_type random_wrap random_unwrap")
def _bitcast(op: Op) -> Implementation:
    lib = op.lib
    shape = op.out.shape
    stored = lib.dtype(op.out.dtype)
    if stored == lib.dtype(op.dtype):
        return View()
    if shape == op.ins[0].shape:
        return lambda x: x.view(stored)
    return lambda x: lib.copy(x.reshape(-1)).view(stored).reshape(shape)


@rewrite("reduce_precision")
def _reduce_precision(op: Op, x: Array) -> Array:
    info = jnp.finfo(op.dtype)
    dropped = info.nmant - op["mantissa_bits"]
    bits = as_unsigned(x)

    def constant(value: int) -> np.ndarray:
        return np.array(value % 2 ** bits_of(x.dtype), bits.dtype)

    if dropped > 0:  # Rounds to nearest, and a tie to even.
        bias = constant(2 ** (dropped - 1) - 1) + ((bits >> dropped) & 1)
        bits = (bits + bias) & constant(-(2**dropped))
    if op["exponent_bits"] < info.nexp:
        exponents = constant((2**info.nexp - 1) << info.nmant)
        sign = bits & constant(2 ** (bits_of(x.dtype) - 1))
        middle = 2 ** (info.nexp - 1) - 1
        reach = 2 ** (op["exponent_bits"] - 1) - 1
        exponent = (bits & exponents) >> info.nmant
        bits = jnp.where(exponent > middle + reach, sign | exponents, bits)
        bits = jnp.where(exponent <= middle - reach, sign, bits)
    return jnp.where(x != x, x, lax.bitcast_convert_type(bits, x.dtype))

"""Operations on each entry. At a kink, the derivative is the one that torch takes."""

import functools
import math
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from .exact import logarithm, quotient, unmerged
from .table import (
    Array,
    Operand,
    cast,
    is_float,
    promoting,
    rule,
    wide,
    widened,
    with_gradient,
)

for _name in """
    acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor hypot log log1p
    logaddexp maximum minimum sign sin sinh sqrt tan tanh trunc
""".split():  # noqa: SIM905
    promoting(_name)(getattr(jnp, _name))

_BINARY: dict[str, Callable[..., Array]] = {
    "bitwise_and": jnp.bitwise_and,
    "bitwise_or": jnp.bitwise_or,
    "bitwise_xor": jnp.bitwise_xor,
    "fmod": jnp.fmod,
    "mul": jnp.multiply,
    "remainder": jnp.remainder,
}
for _name, _function in _BINARY.items():
    promoting(f"{_name}.Tensor {_name}.Scalar")(_function)

promoting("__lshift__.Tensor __lshift__.Scalar bitwise_left_shift.Tensor")(
    jnp.left_shift
)
promoting("__rshift__.Tensor __rshift__.Scalar bitwise_right_shift.Tensor")(
    jnp.right_shift
)

promoting("bitwise_not")(jnp.bitwise_not)
promoting("erf")(lax.erf)
promoting("erfc")(lax.erfc)
promoting("erfinv")(lax.erf_inv)
promoting("exp2")(lambda x: cast(2, x.dtype) ** x)  # JAX's own goes through `exp`.
promoting("fmax")(lambda a, b: jnp.where((a >= b) | jnp.isnan(b), a, b))
promoting("fmin")(lambda a, b: jnp.where((a <= b) | jnp.isnan(b), a, b))
promoting("lgamma")(lax.lgamma)
promoting("log10")(functools.partial(logarithm, base=10))
promoting("log2")(functools.partial(logarithm, base=2))
promoting("neg")(jnp.negative)
promoting("reciprocal")(lambda x: quotient(jnp.ones_like(x), x))
promoting("relu")(jax.nn.relu)
promoting("rsqrt")(lax.rsqrt)
promoting("sigmoid")(jax.nn.sigmoid)
promoting("silu")(jax.nn.silu)

for _name in """
    isinf isnan logical_and logical_not logical_or logical_xor signbit
""".split():  # noqa: SIM905
    rule(_name)(getattr(jnp, _name))

rule("complex")(lambda real, imag: lax.complex(*jnp.broadcast_arrays(real, imag)))
rule("polar")(lambda length, angle: length * jnp.exp(1j * angle))
rule("_conj")(jnp.conj)


def _category(dtype: np.dtype) -> int:
    """In torch's promotion, booleans rank below integers, floats and complex types."""
    return 2 if is_float(dtype) else {"b": 0, "c": 3}.get(dtype.kind, 1)


def _common_dtype(a: Array, b: Operand) -> np.dtype:
    """Within a category, a tensor outranks a 0-d tensor, which outranks a number."""

    def priority(x: Operand) -> tuple[int, int]:
        rank = 0
        if isinstance(x, jax.Array):
            rank = 2 if x.ndim else 1
        return _category(jnp.result_type(x)), rank

    if priority(a) == priority(b):
        with jax.numpy_dtype_promotion("standard"):
            return jnp.result_type(a, b)
    best = max(a, b, key=priority)
    return np.dtype("float32") if type(best) is float else jnp.result_type(best)


def _compared(compare: Callable[[Array, Array], Array], a: Array, b: Operand) -> Array:
    dtype = _common_dtype(a, b)
    return compare(cast(a, dtype), cast(b, dtype))


for _name in ("eq", "ge", "gt", "le", "lt", "ne"):
    rule(f"{_name}.Tensor {_name}.Scalar")(
        functools.partial(_compared, getattr(operator, _name))
    )


@rule("abs")
def _abs(x: Array) -> Array:
    return jnp.where(x == 0, 0, abs(x)) if is_float(x.dtype) else abs(x)


@promoting("copysign.Tensor copysign.Scalar")
def _copysign(x: Array, sign: Array) -> Array:
    return jnp.copysign(jnp.where(x == 0, 0, x), sign)


@promoting("atan2")
def _atan2(y: Array, x: Array) -> Array:
    is_origin = (x == 0) & (y == 0)
    elsewhere = jnp.atan2(jnp.where(is_origin, 0, y), jnp.where(is_origin, 1, x))
    return jnp.where(is_origin, lax.stop_gradient(jnp.atan2(y, x)), elsewhere)


@promoting("sinc")
def _sinc(x: Array) -> Array:
    angle = math.pi * jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 1, jnp.sin(angle) / angle)


def _times_log(log: Callable[[Array], Array], pole: int, x: Array, y: Array) -> Array:
    """0 times the logarithm is 0, even where `y` is at or below its pole."""
    return x * log(jnp.where((x == 0) & ((y <= pole) | (y == jnp.inf)), pole + 1, y))


promoting("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other")(
    functools.partial(_times_log, jnp.log, 0)
)
promoting("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar")(
    functools.partial(_times_log, jnp.log1p, -1)
)


@promoting("add.Tensor add.Scalar")
def _add(a: Array, b: Array, scale: Operand = 1, *, alpha: Operand = 1) -> Array:
    """The overload for a number takes its `alpha` by position."""
    return a + unmerged(_scaled(_scaled(b, scale), alpha))


@promoting("sub.Tensor sub.Scalar")
def _sub(a: Array, b: Array, scale: Operand = 1, *, alpha: Operand = 1) -> Array:
    return a - unmerged(_scaled(_scaled(b, scale), alpha))


def _scaled(x: Array, by: Operand) -> Array:
    return x if type(by) is int and by == 1 else x * cast(by, x.dtype)


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode", takes_dtype=True)
def _div(
    dividend: Operand,
    divisor: Array | float,
    *,
    rounding_mode: str | None = None,
    dtype: np.dtype,
) -> Array:
    a = cast(dividend, widened(dtype))
    if rounding_mode is None:
        # A power of two has an exact reciprocal, and passes know a plain division.
        is_plain = type(divisor) in (int, float) and math.frexp(divisor)[0] == 0.5
        return a / cast(divisor, a.dtype) if is_plain else quotient(a, divisor)
    a, b = jnp.broadcast_arrays(a, cast(divisor, a.dtype))
    if not is_float(a.dtype):
        return a // b if rounding_mode == "floor" else lax.div(a, b)
    a, b = lax.stop_gradient((a, b))
    if rounding_mode == "trunc":
        return jnp.trunc(quotient(a, b))
    return jnp.where(b == 0, a / b, a // b)


rule("floor_divide", takes_dtype=True)(functools.partial(_div, rounding_mode="floor"))


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", takes_dtype=True)
def _pow(base: Operand, exponent: Array | float, *, dtype: np.dtype) -> Array:
    x = cast(base, widened(dtype))
    if type(exponent) in (int, float) and exponent in range(-8, 9):
        return lax.integer_pow(x, int(exponent))
    y = cast(exponent, x.dtype)
    if dtype.kind not in "iu":
        return jnp.where((x == 0) & (y == 0), 1, x) ** y  # There the slopes are 0.
    inverse = jnp.where(abs(x) == 1, x ** (y % 2), 0)
    return jnp.where(y < 0, inverse, x ** jnp.maximum(y, 0))


@promoting("round round.decimals")
def _round(x: Array, *, decimals: int = 0) -> Array:
    if not (decimals and is_float(x.dtype)):
        return jnp.round(x, decimals)
    scale = 10.0 ** abs(decimals)
    if decimals < 0:
        return jnp.round(quotient(x, scale)) * scale
    return quotient(jnp.round(x * scale), scale)


@promoting("digamma")
def _digamma(x: Array) -> Array:
    """Below 0 it is reflected, because JAX's derivative is wrong there."""
    is_negative = x < 0
    # The branch that is not taken must have a finite slope too.
    angle = math.pi * jnp.where(is_negative, x - jnp.round(x), 0.25)
    correction = jnp.where(angle == 0, jnp.nan, math.pi / jnp.tan(angle))
    value = special.digamma(jnp.where(is_negative, 1 - x, x))
    value -= jnp.where(is_negative, correction, 0)
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), value)


@promoting("clamp clamp.Tensor")
def _clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    if low is not None:
        x = jnp.where((x < low) | (low != low), low, x)
    return x if high is None else jnp.where((x > high) | (high != high), high, x)


@promoting("hardtanh")
def _hardtanh(x: Array, low: Operand = -1, high: Operand = 1) -> Array:
    return jnp.where(x <= low, low, jnp.where(x >= high, high, x))


@promoting("leaky_relu")
def _leaky_relu(x: Array, slope: Operand = 0.01) -> Array:
    return jnp.where(x > 0, x, x * slope)


@promoting("elu")
def _elu(
    x: Array, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1
) -> Array:
    below = alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale)
    return scale * jnp.where(x > 0, x, below)


@promoting("celu")
def _celu(x: Array, alpha: Operand = 1) -> Array:
    return _elu(x, alpha, input_scale=1 / alpha)


@promoting("hardsigmoid")
def _hardsigmoid(x: Array) -> Array:
    return quotient(_hardtanh(x + 3, 0, 6), 6)


@promoting("hardswish")
def _hardswish(x: Array) -> Array:
    return quotient(x * _hardtanh(x + 3, 0, 6), 6)


@promoting("softplus")
def _softplus(x: Array, beta: Operand = 1, threshold: Operand = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


@rule("gelu")
def _gelu(x: Array, *, approximate: str = "none") -> Array:
    x = wide(x)
    if approximate == "tanh":
        return jax.nn.gelu(x)
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))  # JAX's own takes the slower `erfc`.


@rule("where.self", takes_dtype=True)
def _where(mask: Array, a: Operand, b: Operand, *, dtype: np.dtype) -> Array:
    return jnp.where(mask, cast(a, dtype), cast(b, dtype))


@rule("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(x: Array, mask: Array, value: Operand) -> Array:
    return jnp.where(mask, cast(value, x.dtype), x)


rule("penzai_jit::stop_gradient")(lax.stop_gradient)
# A write that autograd does not see leaves a tensor its old gradient.
rule("penzai_jit::with_gradient")(with_gradient)

"""Operations on each entry. At a kink, the derivative is the one that torch takes."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

from .table import Array, Operand, cast, is_float, promoting, rule, wide, widened

for _name in """
    acos acosh asin asinh atan atan2 atanh ceil cos cosh exp exp2 expm1 floor hypot log
    log10 log1p log2 logaddexp maximum minimum reciprocal sign sin sinh sqrt tan tanh
    trunc
""".split():  # noqa: SIM905
    promoting(_name)(getattr(jnp, _name))

_BINARY: dict[str, Callable[..., Array]] = {
    "bitwise_and": jnp.bitwise_and,
    "bitwise_or": jnp.bitwise_or,
    "bitwise_xor": jnp.bitwise_xor,
    "copysign": jnp.copysign,
    "fmod": jnp.fmod,
    "mul": jnp.multiply,
    "remainder": jnp.remainder,
}
for _name, _function in _BINARY.items():
    promoting(f"{_name}.Tensor {_name}.Scalar")(_function)

for _name, _function in (("l", jnp.left_shift), ("r", jnp.right_shift)):
    promoting(f"__{_name}shift__.Tensor __{_name}shift__.Scalar")(_function)
    promoting(f"bitwise_{_function.__name__}.Tensor")(_function)

promoting("bitwise_not")(jnp.bitwise_not)
promoting("digamma")(lambda x: jnp.where(x == 0, -1 / x, special.digamma(x)))
promoting("erf")(lax.erf)
promoting("erfc")(lax.erfc)
promoting("erfinv")(lax.erf_inv)
promoting("lgamma")(lax.lgamma)
promoting("neg")(jnp.negative)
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
    return 2 if is_float(dtype) else {"b": 0, "c": 3}.get(dtype.kind, 1)


def _common_dtype(a: Array, b: Operand) -> np.dtype:
    """Within a category, a tensor outranks a 0-d tensor, which outranks a number."""

    def priority(x: Operand) -> tuple[int, int]:
        rank = 1 + bool(x.ndim) if isinstance(x, jax.Array) else 0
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


@promoting("add.Tensor add.Scalar")
def _add(a: Array, b: Array, scale: Any = 1, *, alpha: Any = 1) -> Array:
    """The overload for a number takes its `alpha` by position."""
    return a + _scaled(_scaled(b, scale), alpha)


@promoting("sub.Tensor sub.Scalar")
def _sub(a: Array, b: Array, scale: Any = 1, *, alpha: Any = 1) -> Array:
    return a - _scaled(_scaled(b, scale), alpha)


def _scaled(x: Array, by: Any) -> Array:
    return x if type(by) is int and by == 1 else x * cast(by, x.dtype)


@promoting("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _div(a: Array, b: Array, *, rounding_mode: str | None = None) -> Array:
    if rounding_mode is None:
        return a / b
    a, b = jnp.broadcast_arrays(a, b)
    if not is_float(a.dtype):
        return a // b if rounding_mode == "floor" else lax.div(a, b)
    a, b = lax.stop_gradient((a, b))
    if rounding_mode == "trunc":
        return jnp.trunc(a / b)
    return jnp.where(b == 0, a / b, a // b)


promoting("floor_divide")(functools.partial(_div, rounding_mode="floor"))


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", takes_dtype=True)
def _pow(base: Operand, exponent: Any, *, dtype: np.dtype) -> Array:
    x = cast(base, widened(dtype))
    if type(exponent) in (int, float) and exponent in range(-8, 9):
        return lax.integer_pow(x, int(exponent))
    y = cast(exponent, x.dtype)
    if dtype.kind not in "iu":
        return x**y
    inverse = jnp.where(abs(x) == 1, x ** (y % 2), 0)
    return jnp.where(y < 0, inverse, x ** jnp.maximum(y, 0))


@promoting("round round.decimals")
def _round(x: Array, *, decimals: int = 0) -> Array:
    return jnp.round(x, decimals)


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
def _elu(x: Array, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Array:
    below = alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale)
    return scale * jnp.where(x > 0, x, below)


@promoting("softplus")
def _softplus(x: Array, beta: Any = 1, threshold: Any = 20) -> Array:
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


@rule("penzai_jit::with_gradient")
@jax.custom_jvp
def _with_gradient(value: Array, source: Array) -> Array:
    """A write that autograd does not see leaves a tensor its old gradient."""
    return value


_with_gradient.defjvp(lambda primals, tangents: (primals[0], tangents[1]))

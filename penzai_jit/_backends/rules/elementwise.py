"""Arithmetic and comparison."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..table import Implementation, Op, Rewrite, View, formula, native, rewrite, rule
from . import integers
from .common import category, in_signed_order, ordered

_ANGLES = ["sin", "cos", "tan", "sinh", "cosh", "tanh"]
_SAME = ["exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "floor", "ceil"]
_FUNCTIONS = {
    **{name: name for name in _ANGLES + _SAME},
    **{f"a{name}": f"arc{name}" for name in _ANGLES},
    "add": "add",
    "add_any": "add",
    "sub": "subtract",
    "neg": "negative",
    "is_finite": "isfinite",
}
_COMPARISONS = {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "max": "maximum",
    "min": "minimum",
}


@rule(" ".join(_FUNCTIONS), widen="if needed")
def _function(op: Op) -> Implementation:
    if op.name in ("add", "sub") and category(op.dtype) == "c":
        # torch multiplies the second operand by one, which turns infinities into NaN.
        return Rewrite(
            lambda x, y: lax.complex(op.bind(x.real, y.real), op.bind(x.imag, y.imag))
        )
    return getattr(op.lib.xp, _FUNCTIONS[op.name])


@rule("mul")
def _mul(op: Op) -> Implementation:
    dtype = op.out.dtype
    if op.lib.widens(dtype) or any(aval.dtype != dtype for aval in op.ins):
        wide = np.float32 if op.lib.widens(dtype) else dtype
        return Rewrite(lambda x, y: (x.astype(wide) * y.astype(wide)).astype(dtype))
    return op.lib.xp.multiply


@rule("div rem", widen="if needed")
def _divide(op: Op) -> Implementation:
    if category(op.dtype) in "iu":
        return integers.divide(op)
    if op.name == "div":
        return op.lib.xp.divide
    return op.lib.shortcut("fmod") or op.lib.xp.fmod


@rule("eq ne", widen="if needed")
def _equality(op: Op) -> Implementation:
    return (lambda x, y: x == y) if op.name == "eq" else op.lib.xp.not_equal


@rule(" ".join(_COMPARISONS), widen="if needed")
def _compare(op: Op) -> Implementation:
    def of_complex(x: Array, y: Array) -> Array:
        test = lax.gt if op.name == "max" else lax.lt
        wins = jnp.where(x.real == y.real, test(x.imag, y.imag), test(x.real, y.real))
        return jnp.where(wins, x, y)

    if op.lib.lacks(op.dtype):
        return Rewrite(lambda x, y: in_signed_order(op, x, y))
    if category(op.dtype) == "c":
        return Rewrite(of_complex)
    return getattr(op.lib.xp, _COMPARISONS[op.name])


formula("eq_to", lambda x, y: ordered(x) == ordered(y))
formula("lt_to", lambda x, y: ordered(x) < ordered(y))
formula("le_to", lambda x, y: ordered(x) <= ordered(y))
formula("clamp", lambda low, x, high: lax.min(lax.max(low, x), high))


@rule("abs", widen="if needed")
def _abs(op: Op) -> Implementation:
    return View() if category(op.dtype) == "u" else op.lib.xp.abs


@rewrite("sign")
def _sign(op: Op, x: Array) -> Array:
    if category(op.dtype) == "c":
        size = jnp.where(x == 0, 1, abs(x))
        return lax.complex(x.real / size, x.imag / size)
    # Zeros keep their sign, and NaN stays.
    x = jnp.where(x > 0, 1, x)
    return x if category(op.dtype) == "u" else jnp.where(x < 0, -1, x)


@rule("round", widen="if needed")
def _round(op: Op) -> Implementation:
    def away_from_zero(x: Array) -> Array:
        whole = native(op.lib.xp.trunc, x.shape, x.dtype, x)
        return jnp.where(abs(x - whole) >= 0.5, whole + lax.sign(x), whole)

    if op["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
        return op.lib.xp.round
    return Rewrite(away_from_zero)


@rule("atan2", widen="if needed")
def _atan2(op: Op) -> Implementation:
    if category(op.dtype) == "c":
        return Rewrite(lambda y, x: -1j * lax.log((x + 1j * y) / lax.sqrt(x**2 + y**2)))
    return op.lib.xp.arctan2


@rule("pow", widen="if needed")
def _pow(op: Op) -> Implementation:
    if op.ins[1].dtype != op.dtype:
        return Rewrite(lambda x, y: lax.pow(x, y.astype(x.dtype)))
    return lambda x, y: x**y


@rule("integer_pow", widen="if needed")
def _integer_pow(op: Op) -> Implementation:
    def power(x: Array, exponent: int) -> Array:
        if exponent < 2:
            return x if exponent else jnp.ones_like(x)
        half = power(lax.mul(x, x), exponent // 2)
        return lax.mul(half, x) if exponent % 2 else half

    y = op["y"]
    return Rewrite(lambda x: power(x, y) if y >= 0 else 1 / power(x, -y))


@rule("rsqrt", widen="if needed")
def _rsqrt(op: Op) -> Implementation:
    sqrt = op.lib.xp.sqrt
    return op.lib.shortcut("rsqrt") or (lambda x: 1 / sqrt(x))


@rule("logistic", widen="if needed")
def _logistic(op: Op) -> Implementation:
    exp = op.lib.xp.exp
    return op.lib.shortcut("logistic") or (lambda x: 1 / (1 + exp(-x)))


@rule("cbrt", widen="always")
def _cbrt(op: Op) -> Implementation:
    def cbrt(x: Array) -> Array:
        root = lax.sign(x) * abs(x) ** (1 / 3)
        # One Newton step makes up for a third not being a float.
        better = root - (root - x / (root * root)) / 3
        return jnp.where(jnp.isfinite(better), better, root)

    return op.lib.shortcut("cbrt") or Rewrite(cbrt)


rule("square", widen="if needed")(lambda op: lambda x: x * x)
rule("nextafter")(lambda op: op.lib.xp.nextafter)
rule("real")(lambda op: op.lib.xp.real)
rule("imag")(lambda op: op.lib.xp.imag)
rule("complex")(lambda op: op.lib.complex)


@rule("conj")
def _conj(op: Op) -> Implementation:
    if category(op.dtype) != "c":
        return Rewrite(lambda x: x.astype(op.out.dtype))
    return op.lib.shortcut("conj") or op.lib.xp.conj


@rule("select_n select_if_vmap")
def _select(op: Op) -> Implementation:
    def choose(which: Array, *cases: Array) -> Array:
        result = cases[-1]
        for index in reversed(range(len(cases) - 1)):
            result = lax.select(which <= index, cases[index], result)
        return result

    where = op.lib.where
    if op.name == "select_if_vmap":  # Equinox's. Under `vmap` it becomes `select_n`.
        return lambda _, chosen, other: chosen
    if op.dtype == np.bool_ and len(op.ins) == 3:
        return lambda which, no, yes: where(which, yes, no)
    return Rewrite(choose)


# The rest are primitives from JAX 0.12 on.

_LN2 = math.log(2)


def _sinpi(x: Array) -> Array:
    nearest = jnp.round(x)
    return jnp.where(nearest % 2 == 0, 1, -1) * lax.sin((x - nearest) * np.pi)


def _cospi(x: Array) -> Array:
    return _sinpi(0.5 - abs(x) % 2)


def _polynomial(x: Array, *coefficients: Array) -> Array:
    total = jnp.zeros_like(x) + coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * x + coefficient
    return total


def _fma(x: Array, y: Array, z: Array) -> Array:
    wide = jnp.promote_types(x.dtype, np.float64)
    return (x.astype(wide) * y.astype(wide) + z.astype(wide)).astype(x.dtype)


_FORMULAS: dict[str, Callable[..., Array]] = {
    "sinpi": _sinpi,
    "cospi": _cospi,
    "tanpi": lambda x: _sinpi(x) / (_cospi(x) + 0),
    "asinpi": lambda x: lax.asin(x) / np.pi,
    "acospi": lambda x: lax.acos(x) / np.pi,
    "atanpi": lambda x: lax.atan(x) / np.pi,
    "atan2pi": lambda y, x: lax.atan2(y, x) / np.pi,
    "exp2m1": lambda x: jnp.where(abs(x) < 1, lax.expm1(x * _LN2), lax.exp2(x) - 1),
    "log2p1": lambda x: lax.log1p(x) / _LN2,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": _polynomial,
    "fma fmuladd": _fma,
}
for _name, _definition in _FORMULAS.items():
    formula(_name, _definition, widen="always")

"""What the `precision` of a matrix product or convolution means."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

Precision = tuple[lax.Precision, ...] | lax.DotAlgorithm | lax.DotAlgorithmPreset | None
"""As an equation holds it."""


class FloatType(NamedTuple):
    exponent_bits: int
    mantissa_bits: int


BFLOAT16, TF32 = FloatType(8, 7), FloatType(8, 10)

_PRESETS = {"BF16": BFLOAT16, "F16": FloatType(5, 10), "TF32": TF32}


def operand_types(precision: Precision) -> tuple[FloatType, ...]:
    """What a named algorithm rounds the two operands to. Empty if it does not."""
    if (
        isinstance(precision, lax.DotAlgorithm)
        and precision.num_primitive_operations == 1
    ):
        types = map(
            jnp.finfo, [precision.lhs_precision_type, precision.rhs_precision_type]
        )
        return tuple(FloatType(info.nexp, info.nmant) for info in types)
    if isinstance(precision, lax.DotAlgorithmPreset):
        operand, *rest = precision.name.split("_")
        if operand in _PRESETS and not rest[-1].startswith("X"):  # Or several passes.
            return (_PRESETS[operand],) * 2
    return ()


def is_full(precision: Precision) -> bool:
    """Whether float32 operands must keep all their bits, on any hardware."""
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST in precision
    is_default = precision in (None, lax.DotAlgorithmPreset.DEFAULT)
    return not (is_default or operand_types(precision))


def kept_bits(precision: Precision, platform: str) -> int:
    """How many mantissa bits of float32 operands XLA may keep on a platform."""
    if types := operand_types(precision):
        return min(x.mantissa_bits for x in types)
    if platform == "cpu" or is_full(precision):
        return jnp.finfo(jnp.float32).nmant
    is_high = isinstance(precision, tuple) and lax.Precision.HIGH in precision
    return (BFLOAT16 if platform == "tpu" and not is_high else TF32).mantissa_bits

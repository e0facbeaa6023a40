"""Sets and interprets the precision of a matrix product or convolution."""

import contextlib
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from penzai.core.named_axes import NamedArray

Precision = tuple[lax.Precision, ...] | lax.DotAlgorithm | lax.DotAlgorithmPreset | None
"""The values that `eqn.params["precision"]` can have."""


class FloatType(NamedTuple):
    """The widths of a floating-point format's two parts."""

    exponent_bits: int
    mantissa_bits: int


BFLOAT16 = FloatType(exponent_bits=8, mantissa_bits=7)
TF32 = FloatType(exponent_bits=8, mantissa_bits=10)
_FLOAT16 = FloatType(exponent_bits=5, mantissa_bits=10)

_PRESETS = {"BF16": BFLOAT16, "F16": _FLOAT16, "TF32": TF32}


def full_precision(
    *operands: NamedArray | jax.Array,
) -> contextlib.AbstractContextManager[object]:
    """Keeps a GPU from rounding float32 operands to TF32, and a TPU to bfloat16."""
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    if chosen is not None or all(x.dtype.itemsize < 4 for x in operands):
        return contextlib.nullcontext()
    return jax.default_matmul_precision("highest")


def operand_types(precision: Precision) -> tuple[FloatType, ...]:
    """Returns the types to which an explicit dot algorithm rounds the two operands.

    The result is empty if `precision` names no algorithm, or one that recovers the lost
    bits with several passes, or a preset other than BF16, F16 and TF32.
    """
    if (
        isinstance(precision, lax.DotAlgorithm)
        and precision.num_primitive_operations == 1
    ):
        left = jnp.finfo(precision.lhs_precision_type)
        right = jnp.finfo(precision.rhs_precision_type)
        return FloatType(left.nexp, left.nmant), FloatType(right.nexp, right.nmant)
    if isinstance(precision, lax.DotAlgorithmPreset):
        operand, *rest = precision.name.split("_")
        # A suffix as in `BF16_BF16_F32_X3` is the number of passes.
        if operand in _PRESETS and not rest[-1].startswith("X"):
            return (_PRESETS[operand],) * 2
    return ()


def is_full(precision: Precision) -> bool:
    """Whether `precision` asks for full float32 accuracy on any hardware."""
    if isinstance(precision, tuple):
        return lax.Precision.HIGHEST in precision
    is_default = precision in (None, lax.DotAlgorithmPreset.DEFAULT)
    return not (is_default or operand_types(precision))


def kept_bits(precision: Precision, device: Any) -> int:
    """Returns how many mantissa bits of a float32 operand XLA keeps, at worst.

    By default a CPU keeps them all, a GPU rounds to TF32 if it has that type, and a TPU
    rounds to bfloat16.
    """
    if types := operand_types(precision):
        return min(x.mantissa_bits for x in types)
    platform = device.platform
    generation = getattr(device, "compute_capability", "")
    lacks_tf32 = re.fullmatch(r"[1-7]\.\d", generation)  # NVIDIA's, before Ampere.
    if platform == "cpu" or lacks_tf32 or is_full(precision):
        return jnp.finfo(jnp.float32).nmant
    is_high = isinstance(precision, tuple) and lax.Precision.HIGH in precision
    if platform == "tpu" and not is_high:
        return BFLOAT16.mantissa_bits
    return TF32.mantissa_bits

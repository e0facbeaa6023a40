"""Raises where JAX would give an integer that torch does not.

That is after a division by zero, and where an int64 that JAX holds in 32 bits wraps
around. An operation that can make an integer larger is repeated on floats. A result
that has wrapped is a multiple of 2**32 away from that estimate, which no rounding
explains.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.errors import TURN_ON_X64
from ..._graph.overflow import raise_if_overflowed
from . import table
from .bounds import KnownBounds
from .table import Array, cast, is_float

_INT32 = np.dtype("int32")
_FLOAT32 = np.dtype("float32")
_LOWEST = np.iinfo(_INT32).min

# These sets hold names without overloads.
_SHIFTS = frozenset({"__lshift__", "bitwise_left_shift"})
_SCATTERS = frozenset({"index_put", "scatter_add", "scatter_reduce"})
_GROWING = _SHIFTS.union(
    ["abs", "add", "cumprod", "cumsum", "mul", "neg", "pow", "prod", "sub", "sum"],
    ["div", "floor_divide"],  # The lowest integer over -1 does not fit.
    ["addmm", "baddbmm", "bilinear", "bmm", "convolution", "linear", "matmul", "mm"],
    ["avg_pool2d", "avg_pool3d", *_SCATTERS],
)
_DIVIDING = frozenset({"div", "floor_divide", "fmod", "remainder"})
_CONVERTING = frozenset(
    {"_to_copy", "copy", "cumprod", "cumsum", "fill", "masked_fill", "prod", "sum"}
    | {"diagonal_scatter", "index_put", "select_scatter", "slice_scatter"}
)


def apply(
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, object],
    dtypes: Sequence[str],
    known: KnownBounds | None = None,
) -> list[Array]:
    """An operation's results, in torch's `dtypes`.

    Args:
        name: The operation's name in the table.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        dtypes: The name of each result's dtype in torch.
        known: The bounds of earlier results. Those of the new one are added.

    Raises:
        OverflowError: If an int64 result does not fit in JAX's integers. Under a trace
            it is the program that raises.
        ZeroDivisionError: If an integer is divided by zero. A program raises an error
            with the same text.
    """
    dtype = table.dtype_named(dtypes[0])
    if dtype.kind not in "iu":
        return table.results_of(name, args, kwargs, dtypes)
    known = known or KnownBounds()
    family = name.partition(".")[0]
    is_narrowed = dtypes[0] == "int64" and dtype == _INT32
    if family in _DIVIDING and _may_divide_by_zero(args[0], args[1], dtype, known):
        args = [args[0], _nonzero(cast(args[1], dtype), family), *args[2:]]
    if is_narrowed and family in _CONVERTING:
        args = [_converted(x) if isinstance(x, jax.Array) else x for x in args]
    results = table.results_of(name, args, kwargs, dtypes)
    # Operands wrap as they are converted to a small dtype, which bounds do not follow.
    bounds = known.of_result(name, *args, **kwargs) if dtype.itemsize >= 4 else None
    if bounds and bounds.fit(dtype):
        known.add(results[0], bounds)
    elif is_narrowed and family in _GROWING and _may_grow(family, args):
        has_wrapped = _has_wrapped(name, args, kwargs, results[0])
        return [_checked(results[0], has_wrapped, cause=f"`{family}`")]
    return results


def _may_divide_by_zero(
    dividend: Array | int, divisor: Array | int, dtype: np.dtype, known: KnownBounds
) -> bool:
    if 0 in np.shape(dividend):
        return False
    bounds = known.of(divisor)
    return bounds.low <= 0 <= bounds.high or not bounds.fit(dtype)


def _nonzero(divisor: Array, family: str) -> Array:
    """Returns a divisor that has no zero, or raises."""
    message = (
        f"In a translated module, `{family}` divides an integer by zero, which is an "
        "error in torch too.\nKeep zeros out of the divisor, such as with "
        "`.clamp(min=1)` just before the division."
    )
    has_zero = (divisor == 0).any()
    if not isinstance(has_zero, jax.core.Tracer) and has_zero:
        raise ZeroDivisionError(message)
    # Using the check's result keeps it in the program, and ahead of the division.
    return jnp.where(raise_if_overflowed(has_zero, message), 1, divisor)


def _converted(x: Array) -> Array:
    """Converts an operand of a dtype whose values may not fit in int32.

    NaN and infinities have no integer. As on x86, they give the lowest one.
    """
    cause = "a conversion to int64"
    if x.dtype == np.uint32:
        return _checked(x.astype(_INT32), x.astype(_INT32) < 0, cause=cause)
    if not is_float(x.dtype):
        return x
    x = table.wide(x)
    is_finite = jnp.isfinite(x)
    is_too_large = is_finite & ((x >= -float(_LOWEST)) | (x < float(_LOWEST)))
    whole = jnp.where(is_finite, x.astype(_INT32), _LOWEST)
    return _checked(whole, is_too_large, cause=cause)


def _may_grow(family: str, args: Sequence[object]) -> bool:
    """Whether a write combines entries. Any other operation may."""
    if family == "index_put":
        return any(args[3:])
    return family != "scatter_reduce" or args[4] not in ("amax", "amin")


def _has_wrapped(
    name: str, args: Sequence[Any], kwargs: Mapping[str, object], result: Array
) -> Array:
    family = name.partition(".")[0]
    sum_args = _args_of_the_sum(family, args)
    if sum_args:
        args = sum_args
        (result,) = table.results_of(name, args, kwargs, ["int32"])
    if family in _SCATTERS:  # These convert what they write, and must keep the indices.
        floats = [cast(args[0], _FLOAT32), *args[1:]]
    else:
        floats = [cast(x, _FLOAT32) if isinstance(x, jax.Array) else x for x in args]
    if family in _SHIFTS:
        estimate = floats[0] * 2 ** cast(floats[1], _FLOAT32)
    else:
        (estimate,) = table.results_of(name, floats, kwargs, ["float32"])
    return abs(estimate - cast(result, _FLOAT32)) > 2.0**31


def _args_of_the_sum(family: str, args: Sequence[object]) -> list[object] | None:
    """For a mean, the arguments that leave out its division, which hides a wrap."""
    if family == "scatter_reduce" and args[4] == "mean":
        return [*args[:4], "sum"]
    if family.startswith("avg_pool"):
        defaults = [None, None, (), 0, False, True]
        return [*args[: len(defaults)], *defaults[len(args) :], 1]
    return None


def _checked(result: Array, is_wrong: Array, *, cause: str) -> Array:
    message = (
        f"In a translated module, {cause} gives an integer that needs more than JAX's "
        f"32 bits.\nTurn on 64-bit mode with {TURN_ON_X64}."
    )
    return jnp.where(raise_if_overflowed(is_wrong.any(), message), _LOWEST, result)

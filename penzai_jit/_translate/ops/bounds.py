"""What is known, without their values, about how large a forward's integers are.

Positions and masks are made from sizes, so most arithmetic on them cannot overflow.
Knowing that spares a program the checks of `integers.py`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from .table import Array


class Bounds(NamedTuple):
    """The lowest and highest value that an entry can have."""

    low: int
    high: int

    @staticmethod
    def around(*values: int) -> "Bounds":
        return Bounds(min(values), max(values))

    @staticmethod
    def of_dtype(dtype: np.dtype) -> "Bounds":
        if dtype.kind == "b":
            return Bounds(0, 1)
        return Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max)

    def plus(self, other: "Bounds") -> "Bounds":
        return Bounds(self.low + other.low, self.high + other.high)

    def times(self, other: "Bounds") -> "Bounds":
        return Bounds.around(*(a * b for a in self for b in other))

    def fit(self, dtype: np.dtype) -> bool:
        limits = Bounds.of_dtype(dtype)
        return limits.low <= self.low and self.high <= limits.high


class KnownBounds:
    """The bounds of the arrays that one run of a forward has made."""

    def __init__(self) -> None:
        # Each array is kept, so that no other can get its id.
        self._by_id: dict[int, tuple[Array, Bounds]] = {}

    def add(self, x: Array, bounds: Bounds) -> None:
        self._by_id[id(x)] = x, bounds

    def of(self, x: Array | float) -> Bounds:
        """The bounds of an operand. Floats count as any int64."""
        if not isinstance(x, jax.Array):
            return Bounds.around(int(x))
        if id(x) in self._by_id:
            return self._by_id[id(x)][1]
        is_whole = x.dtype.kind in "biu"
        return Bounds.of_dtype(x.dtype if is_whole else np.dtype("int64"))

    def of_result(self, name: str, *args: object, **kwargs: object) -> Bounds | None:
        """The bounds of an operation's integer result, if its operands' tell them."""
        estimate = _ESTIMATES.get(name.partition(".")[0])
        return estimate(self, *args, **kwargs) if estimate else None


def _rearranged(known: KnownBounds, x: Array, *_: object, **__: object) -> Bounds:
    return known.of(x)


def _joined(known: KnownBounds, parts: list[Array], dim: int = 0) -> Bounds:
    return Bounds.around(*(end for x in parts for end in known.of(x)))


def _filled(known: KnownBounds, _: object, value: Array | float) -> Bounds:
    return known.of(value)


def _counted(known: KnownBounds, start: float, end: float, step: float = 1) -> Bounds:
    return Bounds.around(int(start), int(end))


def _added(
    known: KnownBounds, a: Array, b: Array | int, scale: int = 1, *, alpha: int = 1
) -> Bounds:
    return known.of(a).plus(known.of(b).times(known.of(scale * alpha)))


def _subtracted(
    known: KnownBounds, a: Array, b: Array | int, scale: int = 1, *, alpha: int = 1
) -> Bounds:
    return _added(known, a, b, -scale, alpha=alpha)


def _multiplied(known: KnownBounds, a: Array, b: Array | int) -> Bounds:
    return known.of(a).times(known.of(b))


def _divided(known: KnownBounds, a: Array, b: Array | int, **_: object) -> Bounds:
    signs = Bounds(0 if known.of(b).low > 0 else -1, 1)
    return known.of(a).times(signs)


def _clamped(
    known: KnownBounds,
    x: Array,
    low: Array | int | None = None,
    high: Array | int | None = None,
) -> Bounds:
    bounds = known.of(x)
    if low is not None:
        bounds = Bounds(*map(max, bounds, known.of(low)))
    if high is not None:
        bounds = Bounds(*map(min, bounds, known.of(high)))
    return bounds


def _of_either_sign(known: KnownBounds, x: Array) -> Bounds:
    return known.of(x).times(Bounds(-1, 1))


def _summed(known: KnownBounds, x: Array, *_: object, **__: object) -> Bounds:
    return known.of(x).times(Bounds(0, x.size))


_REARRANGING = """
    _to_copy _unsafe_view alias clone expand flip lift_fresh_copy permute repeat select
    scalar_tensor slice squeeze unsqueeze view
"""
_ESTIMATES: dict[str, Callable[..., Bounds]] = {
    **dict.fromkeys(_REARRANGING.split(), _rearranged),
    **dict.fromkeys(["fill", "full", "full_like"], _filled),
    **dict.fromkeys(["div", "floor_divide"], _divided),
    **dict.fromkeys(["abs", "neg"], _of_either_sign),
    **dict.fromkeys(["cumsum", "sum"], _summed),
    "add": _added,
    "arange": _counted,
    "cat": _joined,
    "clamp": _clamped,
    "mul": _multiplied,
    "sub": _subtracted,
}

"""NumPy, with SciPy for special functions and LAPACK."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ..._base.errors import require
from .base import Array, Axes, Library, UnsupportedError, plain_dtype

UFUNCS = {
    "add": "add",
    "sum": "add",
    "mul": "multiply",
    "prod": "multiply",
    "max": "maximum",
    "min": "minimum",
    "all": "logical_and",
    "any": "logical_or",
}


def over_batch(
    xp: Any, function: Callable[..., Sequence[Array]]
) -> Callable[..., Sequence[Array]]:
    """Extends a function whose first argument is one matrix over leading axes."""

    def batched(*arrays: Array, **options: Any) -> Sequence[Array]:
        batch = arrays[0].shape[:-2]
        results = [
            function(*(array[index] for array in arrays), **options)
            for index in np.ndindex(*batch)
        ]
        return [
            xp.stack(parts).reshape(batch + parts[0].shape)
            for parts in zip(*results, strict=True)
        ]

    return batched


class Numpy(Library):
    name = "numpy"
    xp: Any = np

    def dtype(self, dtype: Any) -> np.dtype:
        dtype = plain_dtype(dtype)
        if dtype.kind not in "iu" and jax.dtypes.issubdtype(dtype, np.integer):
            raise UnsupportedError(f"on {dtype}")
        return dtype

    def special(self, name: str) -> Callable[..., Array]:
        return getattr(require("scipy.special", "numpy"), name)

    def linalg(self, name: str) -> Callable[..., Sequence[Array]]:
        require("scipy.linalg", "numpy")
        from . import lapack

        return over_batch(np, getattr(lapack, name))

    def shortcut(self, name: str) -> Callable[..., Array] | None:
        return {"cbrt": self.xp.cbrt, "conj": self.xp.conjugate}.get(name)

    def running(self) -> contextlib.AbstractContextManager[Any]:
        return np.errstate(all="ignore")

    def cast(self, x: Array, stored: Any) -> Array:
        return x.astype(stored, copy=False)

    def copy(self, x: Array) -> Array:
        return self.xp.array(x, order="C")

    def zeros(self, shape: Axes, stored: Any) -> Array:
        return self.xp.zeros(shape, stored)

    def arange(self, size: int) -> Array:
        return self.xp.arange(size, dtype=np.int64)

    def permute(self, x: Array, order: Axes) -> Array:
        return x.transpose(order)

    def complex(self, real: Array, imag: Array) -> Array:
        shape = np.broadcast_shapes(real.shape, imag.shape)
        result = self.xp.empty(shape, np.result_type(real.dtype, np.complex64))
        result.real, result.imag = real, imag
        return result

    def take(self, x: Array, indices: Array, axis: int) -> Array:
        return x[(slice(None),) * axis + (indices,)]

    def take_along(self, x: Array, indices: Array, axis: int) -> Array:
        return self.xp.take_along_axis(x, indices, axis)

    def combine_rows(self, x: Array, rows: Array, updates: Array, how: str) -> Array:
        # With flat indices `at` has a fast path.
        width = x.shape[1]
        places = (rows[:, None] * width + self.arange(width)).reshape(-1)
        result = self.copy(x)
        ufunc = getattr(self.xp, UFUNCS[how])
        ufunc.at(result.reshape(-1), places, updates.reshape(-1))
        return result

    def argsort(self, x: Array, axis: int) -> Array:
        return self.xp.argsort(x, axis, kind="stable")

    def reducer(self, name: str, axes: Axes) -> Callable[[Array], Array]:
        reduce = getattr(np, UFUNCS[name]).reduce
        if name != "sum":
            return lambda x: reduce(x, axes, x.dtype)
        return functools.partial(_sum, axes)

    def windows(self, x: Array, axis: int, size: int) -> Array:
        shape = (*x.shape[:axis], x.shape[axis] - size + 1, *x.shape[axis + 1 :], size)
        strides = (*x.strides, x.strides[axis])
        return self.xp.lib.stride_tricks.as_strided(x, shape, strides)

    def from_numpy(self, array: np.ndarray) -> Array:
        return array

    def to_numpy(self, x: Array, dtype: np.dtype) -> np.ndarray:
        return np.asarray(x)

    def exposed(self, x: Array, dtype: Any) -> Array:
        return super().exposed(self.xp.asarray(x), dtype)

    def dtype_of(self, x: Any) -> np.dtype | None:
        return x.dtype if isinstance(x, (self.xp.ndarray, np.generic)) else None


_LONG = 4096
_DOUBLED = {np.dtype("float32"): np.float64, np.dtype("complex64"): np.complex128}


def _sum(axes: Axes, x: Array) -> Array:
    # NumPy sums pairwise only along a dense axis. Along others, error grows with
    # length.
    if x.size > _LONG and x.dtype in _DOUBLED:
        if np.prod([x.shape[axis] for axis in axes]) > _LONG:
            return np.add.reduce(x, axes, _DOUBLED[x.dtype]).astype(x.dtype)
    return np.add.reduce(x, axes, x.dtype)

"""NumPy, with SciPy for special functions and LAPACK."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType

import jax
import numpy as np

from ..._base.aliases import Axes
from ..._base.errors import require
from .base import Function, Library, Stored, StoredArrays, UnsupportedError, plain_dtype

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


def over_batch(xp: ModuleType, function: Function) -> Function:
    """Extends a function whose first argument is one matrix over leading axes."""

    def batched(*arrays: Stored, **options: object) -> StoredArrays:
        batch = arrays[0].shape[:-2]
        if not batch:
            return function(*arrays, **options)
        rows = [function(*(x[i] for x in arrays), **options) for i in np.ndindex(batch)]
        columns = zip(*rows, strict=True)
        return [xp.stack(parts).reshape(batch + parts[0].shape) for parts in columns]

    return batched


class Numpy(Library):
    """NumPy, on the host. CuPy shares most of these methods."""

    name = "numpy"
    xp = np

    def dtype(self, dtype: np.dtype) -> np.dtype:
        dtype = plain_dtype(dtype)
        if dtype.kind not in "iu" and jax.dtypes.issubdtype(dtype, np.integer):
            raise UnsupportedError(f"on {dtype}")
        return dtype

    def special(self, name: str) -> Callable[..., Stored]:
        return getattr(require("scipy.special", "numpy"), name)

    def linalg(self, name: str) -> Function:
        require("scipy.linalg", "numpy")
        from . import lapack

        return over_batch(np, getattr(lapack, name))

    def shortcut(self, name: str) -> Callable[..., Stored] | None:
        return {"cbrt": self.xp.cbrt, "conj": self.xp.conjugate}.get(name)

    def running(self) -> contextlib.AbstractContextManager[object]:
        return np.errstate(all="ignore")

    def cast(self, x: Stored, stored: np.dtype) -> Stored:
        return x.astype(stored, copy=False)

    def copy(self, x: Stored) -> Stored:
        return self.xp.array(x, order="C")

    def zeros(self, shape: Axes, stored: np.dtype) -> Stored:
        return self.xp.zeros(shape, stored)

    def arange(self, size: int) -> Stored:
        return self.xp.arange(size, dtype=np.int64)

    def permute(self, x: Stored, order: Axes) -> Stored:
        return x.transpose(order)

    def complex(self, real: Stored, imag: Stored) -> Stored:
        shape = np.broadcast_shapes(real.shape, imag.shape)
        result = self.xp.empty(shape, np.result_type(real.dtype, np.complex64))
        result.real = real
        result.imag = imag
        return result

    def take(self, x: Stored, indices: Stored, axis: int) -> Stored:
        return x[(slice(None),) * axis + (indices,)]

    def take_along(self, x: Stored, indices: Stored, axis: int) -> Stored:
        return self.xp.take_along_axis(x, indices, axis)

    def combine_rows(
        self, x: Stored, rows: Stored, values: Stored, operation: str
    ) -> Stored:
        # With flat indices `at` has a fast path.
        width = x.shape[1]
        places = (rows[:, None] * width + self.arange(width)).reshape(-1)
        result = self.copy(x)
        ufunc = getattr(self.xp, UFUNCS[operation])
        ufunc.at(result.reshape(-1), places, values.reshape(-1))
        return result

    def argsort(self, x: Stored, axis: int) -> Stored:
        return self.xp.argsort(x, axis, kind="stable")

    def reducer(self, name: str, axes: Axes) -> Callable[[Stored], Stored]:
        reduce = getattr(np, UFUNCS[name]).reduce
        if name != "sum":
            return lambda x: reduce(x, axes, x.dtype)
        return functools.partial(_sum, axes)

    def windows(self, x: Stored, axis: int, size: int) -> Stored:
        shape = (*x.shape[:axis], x.shape[axis] - size + 1, *x.shape[axis + 1 :], size)
        strides = (*x.strides, x.strides[axis])
        return self.xp.lib.stride_tricks.as_strided(x, shape, strides)

    def from_numpy(self, array: np.ndarray) -> Stored:
        return array

    def to_numpy(self, x: Stored, dtype: np.dtype) -> np.ndarray:
        return np.asarray(x)

    def exposed(self, x: Stored, dtype: np.dtype) -> Stored:
        return super().exposed(self.xp.asarray(x), dtype)

    def dtype_of(self, x: object) -> np.dtype | None:
        return x.dtype if isinstance(x, (self.xp.ndarray, np.generic)) else None


_LONG = 4096
_DOUBLED = {np.dtype("float32"): np.float64, np.dtype("complex64"): np.complex128}


def _sum(axes: Axes, x: Stored) -> Stored:
    # NumPy sums pairwise only along a dense axis. Along others the error grows.
    if x.size > _LONG and x.dtype in _DOUBLED:
        if np.prod([x.shape[axis] for axis in axes]) > _LONG:
            return np.add.reduce(x, axes, _DOUBLED[x.dtype]).astype(x.dtype)
    return np.add.reduce(x, axes, x.dtype)

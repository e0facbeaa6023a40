"""CuPy, which differs from NumPy in where arrays are and in its linear algebra."""

import contextlib
import os
from collections.abc import Callable
from types import ModuleType, SimpleNamespace

import numpy as np

from ..._base.aliases import Axes
from ..._base.errors import require
from .base import (
    Function,
    ProductKind,
    Stored,
    StoredArrays,
    UnsupportedError,
    is_extension,
)
from .nonfinite import checked, finite
from .numpy import UFUNCS, Numpy, over_batch


class Cupy(Numpy):
    """CuPy on one GPU."""

    name = "cupy"

    def __init__(self, cupy: ModuleType, gpu: int) -> None:
        self.xp = cupy
        self.gpu = gpu

    def dtype(self, dtype: np.dtype) -> np.dtype:
        stored = super().dtype(dtype)
        has_bfloat16 = int(self.xp.__version__.split(".")[0]) >= 14
        if is_extension(stored) and not (has_bfloat16 and stored.name == "bfloat16"):
            raise UnsupportedError(f"on {dtype}")
        return stored

    def special(self, name: str) -> Callable[..., Stored]:
        return getattr(require("cupyx.scipy.special", "cupy"), name)

    def linalg(self, name: str) -> Function:
        cupy = self.xp
        scipy = require("cupyx.scipy.linalg", "cupy")

        def svd(a: Stored, *, full: bool, vectors: bool) -> StoredArrays:
            ok, a = finite(a)
            if not vectors:
                return checked(ok, cupy.linalg.svd(a, compute_uv=False))
            u, s, vh = cupy.linalg.svd(a, full_matrices=full)
            return checked(ok, s, u, vh)

        def eigh(a: Stored, *, lower: bool) -> StoredArrays:
            ok, a = finite(cupy.tril(a) if lower else cupy.triu(a))
            values, vectors = cupy.linalg.eigh(a, "L" if lower else "U")
            return checked(ok, vectors, values)

        def solve(a: Stored, b: Stored, *, lower: bool, unit: bool) -> StoredArrays:
            x = scipy.solve_triangular(
                a, b, lower=lower, unit_diagonal=unit, check_finite=False
            )
            return [x]

        def cholesky(a: Stored) -> StoredArrays:
            try:
                with require("cupyx", "cupy").errstate(linalg="raise"):
                    return [cupy.linalg.cholesky(a)]
            except np.linalg.LinAlgError:  # By default it returns what it has so far.
                return [cupy.full_like(a, np.nan)]

        functions: dict[str, Function] = {
            "solve_triangular": solve,
            "cholesky": cholesky,
            "lu": lambda a: scipy.lu_factor(a, check_finite=False),
            "qr": lambda a, full: cupy.linalg.qr(a, "complete" if full else "reduced"),
            "svd": svd,
            "eigh": eigh,
        }
        if name not in functions:
            raise UnsupportedError("")
        return over_batch(cupy, functions[name])

    def running(self) -> contextlib.AbstractContextManager[object]:
        return self.selected()

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return self.xp.cuda.Device(self.gpu)

    def on_stream(self, stream: int) -> contextlib.AbstractContextManager[object]:
        cuda = self.xp.cuda
        if hasattr(cuda.Stream, "from_external"):  # CuPy 14 deprecates the other way.
            handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream))
            return cuda.Stream.from_external(handle)
        return cuda.ExternalStream(stream)

    def wait(self) -> None:
        with self.selected():
            self.xp.cuda.get_current_stream().synchronize()

    def rounds(self, kind: ProductKind) -> bool:
        return os.environ.get("CUPY_TF32", "0") != "0"

    def where(self, condition: Stored, yes: Stored, no: Stored) -> Stored:
        # CuPy 14 gives float32 for bfloat16.
        return self.cast(super().where(condition, yes, no), yes.dtype)

    def combine_rows(
        self, x: Stored, rows: Stored, values: Stored, operation: str
    ) -> Stored:
        if operation != "mul" and x.dtype == np.int64:
            # `at` lacks int64. As uint64 sums are the same, and this keeps the order.
            sign = np.uint64(0 if operation == "add" else 1 << 63)
            x = self.copy(x).view(np.uint64) ^ sign
            values = self.copy(values).view(np.uint64) ^ sign
            combined = super().combine_rows(x, rows, values, operation)
            return (combined ^ sign).view(np.int64)
        if operation != "mul" and x.dtype.kind in "iuf" and x.dtype.itemsize >= 4:
            return super().combine_rows(x, rows, values, operation)
        # The GPU has no atomic operation for these.
        result = self.copy(x)
        combine = getattr(self.xp, UFUNCS[operation])
        for row, update in zip(rows.tolist(), values, strict=True):
            result[row] = combine(result[row], update)
        return result

    def argsort(self, x: Stored, axis: int) -> Stored:
        return self.xp.argsort(x, axis)  # It is always stable.

    def reducer(self, name: str, axes: Axes) -> Callable[[Stored], Stored]:
        reduce = getattr(self.xp, name)
        return lambda x: reduce(x, axes).astype(x.dtype, copy=False)

    def from_numpy(self, array: np.ndarray) -> Stored:
        with self.selected():
            return self.xp.asarray(array)

    def to_numpy(self, x: Stored, dtype: np.dtype) -> np.ndarray:
        return self.xp.asnumpy(x)

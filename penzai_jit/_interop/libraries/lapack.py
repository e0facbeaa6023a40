"""Factorisations of one matrix, by LAPACK.

This file sets the conventions for every library. As in JAX, a factorisation that fails
gives NaN and raises nothing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg

from .nonfinite import checked, finite

Matrix = np.ndarray
Results = Sequence[np.ndarray]


def _call(name: str, *arrays: np.ndarray, **options: object) -> Any:
    return scipy.linalg.get_lapack_funcs(name, arrays[:1])(*arrays, **options)


def _workspace(name: str, a: Matrix, *sizes: int, **options: object) -> int:
    """The size that LAPACK asks for. With SciPy's default it works column by column."""
    *size, _ = scipy.linalg.get_lapack_funcs(f"{name}_lwork", [a])(*sizes, **options)
    return _rounded_up(size[0])


def _queried(name: str, *arrays: np.ndarray) -> Results:
    """Calls a routine for which SciPy has no separate query of the workspace."""
    *_, work, _ = _call(name, *arrays, lwork=-1)
    return _call(name, *arrays, lwork=_rounded_up(work[0]))


def _rounded_up(size: complex) -> int:
    """LAPACK gives a size in the matrix's own floats, which may round it down."""
    return max(int(float(size.real) * (1 + 2**-23)), 1)


def solve_triangular(a: Matrix, b: Matrix, *, lower: bool, unit: bool) -> Results:
    """The `x` in `a @ x == b`."""
    trsm = scipy.linalg.get_blas_funcs("trsm", [a])
    return [trsm(1, a, b, lower=lower, diag=unit)]


def cholesky(a: Matrix) -> Results:
    """The lower factor, from the lower triangle."""
    factor, info = _call("potrf", a, lower=True)
    return checked(info == 0, factor)


def lu(a: Matrix) -> Results:
    """Both factors in one matrix, and the row swaps, counted from 0."""
    return _call("getrf", a)[:2]


def geqrf(a: Matrix) -> Results:
    """The triangle and the reflectors in one matrix, and the reflectors' scales."""
    return _call("geqrf", a, lwork=_workspace("geqrf", a, *a.shape))[:2]


def geqp3(a: Matrix) -> Results:
    """As `geqrf` with pivoting, followed by the order of the columns."""
    packed, columns, scales = _queried("geqp3", a)[:3]
    return packed, scales, columns - 1


def householder_product(a: Matrix, scales: np.ndarray) -> Results:
    return _queried("ungqr" if np.iscomplexobj(a) else "orgqr", a, scales)[:1]


def svd(a: Matrix, *, full: bool, vectors: bool) -> Results:
    """The singular values and, if wanted, `u` and the adjoint of `v`."""
    ok, a = finite(a)
    options = {"compute_uv": vectors, "full_matrices": full}
    size = _workspace("gesdd", a, *a.shape, **options)
    u, s, vh, info = _call("gesdd", a, lwork=size, **options)
    results = [s, u, vh] if vectors else [s]
    return checked(ok and info == 0, *results)


def eigh(a: Matrix, *, lower: bool) -> Results:
    """The eigenvectors, then the eigenvalues in ascending order."""
    ok, a = finite(np.tril(a) if lower else np.triu(a))
    name = "heevd" if np.iscomplexobj(a) else "syevd"
    size = _workspace(name, a, len(a), lower=lower)
    w, v, info = _call(name, a, lower=lower, lwork=size)
    return checked(ok and info == 0, v, w)


def eig(a: Matrix, *, left: bool, right: bool) -> Results:
    """The eigenvalues, then the left and right eigenvectors if wanted, all complex."""
    ok, a = finite(a)
    results = scipy.linalg.eig(a, left=left, right=right, check_finite=False)
    dtype = np.result_type(a, np.complex64)
    parts = results if left or right else [results]
    return checked(ok, *(part.astype(dtype) for part in parts))


def schur(a: Matrix) -> Results:
    """The Schur form and the Schur vectors."""
    ok, a = finite(a)
    return checked(ok, *scipy.linalg.schur(a, check_finite=False))


def hessenberg(a: Matrix) -> Results:
    """The Hessenberg form and the reflectors in one matrix, and their scales."""
    if len(a) < 2:
        return a, np.zeros(0, a.dtype)
    return _call("gehrd", a, lwork=_workspace("gehrd", a, len(a)))[:2]


def tridiagonal(a: Matrix, *, lower: bool) -> Results:
    """The packed reduction, the diagonal, the off-diagonal and the scales."""
    if len(a) < 2:
        return a, a[0].real, a[0, :0].real, a[0, :0]
    name = "hetrd" if np.iscomplexobj(a) else "sytrd"
    size = _workspace(name, a, len(a), lower=lower)
    return _call(name, a, lower=lower, lwork=size)[:4]

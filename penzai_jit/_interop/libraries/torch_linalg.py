"""The functions of `lapack.py` that torch has, for batches of matrices."""

from collections.abc import Sequence

import torch
from torch import Tensor

Results = Sequence[Tensor]


def _checked(ok: Tensor, *results: Tensor) -> Results:
    masks = [ok.reshape(ok.shape + (1,) * (x.ndim - ok.ndim)) for x in results]
    return [x.where(mask, torch.nan) for mask, x in zip(masks, results, strict=True)]


def _finite(a: Tensor) -> tuple[Tensor, Tensor]:
    ok = a.isfinite().flatten(-2).all(-1)
    return ok, torch.where(ok[..., None, None], a, 0)


def solve_triangular(a: Tensor, b: Tensor, *, lower: bool, unit: bool) -> Results:
    return [torch.linalg.solve_triangular(a, b, upper=not lower, unitriangular=unit)]


def cholesky(a: Tensor) -> Results:
    factor, info = torch.linalg.cholesky_ex(a)
    return _checked(info == 0, factor)


def lu(a: Tensor) -> Results:
    factors, swaps, _ = torch.linalg.lu_factor_ex(a)
    return factors, swaps - 1


def geqrf(a: Tensor) -> Results:
    return list(torch.geqrf(a))


def householder_product(a: Tensor, scales: Tensor) -> Results:
    return [torch.linalg.householder_product(a, scales)]


def svd(a: Tensor, *, full: bool, vectors: bool) -> Results:
    ok, a = _finite(a)
    if not vectors:
        return _checked(ok, torch.linalg.svdvals(a))
    u, s, vh = torch.linalg.svd(a, full_matrices=full)
    return _checked(ok, s, u, vh.resolve_conj())


def eigh(a: Tensor, *, lower: bool) -> Results:
    ok, a = _finite(a.tril() if lower else a.triu())
    w, v = torch.linalg.eigh(a, "L" if lower else "U")
    return _checked(ok, v, w)


def eig(a: Tensor, *, left: bool, right: bool) -> Results:
    ok, a = _finite(a)
    if not (left or right):
        return _checked(ok, torch.linalg.eigvals(a))
    return _checked(ok, *torch.linalg.eig(a))

"""Linear algebra."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base.aliases import Arrays, Aval
from ..._interop.libraries.base import Stored, UnsupportedError
from ..table import Implementation, Op, Rewrite, formula, natives, rewrite, rule
from .sorting import take_along


def _call(
    op: Op, name: str, outs: Sequence[Aval | Array], *args: Array, **options: bool
) -> Arrays:
    """Calls a function of `libraries/lapack.py`. `outs` have the results' types."""
    lib = op.lib
    function = op.lib.linalg(name)
    stored = [lib.dtype(out.dtype) for out in outs]

    def run(*arrays: Stored) -> list[Stored]:
        results = function(*arrays, **options)
        return [lib.cast(results[i], dtype) for i, dtype in enumerate(stored)]

    return natives(run, outs, *args)


def _identities(aval: Aval) -> Array:
    *_, rows, columns = aval.shape
    return jnp.broadcast_to(jnp.eye(rows, columns, dtype=aval.dtype), aval.shape)


@rewrite("triangular_solve", widen="always")
def _triangular_solve(op: Op, a: Array, b: Array) -> Array:
    is_left = op["left_side"]
    lower = op["lower"]
    if op["conjugate_a"]:
        a = a.conj()
    if op["transpose_a"] == is_left:
        a = a.mT
        lower = not lower
    if not is_left:
        b = b.mT
    unit = op["unit_diagonal"]
    (x,) = _call(op, "solve_triangular", [b], a, b, lower=lower, unit=unit)
    return x if is_left else x.mT


rewrite("cholesky geqrf hessenberg")(lambda op, a: _call(op, op.name, op.outs, a))
rewrite("tridiagonal")(lambda op, a: _call(op, op.name, op.outs, a, lower=op["lower"]))


@rule("householder_product")
def _householder_product(op: Op) -> Implementation:
    if not op.ins[1].size:
        return Rewrite(lambda *_: _identities(op.out))
    return Rewrite(lambda a, scales: _call(op, op.name, op.outs, a, scales))


@rewrite("ormqr")
def _ormqr(op: Op, a: Array, scales: Array, c: Array) -> Array:
    q = _orthogonal(a, scales, a.shape[-2])
    if op["transpose"]:
        q = q.mT.conj()
    return q @ c if op["left"] else c @ q


def _orthogonal(packed: Array, scales: Array, columns: int) -> Array:
    growth = [(0, 0, 0)] * (packed.ndim - 1) + [(0, columns - packed.shape[-1], 0)]
    packed = lax.pad(packed, np.zeros((), packed.dtype), growth)
    return lax.linalg.householder_product(packed, scales)


@rewrite("qr")
def _qr(op: Op, a: Array) -> Arrays:
    q, r, *pivots = op.outs
    scales = jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), a.dtype)
    if not a.size:
        rest = [lax.broadcasted_iota(x.dtype, x.shape, x.ndim - 1) for x in pivots]
        return _identities(q), jnp.zeros(r.shape, r.dtype), *rest
    if op.lib.name == "cupy" and not pivots:  # It does not expose its reflectors.
        return _call(op, "qr", op.outs, a, full=op["full_matrices"])
    name = "geqp3" if pivots else "geqrf"
    packed, scales, *order = _call(op, name, [a, scales, *pivots], a)
    triangle = jnp.triu(packed[..., : r.shape[-2], :])
    return _orthogonal(packed, scales, q.shape[-1]), triangle, *order


@rewrite("lu")
def _lu(op: Op, a: Array) -> Arrays:
    swaps = jnp.zeros(op.outs[1].shape, np.int32)
    if a.size:
        a, swaps = _call(op, "lu", op.outs[:2], a)
    return a, swaps, lax.linalg.lu_pivots_to_permutation(swaps, a.shape[-2])


@rewrite("lu_pivots_to_permutation")
def _permutation(op: Op, swaps: Array) -> Array:
    last = swaps.ndim - 1
    rows = lax.broadcasted_iota(np.int64, op.out.shape, last)

    def swap(order: Array, pair: Arrays) -> tuple[Array, None]:
        i = pair[0]
        j = pair[1][..., None]
        source = jnp.where(rows == i, j, jnp.where(rows == j, i, rows))
        return take_along(op.lib, order, source, last), None

    pairs = jnp.arange(swaps.shape[-1]), jnp.moveaxis(swaps, -1, 0)
    return lax.scan(swap, rows, pairs)[0].astype(op.out.dtype)


def _refuse_subsets(op: Op) -> None:
    if op["subset_by_index"] not in (None, (0, min(op.ins[0].shape[-2:]))):
        raise UnsupportedError("with subset_by_index")


@rewrite("svd")
def _svd(op: Op, a: Array) -> Arrays:
    _refuse_subsets(op)
    if not a.size:
        values = jnp.zeros(op.out.shape, op.out.dtype)
        return values, *map(_identities, op.outs[1:])
    full = op["full_matrices"]
    vectors = op["compute_uv"]
    return _call(op, "svd", op.outs, a, full=full, vectors=vectors)


@rule("eigh")
def _eigh(op: Op) -> Implementation:
    _refuse_subsets(op)
    return Rewrite(lambda a: _call(op, "eigh", op.outs, a, lower=op["lower"]))


@rule("eig")
def _eig(op: Op) -> Implementation:
    left = op["compute_left_eigenvectors"]
    right = op["compute_right_eigenvectors"]
    if left and op.lib.name == "torch":
        raise UnsupportedError("with left eigenvectors")
    return Rewrite(lambda a: _call(op, "eig", op.outs, a, left=left, right=right))


@rule("schur")
def _schur(op: Op) -> Implementation:
    if op["sort_eig_vals"]:
        raise UnsupportedError("with sorted eigenvalues")
    return Rewrite(lambda a: _call(op, "schur", op.outs, a))


@rewrite("tridiagonal_solve")
def _tridiagonal_solve(op: Op, low: Array, mid: Array, high: Array, b: Array) -> Array:
    bands = {-1: low, 0: mid, 1: high}
    size = mid.shape[-1]
    dense = sum(
        jnp.where(np.eye(size, k=offset, dtype=bool), band[..., None], 0)
        for offset, band in bands.items()
    )
    return jnp.linalg.solve(dense, b)


rewrite("symmetric_product")(lambda op, a, c: op["alpha"] * (a @ a.mT) + op["beta"] * c)
formula("cholesky_update", lambda r, w: lax.linalg.cholesky(r.T @ r + w[:, None] * w).T)

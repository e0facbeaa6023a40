"""Decompositions are not unique, so they are tested by reconstruction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.lax import linalg

import penzai_jit as pj

from ..adapters import ADAPTERS
from .cases import Draw
from .helpers import assert_close

LACKING = {
    pj.OnNumpy: set(),
    pj.OnTorch: {"schur", "pivoted_qr", "left_eig", "reductions"},
    pj.OnCupy: {"schur", "pivoted_qr", "left_eig", "reductions", "eig", "householder"},
}


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def is_orthonormal(q):
    return adjoint(q) @ q, np.eye(q.shape[-1])


class Problem:
    """Each method gives pairs of arrays that must be equal."""

    def __init__(self, adapter, seed):
        self.adapter, self.d = adapter, Draw(seed)
        self.dtype = self.d.one(["float32", "float64", "complex64", "complex128"])
        self.batch, (self.m, self.n) = self.d.shape(0, 2), self.d.shape(2, 2)
        self.wide, self.square = (
            self.matrix(self.m, self.n),
            self.matrix(self.n, self.n),
        )
        self.eye = np.eye(self.n, dtype=self.dtype)
        self.positive = self.square @ adjoint(self.square) + self.eye

    def matrix(self, *shape):
        real, imag = self.d.rng.normal(size=(2, *self.batch, *shape))
        return (real + 1j * imag if "complex" in self.dtype else real).astype(
            self.dtype
        )

    def run(self, function, *args, **options):
        def call(*args):
            return function(*args, **options)

        results, expected = self.adapter(call)(*args), jax.eval_shape(call, *args)
        assert jax.tree.map(jax.typeof, results) == jax.tree.map(jax.typeof, expected)
        return jax.tree.map(np.asarray, results)

    def as_jax(self, function, *args, **options):
        ours = self.run(function, *args, **options)
        theirs = function(*args, **options)
        return zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True)

    def triangular_solve(self):
        names = ["left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"]
        options = {name: self.d.flag() for name in names}
        b = self.wide.swapaxes(-1, -2) if options["left_side"] else self.wide
        return self.as_jax(linalg.triangular_solve, self.positive / 4, b, **options)

    def cholesky(self):
        factor = self.run(linalg.cholesky, self.positive)
        return (factor @ adjoint(factor), self.positive), (factor, np.tril(factor))

    def lu(self):
        (both, _, order), k = self.run(linalg.lu, self.wide), min(self.m, self.n)
        lower = np.tril(both, -1)[..., :k] + np.eye(self.m, k)
        permuted = np.take_along_axis(self.wide, order[..., None], -2)
        return [(lower @ np.triu(both)[..., :k, :], permuted)]

    def qr(self):
        q, r = self.run(linalg.qr, self.wide, full_matrices=self.d.flag())
        return (q @ r, self.wide), is_orthonormal(q), (r, np.triu(r))

    def pivoted_qr(self):
        q, r, order = self.run(linalg.qr, self.wide, pivoting=True)
        return [(q @ r, np.take_along_axis(self.wide, order[..., None, :], -1))]

    def householder(self):
        packed, scales = self.run(jnp.linalg.qr, self.square, mode="raw")
        packed = packed.swapaxes(-1, -2)
        q = self.run(linalg.householder_product, packed, scales)
        back = self.run(linalg.ormqr, packed, scales, np.triu(packed))
        return (q @ np.triu(packed), self.square), (back, self.square)

    def svd(self):
        u, s, vh = self.run(linalg.svd, self.wide, full_matrices=self.d.flag())
        k, alone = s.shape[-1], self.run(linalg.svd, self.wide, compute_uv=False)
        product = u[..., :k] * s[..., None, :] @ vh[..., :k, :]
        return (product, self.wide), is_orthonormal(u), (alone, s)

    def eigh(self):
        lower = self.d.flag()
        half = (np.tril if lower else np.triu)(self.positive)
        v, w = self.run(linalg.eigh, half, lower=lower, symmetrize_input=False)
        return (v * w[..., None, :] @ adjoint(v), self.positive), (w, np.sort(w))

    def eig(self):
        w, v = self.run(jnp.linalg.eig, self.square)
        alone = self.run(jnp.linalg.eigvals, self.square)
        sizes = np.linalg.norm(v, axis=-2)
        return (
            (self.square @ v, v * w[..., None, :]),
            (alone.sum(-1), w.sum(-1)),
            (sizes, 1),
        )

    def left_eig(self):
        w, v, _ = self.run(linalg.eig, self.square)
        return [(adjoint(v) @ self.square, w[..., None] * adjoint(v))]

    def schur(self):
        t, z = self.run(linalg.schur, self.square)
        return (z @ t @ adjoint(z), self.square), is_orthonormal(z), (t, np.triu(t, -1))

    def reductions(self):
        if not self.n:  # JAX refuses that.
            self.square = self.positive = self.matrix(1, 1).real.astype(self.dtype)
        yield from self.as_jax(linalg.hessenberg, self.square)
        yield from self.as_jax(linalg.tridiagonal, self.positive, lower=self.d.flag())

    def solvers(self):
        a, b = self.positive, self.matrix(self.n, 2)
        yield from self.as_jax(jnp.linalg.solve, a, b)
        yield from self.as_jax(jnp.linalg.slogdet, a)
        yield from self.as_jax(jax.grad(lambda a: abs(jnp.linalg.inv(a)).sum()), a)

    def structured(self):
        self.batch, self.dtype = (), self.d.one(["float32", "float64"])
        r, w = (
            np.triu(self.matrix(3, 3)) + 4 * np.eye(3, dtype=self.dtype),
            self.matrix(3),
        )
        yield from self.as_jax(linalg.cholesky_update, r, w)
        yield from self.as_jax(
            linalg.symmetric_product,
            r,
            r @ r.T,
            alpha=2.0,
            beta=0.5,
            symmetrize_output=True,
        )
        below, above = np.tril(r.T, -1)[:, 0], np.triu(r, 1)[:, -1]
        yield from self.as_jax(linalg.tridiagonal_solve, below, np.diag(r), above, r)


NAMES = [
    n for n in vars(Problem) if n not in ("matrix", "run", "as_jax") and n[0] != "_"
]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=settings().max_examples // 4)
@given(seed=st.integers(0, 2**32))
def test_decomposition(backend, name, seed):
    adapter = ADAPTERS[backend]
    pj.clear_cache()
    with jax.enable_x64(True):
        problem = Problem(adapter, seed)
        if name in LACKING[adapter]:
            problem.batch, problem.n = (), 3
            problem.wide = problem.square = problem.matrix(3, 3)
            with pytest.raises(NotImplementedError, match="no rule for"):
                list(getattr(problem, name)())
            return
        for a, b in getattr(problem, name)():
            tol = 2e-3 if problem.dtype in ("float32", "complex64") else 1e-9
            np.testing.assert_allclose(*np.broadcast_arrays(a, b), tol, tol)


def test_a_failed_decomposition_is_nan_for_that_matrix_alone(adapter):
    def function(bad, worse):
        return linalg.cholesky(bad), jnp.linalg.svdvals(worse), linalg.eigh(worse)[1]

    eye = np.eye(2, dtype=np.float32)
    args = np.stack([eye, -eye]), np.stack([eye, eye * np.nan])
    assert_close(adapter(function)(*args), function(*args))

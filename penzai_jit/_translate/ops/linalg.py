"""Inverses and linear systems. A singular matrix gives infinities or NaN."""

import jax.numpy as jnp
from jax import lax

from ..._graph.precision import full_precision
from .table import Array, rule


@rule("linalg_inv")
def _inverse(a: Array) -> Array:
    with full_precision(a):
        return jnp.linalg.inv(a)


@rule("linalg_solve")
def _solve(a: Array, b: Array, *, left: bool = True) -> Array:
    """Without `left`, it solves `x @ a == b`."""
    holds_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    with full_precision(a, b):
        if holds_vectors:
            return jnp.linalg.solve(a, b[..., None])[..., 0]
        return jnp.linalg.solve(a, b) if left else jnp.linalg.solve(a.mT, b.mT).mT


@rule("linalg_solve_triangular")
def _solve_triangular(
    a: Array, b: Array, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    with full_precision(a, b):
        return lax.linalg.triangular_solve(
            jnp.broadcast_to(a, batch + a.shape[-2:]),
            jnp.broadcast_to(b, batch + b.shape[-2:]),
            left_side=left,
            lower=not upper,
            unit_diagonal=unitriangular,
        )

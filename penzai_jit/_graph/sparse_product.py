"""A vector times a matrix, which reads only the matrix's rows for nonzero entries.

The choice between that and a dense product needs all the vectors of a batch at once.
Under `vmap` a `cond` would run both, and padding could not widen it. So this is a
primitive, which takes mapped axes in as leading dimensions and chooses when it runs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

from .._base.aliases import Aval

SPARSE_PRODUCT = "penzai_jit_sparse_product"

_MOST_USED_ROWS = 128
_FEWEST_ROWS = 8 * _MOST_USED_ROWS  # With fewer, looking for zeros would not pay.


def sparse_product(x: jax.Array, matrix: jax.Array) -> jax.Array:
    """`x @ matrix`, which is quick if few entries of the last axis are ever nonzero.

    Its derivatives are dense products. An inf in a row that no entry uses may be
    skipped, where a dense product would give NaN.
    """
    is_on_a_mesh = any(not jax.typeof(a).sharding.mesh.empty for a in (x, matrix))
    if len(matrix) < _FEWEST_ROWS or is_on_a_mesh:
        return x @ matrix
    dtype = jnp.result_type(x, matrix)
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return _product_p.bind(x.astype(dtype), matrix.astype(dtype), precision=precision)


def dense_product(
    x: jax.Array, matrix: jax.Array, *, precision: str | None
) -> jax.Array:
    return jnp.matmul(x, matrix, precision=precision)


def _computed(x: jax.Array, matrix: jax.Array, *, precision: str | None) -> jax.Array:
    is_used = (x != 0).reshape(-1, len(matrix)).any(0)
    count = is_used.sum()

    def from_used_rows(x: jax.Array, matrix: jax.Array) -> jax.Array:
        (used,) = jnp.nonzero(is_used, size=_MOST_USED_ROWS, fill_value=len(matrix))
        entries = jnp.take(x, used, axis=-1, fill_value=0)
        rows = jnp.take(matrix, used, axis=0, fill_value=0)
        return dense_product(entries, rows, precision=precision)

    from_all_rows = functools.partial(dense_product, precision=precision)
    return lax.cond(count <= _MOST_USED_ROWS, from_used_rows, from_all_rows, x, matrix)


def _result_type(x: Aval, matrix: Aval, *, precision: str | None) -> Aval:
    return x.update(shape=(*x.shape[:-1], matrix.shape[1]))


def _batched(
    operands: tuple[jax.Array, jax.Array],
    axes: tuple[int | None, int | None],
    *,
    precision: str | None,
) -> tuple[jax.Array, int]:
    x, matrix = operands
    x_axis, matrix_axis = axes
    if x_axis is None or matrix_axis is not None:
        dense = functools.partial(dense_product, precision=precision)
        return jax.vmap(dense, in_axes=axes)(x, matrix), 0
    return _product_p.bind(jnp.moveaxis(x, x_axis, 0), matrix, precision=precision), 0


_product_p = jex_core.Primitive(SPARSE_PRODUCT)
_product_p.def_impl(jax.jit(_computed, static_argnames="precision"))
_product_p.def_abstract_eval(_result_type)
ad.defjvp(
    _product_p,
    lambda change, _, matrix, **params: dense_product(change, matrix, **params),
    lambda change, x, _, **params: dense_product(x, change, **params),
)
batching.primitive_batchers[_product_p] = _batched
mlir.register_lowering(_product_p, mlir.lower_fun(_computed, multiple_results=False))

"""The pass that keeps XLA's CPU backend from widening 16-bit weights in each matmul.

XLA copies a whole matrix to float32 before it multiplies, which takes several times as
long as a product with a few rows. It has one kernel that reads 16 bits as they are: for
two bfloat16 matrices, with a float32 result. So such a product is written in that form.
A float16 matrix is widened a strip at a time, within the cache. The sums are in float32
either way, and are rounded once, as XLA would round them.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._base.aliases import Arrays, Eqn
from ..graph import Graph, avals_of
from .bodies import replaced, rewritten

_STRIP = 1 << 15  # In entries. A matrix of two strips or less is left alone.
_MIN_KERNEL_ROWS = 4  # XLA skips the kernel for one row, and is slower on two.
_MAX_STRIP_ROWS = 8  # More rows repay the copy.


def _rewrite(eqn: Eqn) -> list[Eqn]:
    """Returns the equations that replace `eqn`, which may be just `[eqn]`."""
    if eqn.primitive.name != "dot_general":
        return [eqn]
    avals = avals_of(eqn.invars)
    (result,) = avals_of(eqn.outvars)
    contracted, batch = eqn.params["dimension_numbers"]
    big = max((0, 1), key=lambda side: avals[side].size)
    small = 1 - big
    weights = avals[big]
    dtype = weights.dtype
    if (
        batch[0]
        or len(contracted[0]) != 1
        or dtype not in (jnp.bfloat16, jnp.float16)
        or avals[small].dtype != dtype
        or result.dtype not in (dtype, np.float32)
        or not isinstance(eqn.params["precision"], tuple | None)
        or weights.ndim != 2
        or weights.size <= 2 * _STRIP
        or any(aval.sharding.mesh.explicit_axes for aval in avals)
    ):
        return [eqn]
    (axis,) = contracted[big]
    (small_axis,) = contracted[small]
    rows = avals[small].size // weights.shape[axis]
    # Each strip of a matrix that is divided among devices would be gathered.
    suits_strips = rows <= _MAX_STRIP_ROWS and weights.sharding.mesh.size <= 1
    if not rows or (dtype == jnp.float16 and not suits_strips):
        return [eqn]

    def product(*operands: jax.Array) -> Arrays:
        x = jnp.moveaxis(operands[small], small_axis, -1).reshape(rows, -1)
        multiply = _by_kernel if dtype == jnp.bfloat16 else _by_strips
        y = multiply(x, operands[big], axis).astype(result.dtype)
        if big == 0:  # The result has the weights' free axis first.
            y = y.T
        return [y.reshape(result.shape)]

    return replaced(eqn, product)


def _by_kernel(x: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    padded = jnp.pad(x, [(0, max(_MIN_KERNEL_ROWS - len(x), 0)), (0, 0)])
    y = lax.dot_general(
        padded,
        matrix,
        dimension_numbers=(((1,), (axis,)), ((), ())),
        precision=lax.Precision.DEFAULT,
        preferred_element_type=np.float32,
    )
    return y[: len(x)]


def _by_strips(x: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    x = x.astype(np.float32)
    step = max(_STRIP // matrix.shape[1], 1)
    count, rest = divmod(len(matrix), step)

    def add(start: jax.Array | int, size: int, y: jax.Array) -> jax.Array:
        strip = lax.dynamic_slice_in_dim(matrix, start, size).astype(np.float32)
        if axis:
            return lax.dynamic_update_slice_in_dim(y, x @ strip.T, start, axis=1)
        return y + lax.dynamic_slice_in_dim(x, start, size, axis=1) @ strip

    y = jnp.zeros((len(x), matrix.shape[1 - axis]), np.float32)
    with jax.default_matmul_precision("highest"):
        y = lax.fori_loop(0, count, lambda i, y: add(i * step, step, y), y)
        return add(count * step, rest, y) if rest else y


def keep_weights_narrow(graph: Graph) -> Graph:
    """Rewrites products with a large 16-bit matrix, so that XLA does not copy it."""
    return rewritten(graph, _rewrite)

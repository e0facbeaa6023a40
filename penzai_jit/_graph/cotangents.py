"""Keeps a rewritten lookup from adding to the gradient where the original did not."""

import jax
import numpy as np
from jax import lax

_PROMISED = lax.GatherScatterMode.PROMISE_IN_BOUNDS


def without_cotangent(windows: jax.Array, is_outside: jax.Array) -> jax.Array:
    """The same windows, with the derivatives that they have in a gather out of bounds.

    By default JAX's indexing reads the nearest entry for an index out of bounds, but
    its backward pass drops that entry's cotangent. A rewrite that moves such an index
    into bounds gets the same by reading each window at index 1 of a stack of one.

    Args:
        windows: What was gathered. The first dimensions are those of `is_outside`.
        is_outside: For each window, whether its index was out of bounds.
    """

    def read(window: jax.Array, index: jax.Array) -> jax.Array:
        numbers = lax.GatherDimensionNumbers(
            offset_dims=tuple(range(window.ndim)),
            collapsed_slice_dims=(0,),
            start_index_map=(0,),
        )
        return lax.gather(
            window[None], index[None], numbers, (1, *window.shape), mode=_PROMISED
        )

    for _ in range(is_outside.ndim):
        read = jax.vmap(read)
    return read(windows, is_outside.astype(np.int32))

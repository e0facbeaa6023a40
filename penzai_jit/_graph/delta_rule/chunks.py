"""Computes the delta rule a chunk of tokens at a time, in matrix products."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_CHUNK_SIZE = 32
_LOWEST_DECAY = -1e3  # Its exponential is 0 already, and unlike -inf it can be masked.

_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Tokens(NamedTuple):
    """The rule's inputs. All have the same leading dimensions, and then the tokens'.

    The first three have one more dimension, and the others are one number a token.
    """

    query: jax.Array
    key: jax.Array
    value: jax.Array
    decay: jax.Array
    strength: jax.Array


def in_chunks(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """The state after some tokens, and their outputs."""
    axis = state.ndim - 2
    length = tokens.decay.shape[axis]
    if length <= _CHUNK_SIZE:
        return _after_chunk(state, tokens)
    added = -length % _CHUNK_SIZE

    def chunked(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, added if i == axis else 0) for i in range(x.ndim)])
        x = x.reshape(*x.shape[:axis], -1, _CHUNK_SIZE, *x.shape[axis + 1 :])
        return jnp.moveaxis(x, axis, 0)

    state, chunks = lax.scan(_after_chunk, state, jax.tree.map(chunked, tokens))
    shape = *state.shape[:axis], length + added, state.shape[-1]
    outputs = jnp.moveaxis(chunks, 0, axis).reshape(shape)
    return state, outputs[..., :length, :]


def _after_chunk(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """The rule for a few tokens, in matrix products.

    Each write depends linearly on the earlier ones, so they solve a triangular system.
    """
    query, key, value, decay, strength = tokens
    if not decay.shape[-1]:
        return state, value
    kept_of_state, kept_of_writes = _shares_kept(decay)
    strength = strength[..., None]

    overlaps = strength * kept_of_writes * _matmul(key, key.mT)
    errors = value - kept_of_state * _matmul(key, state)
    writes = _matmul(_inverse(overlaps), strength * errors)

    pattern = kept_of_writes * _matmul(query, key.mT)
    outputs = kept_of_state * _matmul(query, state) + _matmul(pattern, writes)

    faded_keys = kept_of_writes[..., -1, :, None] * key
    state = kept_of_state[..., -1:, :] * state + _matmul(faded_keys.mT, writes)
    return state, outputs


def _shares_kept(decay: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What is left at each token of the first state, and of each token's write.

    Each span of decays has a sum of its own. In a difference of two running sums, one
    strong decay would round away the weak ones that follow it.
    """
    size = decay.shape[-1]
    column = jnp.maximum(decay, _LOWEST_DECAY)[..., None]
    up_to = jnp.tri(size, dtype=decay.dtype)
    after = jnp.tri(size, k=-1, dtype=decay.dtype)
    from_start = _matmul(up_to, column)
    between = _matmul(up_to, column * after)
    return jnp.exp(from_start), jnp.exp(between) * up_to


def _inverse(matrix: jax.Array) -> jax.Array:
    """The inverse of the identity plus the entries below a matrix's diagonal.

    Each round joins pairs of inverted blocks on the diagonal. The shorter way, by
    powers of the matrix, loses all its digits when a key repeats.
    """
    size = matrix.shape[-1]
    rows, columns = np.indices((size, size))

    def corners(width: int) -> jax.Array:
        """The entries that join each pair of blocks of this width."""
        is_in_pair = rows // (2 * width) == columns // (2 * width)
        return jnp.where(is_in_pair & (rows // width > columns // width), matrix, 0)

    inverse = jnp.eye(size, dtype=matrix.dtype) - corners(1)
    width = 2
    while width < size:
        inverse -= _matmul(_matmul(inverse, corners(width)), inverse)
        width *= 2
    return inverse

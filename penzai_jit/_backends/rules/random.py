"""Random numbers. JAX's own threefry code is traced down to the cipher."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.random import threefry_prng_impl as threefry

from ..._base.aliases import Arrays
from ..._base.internals import raw_bits_of
from ..table import Implementation, Op, Rewrite, formula, rewrite, rule
from .common import over_axes

# From Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)
_ROUNDS = 20


def _threefry2x32(key0: Array, key1: Array, left: Array, right: Array) -> Arrays:
    keys = (key0, key1, lax.bitwise_xor(lax.bitwise_xor(key0, key1), _PARITY))
    left = lax.add(left, key0)
    right = lax.add(right, key1)
    for done in range(1, _ROUNDS + 1):
        distance = _ROTATIONS[(done - 1) % len(_ROTATIONS)]
        left = lax.add(left, right)
        rotated = lax.bitwise_or(
            lax.shift_left(right, np.uint32(distance)),
            lax.shift_right_logical(right, np.uint32(32 - distance)),
        )
        right = lax.bitwise_xor(left, rotated)
        if done % 4 == 0:
            turn = done // 4
            left = lax.add(left, keys[turn % 3])
            right = lax.add(right, lax.add(keys[(turn + 1) % 3], np.uint32(turn)))
    return [left, right]


formula("threefry2x32", _threefry2x32)


@rewrite("iota_2x32_shape")
def _counters(op: Op) -> Arrays:
    counts = lax.iota(np.int64, op.out.size).reshape(op.out.shape)
    return [(counts >> 32).astype(np.uint32), counts.astype(np.uint32)]


def _words(keys: Array) -> Array:
    return lax.bitcast_convert_type(keys, np.uint32)


def _packed(words: Array) -> Array:
    return lax.bitcast_convert_type(words, np.int64)


formula("random_seed", lambda x: _packed(over_axes(threefry.seed, x.ndim)(x)))


@rule("random_split")
def _split(op: Op) -> Implementation:
    split = over_axes(lambda words: threefry.split(words, op["shape"]), op.ins[0].ndim)
    return Rewrite(lambda keys: _packed(split(_words(keys))))


@rewrite("random_fold_in")
def _fold_in(op: Op, keys: Array, data: Array) -> Array:
    keys, data = jnp.broadcast_arrays(keys, data)
    return _packed(over_axes(threefry.fold_in, keys.ndim)(_words(keys), data))


@rule("random_bits")
def _bits(op: Op) -> Implementation:
    shape = op["shape"]
    dtype = op.out.dtype

    def bits(words: Array) -> Array | Arrays:
        if len(op.outs) == 1:
            return threefry.random_bits(words, op["bit_width"], shape)
        # A key gives two words, which are two narrow streams or one of 64 bits.
        is_wide = dtype.itemsize == 8
        count = len(op.outs) if is_wide else len(op.outs) // 2
        keys = threefry.split(words, (count,)) if count > 1 else [words]
        raw_bits = raw_bits_of(threefry)
        pairs = [[x.astype(dtype) for x in raw_bits(key, shape)] for key in keys]
        if is_wide:
            return [(high << 32) | low for high, low in pairs]
        return [x for pair in pairs for x in pair]

    return Rewrite(lambda keys: over_axes(bits, keys.ndim)(_words(keys)))

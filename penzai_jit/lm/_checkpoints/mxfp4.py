"""Widens MXFP4: floats of 4 bits, in blocks that share a power of two."""

import functools

import numpy as np

BLOCK_SIZE = 32
BLOCK_BYTES = 16
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_EXPONENT_BIAS = 127


@functools.cache
def _pairs() -> np.ndarray:
    """The two numbers in a byte, low half first, in the row `256 * scale + byte`."""
    values = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
    every_byte = np.arange(256, dtype=np.int32)
    unscaled = np.stack([values[every_byte % 16], values[every_byte // 16]], axis=-1)
    exponents = every_byte[:, None, None] - _EXPONENT_BIAS
    with np.errstate(over="ignore", under="ignore"):
        return np.ldexp(unscaled, exponents).reshape(-1, 2)


def widened(blocks: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Rows of float32, from each row's blocks of bytes and a scale for each block."""
    index = 256 * scales[..., None].astype(np.uint16) + blocks
    return _pairs().take(index, axis=0).reshape(len(blocks), -1)

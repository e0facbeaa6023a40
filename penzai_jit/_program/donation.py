"""Makes sure that a donated buffer belongs to one input alone."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from .._capture.body import picker


def _buffer_of(array: Any) -> Hashable:
    if not isinstance(array, jax.Array) or not array.size or array.is_deleted():
        return id(array)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return array.addressable_data(0).unsafe_buffer_pointer()


def unshare(
    inputs: Sequence[Any], donated: Sequence[int], ours: set[int]
) -> Sequence[Any]:
    """The inputs, with a copy in place of each donated one that shares its buffer.

    Args:
        inputs: All of the call's arrays, whether the program reads them or not.
        donated: The positions of those to be donated.
        ours: The ids of the last call's outputs. Each had a new buffer, so in a loop
            comparing ids is enough. Comparing addresses would wait for the device.
    """
    given = picker(donated)(inputs)
    if ours.issuperset(map(id, given)):
        buffers: list[Hashable] = list(map(id, inputs))
    else:
        shapes = {array.shape for array in given}
        buffers = [_buffer_of(x) if x.shape in shapes else id(x) for x in inputs]
    if len(set(buffers)) == len(buffers):
        return inputs
    counts = collections.Counter(buffers)
    inputs = list(inputs)
    for position in donated:
        if counts[buffers[position]] > 1:
            inputs[position] = jax.device_put(inputs[position], may_alias=False)
    return inputs

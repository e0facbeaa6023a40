"""Makes sure that a donated buffer belongs to one input alone."""

import collections
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from .._base.sequences import picker
from .._graph.plan import Plan


def _buffer_of(array: Any) -> Hashable:
    if not isinstance(array, jax.Array) or not array.size or array.is_deleted():
        return id(array)
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return array.addressable_data(0).unsafe_buffer_pointer()


class Donor:
    """Runs plans that donate, first copying each donated input that is shared."""

    def __init__(self) -> None:
        self._last_outputs: set[int] = set()

    def run(
        self, plan: Plan, inputs: Sequence[Any], donated: Sequence[int]
    ) -> Sequence[Any]:
        given = picker(donated)(inputs)
        if self._last_outputs.issuperset(map(id, given)):
            # Each of those had a new buffer, so in a loop comparing ids is enough.
            # Comparing addresses would wait for the device.
            buffers: list[Hashable] = list(map(id, inputs))
        else:
            shapes = {array.shape for array in given}
            buffers = [_buffer_of(x) if x.shape in shapes else id(x) for x in inputs]
        if len(set(buffers)) < len(buffers):
            counts = collections.Counter(buffers)
            inputs = list(inputs)
            for position in donated:
                if counts[buffers[position]] > 1:
                    inputs[position] = jax.device_put(inputs[position], may_alias=False)
        outputs = plan.run(inputs)
        self._last_outputs = set(map(id, outputs))
        return outputs

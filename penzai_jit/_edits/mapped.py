"""Lets a layer under `jax.vmap` read or give arrays for the whole batch.

A recorded value has the mapped axes in front, and an edit takes such a value back.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core as jex_core
from jax.interpreters import batching

from .._base.aliases import Arrays
from .._graph.transforms.masks import BatchAxes, BatchInfo
from .._trace import scope

Update = Callable[[Arrays], Arrays]


def is_mapped() -> bool:
    return "BatchTrace" in scope.transformations_inside()


def on_whole_batch(arrays: Arrays, update: Update) -> Arrays:
    """Updates arrays as they are outside any `vmap`, with the mapped axes in front."""
    if arrays and is_mapped():
        return _whole_p.bind(*arrays, update=update)
    return update(arrays)


def own_part(array: jax.Array, count: int) -> jax.Array | None:
    """This element's part of an array whose first `count` axes are the mapped ones.

    It is None if the innermost `vmap`s do not have those sizes.
    """
    fits = []

    def spread(probes: Arrays) -> Arrays:
        sizes = probes[0].shape
        leading_sizes = array.shape[:count]
        pairs = zip(reversed(leading_sizes), reversed(sizes), strict=False)
        fits.append(count <= len(sizes) and all(a in (1, b) for a, b in pairs))
        shape = *sizes, *array.shape[count:]
        return [jnp.broadcast_to(array, shape)] if fits[0] else probes

    (part,) = on_whole_batch([jnp.zeros(())], spread)
    return part if fits[0] else None


def _batch(
    info: BatchInfo, arrays: Arrays, axes: BatchAxes, *, update: Update
) -> object:
    moved = []
    for array, axis in zip(arrays, axes, strict=True):
        if axis is None:
            moved.append(jnp.broadcast_to(array, (info.size, *array.shape)))
        else:
            moved.append(jnp.moveaxis(array, axis, 0))
    return on_whole_batch(moved, update), [0] * len(moved)


_whole_p = jex_core.Primitive("penzai_jit_whole_batch")
_whole_p.multiple_results = True
batching.fancy_primitive_batchers[_whole_p] = _batch

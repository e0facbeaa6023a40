"""Pads and crops arrays, in NumPy where possible.

`jnp.pad` and slicing compile a small program for each new shape, which is the cost that
`Bucketed` is there to avoid.
"""

from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai.core.named_axes import NamedArrayBase

from .._base.aliases import Axes
from .._tree.flatten import is_key
from .._tree.named import data_axes, root_of, with_data


def _map_data(data: Any, change: Callable[[ModuleType, Any], Any]) -> Any:
    """Replaces an array by `change(np, data)` or `change(jnp, data)`.

    The result keeps the array's PRNG key type and devices.
    """
    if is_key(data.dtype):
        changed = _map_data(jax.random.key_data(data), change)
        return jax.random.wrap_key_data(changed, dtype=data.dtype)
    if isinstance(data, np.ndarray):
        return change(np, data)
    # These stay in JAX. NumPy cannot take a tracer, has no weak types, and cannot read
    # the shards that other processes hold.
    if isinstance(data, jax.core.Tracer) or data.weak_type or len(data.devices()) > 1:
        return change(jnp, data)
    sharding = data.sharding if data.committed else None
    with jax.core.eval_context():
        return jax.device_put(change(np, np.asarray(data)), sharding)


def resized(data: Any, axes: Axes, change: int) -> Any:
    """Crops the end of some dimensions, or pads it by repeating the last entry."""

    def resize(library: ModuleType, x: Any) -> Any:
        if change < 0:
            return x[tuple(slice(change if i in axes else None) for i in range(x.ndim))]
        widths = [(0, change if i in axes else 0) for i in range(x.ndim)]
        return library.pad(x, widths, mode="edge")

    if not (axes and change):
        return data
    if isinstance(data, jax.ShapeDtypeStruct):
        shape = list(data.shape)
        for axis in axes:
            shape[axis] += change
        return data.update(shape=tuple(shape))
    return _map_data(data, resize)


def resized_by_name(tree: object, names: Collection[str], change: int) -> Any:
    """As `resized`, for these axes of each named array in a tree."""

    def resize(_: object, x: object) -> object:
        if not isinstance(x, NamedArrayBase):
            return x
        axes = tuple(axis for name, axis in data_axes(x).items() if name in names)
        return with_data(x, resized(x.data_array, axes, change)) if axes else x

    return root_of(tree).rebuild(resize)

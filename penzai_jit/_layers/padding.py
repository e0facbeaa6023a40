"""Pads and crops arrays, in NumPy where possible.

`jnp.pad` and slicing compile a small program for each new shape, which is the cost that
`Bucketed` is there to avoid.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai.core.named_axes import NamedArrayBase

from .._base.aliases import Axes
from .._tree.flatten import is_key
from .._tree.named import data_axes, with_data
from .._tree.places import Place, until

_until_named = until(lambda node: isinstance(node, NamedArrayBase))


def root_of(tree: object, path: str = "") -> Place:
    """Returns the start of a walk over `tree` that treats named arrays as leaves."""
    return Place(tree, path, _until_named)


def data_of(leaf: Any) -> Any:
    return leaf.data_array if isinstance(leaf, NamedArrayBase) else leaf


def concrete(data: Any) -> Any:
    """Returns the value behind a tracer of `grad` or `jvp`, or else `data` itself."""
    return jax.lax.stop_gradient(data) if isinstance(data, jax.core.Tracer) else data


def length_of(leaf: object, axis: str) -> int | None:
    """Returns the size of a leaf's named axis, or None if it has no such axis."""
    return leaf.named_shape.get(axis) if isinstance(leaf, NamedArrayBase) else None


def _map_data(leaf: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Replaces an array's data by `change(np, data)` or `change(jnp, data)`.

    The result keeps the array's axis names, PRNG key type and devices.
    """
    if isinstance(leaf, NamedArrayBase):
        return with_data(leaf, _map_data(leaf.data_array, change))
    if is_key(leaf.dtype):
        data = _map_data(jax.random.key_data(leaf), change)
        return jax.random.wrap_key_data(data, dtype=leaf.dtype)
    if isinstance(leaf, np.ndarray):
        return change(np, leaf)
    # These stay in JAX. NumPy cannot take a tracer, has no weak types, and cannot read
    # the shards that other processes hold.
    if isinstance(leaf, jax.core.Tracer) or leaf.weak_type or len(leaf.devices()) > 1:
        return change(jnp, leaf)
    sharding = leaf.sharding if leaf.committed else None
    return jax.device_put(change(np, np.asarray(leaf)), sharding)


def cropped(leaf: Any, axes: Axes, count: int) -> Any:
    """Returns `leaf` without the last `count` entries along `axes` of its data."""
    if not axes:
        return leaf
    index = [slice(-count if i in axes else None) for i in range(max(axes) + 1)]
    return _map_data(leaf, lambda _, data: data[tuple(index)])


def fitted(leaf: Any, shape: Axes) -> Any:
    """Returns `leaf` with its data cropped or zero-padded at the end to `shape`."""

    def fit(library: Any, data: Any) -> Any:
        data = data[tuple(map(slice, shape))]
        widths = [(0, n - own) for n, own in zip(shape, data.shape, strict=True)]
        return library.pad(data, widths)

    return leaf if data_of(leaf).shape == shape else _map_data(leaf, fit)


def resized(
    leaf: NamedArrayBase, axis: str, size: int, name: str, is_varied: bool
) -> Any:
    """Returns `leaf` with the named `axis` padded or cut at the end to `size`.

    Args:
        leaf: An array in one of the call's arguments.
        axis: The name of the axis.
        size: Its new length.
        name: The keyword of that argument, or "" if it is positional.
        is_varied: Whether to pad with other values than usual, to test whether the
            body's answer depends on them.
    """
    position, length = data_axes(leaf)[axis], leaf.named_shape[axis]
    if size < length:
        return cropped(leaf, (position,), length - size)

    def pad(library: Any, data: Any) -> Any:
        widths = [(0, (size - length) * (i == position)) for i in range(data.ndim)]
        # Penzai's attention masks treat a token with a negative position as padding.
        if name == "token_positions":
            return library.pad(data, widths, constant_values=-1)
        if not jnp.issubdtype(data.dtype, np.inexact):
            return library.pad(data, widths, constant_values=int(is_varied))
        # Repeat the last entry. Zeros could give NaN, in a normalization for example,
        # and a mask that is applied by multiplying would spread that NaN to real
        # positions.
        padded = library.pad(data, widths, "edge")
        if is_varied:
            # Scale and shift the padding in place. The shift makes zeros change too.
            tail = np.moveaxis(padded := np.array(padded), position, 0)[length:]
            tail *= (
                np.random.default_rng(0)
                .uniform(0.5, 1.5, tail.shape)
                .astype(tail.dtype)
            )
            tail += np.asarray(0.125, tail.dtype)
        return padded

    return _map_data(leaf, pad)

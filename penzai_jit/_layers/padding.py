"""Pads and crops arrays on the host, where a new shape costs no compile."""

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
    """For a walk in which a named array is a leaf."""
    return Place(tree, path, _until_named)


def data_of(leaf: Any) -> Any:
    return leaf.data_array if isinstance(leaf, NamedArrayBase) else leaf


def concrete(data: Any) -> Any:
    """Its value, under differentiation too."""
    return jax.lax.stop_gradient(data) if isinstance(data, jax.core.Tracer) else data


def length_of(leaf: object, axis: str) -> int | None:
    return leaf.named_shape.get(axis) if isinstance(leaf, NamedArrayBase) else None


def changed(leaf: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A leaf, named or not, with `change(library, data)`, on the same devices."""
    if isinstance(leaf, NamedArrayBase):
        return with_data(leaf, changed(leaf.data_array, change))
    if is_key(leaf.dtype):
        data = changed(jax.random.key_data(leaf), change)
        return jax.random.wrap_key_data(data, dtype=leaf.dtype)
    if isinstance(leaf, np.ndarray):
        return change(np, leaf)
    # NumPy has no weak types, and cannot see what other processes hold.
    if isinstance(leaf, jax.core.Tracer) or leaf.weak_type or len(leaf.devices()) > 1:
        return change(jnp, leaf)
    sharding = leaf.sharding if leaf.committed else None
    return jax.device_put(change(np, np.asarray(leaf)), sharding)


def cropped(leaf: Any, axes: Axes, count: int) -> Any:
    """Without the last `count` entries of some axes of its data."""
    if not axes:
        return leaf
    index = [slice(-count if i in axes else None) for i in range(max(axes) + 1)]
    return changed(leaf, lambda _, data: data[tuple(index)])


def fitted(leaf: Any, shape: Axes) -> Any:
    """With its data cut to a shape, or filled up to it with zeros."""

    def fit(library: Any, data: Any) -> Any:
        data = data[tuple(map(slice, shape))]
        widths = [(0, n - own) for n, own in zip(shape, data.shape, strict=True)]
        return library.pad(data, widths)

    return leaf if data_of(leaf).shape == shape else changed(leaf, fit)


def resized(
    leaf: NamedArrayBase, axis: str, size: int, name: str, is_varied: bool
) -> Any:
    """Padded or cut to `size`. To test a body, `is_varied` gives other padding."""
    position, length = data_axes(leaf)[axis], leaf.named_shape[axis]
    if size < length:
        return cropped(leaf, (position,), length - size)

    def pad(library: Any, data: Any) -> Any:
        widths = [(0, (size - length) * (i == position)) for i in range(data.ndim)]
        if name == "token_positions":  # Penzai's masks hide a negative position.
            return library.pad(data, widths, constant_values=-1)
        if not jnp.issubdtype(data.dtype, np.inexact):
            return library.pad(data, widths, constant_values=int(is_varied))
        # Zeros could give NaN, which gets through a mask that is applied as a product.
        padded = library.pad(data, widths, "edge")
        if is_varied:
            tail = np.moveaxis(padded := np.array(padded), position, 0)[length:]
            tail *= (
                np.random.default_rng(0)
                .uniform(0.5, 1.5, tail.shape)
                .astype(tail.dtype)
            )
            tail += np.asarray(0.125, tail.dtype)
        return padded

    return changed(leaf, pad)

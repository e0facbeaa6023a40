"""Reads and resizes named arrays through NumPy, which compiles for no shape."""

import collections
import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from .places import Place, until

_until_named = until(lambda node: isinstance(node, NamedArrayBase))


def root_of(tree: object, path: str = "") -> Place:
    """The start of a walk over `tree` that treats named arrays as leaves."""
    return Place(tree, path, _until_named)


def data_of(leaf: object) -> Any:
    """The array inside a named array. Any other leaf is returned as it is."""
    return leaf.data_array if isinstance(leaf, NamedArrayBase) else leaf


def length_of(leaf: object, axis: str) -> int | None:
    """The size of a leaf's named axis, or None if it has no such axis."""
    return leaf.named_shape.get(axis) if isinstance(leaf, NamedArrayBase) else None


def data_axes(array: NamedArrayBase) -> dict[Hashable, int]:
    """Where each named axis is in `data_array`."""
    if isinstance(array, pz.nx.NamedArrayView):
        return dict(array.data_axis_for_name)
    first = len(array.positional_shape)
    return {name: axis for axis, name in enumerate(array.named_axes, first)}


def to_numpy(array: NamedArrayBase, *names: str) -> np.ndarray:
    """The data of an array, with its positional axes first and then these."""
    axes = data_axes(array)
    leading = range(len(array.positional_shape))
    positional = getattr(array, "data_axis_for_logical_axis", leading)
    order = [*positional, *(axes[name] for name in names)]
    return np.asarray(array.data_array).transpose(order)


def with_data(array: NamedArrayBase, data: Any) -> NamedArrayBase:
    """An array with the same axes, whose sizes are those of `data`."""
    if isinstance(array, pz.nx.NamedArrayView):
        return dataclasses.replace(array, data_shape=data.shape, data_array=data)
    sizes = [(name, data.shape[axis]) for name, axis in data_axes(array).items()]
    return pz.nx.NamedArray(collections.OrderedDict(sizes), data)

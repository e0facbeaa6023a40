"""Joins what a model saves at each step of a generation into the whole run's."""

import collections
import functools
from typing import Any

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from .._base.internals import RAW_VALUE, raw_value
from .._layers.padding import length_of, root_of
from .._tree.named import data_axes, with_data
from .._tree.places import Place


class SavedActivations:
    """Watches a model's state variables. If the block fails, they are put back.

    `lengths` has the number of tokens that each prompt gives the first call, along
    `axes`. In the end, a shorter prompt has its padding after all its tokens.
    """

    def __init__(self, model: object, lengths: np.ndarray, axes: list[str]) -> None:
        leaves = (place.node for place in Place(model).leaves())
        found = {id(x): x for x in leaves if isinstance(x, pz.StateVariable)}
        self._variables, self._lengths, self._axes = [*found.values()], lengths, axes
        self._parts = collections.defaultdict[tuple[int, str], list[Any]](list)

    def __enter__(self) -> "SavedActivations":
        self._first = list(map(raw_value, self._variables))
        for var, value in zip(self._variables, self._first, strict=True):
            # The steps donate their state, and the user may hold on to this.
            setattr(var, RAW_VALUE, Place(value).rebuild(_copied))
        self._last = list(map(raw_value, self._variables))
        return self

    def collect(self, count: int, kept: int) -> None:
        """Follows a call on `count` tokens, of which those after `kept` are padding."""
        values = list(map(raw_value, self._variables))
        for index, (value, last) in enumerate(zip(values, self._last, strict=True)):
            for place in () if value is last else root_of(value).leaves():
                if length_of(x := place.node, "seq") == count:
                    data = np.take(
                        np.asarray(x.data_array), range(kept), data_axes(x)["seq"]
                    )
                    self._parts[index, place.path].append(with_data(x, data))
        self._last = values

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        for index, (var, value) in enumerate(
            zip(self._variables, self._first, strict=True)
        ):
            if error is None:
                join = functools.partial(self._joined, index)
                value = root_of(raw_value(var)).rebuild(join)
            setattr(var, RAW_VALUE, value)

    def _joined(self, index: int, place: Place, array: Any) -> object:
        if not (parts := self._parts.get((index, place.path))):
            return array
        axes = data_axes(array)
        # A step of one token may give its axes in another order than the prompt's.
        data = np.concatenate([_ordered_as(array, x) for x in parts], axes["seq"])
        places = np.arange(data.shape[axes["seq"]])
        is_padding = (self._lengths[..., None] <= places) & (
            places < self._lengths.max()
        )
        order = np.argsort(is_padding, stable=True)
        order = order.reshape(order.shape + (1,) * (data.ndim - order.ndim))
        for name in (
            axes.keys() & {"seq", "kv_seq"} if axes.keys() >= {*self._axes} else ()
        ):
            own = [axes[x] for x in (*self._axes, name)]
            data = np.take_along_axis(
                data, np.moveaxis(order, range(len(own)), own), axes[name]
            )
        return with_data(array, jax.device_put(data))


def _ordered_as(like: NamedArrayBase, array: NamedArrayBase) -> np.ndarray:
    own, wanted = data_axes(array), data_axes(like)
    return np.moveaxis(array.data_array, [own[x] for x in wanted], [*wanted.values()])


def _copied(_: Place, node: object) -> object:
    return (
        jax.device_put(node, may_alias=False) if isinstance(node, jax.Array) else node
    )

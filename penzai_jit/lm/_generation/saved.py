"""Joins what a model saves at each step of a generation into the whole run's."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from ..._base.internals import RAW_VALUE, raw_value
from ..._edits.positions import KV_SEQ, SEQ
from ..._tree.named import data_axes, length_of, root_of, with_data
from ..._tree.places import Place
from ..._xla.meshes import copy_of

_Part = tuple[NamedArrayBase, np.ndarray]
"""What one call saved, with NumPy data, and the positions of that call's tokens."""


class SavedActivations:
    """Watches a model's state variables.

    In the end, the index along "seq" is the token's position in every row. A shorter
    text has zeros after its tokens.
    """

    def __init__(self, model: object, rows: Sequence[str]) -> None:
        leaves = (place.node for place in Place(model).leaves())
        found = {id(x): x for x in leaves if isinstance(x, pz.StateVariable)}
        self._variables, self._rows = [*found.values()], rows
        self._parts = collections.defaultdict[tuple[int, str], list[_Part]](list)

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        """Surrounds one or more steps. If they fail, the variables are put back."""
        first = list(zip(self._variables, map(raw_value, self._variables), strict=True))
        try:
            for var, value in first:
                # The steps donate their state, and the user may hold on to this.
                setattr(var, RAW_VALUE, Place(value).rebuild(_copied))
            self._last = list(map(raw_value, self._variables))
            yield
        except BaseException:
            for var, value in first:
                setattr(var, RAW_VALUE, value)
            raise

    def collect(self, positions: np.ndarray) -> None:
        """Follows a call, given its tokens' positions, with -1 for those to skip."""
        values = list(map(raw_value, self._variables))
        for index, (value, last) in enumerate(zip(values, self._last, strict=True)):
            for place in () if value is last else root_of(value).leaves():
                if length_of(x := place.node, SEQ) == positions.shape[-1]:
                    part = with_data(x, np.array(x.data_array)), positions
                    self._parts[index, place.path].append(part)
        self._last = values

    def forget(self) -> None:
        """Drops what has been collected, when later calls will save it again."""
        self._parts.clear()

    def join(self) -> None:
        """Gives each variable the whole run's values."""
        for index, var in enumerate(self._variables):
            join = functools.partial(self._joined, index)
            setattr(var, RAW_VALUE, root_of(raw_value(var)).rebuild(join))

    def _joined(self, index: int, place: Place, array: Any) -> object:
        if not (parts := self._parts.get((index, place.path))):
            return array
        length = max(positions.max() for _, positions in parts) + 1
        rows = [name for name in self._rows if name in array.named_shape]
        others = [name for name in array.named_shape if name not in (*rows, SEQ)]
        sizes = {**array.named_shape, SEQ: length, KV_SEQ: length}
        axes = collections.OrderedDict(
            (x, int(sizes[x])) for x in (*rows, SEQ, *others)
        )
        count = len(array.positional_shape)
        whole = np.zeros((*axes.values(), *array.positional_shape), array.dtype)
        for part, positions in parts:
            # A value that lacks one of the rows' axes is the same along it.
            absent = [i for i, name in enumerate(self._rows) if name not in rows]
            positions = positions.max(tuple(absent))
            data, chosen = _in_order(part, [*axes]), np.nonzero(positions >= 0)
            ends = [min(a, b) for a, b in zip(data.shape, whole.shape, strict=True)]
            rest = tuple(map(slice, ends[len(chosen) :]))
            target: Any = *chosen[:-1], positions[chosen], *rest
            source: Any = *chosen, *rest
            whole[target] = data[source]
        data = np.moveaxis(whole, range(-count, 0), range(count))
        return pz.nx.NamedArray(axes, jax.device_put(data))


def _in_order(array: NamedArrayBase, names: Sequence[str]) -> np.ndarray:
    """The data with the named axes first. Each call may order them its own way."""
    named = [data_axes(array)[name] for name in names]
    rank = array.data_array.ndim
    positional = getattr(array, "data_axis_for_logical_axis", range(rank - len(named)))
    return np.transpose(array.data_array, [*named, *positional])


def _copied(_: Place, node: object) -> object:
    return copy_of(node) if isinstance(node, jax.Array) else node

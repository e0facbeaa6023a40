"""Joins what a model saves at each step of a generation into the whole run's."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArrayBase

from ..._base.internals import RAW_VALUE, raw_value
from ..._edits.positions import KV_SEQ, SEQ
from ..._signature.call import capture
from ..._tree.named import length_of, root_of, to_numpy, with_data
from ..._tree.places import Place
from ..._xla.meshes import copy_of

_Index = tuple[np.ndarray | slice, ...]
_Part = tuple[NamedArrayBase, np.ndarray]
"""What one call saved, with NumPy data, and the positions of that call's tokens."""


class SavedActivations:
    """Watches a model's state variables.

    In the end, the index along "seq" is the token's position in every row. A shorter
    text has zeros after its tokens.
    """

    def __init__(self, model: object, rows: Sequence[str]) -> None:
        variables = capture(model, None, (), {}).variables()
        self._variables = [x for x in variables if isinstance(x, pz.StateVariable)]
        self._rows = rows
        # By the index of a variable, and the path of an array in its value.
        self._parts: dict[tuple[int, str], list[_Part]] = collections.defaultdict(list)

    @contextlib.contextmanager
    def protected(self) -> Iterator[None]:
        """Surrounds one or more steps. If they fail, the variables are put back."""
        values_before = [(var, raw_value(var)) for var in self._variables]
        try:
            for var, value in values_before:
                # The steps donate their state, and the user may hold on to this.
                setattr(var, RAW_VALUE, Place(value).rebuild(_copied))
            self._last = list(map(raw_value, self._variables))
            yield
        except BaseException:
            for var, value in values_before:
                setattr(var, RAW_VALUE, value)
            raise

    def collect(self, positions: np.ndarray) -> None:
        """Follows a call, given its tokens' positions, with -1 for those to skip."""
        values = list(map(raw_value, self._variables))
        for index, (value, last) in enumerate(zip(values, self._last, strict=True)):
            if value is last:
                continue
            for place in root_of(value).leaves():
                array = place.node
                if length_of(array, SEQ) == positions.shape[-1]:
                    on_host = with_data(array, np.array(array.data_array))
                    self._parts[index, place.path].append((on_host, positions))
        self._last = values

    def forget(self) -> None:
        """Drops what has been collected, when later calls will save it again."""
        self._parts.clear()

    def join(self) -> None:
        """Gives each variable the whole run's values."""
        for index, var in enumerate(self._variables):
            join = functools.partial(self._joined, index)
            setattr(var, RAW_VALUE, root_of(raw_value(var)).rebuild(join))

    def _joined(self, index: int, place: Place, array: NamedArrayBase) -> object:
        """The whole run's array at a place in a variable, if the calls saved any."""
        parts = self._parts.get((index, place.path))
        if not parts:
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
            data = _in_order(part, list(axes))
            chosen = np.nonzero(positions >= 0)  # Indices along the rows and "seq".
            ends = [min(a, b) for a, b in zip(data.shape, whole.shape, strict=True)]
            rest = tuple(map(slice, ends[len(chosen) :]))
            target: _Index = (*chosen[:-1], positions[chosen], *rest)
            source: _Index = (*chosen, *rest)
            whole[target] = data[source]
        data = np.moveaxis(whole, range(-count, 0), range(count))
        return pz.nx.NamedArray(axes, jax.device_put(data))


def _in_order(array: NamedArrayBase, names: Sequence[str]) -> np.ndarray:
    """The data with the named axes first. Each call may order them its own way."""
    count = len(array.positional_shape)
    return np.moveaxis(to_numpy(array, *names), range(count), range(-count, 0))


def _copied(_: Place, node: object) -> object:
    return copy_of(node) if isinstance(node, jax.Array) else node

"""Checks that an edit's arrays reach the positions that the edit names.

Along "seq" and "kv_seq" an array has one entry for each position, from 0 on. An edit
names positions with `positions`, or with a mask along those axes. One that it names and
has no entry for would be left alone in silence.
"""

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from penzai.core.named_axes import NamedArray, NamedArrayBase

from .._tree.named import data_axes, length_of
from .positions import (
    CACHED_POSITIONS,
    POSITION_AXES,
    SEQ,
    Positions,
    SideInputs,
    at_positions,
    is_laid_out_like_batch,
    positions_along,
)

_TOO_SHORT = """\
{edit}'s {field} has {entries} along "{axis}", one for each position from 0 on, so it \
cannot reach {what}.
To use one entry wherever the edit applies, pass `{field}[{{"{axis}": {entry}}}]`. Or \
{other_fix}."""


class _ArrayLength(NamedTuple):
    """How far one of an edit's arrays goes along "seq" or "kv_seq"."""

    field: str
    array: NamedArrayBase
    axis: str
    size: int


class Reach(NamedTuple):
    """The parts of an edit that say where it applies.

    Attributes:
        edit: The name of its class.
        operands: Its arrays apart from `where`, by their fields, such as "value".
    """

    edit: str
    operands: Mapping[str, object]
    where: Any
    positions: Positions | None

    def _extents(self) -> Iterator[_ArrayLength]:
        for field, array in (*self.operands.items(), ("where", self.where)):
            for axis in POSITION_AXES:
                size = length_of(array, axis)
                if size is not None:
                    yield _ArrayLength(field, array, axis, size)

    def _is_chosen_by_positions(self, extent: _ArrayLength) -> bool:
        return extent.axis == SEQ and self.positions is not None

    def _is_chosen_by_mask(self, extent: _ArrayLength) -> bool:
        return (length_of(self.where, extent.axis) or 0) > extent.size

    def check(self) -> None:
        """Refuses an edit that names a position beyond an array, on any text."""
        for extent in self._extents():
            position = None
            if self.positions is not None and self._is_chosen_by_positions(extent):
                position = self.positions.first_beyond(extent.size)
            elif self._is_chosen_by_mask(extent):
                position = _first_chosen(self.where, extent.axis, start=extent.size)
            if position is not None:
                raise self._too_short(extent, f"position {position}")

    def unreached(self, x: object, side_inputs: SideInputs) -> NamedArray | None:
        """The entries of an input that the edit names and cannot reach.

        Raises an error if their values or the shapes show that there are some. So only
        a compiled call gets a mask, for an edit that `check` has not seen.
        """
        masks = []
        for extent in self._extents():
            if length_of(x, extent.axis) is None:
                continue  # The edit's own error will say that the shapes do not fit.
            mask = self._unreached_along(extent, x, side_inputs)
            if mask is None:
                continue
            if isinstance(mask.data_array, jax.core.Tracer):
                masks.append(mask)
            elif np.any(mask.data_array):
                raise self._too_short(extent, "all the positions that the edit names")
        return functools.reduce(operator.or_, masks) if masks else None

    def _unreached_along(
        self, extent: _ArrayLength, x: NamedArrayBase, side_inputs: SideInputs
    ) -> NamedArray | None:
        index = positions_along(extent.axis, x, side_inputs)
        if is_laid_out_like_batch(extent.array, index, side_inputs):
            return None
        is_named = None
        if self.positions is not None and self._is_chosen_by_positions(extent):
            chosen = self.positions.for_input(x.named_shape)
            is_named = chosen.demanded(index, extent.size)
        elif self._is_chosen_by_mask(extent):
            where, covered = at_positions(self.where, x, side_inputs)
            is_named = functools.reduce(operator.and_, covered, where != 0)
        elif extent.size == 1 and self.positions is None:
            if x.named_shape[extent.axis] > 1 or CACHED_POSITIONS in side_inputs:
                raise self._too_short(extent, "the rest of a longer text")
        return None if is_named is None else is_named & (index >= extent.size)

    def _too_short(self, extent: _ArrayLength, what: str) -> ValueError:
        other_fix = f"choose only positions below {extent.size}"
        if extent.size == 1:
            other_fix = "pass `positions=0` to edit the first token alone"
        return ValueError(
            _TOO_SHORT.format(
                edit=self.edit,
                field=extent.field,
                entries="1 entry" if extent.size == 1 else f"{extent.size} entries",
                axis=extent.axis,
                what=what,
                entry=0 if extent.size == 1 else -1,
                other_fix=other_fix,
            )
        )


def _first_chosen(mask: NamedArrayBase, axis: str, start: int) -> int | None:
    """The first index from `start` on at which a mask is not 0, unless it is traced."""
    if isinstance(mask.data_array, jax.core.Tracer):
        return None
    indices = np.nonzero(np.asarray(mask.data_array))[data_axes(mask)[axis]]
    beyond = indices[indices >= start]
    return int(beyond.min()) if beyond.size else None

"""Cuts a layer's call on a padded batch into one for each row, and joins the results.

The layer gets a row as a batch of one, with that row's own tokens. Between here and
there a row has the batch's width, with its padding last.
"""

import collections
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._edits.positions import POSITION_AXES, POSITIONS, SEQ, SideInputs, take_along
from ..._tree.named import data_axes, data_of, to_numpy, with_data
from ..._tree.templates import filled
from ..arrays import resized
from .calls import CallInputs, CallOutputs, LayerCall, Value
from .traces import struct_like, taken_apart, types_of

Row = dict[int, NamedArray]
"""One row's part of each array that is cut, by that array's place among the inputs."""
Carried = Mapping[int, object]
"""The values of the variables that pass from row to row, by their positions."""

RowArrays = list[list[Value]]
"""The arrays of a row's result, and then of each variable that is the row's own."""

_DIFFERS = """\
For a row of {length} tokens it gives {ours}, and for another row {theirs}. Those \
cannot be joined into a batch."""
_NOT_A_ROW = """\
For a row of {length} tokens it gives {what}, which cannot be joined with the other \
rows'."""


class Reordering(NamedTuple):
    """Moves each row's padding to its end, and back. Both are indices along "seq"."""

    sources: NamedArray
    targets: NamedArray

    @staticmethod
    def of(is_real: NamedArray) -> "Reordering":
        sources, targets = pz.nx.nmap(_padding_last)(is_real.untag(SEQ))
        return Reordering(sources.tag(SEQ), targets.tag(SEQ))


def _padding_last(is_real: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Where each entry comes from, and goes to. `Bucketed` could not pad a sort."""
    behind = is_real.sum() + jnp.cumsum(~is_real)
    targets = jnp.where(is_real, jnp.cumsum(is_real), behind) - 1
    index = jnp.arange(len(is_real)) + jnp.zeros_like(targets)
    return jnp.argmax(targets == index[:, None], axis=1), targets


def axes_of_width(x: NamedArrayBase, width: int) -> list[str]:
    """Which of "seq" and "kv_seq" the array has with this size."""
    return [axis for axis in POSITION_AXES if x.named_shape.get(axis) == width]


def reordered(
    x: NamedArrayBase, axes: Iterable[str], indices: NamedArray
) -> NamedArrayBase:
    """The entries of `x` at `indices`, which run along "seq", on each of these axes."""
    for axis in axes:
        x = take_along(x, axis, indices.untag(SEQ).tag(axis))
    return x


def _resized(x: NamedArrayBase, axes: Iterable[str], change: int) -> NamedArrayBase:
    dimensions = tuple(data_axes(x)[axis] for axis in axes)
    return with_data(x, resized(x.data_array, dimensions, change))


class _Cut(NamedTuple):
    """How a row's part is taken from one array."""

    cropped_axes: list[str]
    unit_axes: list[Hashable]  # The batch's axes that it keeps, with size 1.


class RowCall:
    """A layer's call on a padded batch.

    An array with the batch's axes is divided among the rows. An argument loses its
    padding. So does an array of the layer's own that has the whole shape of the batch.
    A field loses the batch's axes too, so that code which would take a mean over them
    fails, and does not get one row's value in silence.

    Attributes:
        row_axes: The sizes of the batch's axes, apart from "seq".
        width: The size of "seq".
    """

    def __init__(
        self, layer: object, x: object, side_inputs: SideInputs, is_padding_last: bool
    ) -> None:
        positions = side_inputs[POSITIONS]
        self._positions = positions
        self.row_axes = dict(positions.named_shape)
        self.width = self.row_axes.pop(SEQ)
        self._is_padding_last = is_padding_last
        # An empty row may run for nothing. With -1 that could put NaN in a gradient.
        clipped = pz.nx.nmap(jnp.maximum)(positions, 0)
        self.call = LayerCall(layer, x, {**side_inputs, POSITIONS: clipped})
        self._template, self._values = taken_apart(self.call.inputs)
        cuts = map(self._cut_of, range(len(self._values)))
        self._cuts = {index: cut for index, cut in enumerate(cuts) if cut}

    def _cut_of(self, index: int) -> _Cut | None:
        value = self._values[index]
        if not isinstance(value, NamedArrayBase):
            return None
        is_argument = index < self.call.argument_count
        is_state = index >= len(self.call.inputs.arrays)
        shape = value.named_shape.items()
        is_laid_out = is_argument or self._positions.named_shape.items() <= shape
        cropped = axes_of_width(value, self.width) if is_laid_out else []
        rows = [name for name, size in self.row_axes.items() if (name, size) in shape]
        if not (cropped or rows):
            return None
        return _Cut(cropped, rows if is_argument or is_state else [])

    def lengths(self) -> jax.Array | np.ndarray:
        """The number of each row's own tokens, with all rows along one axis."""
        positions = self._positions
        if isinstance(positions.data_array, jax.core.Tracer):
            data = positions.unwrap(*self.row_axes, SEQ)
        else:
            data = to_numpy(positions, *self.row_axes, SEQ)
        return (data >= 0).sum(axis=-1).reshape(-1)

    def stacked(self) -> Row:
        """All rows, along a first positional axis. Padding repeats the last token."""
        is_real = self._positions >= 0
        last = is_real.untag(SEQ).sum() - 1
        sources = pz.nx.nmap(jnp.minimum)(pz.nx.arange(SEQ, self.width), last)
        if not self._is_padding_last:
            sources = take_along(Reordering.of(is_real).sources, SEQ, sources)
        rows = {}
        for index, cut in self._cuts.items():
            padding_last = reordered(self._values[index], cut.cropped_axes, sources)
            rows[index] = self._stacked(padding_last)
        return rows

    def _stacked(self, x: NamedArrayBase) -> NamedArray:
        x = x.broadcast_to(x.positional_shape, self.row_axes)
        x = x.untag_prefix(*self.row_axes).with_positional_prefix()
        count = math.prod(self.row_axes.values())
        shape = count, *x.data_array.shape[len(self.row_axes) :]
        return NamedArray(x.named_axes, jnp.reshape(x.data_array, shape))

    def inputs(
        self, row: Row, length: int, carried: Carried, *, has_row_axes: bool = True
    ) -> CallInputs:
        """What the layer gets for a row, after earlier rows have written `carried`."""
        parts = {}
        for index, cut in self._cuts.items():
            part = _resized(row[index], cut.cropped_axes, length - self.width)
            units = dict.fromkeys(cut.unit_axes if has_row_axes else (), 1)
            axes = collections.OrderedDict({**part.named_shape, **units})
            shape = *part.data_array.shape, *units.values()
            parts[index] = NamedArray(axes, part.data_array.reshape(shape))
        return self._with_parts(parts, carried)

    def input_types(self, row: Row, length: int, carried: Carried) -> CallInputs:
        """The types of `inputs`, without the work of cutting arrays."""
        parts = {}
        for index, cut in self._cuts.items():
            part = row[index]
            lengths = dict.fromkeys(cut.cropped_axes, length)
            units = dict.fromkeys(cut.unit_axes, 1)
            axes = collections.OrderedDict({**part.named_shape, **lengths, **units})
            shape = *part.positional_shape, *axes.values()
            parts[index] = NamedArray(axes, struct_like(part.data_array, shape))
        return types_of(self._with_parts(parts, carried))

    def _with_parts(self, parts: Row, carried: Carried) -> CallInputs:
        values = [parts.get(i, value) for i, value in enumerate(self._values)]
        inputs: CallInputs = filled(self._template, values)
        state = [carried.get(i, value) for i, value in enumerate(inputs.state)]
        return CallInputs(inputs.arrays, state)

    def belongs_to_one_row(self, value: object) -> bool:
        """Whether each row has its own such value, and does not pass it to the next."""
        _, arrays = taken_apart(value)
        return any(map(self._is_part_of_batch, arrays))

    def _is_part_of_batch(self, x: object) -> bool:
        axes = self.row_axes or POSITION_AXES
        return isinstance(x, NamedArrayBase) and any(n in x.named_shape for n in axes)

    def widened(self, tree: object, length: int, *, is_state: bool) -> "FlatValue":
        """A row's result or variable, with the batch's width and without its axes."""
        template, values = taken_apart(tree)
        arrays = [self._widened(value, length, is_state=is_state) for value in values]
        return FlatValue(template, arrays)

    def _widened(self, value: Value, length: int, *, is_state: bool) -> NamedArrayBase:
        if not (
            isinstance(value, NamedArrayBase)
            and self._fits_a_row(value, length)
            and (not is_state or self._is_part_of_batch(value))
        ):
            raise ValueError(_NOT_A_ROW.format(length=length, what=_described(value)))
        first_row = {name: 0 for name in self.row_axes if name in value.named_shape}
        row = value[first_row] if first_row else value
        return _resized(row, axes_of_width(row, length), self.width - length)

    def _fits_a_row(self, x: NamedArrayBase, length: int) -> bool:
        """Whether an array is a batch of one, with no axis too wide for its length."""
        if length < self.width and axes_of_width(x, self.width):
            return False
        return all(x.named_shape.get(name, 1) == 1 for name in self.row_axes)

    def joined(self, stacked: NamedArray, *, has_zeros: bool) -> NamedArray:
        """One array of all the rows, laid out like the batch.

        If it `has_zeros`, those are in the places of the padding.
        """
        shape = *self.row_axes.values(), *stacked.data_array.shape[1:]
        whole = NamedArray(stacked.named_axes, stacked.data_array.reshape(shape))
        whole = whole.tag_prefix(*self.row_axes)
        axes = axes_of_width(whole, self.width)
        is_real = self._positions >= 0
        if not self._is_padding_last:
            whole = reordered(whole, axes, Reordering.of(is_real).targets)
        if not has_zeros:
            return whole
        for axis in axes:
            zero = jnp.zeros((), whole.dtype)
            whole = pz.nx.nmap(jnp.where)(is_real.untag(SEQ).tag(axis), whole, zero)
        return whole


def row_at(stacked: Row, index: int) -> Row:
    return {
        key: NamedArray(x.named_axes, x.data_array[index]) for key, x in stacked.items()
    }


def _described(value: Value) -> str:
    data = data_of(value)
    if not isinstance(value, NamedArrayBase):
        return f"a plain {data.dtype}{list(data.shape)}"
    positional = list(value.positional_shape) or ""
    axes = dict(sorted(value.named_shape.items(), key=str))
    return f"{data.dtype}{positional}{axes}"


class FlatValue(NamedTuple):
    """A tree as a template and its arrays, in which form rows are joined."""

    template: object
    arrays: list[Value]

    @staticmethod
    def of(tree: object) -> "FlatValue":
        return FlatValue(*taken_apart(tree))

    def tree(self, arrays: Iterable[object]) -> object:
        return filled(self.template, list(arrays))

    def description(self) -> str:
        return ", ".join(map(_described, self.arrays)) or repr(self.template)

    def has_type_of(self, other: "FlatValue") -> bool:
        """Whether the two differ at most in the order of their named axes."""
        if jax.tree.flatten(self.template) != jax.tree.flatten(other.template):
            return False
        return self.description() == other.description()

    def arrays_like(self, example: "FlatValue", length: int) -> list[Value]:
        """The arrays, with their axes in the order of the example's."""
        if not self.has_type_of(example):
            message = _DIFFERS.format(
                length=length, ours=self.description(), theirs=example.description()
            )
            raise ValueError(message)
        return [
            x.order_like(like) if isinstance(x, NamedArrayBase) else x
            for x, like in zip(self.arrays, example.arrays, strict=True)
        ]

    def with_positional_prefix(self) -> "FlatValue":
        """The same value, with each named array's positional axes first in its data."""
        arrays = [
            x.with_positional_prefix() if isinstance(x, NamedArrayBase) else x
            for x in self.arrays
        ]
        return FlatValue(self.template, arrays)

    def zeros(self) -> list[Value]:
        return jax.tree.map(jnp.zeros_like, self.arrays)


class RowOutputs:
    """The form that every row's result, and its own values of variables, must have.

    Args:
        rows: The call.
        examples: Some rows' outputs and lengths. The first gives the result's form, and
            the first to write a variable gives that one's.
    """

    def __init__(
        self, rows: RowCall, examples: Iterable[tuple[CallOutputs, int]]
    ) -> None:
        self._rows = rows
        self._result: FlatValue | None = None
        self._variables: dict[int, FlatValue] = {}
        for outputs, length in examples:
            if self._result is None:
                self._result = self._example(outputs.result, length, is_state=False)
            for index, value in outputs.writes.items():
                if index not in self._variables and rows.belongs_to_one_row(value):
                    self._variables[index] = self._example(value, length, is_state=True)

    def _example(self, tree: object, length: int, *, is_state: bool) -> FlatValue:
        value = self._rows.widened(tree, length, is_state=is_state)
        return value.with_positional_prefix()

    def has_variable(self, index: int) -> bool:
        return index in self._variables

    def of_row(self, row: Row, outputs: CallOutputs, length: int) -> RowArrays:
        """The arrays of a row's result, and of each variable."""
        assert self._result
        result = self._rows.widened(outputs.result, length, is_state=False)
        arrays = [result.arrays_like(self._result, length)]
        for index, example in self._variables.items():
            if index in outputs.writes:
                value = self._rows.widened(outputs.writes[index], length, is_state=True)
            else:
                value = self._unchanged(row, index)
            arrays.append(value.arrays_like(example, length))
        return arrays

    def of_empty_row(self, row: Row) -> RowArrays:
        """Zeros, but a variable keeps the value that it has for this row."""
        assert self._result
        arrays = [self._result.zeros()]
        for index, example in self._variables.items():
            value = self._unchanged(row, index)
            if value.has_type_of(example):
                arrays.append(value.arrays_like(example, length=0))
            else:
                arrays.append(example.zeros())
        return arrays

    def _unchanged(self, row: Row, index: int) -> FlatValue:
        width = self._rows.width
        inputs = self._rows.inputs(row, width, carried={}, has_row_axes=False)
        return FlatValue.of(inputs.state[index])

    def joined(self, stacked: list[list[NamedArray]]) -> CallOutputs:
        """The outputs for the batch, from all rows' arrays along a first axis."""
        assert self._result
        join = self._rows.joined
        result = self._result.tree(join(x, has_zeros=False) for x in stacked[0])
        pairs = zip(self._variables.items(), stacked[1:], strict=True)
        writes = {
            index: example.tree(join(x, has_zeros=True) for x in arrays)
            for (index, example), arrays in pairs
        }
        return CallOutputs(result, writes)

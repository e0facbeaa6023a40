"""Token positions: which ones an edit is for, and where they are in an activation.

A position counts a text's own tokens from 0. Padding has -1. The index along "seq" is
the position only in a plain call, so layers get positions as a side input.
"""

import collections
from collections.abc import Collection, Hashable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from .._base.errors import expect
from .._base.exports import pickled
from .._base.fields import static_field
from .._tree.flatten import is_array
from .._tree.named import data_axes, data_of, with_data

SEQ = "seq"
KV_SEQ = "kv_seq"
POSITION_AXES = (SEQ, KV_SEQ)
ROWS = "batch"
TOKEN_AXES = (ROWS, *POSITION_AXES)
POSITIONS = "token_positions"
CACHED_POSITIONS = "kv_token_positions"

Integers: TypeAlias = NamedArrayBase | jax.Array | np.ndarray

SideInputs = Mapping[str, Any]

_END = np.iinfo(np.int32).max - 1
_SPANS = 8  # Lists are padded to a multiple of this, so that most share one program.
_FORMS = "an integer, a sequence of them, a slice, or a named array of integers"
_NOT_NEGATIVE = """\
For each text's last token, pass `batch.last`, or its length less 1. In a row that has \
fewer positions than others, repeat one."""
_AXES_DO_NOT_FIT = """\
The positions have the axes {axes}, but the edit's input has {input_axes}.
Give them the input's axis for rows, such as "batch", and at most one axis that it \
lacks. For the same positions in every row, pass a list, or `untag` their axis."""


def positions_along(
    axis: str, x: NamedArrayBase, side_inputs: SideInputs
) -> NamedArray:
    """The position of each entry of `x` along "seq" or "kv_seq"."""
    positions = side_inputs.get(POSITIONS)
    if axis == KV_SEQ:
        positions = side_inputs.get(CACHED_POSITIONS, positions)
    size = x.named_shape[axis]
    if (
        not isinstance(positions, NamedArrayBase)
        or positions.named_shape.get(SEQ) != size
    ):
        return pz.nx.arange(axis, size)
    return positions if axis == SEQ else positions.untag(SEQ).tag(axis)


def at_positions(
    operand: Any, x: Any, side_inputs: SideInputs
) -> tuple[Any, list[NamedArray]]:
    """An edit's array as it applies to `x`, and masks of the entries that it covers.

    Along "seq" and "kv_seq" the array has one entry for each position. The exception is
    one that has the very shape of the positions, as a value recorded on this batch
    does. That is laid out like the batch, with its padding.
    """
    covered = []
    if isinstance(operand, NamedArrayBase) and isinstance(x, NamedArrayBase):
        for axis in POSITION_AXES:
            if axis not in operand.named_shape or axis not in x.named_shape:
                continue
            positions = positions_along(axis, x, side_inputs)
            if not is_laid_out_like_batch(operand, positions, side_inputs):
                size = operand.named_shape[axis]
                covered.append((positions >= 0) & (positions < size))
                operand = take_along(operand, axis, positions)
    return operand, covered


def is_laid_out_like_batch(
    operand: NamedArrayBase, positions: NamedArray, side_inputs: SideInputs
) -> bool:
    has_shape = positions.named_shape.items() <= operand.named_shape.items()
    return has_shape and CACHED_POSITIONS not in side_inputs


def take_along(x: NamedArrayBase, axis: str, indices: NamedArrayBase) -> NamedArray:
    """The entries of `x` at some indices, which are themselves along `axis`."""
    count = len(x.positional_shape)
    names = [("positional", i) for i in range(count)]
    take = pz.nx.nmap(lambda row, index: jnp.take(row, index, axis=0, mode="clip"))
    return take(x.tag(*names).untag(axis), indices).untag(*names)


@pickled
@pz.pytree_dataclass
class Positions(pz.Struct):
    """Some ranges of positions. They are arrays, so that others cost no compile.

    Each array has one positional axis, for the ranges, and may have named ones.

    Attributes:
        is_table: Whether they were given along several named axes. One that the input
            lacks then lists a row's positions. A lone axis is never taken so, because
            it may be meant for rows that the input calls something else.
    """

    start: NamedArray
    stop: NamedArray
    step: NamedArray
    is_table: bool = static_field(default=False)

    @staticmethod
    def of(given: object) -> "Positions":
        if isinstance(given, Positions):
            return given
        if isinstance(given, slice):
            ends = zip((given.start, given.stop, given.step), (0, _END, 1), strict=True)
            start, stop, step = (
                _checked(default if x is None else x, given, max_rank=0)
                for x, default in ends
            )
            is_positive = _is_traced(step) or np.all(np.asarray(step.data_array) > 0)
            expect(
                is_positive,
                "The step of positions",
                "positive",
                given.step,
                error=ValueError,
            )
            return _from_ends(start, stop, step)
        first = _checked(given, given, max_rank=1)
        after = with_data(first, first.data_array + 1)
        step = _checked(np.ones(first.positional_shape, np.int32), given, max_rank=1)
        return _from_ends(first, after, step)

    def for_input(self, input_axes: Collection[Hashable]) -> "Positions":
        """The same positions, with the axis that the input lacks as more ranges."""
        fields = self.start, self.stop, self.step
        sizes = {name: size for x in fields for name, size in x.named_shape.items()}
        own_axes = [name for name in sizes if name not in input_axes]
        if not own_axes:
            return self
        if not self.is_table or len(own_axes) > 1 or ROWS in own_axes:
            message = _AXES_DO_NOT_FIT.format(axes=[*sizes], input_axes=[*input_axes])
            raise ValueError(message)
        (axis,) = own_axes
        shape = self.start.positional_shape
        tables = (x.broadcast_to(shape, {axis: sizes[axis]}) for x in fields)
        return Positions(*(x.untag_prefix(axis).ravel() for x in tables))

    def contain(self, positions: NamedArray) -> NamedArray:
        return pz.nx.nmap(_is_among)(positions, self.start, self.stop, self.step)

    def demanded(self, positions: NamedArray, size: int) -> NamedArray:
        """Which positions an array with `size` entries must reach, to serve these."""
        is_met = _ends_with_array(self.start, self.stop, size)
        stop = pz.nx.nmap(jnp.where)(is_met, 0, self.stop)
        return pz.nx.nmap(_is_among)(positions, self.start, stop, self.step)

    def first_beyond(self, size: int) -> int | None:
        """The first demanded position from `size` on, unless the ranges are traced."""
        fields = self.start, self.stop, self.step
        if any(map(_is_traced, fields)):
            return None
        names = [*dict.fromkeys(name for x in fields for name in x.named_shape)]
        start, stop, step = (_along(x, names) for x in fields)
        step = np.maximum(step, 1)  # That of an empty range is 0.
        first = start - np.minimum(start - size, 0) // step * step
        is_demanded = (first < stop) & ~_ends_with_array(start, stop, size)
        return int(first[is_demanded].min()) if is_demanded.any() else None


def _from_ends(*ends: NamedArrayBase) -> Positions:
    start, stop, step = map(_as_ranges, ends)
    names = {name for x in ends for name in x.named_shape}
    return Positions(start, stop, step, is_table=len(names) > 1)


def _is_among(
    index: jax.Array, start: jax.Array, stop: jax.Array, step: jax.Array
) -> jax.Array:
    is_inside = (start <= index) & (index < stop)
    return jnp.any(is_inside & ((index - start) % step == 0))


def _ends_with_array(start: Integers, stop: Integers, size: int) -> Integers:
    """Whether a range has no end of its own, and so stops where an array does.

    One entry is more likely meant for every position than for the first alone.
    """
    return (stop == _END) & (start < size) & (size > 1)


def _along(x: NamedArray, names: list[Hashable]) -> np.ndarray:
    """The ranges' data in NumPy, with these named axes after the positional one."""
    order = [data_axes(x)[name] for name in names if name in x.named_shape]
    data = np.asarray(x.data_array, np.int64).transpose(0, *order)
    return data.reshape(len(data), *(x.named_shape.get(name, 1) for name in names))


def _is_traced(x: NamedArrayBase) -> bool:
    return isinstance(x.data_array, jax.core.Tracer)


def _checked(item: Any, given: object, *, max_rank: int) -> NamedArrayBase:
    """Integers as a named array, whose data is NumPy's unless it is traced."""
    if isinstance(item, (list, tuple, range)):
        parts = [_checked(x, given, max_rank=0) for x in item]
        expect(not any(x.named_shape for x in parts), "positions", _FORMS, given)
        library = jnp if any(map(_is_traced, parts)) else np
        item = library.array([x.data_array for x in parts], np.int32)
    is_named = isinstance(item, NamedArrayBase)
    expect(
        is_named or is_array(item) or isinstance(item, int), "positions", _FORMS, given
    )
    data = data_of(item.with_positional_prefix() if is_named else item)
    data = data if isinstance(data, jax.core.Tracer) else np.asarray(data)
    axes = item.with_positional_prefix().named_axes if is_named else {}
    are_integers = (
        jnp.issubdtype(data.dtype, np.integer) and data.ndim - len(axes) <= max_rank
    )
    fix = "For a mask, use `where`."
    expect(
        are_integers and axes.keys().isdisjoint(POSITION_AXES),
        "positions",
        _FORMS,
        given,
        fix=fix,
    )
    if isinstance(data, np.ndarray):
        expect(
            (data >= 0).all(),
            "positions",
            "0 or more",
            given,
            fix=_NOT_NEGATIVE,
            error=ValueError,
        )
        data = np.asarray(np.minimum(data.astype(np.uint64), _END))
    return pz.nx.NamedArray(collections.OrderedDict(axes), data.astype(np.int32))


def _as_ranges(x: NamedArrayBase) -> NamedArray:
    """Pads the positional axis by repeating, or with an empty range if it is empty."""
    library = jnp if _is_traced(x) else np
    data = x.data_array if x.positional_shape else x.data_array[None]
    missing = -len(data) % _SPANS if len(data) else _SPANS
    widths = [(0, missing)] + [(0, 0)] * (data.ndim - 1)
    data = library.pad(data, widths, "edge" if len(data) else "constant")
    if library is np:
        with jax.core.eval_context():  # Known positions stay known inside a trace.
            data = jax.device_put(data)
    return pz.nx.NamedArray(x.named_axes, data)

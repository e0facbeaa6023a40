"""Token arrays, and batches of them with padding."""

import collections
import numbers
import weakref
from collections.abc import Collection, Sequence, Sized
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._tree.flatten import is_array
from ..._tree.named import to_numpy
from ..._wrappers.bucketed import default_size
from .layers import public

PadTo: TypeAlias = int | Literal["bucket"] | None


def named(data: np.ndarray, *names: str) -> NamedArray:
    """Named int32 ids. Unlike `pz.nx.wrap`, this compiles nothing for a new length."""
    axes = collections.OrderedDict(zip(names, data.shape, strict=True))
    return pz.nx.NamedArray(axes, jax.device_put(data.astype(np.int32)))


class _Batch(NamedTuple):
    """The fields of `Padded`. A `NamedTuple` cannot have a `__new__` of its own."""

    tokens: NamedArray
    lengths: NamedArray


_lengths: dict[int, NamedArray] = {}
"""The lengths of each `Padded`, by the id of its tokens, for as long as those live."""


@public
class Padded(_Batch):
    """Texts of unequal length, padded at the end.

    A loaded model and `generate` take one as it is. `logits[{"seq": batch.last}]` has
    each text's prediction of its next token.

    Attributes:
        tokens: Has the axes "batch" and "seq". One text with `pad_to` has only "seq".
        lengths: The number of each text's own tokens, along "batch".

    Examples:
        >>> batch = tokenizer.encode(["Hello", "Hello, world"])
        >>> batch.last.unwrap("batch").tolist()
        [0, 2]
    """

    __slots__ = ()

    def __new__(cls, tokens: NamedArray, lengths: NamedArray) -> Self:
        if _has_values(tokens) and _has_values(lengths):
            if id(tokens) not in _lengths:
                weakref.finalize(tokens, _lengths.pop, id(tokens), None)
            _lengths[id(tokens)] = lengths
        return super().__new__(cls, tokens, lengths)

    @property
    def last(self) -> NamedArray:
        """The position of each text's last token."""
        return self.lengths - 1

    @property
    def mask(self) -> NamedArray:
        """True at each text's own tokens, for `attention_mask` or an edit's `where`."""
        return self.lengths > pz.nx.arange("seq", self.tokens.named_shape["seq"])


def ids_of(tokens: object) -> NamedArrayBase:
    """The array of ids, whether or not it is in a `Padded`."""
    return tokens.tokens if isinstance(tokens, Padded) else tokens


def padded(rows: Sequence[Sized], pad_id: int, size: int | None = None) -> Padded:
    """A batch of `size` tokens to a row, by default as many as the longest has.

    Empty texts get one token of padding, so that `last` is an index into their rows.
    """
    lengths = np.array(list(map(len, rows)))
    matrix = np.full((len(rows), size or lengths.max(initial=1)), pad_id)
    for target, row in zip(matrix, rows, strict=True):
        target[: len(row)] = row
    return Padded(named(matrix, "batch", "seq"), named(lengths, "batch"))


def width_for(rows: Sequence[Sized], pad_to: PadTo) -> int | None:
    """The width that the option `pad_to` gives some texts, if it is set."""
    if pad_to is None:
        return None
    longest = max(map(len, rows), default=0)
    if isinstance(pad_to, str) and pad_to == "bucket":
        return default_size(max(longest, 1))
    ok = is_integer(pad_to) and int(pad_to) > 0
    expect(ok, "pad_to", 'a width, "bucket" or None', pad_to, error=ValueError)
    if longest > int(pad_to):
        raise ValueError(
            f"A text has {longest} tokens, which is more than pad_to={pad_to}.\n"
            'Pass `pad_to="bucket"`, or cut the texts with `max_length`.'
        )
    return int(pad_to)


def _has_values(x: object) -> bool:
    data = x.data_array if isinstance(x, NamedArrayBase) else None
    return is_array(data) and not isinstance(data, jax.core.Tracer)


def seems_padded(tokens: NamedArrayBase, padding_ids: Collection[int]) -> bool:
    """Whether a bare array is a `Padded`'s, or only some of its rows have padding."""
    lengths = _lengths.get(id(tokens))
    if lengths is not None:
        return bool(np.any(np.asarray(lengths.data_array) < tokens.named_shape["seq"]))
    rows, _ = token_rows(tokens, "prompt")
    ends = np.isin([row[[0, -1]] for row in rows], [*padding_ids])
    return bool(np.any(ends.any(axis=0) & ~ends.all(axis=0)))


def check_ids(ids: np.ndarray, vocabulary: int, name: str) -> None:
    bad_ids = ids[(ids < 0) | (ids >= vocabulary)]
    if bad_ids.size:
        raise ValueError(
            f"{name} has the token {bad_ids[0]}, but the model's are 0 to "
            f"{vocabulary - 1}.\nUse the model's own tokenizer, and a mask for padding."
        )


def checked_rows(tokens: object, name: str, vocabulary: int) -> list[np.ndarray] | None:
    """Each sequence without its padding, checked, or None if the tokens are traced."""
    if not _has_values(_checked_array(tokens, name)):
        return None
    rows, _ = token_rows(tokens, name)
    for row in rows:
        check_ids(row, vocabulary, name)
    return rows


def _checked_array(tokens: object, name: str) -> NamedArrayBase:
    array = ids_of(tokens)
    if not (
        isinstance(array, NamedArrayBase)
        and "seq" in array.named_shape
        and not array.positional_shape
        and np.issubdtype(array.dtype, np.integer)
    ):
        shown = getattr(array, "named_shape", type(array).__name__)
        raise TypeError(
            f'{name} must be a named array of integers with the axis "seq", not '
            f"{shown}.\nMake it with `tokenizer.encode(text)`."
        )
    return array


def token_rows(tokens: object, name: str) -> tuple[list[np.ndarray], dict[str, int]]:
    """Each sequence without its padding, and the axes besides "seq"."""
    array = _checked_array(tokens, name)
    axes = {axis: size for axis, size in array.named_shape.items() if axis != "seq"}
    data = to_numpy(array, *axes, "seq")
    rows = [data[index] for index in np.ndindex(*axes.values())]
    if isinstance(tokens, Padded):
        lengths = to_numpy(tokens.lengths, *axes).flat
        rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return rows, axes


def nested(items: Sequence[object], axes: dict[str, int]) -> Any:
    """One item for each row of `token_rows`, in a level of lists for each axis."""
    grid = np.fromiter(items, object, len(items))
    return grid.reshape([*axes.values()]).tolist()


def is_integer(value: object) -> bool:
    """Whether it is one integer, of Python or in an array. A bool is not."""
    if isinstance(value, (jax.Array, np.ndarray)) and not value.ndim:
        return np.issubdtype(value.dtype, np.integer)
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)

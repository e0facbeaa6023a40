"""Token arrays, and batches of them with padding."""

import collections
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from .._tree.named import to_numpy
from ._layers import public


def named(data: np.ndarray, *names: str) -> NamedArray:
    """Unlike `pz.nx.wrap`, this compiles nothing for a new length."""
    axes = collections.OrderedDict(zip(names, data.shape, strict=True))
    return pz.nx.NamedArray(axes, jax.device_put(data.astype(np.int32)))


@public
class Padded(NamedTuple):
    """Texts of unequal length, padded at the end.

    A causal model needs no mask for that. `logits[{"seq": batch.last}]` has each text's
    prediction of its next token.

    Attributes:
        tokens: Has the axes "batch" and "seq".
        lengths: The number of each text's own tokens, along "batch".

    Examples:
        >>> batch = tokenizer.encode(["Hello", "Hello, world"])
        >>> batch.last.unwrap("batch").tolist()
        [0, 2]
    """

    tokens: NamedArray
    lengths: NamedArray

    @property
    def last(self) -> NamedArray:
        """The position of each text's last token."""
        return self.lengths - 1


def token_rows(tokens: object, name: str) -> tuple[list[np.ndarray], dict[str, int]]:
    """Each sequence without its padding, and the axes besides "seq"."""
    array = tokens.tokens if isinstance(tokens, Padded) else tokens
    if not (
        isinstance(array, NamedArrayBase)
        and "seq" in array.named_shape
        and not array.positional_shape
        and np.issubdtype(array.dtype, np.integer)
    ):
        found = getattr(array, "named_shape", type(array).__name__)
        raise TypeError(
            f'{name} must be a named array of integers with the axis "seq", not '
            f"{found}.\nMake it with `tokenizer.encode(text)`."
        )
    axes = {axis: size for axis, size in array.named_shape.items() if axis != "seq"}
    data = to_numpy(array, *axes, "seq")
    rows = [data[index] for index in np.ndindex(*axes.values())]
    if isinstance(tokens, Padded):
        lengths = to_numpy(tokens.lengths, *axes).flat
        rows = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return rows, axes

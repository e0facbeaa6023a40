"""Lets a tool's own arithmetic use the sizes of a model that is under `Bucketed`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from penzai.core.named_axes import NamedArrayBase

from ..._edits.positions import SEQ
from ..._padding.arrays import resized_by_name
from ..._tree.named import length_of
from ..._wrappers.bucketed import Bucketed, bucket_size
from .tokens import Padded, ids_of, named

T = TypeVar("T")


class Bucket(NamedTuple):
    """How a model would pad a call along "seq".

    Attributes:
        length: The true length.
        size: The padded length, or None if the model does not pad.
    """

    length: int
    size: int | None

    @staticmethod
    def of(model: object, array: object) -> "Bucket":
        """The bucket of some tokens, or of any named array."""
        length = length_of(ids_of(array), SEQ) or 0
        return Bucket(length, bucket_size(model, SEQ, length))

    @property
    def added(self) -> int:
        return self.size - self.length if self.size else 0

    def padded(self, tree: T, *, with_zeros: bool = False) -> T:
        """Pads the named arrays in a tree, for work on each position alone."""
        return resized_by_name(tree, [SEQ], self.added, with_zeros=with_zeros)

    def cropped(self, tree: T) -> T:
        return resized_by_name(tree, [SEQ], -self.added)

    def padded_tokens(self, tokens: NamedArrayBase | Padded) -> NamedArrayBase | Padded:
        """Tokens of the bucket's size, with their texts' own lengths."""
        if self.size is None:
            return tokens
        if isinstance(tokens, Padded):
            return Padded(self.padded(tokens.tokens), tokens.lengths)
        rows = {name: n for name, n in tokens.named_shape.items() if name != SEQ}
        lengths = named(np.full([*rows.values()], self.length), *rows)
        return Padded(self.padded(tokens), lengths)

    def around(self, layer: Callable[..., Any]) -> Callable[..., Any]:
        """Any layer, with calls that are padded to the bucket's size."""
        return Bucketed(layer, SEQ, sizes=(self.size,)) if self.size else layer

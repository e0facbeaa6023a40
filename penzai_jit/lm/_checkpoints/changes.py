"""The changes that an adapter makes to its base model's weights."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .tensors import EMBEDDINGS, HEAD, Tensor

VOCABULARY_KEYS = *EMBEDDINGS, HEAD


class LowRankUpdate(NamedTuple):
    """Adds `scale * up @ down` to a matrix.

    Attributes:
        key: The name of `down` in the adapter's file.
        factors: Reads `up` and `down`.
        scale: The factor on their product.
        product_rows: What the product's rows stand for. For a layer's matrix they are
            its "outputs", however it is stored. For an embedding they are the table's
            "columns", and for a parameter that is targeted by name its own "rows".
    """

    key: str
    factors: Callable[[], tuple[np.ndarray, np.ndarray]]
    scale: float
    product_rows: Literal["outputs", "columns", "rows"]

    def added_to(
        self, tensor: Tensor, *, is_input_first: bool, owner: object
    ) -> Tensor:
        left, right = self.factors()
        left = left * self.scale
        if self.product_rows == "columns" or (
            self.product_rows == "outputs" and is_input_first
        ):
            left, right = right.T, left.T
        if (len(left), right.shape[1]) != tensor.shape:
            raise ValueError(
                f"{self.key} and its lora_B do not fit {tensor.key} of {owner}, with "
                f"the shape {tensor.shape}.\nUse the base model that the adapter was "
                "trained on."
            )

        def rows(start: int, stop: int) -> np.ndarray:
            plain = tensor.rows(start, stop).astype(np.float32)
            return plain + left[start:stop] @ right

        return tensor.with_rows(tensor.shape, rows)._replace(dtype="F32")


class TrainedTokens(NamedTuple):
    """New rows for some tokens, as of `trainable_token_indices`."""

    ids: Sequence[int]
    vectors: Tensor


@dataclasses.dataclass
class Changes:
    """An adapter's changes, keyed by the bare key of the weight that each applies to.

    Attributes:
        updates: The LoRA matrices.
        copies: Weights of one layer's own, as of `modules_to_save`.
        base: New values, for all the layers that share the weight.
        tokens: Rows that replace some of an embedding's or a head's.
        new_vocab_size: The size to which the vocabulary was changed before training.
    """

    updates: dict[str, LowRankUpdate] = dataclasses.field(default_factory=dict)
    copies: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    base: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    tokens: dict[str, TrainedTokens] = dataclasses.field(default_factory=dict)
    new_vocab_size: int | None = None

    def changed_keys(self) -> set[str]:
        return {*self.updates, *self.copies, *self.base, *self.tokens}

    def replacement(self, key: str) -> Tensor | None:
        return self.copies.get(key) or self.base.get(key)

    def vocab_size(self, base_size: int) -> int:
        """Infers the vocabulary's size in training, which PEFT does not record."""
        for key in VOCABULARY_KEYS:
            tensor = self.replacement(key)
            if tensor is not None and tensor.shape:
                return tensor.shape[0]
        trained = (self.tokens[key] for key in VOCABULARY_KEYS if key in self.tokens)
        return max([base_size, *(max(x.ids) + 1 for x in trained)])

    def tie_tokens(self, table: str, head: str) -> None:
        """Gives a tied head the embedding's trained tokens, unless it has its own."""
        if table in self.tokens:
            self.tokens.setdefault(head, self.tokens[table])

    def with_tokens(self, key: str, tensor: Tensor) -> Tensor:
        """Gives an embedding or a head its new size and its trained tokens."""
        trained = self.tokens.get(key)
        is_resized = key in VOCABULARY_KEYS and self.new_vocab_size is not None
        if len(tensor.shape) != 2 or not (trained or is_resized):
            return tensor
        old_size, width = tensor.shape
        size = self.new_vocab_size if is_resized else old_size
        assert size is not None
        ids = np.array(trained.ids if trained else [], int)
        vectors = trained.vectors.whole() if trained else np.empty((0, width))
        if np.count_nonzero(np.unique(ids) >= old_size) < size - old_size:
            raise ValueError(
                f"The adapter has {size} tokens and its base model {old_size}, but the "
                f"added rows of {tensor.key} were not saved.\nSave the adapter again, "
                "with `save_embedding_layers=True` and that layer in `modules_to_save`."
            )
        if trained and (vectors.shape != (len(ids), width) or ids.max() >= size):
            raise ValueError(
                f"{trained.vectors.key} and trainable_token_indices do not fit "
                f"{tensor.key}, with the shape {(size, width)}.\nUse the config that "
                "was saved with the adapter, and the base model that it was trained on."
            )
        rows = functools.partial(_rows_with_tokens, tensor, ids, vectors)
        return tensor.with_rows((size, width), rows)._replace(dtype="F32")


def _rows_with_tokens(
    tensor: Tensor, ids: np.ndarray, vectors: np.ndarray, start: int, stop: int
) -> np.ndarray:
    old_size, width = tensor.shape
    rows = np.empty((stop - start, width), np.float32)
    if start < old_size:
        rows[: old_size - start] = tensor.rows(start, min(stop, old_size))
    is_inside = (start <= ids) & (ids < stop)
    rows[ids[is_inside] - start] = vectors[is_inside]
    return rows

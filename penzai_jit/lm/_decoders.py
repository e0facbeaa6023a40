"""Two ways to get the logits for each row's next token: with a cache, and without."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from penzai.core.named_axes import NamedArray

from .._layers.bucketed import Bucketed, default_size
from .._layers.jitted import Jitted
from .._layers.positions import SEQ
from .._layers.wrapper import Wrapper
from .._tree.named import to_numpy
from . import _cache
from ._saved import SavedActivations
from ._tokens import named


class Decoder(abc.ABC):
    """Holds some texts as they grow, in a matrix with one row for each.

    Args:
        wrapper: The one whose backend and regions are to be used, if there is one.
        transformer: The model.
        prompts: Each row's tokens.
        axes: The named axes that the rows are along.
        count: The most tokens that will be added to each.
    """

    def __init__(
        self,
        wrapper: Wrapper | None,
        transformer: Any,
        prompts: Sequence[np.ndarray],
        axes: dict[str, int],
        count: int,
    ) -> None:
        self._wrapper, self._transformer = wrapper, transformer
        self._axes, self._count = axes, count
        self._lengths = np.array(list(map(len, prompts)))
        longest = int(self._lengths.max())
        limit = getattr(transformer.metadata, "max_positions", math.inf)
        self._width = int(min(default_size(longest), limit))
        self._tokens = np.zeros((len(prompts), self._width + count), np.int32)
        for row, prompt in zip(self._tokens, prompts, strict=True):
            row[: len(prompt)] = prompt
        self.saved = SavedActivations(transformer, [*axes])

    def __len__(self) -> int:
        return len(self._lengths)

    @abc.abstractmethod
    def logits(self) -> jax.Array | np.ndarray:
        """A matrix with each row's logits for its next token."""

    def append(self, tokens: np.ndarray) -> None:
        self._tokens[np.arange(len(tokens)), self._lengths] = tokens
        self._lengths += 1

    def _grid(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(*self._axes.values(), matrix.shape[1])

    def named(self, matrix: np.ndarray) -> NamedArray:
        return named(self._grid(matrix), *self._axes, SEQ)

    def _wrapped(self, body: Any, donate_state: bool) -> Any:
        wrapper: Any = self._wrapper
        if wrapper is None or wrapper._backend == "jax":
            regions = "auto" if wrapper is None else wrapper.regions
            return Jitted(body, regions=regions, donate_state=donate_state)
        return dataclasses.replace(wrapper, body=body)


class CachedDecoder(Decoder):
    """Feeds the prompts without their last tokens, and then one token at a time."""

    _feed: Any = None

    def logits(self) -> jax.Array:
        if self._feed is None:
            length = self._width + self._count
            feed, self._alarms = _cache.with_cache(
                self._transformer, self._axes, length
            )
            self._feed = self._wrapped(feed, donate_state=True)
            if self._lengths.max() > 1:
                index = np.arange(self._width)
                self._run(np.where(index < self._lengths[:, None] - 1, index, -1), True)
        return self._run(self._lengths[:, None] - 1, False)

    def _run(self, positions: np.ndarray, is_prompt: bool) -> jax.Array:
        tokens = np.take_along_axis(self._tokens, np.maximum(positions, 0), axis=1)
        logits = self._feed(
            self.named(tokens), self.named(positions), is_prompt=is_prompt
        )
        _cache.check(self._alarms)
        self.saved.collect(self._grid(positions))
        return logits


class PlainDecoder(Decoder):
    """Calls the model on the whole texts for each token, which suits any edit."""

    _model: Any = None

    def logits(self) -> np.ndarray:
        if self._model is None:
            self._model = Bucketed(self._wrapped(self._transformer, donate_state=False))
        self.saved.forget()
        rows: dict[int, np.ndarray] = {}
        # All rows go into each call, because an edit may hold an array along them.
        for length in np.unique(self._lengths):
            result = self._model(self.named(self._tokens[:, :length]))
            last = to_numpy(result, *self._axes, SEQ, "vocabulary")[..., -1, :]
            is_due = self._lengths == length
            matrix = last.reshape(-1, last.shape[-1])
            rows |= {i: matrix[i] for i in np.flatnonzero(is_due).tolist()}
            positions = np.where(is_due[:, None], np.arange(length), -1)
            self.saved.collect(self._grid(positions))
        return np.stack([rows[i] for i in sorted(rows)])

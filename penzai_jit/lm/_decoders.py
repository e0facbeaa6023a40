"""Two ways to get the logits for each row's next token: with a cache, and without."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from penzai.core.named_axes import NamedArray

from .._layers.bucketed import Bucketed, default_size
from .._layers.jitted import Jitted
from .._layers.positions import SEQ
from .._layers.wrapper import Wrapper
from .._tree.named import to_numpy
from .._tree.places import Place
from . import _cache
from ._rope import TEXT_LENGTHS, ApplyDynamicRoPE
from ._sampling import NextToken
from ._saved import SavedActivations
from ._tokens import named


class StepObserver(Protocol):
    def after_call(self, is_due: np.ndarray, longest: int) -> None:
        """Gets the rows whose logits a call gave, and the longest text's length."""


class Decoder(abc.ABC):
    """Holds some texts as they grow, in a matrix with one row for each.

    Args:
        wrapper: The one whose backend and regions are to be used, if there is one.
        transformer: The model.
        prompts: Each row's tokens.
        axes: The named axes that the rows are along.
        count: The most tokens that will be added to each.
        saved: What gathers the values that the model saves.
    """

    def __init__(
        self,
        wrapper: Wrapper | None,
        transformer: Any,
        prompts: Sequence[np.ndarray],
        axes: dict[str, int],
        count: int,
        saved: SavedActivations,
    ) -> None:
        self._wrapper, self._transformer = wrapper, transformer
        self._axes, self._saved = axes, saved
        self._lengths = np.array(list(map(len, prompts)))
        self._room = self._width() + count
        self._tokens = np.zeros((len(prompts), self._room), np.int32)
        for row, prompt in zip(self._tokens, prompts, strict=True):
            row[: len(prompt)] = prompt

    def _width(self) -> int:
        limit = getattr(self._transformer.metadata, "max_positions", math.inf)
        return int(min(default_size(int(self._lengths.max())), limit))

    def texts(self) -> list[np.ndarray]:
        return [x[:n] for x, n in zip(self._tokens, self._lengths, strict=True)]

    @abc.abstractmethod
    def next_token(self, observer: StepObserver | None) -> NextToken:
        """What the model predicts for each row."""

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
    _stages: list[list[int]] | None = None

    def next_token(self, observer: StepObserver | None) -> NextToken:
        if self._feed is None:
            given = self._transformer, self._axes, self._room
            feed, self._alarms = _cache.with_cache(*given)
            self._feed = self._wrapped(feed, donate_state=True)
            layers = (x.node for x in Place(self._transformer).walk())
            self._ropes = {x for x in layers if issubclass(type(x), ApplyDynamicRoPE)}
        # When a text's length changes its RoPE, the whole cache is out of date.
        stages = [rope.stage(self._lengths).tolist() for rope in self._ropes]
        if stages != self._stages and self._lengths.max() > 1:
            self._saved.forget()
            index = np.arange(self._width())
            earlier = np.where(index < self._lengths[:, None] - 1, index, -1)
            self._run(earlier, True, observer)
        self._stages = stages
        return self._run(self._lengths[:, None] - 1, False, observer)

    def _run(
        self, positions: np.ndarray, is_prompt: bool, observer: StepObserver | None
    ) -> NextToken:
        tokens = np.take_along_axis(self._tokens, np.maximum(positions, 0), axis=1)
        given: dict[str, object] = {"is_prompt": is_prompt}
        if self._ropes:
            lengths = self._lengths.reshape([*self._axes.values()])
            given[TEXT_LENGTHS] = named(lengths, *self._axes)
        result = self._feed(self.named(tokens), self.named(positions), **given)
        _cache.check(self._alarms)
        self._saved.collect(self._grid(positions))
        if observer:
            is_due = np.full(len(tokens), not is_prompt)
            observer.after_call(is_due, int(self._lengths.max()))
        return result


class PlainDecoder(Decoder):
    """Calls the model on the whole texts for each token, which suits any edit."""

    _model: Any = None

    def next_token(self, observer: StepObserver | None) -> NextToken:
        if self._model is None:
            self._model = Bucketed(self._wrapped(self._transformer, donate_state=False))
        self._saved.forget()
        rows: dict[int, np.ndarray] = {}
        # All rows go into each call, because an edit may hold an array along them.
        for length in np.unique(self._lengths):
            result = self._model(self.named(self._tokens[:, :length]))
            last = to_numpy(result, *self._axes, SEQ, "vocabulary")[..., -1, :]
            is_due = self._lengths == length
            matrix = last.reshape(-1, last.shape[-1])
            rows |= {i: matrix[i] for i in np.flatnonzero(is_due).tolist()}
            positions = np.where(is_due[:, None], np.arange(length), -1)
            self._saved.collect(self._grid(positions))
            if observer:
                observer.after_call(is_due, int(self._lengths.max()))
        return NextToken.of(np.stack([rows[i] for i in sorted(rows)]))

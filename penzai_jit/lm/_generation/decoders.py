"""Two ways to get the logits for each row's next token: with a cache, and without."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerLM

from ..._edits.positions import POSITIONS, SEQ
from ..._tree.named import to_numpy
from ..._wrappers.bucketed import Bucketed
from ..._wrappers.wrapper import BackendWrapper
from .._model.tokens import named
from .._user_layers.cache_checks import RowKind
from .._user_layers.row_guard import for_padded_rows
from .feeder import Feeder, Piece, has_own_call, padded_length, wrapped
from .sampling import NextToken
from .saved import SavedActivations

_OWN_CALL = """\
The model's class {} has a `__call__` of its own, which we cannot give rows of unequal \
length.
Generate from each prompt alone, or move that code into a layer of the model's body."""

_SMALLEST_CACHE = 128
_FIRST_SPARE_SLOTS = 64


class StepObserver(Protocol):
    """What is told of each call that a decoder makes of the model."""

    def after_call(self, last: np.ndarray | None, longest: int) -> None:
        """Gets the index along "seq" that gave each row's logits, if a call gave any.

        `longest` is the longest text's length.
        """


class Texts(NamedTuple):
    """The rows of a generation so far."""

    rows: Sequence[np.ndarray]
    axes: dict[str, int]  # The named axes that the rows are along.
    is_open: np.ndarray  # For each row, whether it has yet to stop.


class Decoder(abc.ABC):
    """Holds some texts as they grow, in a matrix with one row for each.

    A row that has stopped gets no more tokens, so that no layer sees made-up ones.

    Args:
        wrapper: The wrapper whose backend and regions are to be used, if there is one.
        transformer: The model.
        texts: What to continue.
        count: The most tokens that will be added to each.
        saved: What gathers the values that the model saves.
    """

    def __init__(
        self,
        wrapper: BackendWrapper | None,
        transformer: TransformerLM,
        texts: Texts,
        *,
        count: int,
        saved: SavedActivations,
    ) -> None:
        self._wrapper = wrapper
        self._transformer = transformer
        self._axes = texts.axes
        self._is_open = texts.is_open
        self._saved = saved
        self._lengths = np.array(list(map(len, texts.rows)))
        self._limit = getattr(transformer.metadata, "max_positions", math.inf)
        self._room = int(min(self._lengths.max() + count, self._limit))
        self._tokens = np.zeros((len(texts.rows), self._room), np.int32)
        for target, row in zip(self._tokens, texts.rows, strict=True):
            target[: len(row)] = row

    def _width(self) -> int:
        return int(min(padded_length(int(self._lengths.max())), self._limit))

    def close(self) -> None:  # noqa: B027
        """Is called once no more tokens will be asked for."""

    def texts(self) -> Texts:
        rows = [x[:n] for x, n in zip(self._tokens, self._lengths, strict=True)]
        return Texts(rows, self._axes, self._is_open)

    @abc.abstractmethod
    def next_token(self, observer: StepObserver | None) -> NextToken:
        """What the model predicts for each row. For one that has stopped, anything."""

    def append(self, tokens: np.ndarray, is_open: np.ndarray) -> None:
        self._tokens[np.arange(len(tokens)), self._lengths] = tokens
        self._lengths += is_open
        self._is_open = is_open

    def _is_ragged(self) -> bool:
        return bool(np.ptp(self._lengths)) or not self._is_open.all()

    def _positions(self, lengths: np.ndarray, width: int) -> np.ndarray:
        index = np.arange(width)
        return np.where(index < lengths[:, None], index, -1)

    def _tokens_at(self, positions: np.ndarray) -> np.ndarray:
        return np.take_along_axis(self._tokens, np.maximum(positions, 0), axis=1)

    def _grid(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(*self._axes.values(), matrix.shape[1])

    def named(self, matrix: np.ndarray) -> NamedArray:
        return named(self._grid(matrix), *self._axes, SEQ)


class CachedDecoder(Decoder):
    """Feeds the prompts without their last tokens, and then one token at a time.

    The prompts are padded to a few sizes, so that other lengths share the programs.
    If a hook or a variable could see that, its layer gets each row's own tokens.

    Each step attends to the whole cache. So that starts small, and doubles when full.
    """

    # Each row's stage, when the cache was last filled.
    _stages: list[tuple[int, ...]] | None = None

    @functools.cached_property
    def _feeder(self) -> Feeder:
        return Feeder(self._wrapper, self._transformer, self._axes)

    def close(self) -> None:
        self._feeder.close()

    def _reserve(self, slots: int) -> None:
        """Makes sure that each row has so many slots."""
        feeder = self._feeder
        if slots <= feeder.size:
            return
        wanted = 2 * feeder.size or slots + _FIRST_SPARE_SLOTS
        useful = min(wanted, self._room)
        size = padded_length(max(slots, useful, _SMALLEST_CACHE))
        if feeder.size:
            feeder.grow(size)
        else:
            feeder.start(self._axes, size)

    def next_token(self, observer: StepObserver | None) -> NextToken:
        stages = self._feeder.stages(self._lengths)
        longest = int(self._lengths.max())
        feeds_prompts = stages != self._stages and longest > 1
        self._reserve(self._width() if feeds_prompts else longest)
        self._check_pieces(np.ones_like(self._lengths))
        if feeds_prompts:
            self._feed_prompts(observer)
        self._stages = stages
        positions = np.where(self._is_open, self._lengths - 1, -1)[:, None]
        next_token = self._run(positions, is_prompt=False)
        if observer:
            observer.after_call(np.zeros_like(self._lengths), longest)
        assert next_token is not None
        return next_token

    def _feed_prompts(self, observer: StepObserver | None) -> None:
        counts = self._lengths - self._is_open
        width = self._width()
        if not self._feeder.has_observers():
            self._check_pieces(np.full_like(counts, width))
        if self._feeder.has_observers():  # That check may have found one.
            width = int(counts.max())
            self._check_pieces(counts)
            self._check_pieces(np.full_like(counts, width))
        self._saved.forget()
        self._run(self._positions(counts, width), is_prompt=True)
        if observer:
            observer.after_call(None, int(self._lengths.max()))

    def _check_pieces(self, counts: np.ndarray) -> None:
        """Checks that the user's layers can get this many tokens of each open row."""
        rows = RowKind.RAGGED if self._is_ragged() else RowKind.EVEN
        self._feeder.check(self._lengths, counts * self._is_open, rows)

    def _run(self, positions: np.ndarray, *, is_prompt: bool) -> NextToken | None:
        piece = Piece(self._tokens_at(positions), positions, self._lengths)
        has_padding = bool((positions < 0).any())
        result = self._feeder.run(piece, is_prompt=is_prompt, by_rows=has_padding)
        self._saved.collect(self._grid(positions))
        return result.next_token


@pz.pytree_dataclass
class _AfterLastTokens(pz.nn.Layer):
    """Calls a model's body on texts with padding at the end, for what follows each."""

    body: pz.nn.Layer

    def __call__(self, tokens: NamedArray, positions: NamedArray, /) -> NextToken:
        logits = self.body(tokens, **{POSITIONS: positions})
        last = logits[{SEQ: positions.untag(SEQ).max()}]
        rows = [name for name in tokens.named_shape if name != SEQ]
        matrix = last.unwrap(*rows, "vocabulary")
        return NextToken.of(matrix.reshape(-1, matrix.shape[-1]))


class PlainDecoder(Decoder):
    """Calls the model on the whole texts for each token, which suits any edit."""

    @functools.cached_property
    def _for_equal_rows(self) -> Bucketed:
        return Bucketed(wrapped(self._wrapper, self._transformer, donate_state=False))

    @functools.cached_property
    def _for_padded_rows(self) -> BackendWrapper:
        if has_own_call(self._transformer):
            raise TypeError(_OWN_CALL.format(type(self._transformer).__name__))
        body = for_padded_rows(self._transformer.body, is_padding_last=True)
        return wrapped(self._wrapper, _AfterLastTokens(body), donate_state=False)

    def next_token(self, observer: StepObserver | None) -> NextToken:
        longest = int(self._lengths.max())
        is_ragged = self._is_ragged()
        width = self._width() if is_ragged else longest
        positions = self._positions(self._lengths, width)
        tokens = self.named(self._tokens_at(positions))
        if is_ragged:
            next_token = self._for_padded_rows(tokens, self.named(positions))
        else:
            logits = self._for_equal_rows(tokens)
            last = to_numpy(logits, *self._axes, SEQ, "vocabulary")[..., -1, :]
            next_token = NextToken.of(last.reshape(-1, last.shape[-1]))
        self._saved.forget()
        self._saved.collect(self._grid(positions))
        if observer:
            observer.after_call(self._lengths - 1, longest)
        return next_token

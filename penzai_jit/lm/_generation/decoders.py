"""Two ways to get the logits for each row's next token: with a cache, and without."""

import abc
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerLM

from ..._base import settings
from ..._call.steps import CALLING
from ..._edits.positions import POSITIONS, SEQ
from ..._signature.call import Call, capture
from ..._signature.traced_code import NO_CODE
from ..._tools.measures import placeholders
from ..._trace.regions import with_body
from ..._tree.named import to_numpy
from ..._tree.places import Place
from ..._wrappers.access import backend_name, prepare
from ..._wrappers.bucketed import Bucketed, default_size
from ..._wrappers.jitted import Jitted
from ..._wrappers.wrapper import BackendWrapper
from .._model.language_model import LanguageModel
from .._model.rope import TEXT_LENGTHS, ApplyDynamicRoPE
from .._model.tokens import named
from .._user_layers.cache_checks import (
    CachedLayer,
    StepGuard,
    UncacheableError,
    uncacheable,
)
from .._user_layers.row_guard import RowGuard, for_padded_rows
from . import cache, reuse
from .sampling import NextToken
from .saved import SavedActivations

_OWN_CALL = """\
The model's class {} has a `__call__` of its own, which we cannot give rows of unequal \
length.
Generate from each prompt alone, or move that code into a layer of the model's body."""

_SMALLEST_CACHE = 128
_FIRST_SPARE_SLOTS = 64


def _padded_length(length: int) -> int:
    """On a CPU, running a long prompt's padding soon costs more than a compile does."""
    size = default_size(length)
    if size <= 256 or jax.default_backend() != "cpu":
        return size
    step = max(128, (1 << (length - 1).bit_length()) // 16)
    return min(size, math.ceil(length / step) * step)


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
        return int(min(_padded_length(int(self._lengths.max())), self._limit))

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

    def _tokens_at(self, positions: np.ndarray) -> NamedArray:
        index = np.maximum(positions, 0)
        return self.named(np.take_along_axis(self._tokens, index, axis=1))

    def _grid(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.reshape(*self._axes.values(), matrix.shape[1])

    def named(self, matrix: np.ndarray) -> NamedArray:
        return named(self._grid(matrix), *self._axes, SEQ)

    def _wrapped(self, body: pz.nn.Layer, *, donate_state: bool) -> BackendWrapper:
        wrapper = self._wrapper
        if wrapper is None or backend_name(wrapper) == "jax":
            regions = "auto" if wrapper is None else wrapper.regions
            return Jitted(body, regions=regions, donate_state=donate_state)
        return with_body(wrapper, body)

    def _has_own_call(self) -> bool:
        usual = TransformerLM.__call__, LanguageModel.__call__
        return type(self._transformer).__call__ not in usual


class CachedDecoder(Decoder):
    """Feeds the prompts without their last tokens, and then one token at a time.

    The prompts are padded to a few sizes, so that other lengths share the programs.
    If a hook or a variable could see that, its layer gets each row's own tokens.

    Each step attends to the whole cache. So that starts small, and doubles when full.
    """

    _size = 0  # How many slots each row has in the cache.

    # Each dynamic RoPE's stage for each row, when the cache was last filled.
    _stages: list[list[int]] | None = None
    # The last model that `_feed_by_rows` made, after the lengths that it is for.
    _by_rows: tuple[tuple[int, ...], BackendWrapper] | None = None

    @functools.cached_property
    def _captured(self) -> Call:
        call = capture(self._transformer, None, (), {})
        call.snapshot(NO_CODE)
        return call

    @functools.cached_property
    def _likeness(self) -> reuse.Likeness | None:
        regions = self._wrapper.regions if self._wrapper else "auto"
        if backend_name(self._wrapper) != "jax" or regions not in ("auto", None):
            return None
        return reuse.Likeness.of(self._captured, (regions, *self._axes.items()))

    @functools.cached_property
    def _runner(self) -> reuse.Runner:
        transformer = self._transformer
        if self._has_own_call():
            name = type(transformer).__name__
            raise UncacheableError(f"The class {name} has a `__call__` of its own")
        if runner := self._likeness and reuse.take(transformer, self._likeness):
            return runner
        has_own_chain = type(transformer.body) is pz.nn.Sequential
        closed = self._captured.body_snapshot.closed if has_own_chain else ()
        model = cache.with_cache(transformer, self._axes, closed)
        return reuse.Runner(model, self._wrapped(model.feed, donate_state=True))

    @property
    def _model(self) -> cache.CachedModel:
        return self._runner.model

    def close(self) -> None:
        runner = vars(self).pop("_runner", None)
        if runner and self._likeness:
            reuse.keep(self._transformer, self._likeness, runner)

    def _reserve(self, slots: int) -> None:
        """Makes sure that each row has so many slots."""
        if slots <= self._size:
            return
        wanted = 2 * self._size or slots + _FIRST_SPARE_SLOTS
        useful = min(wanted, self._room)
        size = _padded_length(max(slots, useful, _SMALLEST_CACHE))
        if self._size:
            self._model.grow(size - self._size)
        else:
            self._model.start(size)
        self._size = size
        vars(self).pop("_user_layers", None)  # Their inputs may run along the cache.

    @functools.cached_property
    def _ropes(self) -> set[ApplyDynamicRoPE]:
        if not any(issubclass(x, ApplyDynamicRoPE) for x in self._captured.classes()):
            return set()
        layers = (x.node for x in Place(self._transformer).walk())
        return {x for x in layers if issubclass(type(x), ApplyDynamicRoPE)}

    @functools.cached_property
    def _user_layers(self) -> dict[str, CachedLayer]:
        """The user's layers by path. One step is traced for their types, not run."""
        places = self._model.user_layers
        if not places:
            return {}
        if settings.runs_eagerly():  # A layer must then see no tracer.
            raise uncacheable(places[0].path, "cannot be checked in eager mode")
        positions = self._step_positions()
        args = self._tokens_at(positions), self.named(positions)
        options = self._side_inputs(is_prompt=False)
        traced = prepare(self._runner.feed, args, options, CALLING).capture().trace()
        result, writes = traced.outcome(placeholders(traced.trace))
        written = {id(write.var) for write in writes}
        return {
            place.path: CachedLayer(place, types, written)
            for place, types in zip(places, result.input_types, strict=True)
            if types is not None
        }

    def next_token(self, observer: StepObserver | None) -> NextToken:
        # When a text's length changes its RoPE, the whole cache is out of date.
        stages = [rope.stage(self._lengths).tolist() for rope in self._ropes]
        longest = int(self._lengths.max())
        feeds_prompts = stages != self._stages and longest > 1
        self._reserve(self._width() if feeds_prompts else longest)
        if self._user_layers:
            self._check_pieces(np.ones_like(self._lengths))
        if feeds_prompts:
            self._feed_prompts(observer)
        self._stages = stages
        next_token = self._run(self._step_positions(), is_prompt=False)
        if observer:
            observer.after_call(np.zeros_like(self._lengths), longest)
        assert next_token is not None
        return next_token

    def _step_positions(self) -> np.ndarray:
        return np.where(self._is_open, self._lengths - 1, -1)[:, None]

    def _feed_prompts(self, observer: StepObserver | None) -> None:
        counts = self._lengths - self._is_open
        width = self._width()
        if not self._has_observers():
            self._check_pieces(np.full_like(counts, width))
        if self._has_observers():  # That check may have found one.
            width = int(counts.max())
            self._check_pieces(counts)
            self._check_pieces(np.full_like(counts, width))
        self._saved.forget()
        self._run(self._positions(counts, width), is_prompt=True)
        if observer:
            observer.after_call(None, int(self._lengths.max()))

    def _has_observers(self) -> bool:
        return any(layer.is_observer for layer in self._user_layers.values())

    def _check_pieces(self, pieces: np.ndarray) -> None:
        """Checks that the user's layers can get this many tokens of each open row."""
        rows = self._is_open & (pieces > 0)
        pairs = zip(self._lengths[rows].tolist(), pieces[rows].tolist(), strict=True)
        for length, piece in set(pairs):
            for layer in self._user_layers.values():
                layer.check(length, piece=piece, is_ragged=self._is_ragged())

    def _side_inputs(self, *, is_prompt: bool) -> dict[str, object]:
        side_inputs: dict[str, object] = {
            "is_prompt": is_prompt,
            "cache_size": self._size,
        }
        if self._ropes:
            lengths = self._lengths.reshape([*self._axes.values()])
            side_inputs[TEXT_LENGTHS] = named(lengths, *self._axes)
        return side_inputs

    def _run(self, positions: np.ndarray, *, is_prompt: bool) -> NextToken | None:
        feed = self._runner.feed
        if self._has_observers() and (positions < 0).any():
            counts = set((positions >= 0).sum(axis=1).tolist()) - {0}
            feed = self._feed_by_rows(tuple(sorted(counts)))
        tokens = self._tokens_at(positions)
        side_inputs = self._side_inputs(is_prompt=is_prompt)
        result = feed(tokens, self.named(positions), **side_inputs)
        cache.check(self._model.alarms)
        self._saved.collect(self._grid(positions))
        return result.next_token

    def _feed_by_rows(self, lengths: tuple[int, ...]) -> BackendWrapper:
        """The model in which each hook and variable gets one row's tokens at a time."""

        def guarded(guard: StepGuard) -> object:
            layer = self._user_layers.get(guard.path)
            if layer is None or not layer.is_observer:
                return guard.layer
            return RowGuard(
                guard.layer, guard.path, is_padding_last=True, lengths=lengths
            )

        if self._by_rows is None or self._by_rows[0] != lengths:
            feed = self._model.feed.with_layers(guarded)
            self._by_rows = lengths, self._wrapped(feed, donate_state=True)
        return self._by_rows[1]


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
        return Bucketed(self._wrapped(self._transformer, donate_state=False))

    @functools.cached_property
    def _for_padded_rows(self) -> BackendWrapper:
        if self._has_own_call():
            raise TypeError(_OWN_CALL.format(type(self._transformer).__name__))
        body = for_padded_rows(self._transformer.body, is_padding_last=True)
        return self._wrapped(_AfterLastTokens(body), donate_state=False)

    def next_token(self, observer: StepObserver | None) -> NextToken:
        longest = int(self._lengths.max())
        is_ragged = self._is_ragged()
        width = self._width() if is_ragged else longest
        positions = self._positions(self._lengths, width)
        tokens = self._tokens_at(positions)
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

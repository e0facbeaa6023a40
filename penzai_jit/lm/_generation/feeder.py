"""Runs a model with a cache, and shows that each call gives what plain calls would."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerLM

from ..._base import settings
from ..._base.aliases import Args, Kwargs
from ..._call.steps import CALLING
from ..._edits.positions import SEQ
from ..._signature.call import Call, capture
from ..._signature.traced_code import NO_CODE
from ..._tools.measures import placeholders
from ..._trace.regions import with_body
from ..._tree.places import Place
from ..._wrappers.access import backend_name, prepare
from ..._wrappers.bucketed import default_size
from ..._wrappers.jitted import Jitted
from ..._wrappers.wrapper import BackendWrapper
from .._model.language_model import LanguageModel
from .._model.rope import TEXT_LENGTHS, ApplyDynamicRoPE
from .._model.tokens import named
from .._user_layers.cache_checks import (
    CachedLayer,
    RowKind,
    StepGuard,
    UncacheableError,
    uncacheable,
)
from .._user_layers.row_guard import RowGuard
from . import cache, reuse


def padded_length(length: int) -> int:
    """On a CPU, running a long prompt's padding soon costs more than a compile does."""
    size = default_size(length)
    if size <= 256 or jax.default_backend() != "cpu":
        return size
    step = max(128, (1 << (length - 1).bit_length()) // 16)
    return min(size, math.ceil(length / step) * step)


def wrapped(
    wrapper: BackendWrapper | None, body: pz.nn.Layer, *, donate_state: bool
) -> BackendWrapper:
    """A body with the backend and the regions of a model's wrapper."""
    if wrapper is None or backend_name(wrapper) == "jax":
        regions = "auto" if wrapper is None else wrapper.regions
        return Jitted(body, regions=regions, donate_state=donate_state)
    return with_body(wrapper, body)


def has_own_call(transformer: TransformerLM) -> bool:
    usual = TransformerLM.__call__, LanguageModel.__call__
    return type(transformer).__call__ not in usual


class Piece(NamedTuple):
    """The tokens of one call. Each array has one row for each row of the cache.

    Attributes:
        positions: Those of the tokens. Padding comes last, and has -1.
        lengths: The length of the whole text that each row stands for.
        targets: To get log-probabilities, the token that follows each one.
    """

    tokens: np.ndarray
    positions: np.ndarray
    lengths: np.ndarray
    targets: np.ndarray | None = None


class Feeder:
    """A model with a cache. Its callers do not know what the blocks keep in that.

    Any method may raise an `UncacheableError`.

    Args:
        wrapper: The wrapper whose backend and regions are to be used, if there is one.
        transformer: The model.
        row_names: The named axes that the rows are along.

    Attributes:
        size: How many slots each row has, or 0 before `start`.
    """

    size = 0

    # The last model that `_feed_by_rows` made, after the lengths that it is for.
    _by_rows: tuple[tuple[int, ...], BackendWrapper] | None = None

    def __init__(
        self,
        wrapper: BackendWrapper | None,
        transformer: TransformerLM,
        row_names: Iterable[str],
    ) -> None:
        self._wrapper = wrapper
        self._transformer = transformer
        self._rows = dict.fromkeys(row_names, 0)
        # The user's layers, for each shape that the cache has had.
        self._layers_by_shape: dict[tuple[int, ...], list[CachedLayer]] = {}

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
        return reuse.Likeness.of(self._captured, (regions, *self._rows))

    @functools.cached_property
    def _runner(self) -> reuse.Runner:
        transformer = self._transformer
        if has_own_call(transformer):
            name = type(transformer).__name__
            raise UncacheableError(f"The class {name} has a `__call__` of its own")
        if runner := self._likeness and reuse.take(transformer, self._likeness):
            return runner
        has_own_chain = type(transformer.body) is pz.nn.Sequential
        closed = self._captured.body_snapshot.closed if has_own_chain else ()
        model = cache.with_cache(transformer, tuple(self._rows), closed)
        feed = wrapped(self._wrapper, model.feed, donate_state=True)
        return reuse.Runner(model, feed)

    @property
    def _model(self) -> cache.CachedModel:
        return self._runner.model

    def close(self) -> None:
        """Hands on what the next feeder of this model can use."""
        runner = vars(self).pop("_runner", None)
        if runner and self._likeness:
            reuse.keep(self._transformer, self._likeness, runner)

    def start(self, rows: dict[str, int], size: int) -> None:
        """Empties the cache, and gives it these rows with `size` slots each."""
        self._model.start(rows, size)
        self._rows = rows
        self.size = size

    def grow(self, size: int) -> None:
        self._model.grow(size - self.size)
        self.size = size

    def state_bytes(self) -> int:
        """How much memory each row takes apart from its slots."""
        return self._model.state_bytes()

    def contents(self) -> cache.Contents:
        """What the cache holds. Only `branch` keeps that from the next call."""
        return self._model.contents()

    def branch(self, contents: cache.Contents, sources: np.ndarray) -> None:
        """Gives the cache copies of some rows of `contents`, which has one row axis."""
        (name,) = self._rows
        self._model.branch(contents, named(sources, name))
        self._rows = {name: len(sources)}

    @functools.cached_property
    def _ropes(self) -> set[ApplyDynamicRoPE]:
        if not any(issubclass(x, ApplyDynamicRoPE) for x in self._captured.classes()):
            return set()
        layers = (x.node for x in Place(self._transformer).walk())
        return {x for x in layers if issubclass(type(x), ApplyDynamicRoPE)}

    def stages(self, lengths: np.ndarray) -> list[tuple[int, ...]]:
        """For each length, a key. A cache serves only texts that have the same one.

        A dynamic RoPE turns all of a text in another way as that grows.
        """
        each = [rope.stage(lengths).tolist() for rope in self._ropes]
        return [tuple(stages[i] for stages in each) for i in range(len(lengths))]

    def _user_layers(self) -> list[CachedLayer]:
        """The user's layers, whose inputs may run along the rows and the slots."""
        if not self._model.user_layers:
            return []
        shape = *self._rows.values(), self.size
        if shape not in self._layers_by_shape:
            self._layers_by_shape[shape] = self._traced_user_layers()
        return self._layers_by_shape[shape]

    def _traced_user_layers(self) -> list[CachedLayer]:
        """One step is traced for their types, not run."""
        places = self._model.user_layers
        if settings.runs_eagerly():  # A layer must then see no tracer.
            raise uncacheable(places[0].path, "cannot be checked in eager mode")
        zeros = np.zeros((math.prod(self._rows.values()), 1), int)
        step = Piece(tokens=zeros, positions=zeros, lengths=zeros[:, 0])
        args, options = self._arguments(step, is_prompt=False)
        traced = prepare(self._runner.feed, args, options, CALLING).capture().trace()
        result, writes = traced.outcome(placeholders(traced.trace))
        written = {id(write.var) for write in writes}
        return [
            CachedLayer(place, types, written)
            for place, types in zip(places, result.input_types, strict=True)
            if types is not None
        ]

    def has_observers(self) -> bool:
        """Whether the checks so far have found a hook or a variable that sees input."""
        return any(layer.is_observer for layer in self._user_layers())

    def check(self, lengths: np.ndarray, counts: np.ndarray, rows: RowKind) -> None:
        """Checks that the user's layers can get so many tokens of such long texts."""
        layers = self._user_layers()
        if not layers:
            return
        for length, count in set(zip(lengths.tolist(), counts.tolist(), strict=True)):
            for layer in layers if count else ():
                layer.check(length, piece=count, rows=rows)

    def _named(self, matrix: np.ndarray) -> NamedArray:
        grid = matrix.reshape(*self._rows.values(), matrix.shape[1])
        return named(grid, *self._rows, SEQ)

    def _arguments(self, piece: Piece, *, is_prompt: bool) -> tuple[Args, Kwargs]:
        options: dict[str, object] = {"is_prompt": is_prompt, "cache_size": self.size}
        if piece.targets is not None:
            options["targets"] = self._named(piece.targets)
        if self._ropes:
            lengths = piece.lengths.reshape([*self._rows.values()])
            options[TEXT_LENGTHS] = named(lengths, *self._rows)
        return (self._named(piece.tokens), self._named(piece.positions)), options

    def run(self, piece: Piece, *, is_prompt: bool, by_rows: bool) -> cache.FeedResult:
        """Adds tokens to the cache.

        Args:
            piece: The tokens, for which the user's layers have been checked.
            is_prompt: Whether they start at position 0, and no prediction is wanted.
            by_rows: Whether each hook and variable gets one row's tokens at a time.
        """
        feed = self._runner.feed
        if by_rows and self.has_observers():
            counts = set((piece.positions >= 0).sum(axis=1).tolist()) - {0}
            feed = self._feed_by_rows(tuple(sorted(counts)))
        args, options = self._arguments(piece, is_prompt=is_prompt)
        result = feed(*args, **options)
        cache.check(self._model.alarms)
        return result

    def _feed_by_rows(self, lengths: tuple[int, ...]) -> BackendWrapper:
        observers = {x.path for x in self._user_layers() if x.is_observer}

        def guarded(guard: StepGuard) -> object:
            if guard.path not in observers:
                return guard.layer
            return RowGuard(
                guard.layer, guard.path, is_padding_last=True, lengths=lengths
            )

        if self._by_rows is None or self._by_rows[0] != lengths:
            feed = self._model.feed.with_layers(guarded)
            self._by_rows = lengths, wrapped(self._wrapper, feed, donate_state=True)
        return self._by_rows[1]

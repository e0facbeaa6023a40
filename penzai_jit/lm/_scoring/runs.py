"""Two ways to get the continuations' scores: with a cache, and on whole texts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from penzai import pz

from ..._edits.positions import SEQ
from ..._tree.named import to_numpy
from .._generation.feeder import Feeder, Piece
from .._model.tokens import padded
from .._sites.losses import log_probs
from .._user_layers.cache_checks import RowKind
from .batches import Batch, Pair, Turn

BATCH = "batch"


class Scored(NamedTuple):
    """The scores of one call's rows. Those of padding, which has no pair, are 0."""

    pairs: Sequence[Pair | None]
    scores: np.ndarray | jax.Array


def with_cache(
    feeder: Feeder, batches: Iterable[Batch], rows: RowKind
) -> Iterator[Scored]:
    """Feeds each prompt without its last token, which then leads each continuation."""
    for batch in batches:
        feeder.start({BATCH: len(batch.pairs)}, batch.slots)
        prompts = _prompts(batch)
        counts = (prompts.positions >= 0).sum(axis=1)
        if counts.any():
            # A prompt's run stands for a part of each of its texts.
            lengths, sources = _texts(batch.turns)
            _check(feeder, lengths, counts[sources], batch.width, rows)
            feeder.run(prompts, is_prompt=True, by_rows=True)
        contents = feeder.contents()
        for turn in batch.turns:
            feeder.branch(contents, np.array(turn.sources))
            piece = _continuations(turn)
            counts = (piece.positions >= 0).sum(axis=1)
            _check(feeder, piece.lengths, counts, turn.width, rows)
            each = feeder.run(piece, is_prompt=False, by_rows=True).log_probs
            yield Scored(turn.pairs, to_numpy(each, BATCH, SEQ).sum(axis=1))
        del contents  # Before the next batch has its own.


def _check(
    feeder: Feeder, lengths: np.ndarray, counts: np.ndarray, width: int, rows: RowKind
) -> None:
    """A hook or a variable gets each row's own tokens, and other layers the padding."""
    feeder.check(lengths, np.where(counts > 0, width, 0), rows)
    if feeder.has_observers():
        feeder.check(lengths, counts, rows)


def _texts(turns: Sequence[Turn]) -> tuple[np.ndarray, np.ndarray]:
    """The length of each text in some turns, and the row that has its prompt."""
    texts = [
        (pair.length, source)
        for turn in turns
        for pair, source in zip(turn.pairs, turn.sources, strict=True)
        if pair
    ]
    lengths, sources = np.array(texts).T
    return lengths, sources


def _blank(pairs: Sequence[Pair | None], width: int) -> Piece:
    shape = len(pairs), width
    return Piece(
        tokens=np.zeros(shape, np.int32),
        positions=np.full(shape, -1),
        lengths=np.array([pair.length if pair else 0 for pair in pairs]),
    )


def _prompts(batch: Batch) -> Piece:
    piece = _blank(batch.pairs, batch.width)
    for row, pair in enumerate(batch.pairs):
        if pair:
            count = len(pair.prompt) - 1
            piece.tokens[row, :count] = pair.prompt[:-1]
            piece.positions[row, :count] = np.arange(count)
    return piece


def _continuations(turn: Turn) -> Piece:
    piece = _blank(turn.pairs, turn.width)
    targets = np.zeros_like(piece.tokens)
    for row, pair in enumerate(turn.pairs):
        if pair:
            count = len(pair.continuation)
            piece.tokens[row, :count] = [pair.prompt[-1], *pair.continuation[:-1]]
            piece.positions[row, :count] = len(pair.prompt) - 1 + np.arange(count)
            targets[row, :count] = pair.continuation
    return piece._replace(targets=targets)


def on_whole_texts(
    model: pz.nn.Layer, pairs: Sequence[Pair | None], width: int
) -> Scored:
    """One plain call on a padded batch, which suits any edit and has a gradient."""
    texts = [pair.prompt + pair.continuation if pair else [] for pair in pairs]
    each = log_probs(model, padded(texts, pad_id=0, size=width))
    starts = np.array([len(pair.prompt) if pair else 0 for pair in pairs])
    is_continuation = np.arange(width) >= starts[:, None]
    if isinstance(each.data_array, jax.core.Tracer):
        matrix = each.unwrap(BATCH, SEQ)
    else:
        matrix = to_numpy(each, BATCH, SEQ)
    return Scored(pairs, matrix.sum(axis=1, where=is_continuation))

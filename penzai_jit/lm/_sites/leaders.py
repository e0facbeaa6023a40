"""Keeps the largest values that each entry of a site has had so far.

An *entry* is one feature or neuron, and its *leaders* are its best tokens so far.
Ranking all of a group's tokens for each of thousands of entries is slow, and after n
groups only about `count / n` of the entries gain a leader. So each takes three steps:

1. One pass on the device finds the *contested* entries, where a token beats a leader.
2. The device ranks the tokens for those alone, a tile of entries at a time, and cuts
   out the values around the best ones.
3. The host puts those in the places of the leaders that they beat.
"""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from penzai.core.named_axes import NamedArray

from ..._base.exports import pickled
from ..._edits.positions import SEQ
from .many_texts import BATCH, Rows

Array: TypeAlias = np.ndarray | jax.Array

EntryAxes: TypeAlias = dict[Hashable, int]
"""The axes of a site other than "batch" and "seq", with their sizes."""

WINNER = 12
"""Where a leader is in its window of tokens."""
NO_TOKEN = -1
"""What a window has beyond the ends of its text."""

_OFFSETS = np.arange(-WINNER, 5, dtype=np.int32)  # Of a window's tokens.
_TILE = 512
_NO_TEXT = np.iinfo(np.int32).max  # So that any token wins a tie with an empty place.


@pickled
class Ranked(NamedTuple):
    """Some tokens for each entry, along the entries and then the tokens.

    Attributes:
        values: The entry's value at each.
        text_indices: Which text each is in.
        positions: Where it is in that text.
        window_ids: Along one more axis, the ids of the tokens around it.
        window_values: The entry's values at those.
    """

    values: np.ndarray
    text_indices: np.ndarray
    positions: np.ndarray
    window_ids: np.ndarray
    window_values: np.ndarray


class _Tokens(NamedTuple):
    """A group's tokens by text and then position, and after them its padding.

    In this order, the earlier of two tokens wins a tie.

    Attributes:
        rows: Where each is along "batch".
        positions: Where each is along "seq".
        text_indices: Which text each is in, or `_NO_TEXT`.
        ids: The tokens themselves.
        text_grid: `text_indices` as the group is laid out, along "batch" and "seq".
    """

    rows: np.ndarray
    positions: np.ndarray
    text_indices: np.ndarray
    ids: np.ndarray
    text_grid: np.ndarray

    @staticmethod
    def of(texts: Rows, row_count: int, token_count: int) -> "_Tokens":
        shape = (row_count, token_count)
        text_grid = np.full(shape, _NO_TEXT, np.int32)
        ids = np.zeros(shape, np.int32)
        for row, (index, text) in enumerate(texts.items()):
            text_grid[row, : len(text)] = index
            ids[row, : len(text)] = text
        order = np.argsort(text_grid, axis=None, kind="stable").astype(np.int32)
        rows, positions = np.divmod(order, token_count)
        return _Tokens(
            rows, positions, text_grid.flat[order], ids.flat[order], text_grid
        )


class _Challengers(NamedTuple):
    """A group's best tokens for some entries.

    Attributes:
        tokens: All of the group's.
        best: For each entry, indices into those, from the best on.
        window_values: The entry's values around each.
    """

    tokens: _Tokens
    best: np.ndarray
    window_values: np.ndarray


class Leaders:
    """The `count` best tokens of each entry: by value, then text, then position.

    Attributes:
        axes: The entries' axes.
    """

    def __init__(self, site: str, axes: EntryAxes, count: int, dtype: np.dtype) -> None:
        self.axes = axes
        self._site = site
        self._count = count
        self._token_count = 0
        self._dtype = jnp.promote_types(dtype, np.float32)
        # A leader stays in its place, as moving its windows would cost more than all
        # else. `_ranking` lists each entry's places, from the best to the worst.
        self._places = self._empty_places(0)
        self._ranking: np.ndarray = np.zeros(self._places.values.shape, np.int32)

    def add(self, texts: Rows, value: NamedArray) -> None:
        """Takes in the site's value for a group of texts, which has some tokens."""
        self._token_count += sum(map(len, texts.values()))
        self._grow_to(min(self._count, self._token_count))
        shape = value.named_shape
        tokens = _Tokens.of(texts, shape[BATCH], shape[SEQ])
        entries = self._contested_entries(value, tokens)
        tile_size = min(_TILE, len(self._ranking))
        for start in range(0, len(entries), tile_size):
            tile = entries[start : start + tile_size]
            challengers = self._challengers(value, tokens, tile, tile_size)
            self._admit(tile, challengers)

    def ranked(self) -> Ranked:
        """The leaders from the best on, along each of the entries' axes."""
        entries = np.arange(len(self._ranking))[:, None]
        fields = [field[entries, self._ranking] for field in self._places]
        sizes = self.axes.values()
        return Ranked(*(x.reshape(*sizes, *x.shape[1:]) for x in fields))

    def _empty_places(self, count: int) -> Ranked:
        entry_count = math.prod(self.axes.values())
        shape = (entry_count, count)
        window_shape = (entry_count, count, len(_OFFSETS))
        return Ranked(
            values=np.full(shape, -np.inf, self._dtype),
            text_indices=np.full(shape, _NO_TEXT, np.int32),
            positions=np.zeros(shape, np.int32),
            window_ids=np.zeros(window_shape, np.int32),
            window_values=np.zeros(window_shape, self._dtype),
        )

    def _grow_to(self, count: int) -> None:
        """Adds empty places. There are never more places than tokens to fill them."""
        entry_count, old_count = self._ranking.shape
        if count == old_count:
            return
        pairs = zip(self._places, self._empty_places(count - old_count), strict=True)
        self._places = Ranked(*(np.concatenate(pair, axis=1) for pair in pairs))
        added = np.tile(np.arange(old_count, count, dtype=np.int32), (entry_count, 1))
        self._ranking = np.concatenate([self._ranking, added], axis=1)

    def _contested_entries(self, value: NamedArray, tokens: _Tokens) -> np.ndarray:
        worst = (np.arange(len(self._ranking)), self._ranking[:, -1])
        is_contested = _is_contested(
            value,
            tokens.text_grid,
            worst_values=self._places.values[worst],
            worst_texts=self._places.text_indices[worst],
            axes=tuple(self.axes),
        )
        return np.flatnonzero(np.asarray(is_contested)).astype(np.int32)

    def _challengers(
        self, value: NamedArray, tokens: _Tokens, entries: np.ndarray, tile_size: int
    ) -> _Challengers:
        """The group's best tokens for some entries."""
        outputs = _best_tokens(
            value,
            tokens,
            np.resize(entries, tile_size),
            axes=tuple(self.axes),
            count=min(self._count, len(tokens.ids)),
        )
        best, window_values, has_nan = jax.device_get(outputs)
        if has_nan.any():
            token = has_nan.argmax()
            raise ValueError(
                f"{self._site!r} is NaN at position {tokens.positions[token]} of text "
                f"{tokens.text_indices[token]}, so its values have no order.\nTo find "
                "the cause, call the model on that text under `jax.debug_nans(True)`."
            )
        kept = (slice(len(entries)), slice(self._ranking.shape[1]))
        return _Challengers(tokens, best[kept], window_values[kept])

    def _admit(self, entries: np.ndarray, challengers: _Challengers) -> None:
        """Sets an entry's best challenger against its worst leader, and so on inwards.

        Both are in order, so the winners of those pairs are the best of them all.
        """
        tokens = challengers.tokens
        values = challengers.window_values[..., WINNER]
        texts = tokens.text_indices[challengers.best]
        places = self._ranking[entries, ::-1][:, : values.shape[1]]
        wins = _beats(
            values,
            texts,
            other_values=self._places.values[entries[:, None], places],
            other_texts=self._places.text_indices[entries[:, None], places],
        )
        winners = challengers.best[wins]
        taken = (entries[wins.nonzero()[0]], places[wins])
        self._places.values[taken] = values[wins]
        self._places.text_indices[taken] = texts[wins]
        self._places.positions[taken] = tokens.positions[winners]
        self._places.window_ids[taken] = _window_ids(tokens, winners)
        self._places.window_values[taken] = challengers.window_values[wins]
        keys_from_least_weighty = (
            self._places.positions[entries],
            self._places.text_indices[entries],
            -self._places.values[entries],
        )
        self._ranking[entries] = np.lexsort(keys_from_least_weighty)


def _beats(
    values: Array, texts: Array, *, other_values: Array, other_texts: Array
) -> Array:
    """Whether tokens go before those of other texts. NaN does, and padding never."""
    ties_and_is_later = (values == other_values) & (texts > other_texts)
    loses = (values < other_values) | ties_and_is_later
    return ~loses & (texts != _NO_TEXT)


def _window_ids(tokens: _Tokens, centres: np.ndarray) -> np.ndarray:
    wanted = centres[:, None] + _OFFSETS
    around = wanted.clip(0, len(tokens.ids) - 1)
    is_same_text = tokens.text_indices[around] == tokens.text_indices[centres, None]
    return np.where(is_same_text & (around == wanted), tokens.ids[around], NO_TOKEN)


def _as_table(value: NamedArray, axes: tuple[Hashable, ...]) -> jax.Array:
    """A site's value along rows, positions and entries, in 32 bits or more."""
    data = value.unwrap(BATCH, SEQ, *axes)
    data = data.astype(jnp.promote_types(data.dtype, jnp.float32))
    return data.reshape(*data.shape[:2], -1)


@functools.partial(jax.jit, static_argnames="axes")
def _is_contested(
    value: NamedArray,
    text_grid: np.ndarray,
    *,
    worst_values: np.ndarray,
    worst_texts: np.ndarray,
    axes: tuple[Hashable, ...],
) -> jax.Array:
    """For each entry, whether any token beats its worst leader."""
    table = _as_table(value, axes)
    wins = _beats(
        table.reshape(text_grid.size, -1),
        text_grid.reshape(-1, 1),
        other_values=worst_values,
        other_texts=worst_texts,
    )
    return jnp.any(wins, axis=0)


@functools.partial(jax.jit, static_argnames=("axes", "count"))
def _best_tokens(
    value: NamedArray,
    tokens: _Tokens,
    entries: np.ndarray,
    *,
    axes: tuple[Hashable, ...],
    count: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each entry's best tokens, its values around them, and which tokens have a NaN."""
    values = _as_table(value, axes)[tokens.rows, tokens.positions, entries[:, None]]
    values = jnp.where(values == 0, 0, values)  # `top_k` would put -0.0 after 0.0.
    values = jnp.where(tokens.text_indices == _NO_TEXT, -jnp.inf, values)
    _, best = jax.lax.top_k(values, count)  # Of equal values, it takes the first.
    around = best[..., None] + _OFFSETS
    windows = jnp.take_along_axis(values[:, None], around, axis=-1, mode="clip")
    return best, windows, jnp.isnan(values).any(axis=0)

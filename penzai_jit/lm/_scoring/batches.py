"""Decides which prompts and continuations run together, and in which shapes.

A *batch* of prompts fills the cache. Their continuations then run in one or more
*turns*, in which each row starts from a copy of one prompt's row.
"""

import collections
import itertools
import math
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import jax

from .._generation.feeder import padded_length

_STATE_BYTES = 1 << 30  # The most that the recurrent states of one call's rows take.


class Pair(NamedTuple):
    """A prompt and one of its continuations.

    Attributes:
        place: The indices of both, in the result.
        stage: Pairs can share a prompt's cache only if they have the same.
    """

    place: tuple[int, int]
    prompt: list[int]
    continuation: list[int]
    stage: Hashable = ()

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.continuation)

    @property
    def fed_length(self) -> int:
        """The width that the prompt needs, as its last token runs in a turn."""
        return max(len(self.prompt) - 1, 1)


class Turn(NamedTuple):
    """One call on continuations.

    Attributes:
        pairs: One for each row, or None for a row of padding.
        sources: For each row, the row of the batch that has its prompt.
    """

    pairs: Sequence[Pair | None]
    sources: Sequence[int]
    width: int


class Batch(NamedTuple):
    """One call on prompts, and the turns that follow it.

    Attributes:
        pairs: For each row, a pair with its prompt, or None for a row of padding.
        slots: The size of the cache.
    """

    pairs: Sequence[Pair | None]
    width: int
    slots: int
    turns: Sequence[Turn]


class Rows(NamedTuple):
    """Texts that run together, and the shape to which they are padded."""

    indices: list[int]
    row_count: int
    width: int


class _Limits(NamedTuple):
    """How much work to put into one call, and how much to waste to save a compile."""

    tokens: int
    slots: int  # Of the cache, in all its rows.
    wasted_tokens: int


def _limits() -> _Limits:
    if jax.default_backend() == "cpu":
        return _Limits(tokens=768, slots=4096, wasted_tokens=1024)
    return _Limits(tokens=4096, slots=16384, wasted_tokens=1 << 18)


def _short_width(length: int) -> int:
    """Rounds up to 1, 2, 4, 8, and then to the sizes of prompts."""
    return 1 << (length - 1).bit_length() if length <= 8 else padded_length(length)


def _slots(prompt_width: int, turn_width: int) -> int:
    """The cache's size. Short continuations of any width get the same."""
    return math.ceil((prompt_width + 1 + max(turn_width, 8)) / 16) * 16


def _row_count(needed: int, most: int) -> int:
    """A power of two, so that jobs of similar size share their programs."""
    return min(1 << (needed - 1).bit_length(), 1 << (max(most, 1).bit_length() - 1))


def filled(pairs: Sequence[Pair], count: int) -> list[Pair | None]:
    return [*pairs, *[None] * (count - len(pairs))]


def _width(usual: int, tight: int, *, rows: int, last: int | None) -> int:
    """The width for the longest of `rows` texts that are still to run, longest first.

    The `last` width has its programs, and a `usual` one shares them with other jobs. So
    those are left only if their padding would cost more than a compile.
    """
    for width in last, usual:
        if width and (width - tight) * rows <= _limits().wasted_tokens:
            return width
    return tight


def by_length(
    lengths: Sequence[int], limit: float, *, most_rows: int = sys.maxsize
) -> Iterator[Rows]:
    """Groups texts of similar length, in few shapes of bounded size."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    width = None
    count = 0
    start = 0
    while start < len(order):
        waiting = len(order) - start
        longest = lengths[order[start]]
        tight = int(min(math.ceil(longest / 8) * 8, limit))
        usual = int(min(padded_length(longest), limit))
        last = width
        width = _width(usual, tight, rows=waiting, last=last)
        if width != last:
            count = _row_count(waiting, most=min(_limits().tokens // width, most_rows))
        yield Rows(order[start : start + count], count, width)
        start += count


def regrouped(
    pairs: Sequence[Pair], limit: float, *, state_bytes: int = 0
) -> Iterator[Batch]:
    """Batches of prompts of similar length. Each row has states of `state_bytes`."""
    most_rows = _STATE_BYTES // max(state_bytes, 1)
    by_prompt = collections.defaultdict(list)
    for pair in pairs:
        by_prompt[pair.place[0], pair.stage].append(pair)
    groups = list(by_prompt.values())
    turns = _Turns(len(pairs), limit, most_rows=most_rows)
    lengths = [group[0].fed_length for group in groups]
    for rows in by_length(lengths, limit, most_rows=most_rows):
        chosen = [groups[index] for index in rows.indices]
        yield turns.batch(chosen, count=rows.row_count, width=rows.width)


class _Turns:
    """Divides continuations into turns. It keeps to the shapes that it has used."""

    def __init__(self, pair_count: int, limit: float, *, most_rows: int) -> None:
        self._most_rows = most_rows
        self._waiting = pair_count
        self._limit = limit
        self._widths: set[int] = set()
        self._slots = 0
        self._row_counts: dict[tuple[int, int], int] = {}  # By width and slots.

    def batch(self, groups: list[list[Pair]], *, count: int, width: int) -> Batch:
        rows = [(pair, row) for row, group in enumerate(groups) for pair in group]
        rows.sort(key=lambda x: len(x[0].continuation), reverse=True)
        needed = _slots(width, self._width(rows[0][0]))
        if not needed <= self._slots <= 2 * needed:  # A new size compiles every turn.
            self._slots = needed
        slots = self._slots
        turns = []
        start = 0
        while start < len(rows):
            turn_width = self._width(rows[start][0])
            most = min(
                _limits().tokens // turn_width,
                _limits().slots // slots,
                self._most_rows,
            )
            row_count = self._row_counts.setdefault(
                (turn_width, slots), _row_count(len(rows) - start, most)
            )
            pairs, sources = zip(*rows[start : start + row_count], strict=True)
            padding = [0] * (row_count - len(pairs))
            turns.append(
                Turn(filled(pairs, row_count), [*sources, *padding], turn_width)
            )
            start += row_count
            self._waiting -= len(pairs)
        return Batch(filled([x[0] for x in groups], count), width, slots, turns)

    def _width(self, longest: Pair) -> int:
        length = len(longest.continuation)
        usual = _short_width(length)
        last = min((x for x in self._widths if x >= length), default=None)
        width = _width(
            usual, length if length <= 8 else usual, rows=self._waiting, last=last
        )
        self._widths.add(width)
        return int(min(width, self._limit))


def columns(pairs: Sequence[Pair]) -> list[list[Pair | None]]:
    """Each prompt's first continuation, then each one's second, and so on."""
    rows = itertools.groupby(pairs, key=lambda pair: pair.place[0])
    return list(map(list, itertools.zip_longest(*(list(row) for _, row in rows))))


def in_order(pairs: Sequence[Pair], limit: float) -> Iterator[Batch]:
    """Batches of all the prompts, in which each one's row is its index."""
    by_stages = collections.defaultdict(list)
    firsts = [pair for pair in pairs if pair.place[1] == 0]
    for column in columns(pairs):
        stand_ins = [pair or first for pair, first in zip(column, firsts, strict=True)]
        by_stages[tuple(pair.stage for pair in stand_ins)].append((column, stand_ins))
    width = int(min(padded_length(max(x.fed_length for x in pairs)), limit))
    turn_width = int(min(_short_width(max(len(x.continuation) for x in pairs)), limit))
    slots = _slots(width, turn_width)
    for alike in by_stages.values():
        turns = [Turn(column, range(len(column)), turn_width) for column, _ in alike]
        yield Batch(alike[0][1], width, slots, turns)

"""The result of `lm.top_activations`: its arrays, choosing entries, and its display."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.aliases import Renderer
from ..._base.errors import expect
from ..._base.exports import pickled
from ..._tree.named import data_of
from .._pictures.shading import LEGEND, Line, shaded_panel
from .._pictures.svg import Picture, picture
from .._text.spelling import Spelling
from .._text.tokenizer import Tokenizer
from .leaders import NO_TOKEN, WINNER, Ranked

RANK = "rank"

Choice: TypeAlias = (
    int | slice | Sequence[int] | np.ndarray | jax.Array | NamedArrayBase
)

_MOST_LINES = 200
_MOST_ENTRIES = 20


@pickled
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class TopActivations:
    """The tokens at which each entry of a site is largest, from `top_activations`.

    Its arrays have the site's axes without "seq", and then "rank", from the largest
    value on. In a notebook it shows its first entries, each token among its neighbours.

    Index it to choose entries, as in `top[{"block": 0, "neurons": [7, 12]}]`, with an
    integer, a slice or a list for each axis. If it has one such axis, `top[7]` will do.

    Attributes:
        site: The site's name.
    """

    site: str
    _ranked: Ranked
    # For each of the site's axes, the entries that are left, as the site counts them.
    # An axis from which one integer has chosen has a scalar, and the arrays lack it.
    _entries: dict[Hashable, np.ndarray]
    _tokenizer: Tokenizer

    @property
    def values(self) -> NamedArray:
        """The largest values. Those of a model in 16 bits are given as float32."""
        return self._named(self._ranked.values)

    @property
    def text_indices(self) -> NamedArray:
        """Which of the texts each value is from, counted from 0."""
        return self._named(self._ranked.text_indices)

    @property
    def positions(self) -> NamedArray:
        """Where each value is among the tokens that `encode` gives for its text."""
        return self._named(self._ranked.positions)

    def __getitem__(self, choice: Choice | Mapping[str, Choice]) -> "TopActivations":
        axes = self._axes()
        if not isinstance(choice, Mapping):
            expected = f"a dict with some of the axes {axes}"
            expect(len(axes) == 1, "The index", expected, choice)
            return self._chosen(axes[0], choice)
        result = self
        for axis, entries in choice.items():
            expect(axis in axes, "An axis", f"one of {axes}", axis, error=ValueError)
            result = result._chosen(axis, entries)
        return result

    def __repr__(self) -> str:
        sizes = ", ".join(f"{axis}: {size}" for axis, size in self._shape().items())
        return f"TopActivations({self.site!r}, {sizes})"

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._picture().html}

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        return self._picture().__treescope_repr__(path, subtree_renderer)

    def _axes(self) -> list[Hashable]:
        return [axis for axis, entries in self._entries.items() if entries.ndim]

    def _shape(self) -> collections.OrderedDict[Hashable, int]:
        sizes = self._ranked.values.shape
        return collections.OrderedDict(zip([*self._axes(), RANK], sizes, strict=True))

    def _named(self, data: np.ndarray) -> NamedArray:
        return NamedArray(self._shape(), jax.device_put(data))

    def _chosen(self, axis: Hashable, choice: Choice) -> "TopActivations":
        entries = self._entries[axis]
        indices = _checked_indices(choice, axis, len(entries))
        dimension = self._axes().index(axis)
        ranked = Ranked(*(np.take(x, indices, dimension) for x in self._ranked))
        left = self._entries | {axis: np.asarray(entries[indices])}
        return dataclasses.replace(self, _ranked=ranked, _entries=left)

    def _picture(self) -> Picture:
        *sizes, rank_count = self._ranked.values.shape
        line_count = min(rank_count, _MOST_LINES)
        entry_count = min(_MOST_LINES // line_count, _MOST_ENTRIES)
        spelling = Spelling(self._tokenizer.inner)
        panels = []
        for index in itertools.islice(np.ndindex(*sizes), entry_count):
            lines = [self._line((*index, i), spelling) for i in range(line_count)]
            panels.append(shaded_panel(lines, self._title(index)))
        caption = f"The largest {line_count} values of {self.site!r}"
        if math.prod(sizes) > entry_count:
            example = dict.fromkeys(self._axes(), 0)
            caption += (
                f", for the first {entry_count} of {math.prod(sizes):,} entries. "
                f"Choose others with an index such as [{example}]"
            )
        return picture(f"{caption}. {LEGEND}", panels)

    def _title(self, index: tuple[int, ...]) -> str:
        """Such as "block 3, neurons 7"."""
        along = dict(zip(self._axes(), index, strict=True))
        return ", ".join(
            f"{axis} {entries[along.get(axis, ())]}"
            for axis, entries in self._entries.items()
        )

    def _line(self, index: tuple[int, ...], spelling: Spelling) -> Line:
        value, text, position, ids, values = (x[index] for x in self._ranked)
        is_token = ids != NO_TOKEN
        return Line(
            labels=[f"{value:.4g}", f"text {text}", f"position {position}"],
            texts=spelling.pieces(ids[is_token].tolist()),
            values=values[is_token],
            marked=int(is_token[:WINNER].sum()),
        )


def _checked_indices(choice: Choice, axis: Hashable, size: int) -> np.ndarray:
    """The one index, or the list of them, that a choice along an axis means."""
    if isinstance(choice, slice):
        return np.arange(size)[choice]
    indices = np.asarray(data_of(choice))
    are_integers = np.issubdtype(indices.dtype, np.integer) or not indices.size
    forms = "an integer, a slice or a list of integers"
    expect(are_integers and indices.ndim <= 1, f"The index of {axis!r}", forms, choice)
    outside = indices[(indices < -size) | (indices >= size)]
    if outside.size:
        raise IndexError(
            f"{axis!r} has no entry {outside[0]}.\nIts entries are 0 to {size - 1}."
        )
    return indices.astype(np.intp)

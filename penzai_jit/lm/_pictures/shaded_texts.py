"""Draws whole texts with a value for each token, for `Tokenizer.show`."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import numpy as np
from penzai.core.named_axes import NamedArrayBase

from ..._base.errors import expect
from ..._edits.positions import SEQ
from ..._tree.named import to_numpy
from .._model.tokens import Padded, ids_of, token_rows
from .shading import LEGEND, Line, shaded_panel
from .svg import Picture, picture

TokenValues: TypeAlias = NamedArrayBase | jax.Array | np.ndarray | Sequence[float]


def draw_texts(
    spell: Callable[[list[int]], list[str]],
    tokens: NamedArrayBase | Padded,
    values: TokenValues,
) -> Picture:
    """Draws a line for each text, without its padding. `spell` gives tokens' texts."""
    rows, row_axes = token_rows(tokens, "tokens")
    width = ids_of(tokens).named_shape[SEQ]
    numbers = _checked_numbers(values, {**row_axes, SEQ: width})
    lines = []
    for index, ids in zip(np.ndindex(*row_axes.values()), rows, strict=True):
        labels = [f"{axis} {i}" for axis, i in zip(row_axes, index, strict=True)]
        lines.append(Line(labels, spell(ids.tolist()), numbers[index][: len(ids)]))
    return picture(f"Tokens shaded by value. {LEGEND}", [shaded_panel(lines)])


def _checked_numbers(values: TokenValues, axes: dict[str, int]) -> np.ndarray:
    """The values as floats along the tokens' axes, in that order."""
    expected = f"one number for each token, along {axes}"
    if isinstance(values, NamedArrayBase):
        ok = dict(values.named_shape) == axes and not values.positional_shape
        shape = values.positional_shape or dict(values.named_shape)
        fix = 'Index or sum any other axes, as in `values[{"neurons": 7}]`.'
        expect(ok, "values", expected, shape, fix, error=ValueError)
        numbers = to_numpy(values, *axes)
    else:
        fix = "Name their axes with `pz.nx.wrap`."
        expect(len(axes) == 1, "values", "a named array for a batch", type(values), fix)
        numbers = np.asarray(values)
        ok = numbers.shape == (axes[SEQ],)
        shown = numbers.shape or values
        expect(ok, "values", expected, shown, error=ValueError)
    is_real = np.can_cast(numbers.dtype, np.float64)
    expect(is_real, "values", "real numbers", numbers.dtype)
    return numbers.astype(np.float64)

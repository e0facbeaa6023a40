"""Draws attention patterns, with a token at each row and column."""

import itertools
import math
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element

import numpy as np
from penzai.core.named_axes import NamedArrayBase

from ..._base.errors import expect
from ..._edits.positions import KV_SEQ, SEQ
from ..._tree.named import to_numpy
from .svg import BLUE, LETTER_WIDTH, RED, Picture, add, canvas, escaped, picture

Labels = Mapping[str, Sequence[object]]

_CELL = 13
_TITLE = 18
# Cells of one shade are one path. As a row sums to 1, few of its cells have any shade.
_SHADES = 32
_MAX_ROWS = 20_000
_MAX_LETTERS = 16
_SINGULAR = {"heads": "head", "head_groups": "group", "query_heads": "head"}


def draw_attention(
    texts: Sequence[str], pattern: NamedArrayBase, labels: Labels
) -> Picture:
    """Draws a panel for each entry along the axes other than "seq" and "kv_seq"."""
    length = len(texts)
    panel_axes = _checked_panel_axes(pattern, length, labels)
    count = math.prod(panel_axes.values())
    if count * length > _MAX_ROWS:
        raise ValueError(
            f"{count} patterns of {length} tokens pass the limit of {_MAX_ROWS} "
            'rows in one picture.\nChoose some, as in `pattern[{"block": 3}]`.'
        )
    matrices = to_numpy(pattern, *panel_axes, SEQ, KV_SEQ)
    matrices = matrices.reshape(count, length, length)
    shown = list(map(_visible, texts))
    panels = [
        _panel(title, matrix, shown)
        for title, matrix in zip(_titles(panel_axes, labels), matrices, strict=True)
    ]
    return picture("Each row shows where its token attends, from 0 to 1.", panels)


def _checked_panel_axes(
    pattern: NamedArrayBase, length: int, labels: Labels
) -> dict[str, int]:
    """Checks a pattern and its labels, and gives the sizes of the panels' axes."""
    shape = dict(getattr(pattern, "named_shape", {}))
    ok = shape.get(SEQ) == shape.get(KV_SEQ) == length and not pattern.positional_shape
    expected = f'along a "seq" and a "kv_seq" of {length}, like the tokens'
    expect(ok, "pattern", expected, shape or type(pattern), error=ValueError)
    axes = sorted(shape.keys() - {SEQ, KV_SEQ}, key=str)
    fits = isinstance(labels, Mapping) and all(
        axis in axes and len(entries) == shape[axis] for axis, entries in labels.items()
    )
    expected = f"a dict with one label for each entry along some of {axes}"
    expect(fits, "labels", expected, labels, error=ValueError)
    return {axis: shape[axis] for axis in axes}


def _titles(panel_axes: dict[str, int], labels: Labels) -> list[str]:
    """Each panel's title, such as "block 3, head 7"."""
    names = []
    for axis, size in panel_axes.items():
        word = _SINGULAR.get(axis, axis)
        names.append([f"{word} {label}" for label in labels.get(axis, range(size))])
    return [", ".join(parts) for parts in itertools.product(*names)]


def _visible(text: str) -> str:
    """A token's text on one line, with a dot for each space."""
    shown = escaped(text).replace(" ", "·")
    return shown if len(shown) <= _MAX_LETTERS else shown[: _MAX_LETTERS - 1] + "…"


def _panel(title: str, matrix: np.ndarray, texts: Sequence[str]) -> Element:
    margin = max(map(len, texts), default=0) * LETTER_WIDTH + 8
    size = _CELL * len(texts)
    width = margin + max(size, len(title) * LETTER_WIDTH) + 2
    panel = canvas(width, _TITLE + size + margin)
    add(panel, "text", title, x=margin, y=12, font_weight="bold")
    grid = add(panel, "g", transform=f"translate({margin:.0f} {_TITLE})")
    add(grid, "rect", width=size, height=size, fill="none", stroke="#8886")
    # An edited pattern may be negative or NaN, and that must not look like 0.
    weights = np.nan_to_num(matrix.astype(np.float32), nan=-1).clip(-1, 1)
    levels = np.rint(weights * _SHADES)
    for level in np.unique(levels[levels != 0]).tolist():
        cells = (f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(levels == level).tolist())
        add(
            grid,
            "path",
            d="".join(cells),
            transform=f"scale({_CELL})",
            fill=BLUE if level > 0 else RED,
            opacity=abs(level) / _SHADES,
        )
    rows = add(grid, "g", text_anchor="end")
    columns = add(grid, "g", text_anchor="end", transform="rotate(-90)")
    for index, text in enumerate(texts):
        add(rows, "text", text, x=-4, y=index * _CELL + 10)
        add(columns, "text", text, x=-size - 4, y=index * _CELL + 10)
    return panel

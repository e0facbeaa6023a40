"""Draws attention patterns, with a token at each row and column."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from ..._base.errors import expect
from ..._edits.positions import KV_SEQ, SEQ
from ..._tree.named import to_numpy
from .svg import BLUE, LETTER_WIDTH, RED, Picture, add, canvas, picture

Labels = Mapping[str, Sequence[object]]

_CELL, _TITLE = 13, 18
# Cells of one shade are one path. As a row sums to 1, few of its cells have any shade.
_SHADES = 32
_MAX_ROWS, _MAX_LETTERS = 20_000, 16
_SINGULAR = {"heads": "head", "head_groups": "group", "query_heads": "head"}


def draw_attention(texts: Sequence[str], pattern: Any, labels: Labels) -> Picture:
    shape = dict(getattr(pattern, "named_shape", {}))
    ok = (
        shape.get(SEQ) == shape.get(KV_SEQ) == len(texts)
        and not pattern.positional_shape
    )
    expected = f'along a "seq" and a "kv_seq" of {len(texts)}, like the tokens'
    expect(ok, "pattern", expected, shape or type(pattern), "", ValueError)
    axes = sorted(shape.keys() - {SEQ, KV_SEQ}, key=str)
    fits = isinstance(labels, Mapping) and all(
        x in axes and len(own) == shape[x] for x, own in labels.items()
    )
    expected = f"a dict with one label for each entry along some of {axes}"
    expect(fits, "labels", expected, labels, "", ValueError)
    if (count := math.prod(shape[x] for x in axes)) * len(texts) > _MAX_ROWS:
        raise ValueError(
            f"{count} patterns of {len(texts)} tokens pass the limit of {_MAX_ROWS} "
            'rows in one picture.\nChoose some, as in `pattern[{"block": 3}]`.'
        )
    names = [
        [f"{_SINGULAR.get(x, x)} {label}" for label in labels.get(x, range(shape[x]))]
        for x in axes
    ]
    matrices = to_numpy(pattern, *axes, SEQ, KV_SEQ).reshape(count, *[len(texts)] * 2)
    shown = list(map(_visible, texts))
    titles = map(", ".join, itertools.product(*names))
    panels = [_panel(*pair, shown) for pair in zip(titles, matrices, strict=True)]
    return picture("Each row shows where its token attends, from 0 to 1.", panels)


def _visible(text: str) -> str:
    """A token's text on one line, with a dot for each space."""
    shown = "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)
    shown = shown.replace(" ", "·")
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
    levels = np.rint(
        np.nan_to_num(matrix.astype(np.float32), nan=-1).clip(-1, 1) * _SHADES
    )
    for level in np.unique(levels[levels != 0]).tolist():
        cells = (f"M{x} {y}h1v1h-1z" for y, x in np.argwhere(levels == level).tolist())
        colour = {"fill": BLUE if level > 0 else RED, "opacity": abs(level) / _SHADES}
        add(grid, "path", d="".join(cells), transform=f"scale({_CELL})", **colour)
    rows = add(grid, "g", text_anchor="end")
    columns = add(grid, "g", text_anchor="end", transform="rotate(-90)")
    for index, text in enumerate(texts):
        add(rows, "text", text, x=-4, y=index * _CELL + 10)
        add(columns, "text", text, x=-size - 4, y=index * _CELL + 10)
    return panel

"""Draws lines of tokens, each shaded by a number."""

import math
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np

from .svg import BLUE, RED, add, escaped

LEGEND = "Blue is positive, and red negative. Point at a token for its value."

# The strongest shade lets some of the page through, so that the page's own text colour
# can be read on it, in a light theme and in a dark one.
_STRONGEST_ALPHA = 0xB0
_NAN_STYLE = "outline:1px dashed;outline-offset:-1px"
_MARKED_STYLE = "font-weight:bold;border-bottom:2px solid"
_TEXTLESS_STYLE = "padding-left:0.3em"  # For a token that only begins a character.


class Line(NamedTuple):
    """Some tokens in a row.

    Attributes:
        labels: What stands before them, in a column each.
        texts: Each token's text.
        values: Each token's number.
        marked: The index of a token to underline, if any.
    """

    labels: Sequence[str]
    texts: Sequence[str]
    values: np.ndarray
    marked: int | None = None


def shaded_panel(lines: Sequence[Line], title: str | None = None) -> Element:
    """Lines that share one scale, on which their largest finite size is darkest."""
    panel = Element("div", style="flex:0 0 100%;min-width:0;line-height:1.5")
    if title:
        add(panel, "div", title, style="font-weight:bold")
    sizes = [np.abs(line.values[np.isfinite(line.values)]) for line in lines]
    scale = max((float(x.max(initial=0)) for x in sizes), default=0) or 1
    columns = "max-content " * len(lines[0].labels) if lines else ""
    style = f"display:grid;grid-template-columns:{columns}1fr;gap:2px 1em"
    grid = add(panel, "div", style=style)
    for line in lines:
        for label in line.labels:
            add(grid, "div", label, style="opacity:0.7")
        _add_tokens(grid, line, scale)
    return panel


def _add_tokens(grid: Element, line: Line, scale: float) -> None:
    row = add(grid, "div", style="white-space:pre-wrap;overflow-wrap:anywhere")
    values = line.values.tolist()
    for index, (text, value) in enumerate(zip(line.texts, values, strict=True)):
        styles = [_shade(value / scale)]
        if index == line.marked:
            styles.append(_MARKED_STYLE)
        if not text:
            styles.append(_TEXTLESS_STYLE)
        add(row, "span", escaped(text), title=f"{value:.4g}", style=";".join(styles))


def _shade(share: float) -> str:
    """The style for a value that is this share of the scale."""
    if math.isnan(share):
        return _NAN_STYLE
    colour = RED if share < 0 else BLUE
    alpha = round(min(abs(share), 1) * _STRONGEST_ALPHA)
    return f"background:{colour}{alpha:02x}"

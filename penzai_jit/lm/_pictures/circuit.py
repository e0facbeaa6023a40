"""Draws some edges as a graph, with a row for each block and a column for each head."""

import collections
import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

from .svg import BLUE, RED, Picture, add, canvas, picture

# In pixels: the cells of the grid, its margins, and a node's box.
_COLUMN = 64
_ROW = 58
_LEFT = 84
_TOP = 46
_WIDTH = 54
_HEIGHT = 18
# A port is where a head's query, key or value comes in. Its letter is below the box.
_PORT_OFFSETS = {"q": -17, "k": 0, "v": 17}
_PORT_HEIGHT = 11
_NAME = re.compile(r"[am](\d+)(?:\.h(\d+))?(?:\.([qkv]))?")

_HeadCounts = collections.Counter[tuple[str, str]]
"""By block and port, how many heads there are. The sources have the port ""."""


class _Node(NamedTuple):
    """A box: the embedding, a head, an MLP or the logits."""

    level: float  # The block, and a half more for its MLP.
    column: int | None  # A head's number.
    name: str


class _Line(NamedTuple):
    """An edge, or one of the several lines of an edge into a key-value head."""

    start: _Node
    end: _Node
    port: str  # "q", "k", "v" or nothing.
    score: float
    name: str


class _Grid(NamedTuple):
    """Where the nodes go. The last column is for those that are not heads."""

    heads: int
    levels: list[float]  # From the top down.

    def centre(self, node: _Node) -> tuple[int, int]:
        column = self.heads if node.column is None else node.column
        return _middle_of(column), _TOP + _ROW * self.levels.index(node.level)


def _middle_of(column: int) -> int:
    return _LEFT + _COLUMN * column + _COLUMN // 2


def _head_counts(names: Iterable[str]) -> _HeadCounts:
    parts = (match.groups("") for match in map(_NAME.fullmatch, names) if match)
    return collections.Counter((block, port) for block, head, port in parts if head)


def _ends(name: str, counts: _HeadCounts) -> list[tuple[_Node, str]]:
    """The nodes that a name stands for, each with "q", "k", "v" or nothing.

    A key-value head stands for the group of heads that read it.
    """
    match = _NAME.fullmatch(name)
    if not match:
        level = -1 if name == "embed" else math.inf
        return [(_Node(level, None, name), "")]
    block, head, port = match.groups("")
    if not head:
        return [(_Node(int(block) + 0.5, None, name), "")]
    size = counts[block, ""] // counts[block, port]
    heads = range(int(head) * size, (int(head) + 1) * size)
    return [(_Node(int(block), x, f"a{block}.h{x}"), port) for x in heads]


def draw_circuit(
    edges: Sequence[tuple[str, str, float]], names: Iterable[str]
) -> Picture:
    """Draws edges, each a source, a destination and a score. The first is on top.

    `names` are those of all the model's sources and destinations.
    """
    counts = _head_counts(names)
    heads = max(counts.values())
    lines = []
    for source, destination, score in edges:
        start, _ = _ends(source, counts)[0]
        for end, port in _ends(destination, counts):
            lines.append(_Line(start, end, port, score, f"{source} → {destination}"))
    nodes = sorted({node for line in lines for node in (line.start, line.end)})
    grid = _Grid(heads, levels=sorted({node.level for node in nodes}, reverse=True))

    panel = canvas(_LEFT + _COLUMN * (heads + 1), _TOP + _ROW * len(grid.levels))
    _draw_headings(panel, grid)
    largest = max((abs(line.score) for line in lines), default=1)
    for line in reversed(lines):
        _draw_line(panel, grid, line, largest)
    for end, port in {(line.end, line.port) for line in lines if line.port}:
        x, y = grid.centre(end)
        x += _PORT_OFFSETS[port]
        add(panel, "text", port, x=x, y=y + 18, text_anchor="middle")
    for node in nodes:
        _draw_node(panel, grid, node)
    caption = f"{len(edges)} edges, leading upward. Blue is positive and red negative."
    return picture(caption, [panel])


def _draw_headings(panel: Element, grid: _Grid) -> None:
    for head in range(grid.heads):
        x = _middle_of(head)
        add(panel, "text", f"head {head}", x=x, y=14, opacity=0.6, text_anchor="middle")
    for row, level in enumerate(grid.levels):
        if 0 <= level < math.inf:
            y = _TOP + _ROW * row + 4
            add(panel, "text", f"block {int(level)}", x=4, y=y, opacity=0.6)


def _draw_line(panel: Element, grid: _Grid, line: _Line, largest_score: float) -> None:
    """Draws a curve from the top of one box to the bottom of another."""
    x0, y0 = grid.centre(line.start)
    x1, y1 = grid.centre(line.end)
    y0 -= _HEIGHT // 2
    y1 += _HEIGHT // 2
    if line.port:
        x1 += _PORT_OFFSETS[line.port]
        y1 += _PORT_HEIGHT
    # A long edge bends aside, or it would hide behind the nodes in its column.
    would_hide = abs(x1 - x0) < _COLUMN / 2 and y0 - y1 > _ROW
    bend = _COLUMN * 0.7 if would_hide else 0.0
    middle = (y0 + y1) // 2
    curve = add(
        panel,
        "path",
        d=f"M{x0} {y0}C{x0 - bend} {middle} {x1 - bend} {middle} {x1} {y1}",
        fill="none",
        stroke_width=0.7 + 5 * abs(line.score) / largest_score,
        stroke=BLUE if line.score > 0 else RED,
        stroke_opacity=0.7,
    )
    add(curve, "title", f"{line.name}: {line.score:.3g}")


def _draw_node(panel: Element, grid: _Grid, node: _Node) -> None:
    x, y = grid.centre(node)
    add(
        panel,
        "rect",
        x=x - _WIDTH // 2,
        y=y - _HEIGHT // 2,
        rx=4,
        width=_WIDTH,
        height=_HEIGHT,
        fill="#f4f4f4",
        stroke="#888",
    )
    add(panel, "text", node.name, x=x, y=y + 4, fill="#111", text_anchor="middle")

"""Draws some edges as a graph, with a row for each block and a column for each head."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from .svg import BLUE, RED, Picture, add, canvas, picture

_COLUMN, _ROW, _LEFT, _TOP = 64, 58, 84, 46
_WIDTH, _HEIGHT = 54, 18
_PORTS = {"q": -17, "k": 0, "v": 17}
_NAME = re.compile(r"[am](\d+)(?:\.h(\d+))?(?:\.([qkv]))?")


class _Node(NamedTuple):
    level: float  # The block, and a half more for its MLP.
    column: int | None  # A head's number.
    name: str


def _ends(name: str, group: int) -> list[tuple[_Node, str]]:
    """The nodes that a name stands for, each with "q", "k", "v" or nothing.

    A key-value head stands for the `group` of query heads that read it.
    """
    if not (found := _NAME.fullmatch(name)):
        return [(_Node(-1 if name == "embed" else float("inf"), None, name), "")]
    block, head, port = found.groups("")
    if not head:
        return [(_Node(int(block) + 0.5, None, name), "")]
    size = group if port in ("k", "v") else 1
    heads = range(int(head) * size, (int(head) + 1) * size)
    return [(_Node(int(block), x, f"a{block}.h{x}"), port) for x in heads]


def draw_circuit(
    edges: Sequence[tuple[str, str, float]], heads: int, kv_heads: int
) -> Picture:
    lines = [
        (_ends(source, 1)[0][0], end, port, score, f"{source} → {destination}")
        for source, destination, score in edges
        for end, port in _ends(destination, heads // kv_heads)
    ]
    nodes = sorted({node for line in lines for node in line[:2]})
    levels = sorted({node.level for node in nodes}, reverse=True)
    panel = canvas(_LEFT + _COLUMN * (heads + 1), _TOP + _ROW * len(levels))

    def place(node: _Node) -> tuple[int, int]:
        column = heads if node.column is None else node.column
        x = _LEFT + _COLUMN * column + _COLUMN // 2
        return x, _TOP + _ROW * levels.index(node.level)

    centred = {"text_anchor": "middle"}
    for head in range(heads):
        x = _LEFT + _COLUMN * head + _COLUMN // 2
        add(panel, "text", f"head {head}", x=x, y=14, opacity=0.6, **centred)
    for row, level in enumerate(levels):
        if 0 <= level < float("inf"):
            y = _TOP + _ROW * row + 4
            add(panel, "text", f"block {int(level)}", x=4, y=y, opacity=0.6)
    largest = max((abs(score) for *_, score in edges), default=1)
    for start, end, port, score, name in reversed(lines):
        (x0, y0), (x1, y1) = place(start), place(end)
        x1, y0, y1 = x1 + _PORTS.get(port, 0), y0 - _HEIGHT // 2, y1 + _HEIGHT // 2
        y1 += 11 * bool(port)
        # A long edge bends aside, or it would hide behind the nodes in its column.
        bend = _COLUMN * 0.7 * (abs(x1 - x0) < _COLUMN / 2 and y0 - y1 > _ROW)
        middle = (y0 + y1) // 2
        curve = f"M{x0} {y0}C{x0 - bend} {middle} {x1 - bend} {middle} {x1} {y1}"
        stroke = {"stroke": BLUE if score > 0 else RED, "stroke_opacity": 0.7}
        width = 0.7 + 5 * abs(score) / largest
        line = add(panel, "path", d=curve, fill="none", stroke_width=width, **stroke)
        add(line, "title", f"{name}: {score:.3g}")
    for end, port in {(line[1], line[2]) for line in lines if line[2]}:
        x, y = place(end)
        add(panel, "text", port, x=x + _PORTS[port], y=y + 18, **centred)
    for node in nodes:
        x, y = place(node)
        box = {"width": _WIDTH, "height": _HEIGHT, "fill": "#f4f4f4", "stroke": "#888"}
        add(panel, "rect", x=x - _WIDTH // 2, y=y - _HEIGHT // 2, rx=4, **box)
        add(panel, "text", node.name, x=x, y=y + 4, fill="#111", **centred)
    caption = f"{len(edges)} edges, leading upward. Blue is positive and red negative."
    return picture(caption, [panel])

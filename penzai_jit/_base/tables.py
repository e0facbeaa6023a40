"""Reports as tables: in plain text, in HTML and in treescope. Every cell is text."""

import abc
import dataclasses
import itertools
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from .aliases import Renderer

Span = tuple[float, float] | None

_BAR_WIDTH = 16
_TITLE_WIDTH = 96  # Treescope does not wrap a line.
_CELL_STYLE = "text-align:left;vertical-align:top;padding:1px 8px;font-family:monospace"
_SUMMARY_STYLE = "display:list-item;cursor:pointer"
_DETAIL_STYLE = "overflow-wrap:anywhere;opacity:0.7"


class Summary(str):
    """A cell's short text. In a notebook, a click on it shows its `detail`."""

    detail: str

    def __new__(cls, text: str, detail: str = "") -> "Summary":
        summary = super().__new__(cls, text)
        summary.detail = "" if detail == text else detail
        return summary


def _detail_of(cell: str) -> str:
    return cell.detail if isinstance(cell, Summary) else ""


@dataclasses.dataclass(frozen=True)
class Table:
    """A title over some rows."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    spans: Sequence[Span] = ()
    """For each row, where its bar starts and ends, from 0 to 1, if it has one."""

    def lines(self, limit: int | None = None, *, bars: bool = False) -> list[str]:
        """The header and at most `limit` rows, in aligned columns."""
        if not self.rows:
            return []
        shown = self.rows[:limit]
        rows = [list(self.header), *map(list, shown)]
        if bars and self.spans:
            cells = ["timeline", *map(_text_bar, self.spans)]
            rows = [[cell, *row] for cell, row in zip(cells, rows, strict=False)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if hidden := len(self.rows) - len(shown):
            lines.append(f"and {hidden} more")
        return lines

    def text(self, limit: int | None = None) -> str:
        return "\n  ".join([self.title, *self.lines(limit)])

    def html(self) -> str:
        import html  # It would add to the package's import time.

        def content(cell: str) -> str:
            text = html.escape(cell)
            if not _detail_of(cell):
                return text
            summary = f'<summary style="{_SUMMARY_STYLE}">{text}</summary>'
            detail = (
                f'<div style="{_DETAIL_STYLE}">{html.escape(_detail_of(cell))}</div>'
            )
            return f"<details>{summary}{detail}</details>"

        def row(tag: str, cells: Sequence[str], bar: str) -> str:
            contents = list(map(content, cells))
            if self.spans:
                contents.insert(0, bar)
            elements = (f'<{tag} style="{_CELL_STYLE}">{x}</{tag}>' for x in contents)
            return f"<tr>{''.join(elements)}</tr>"

        title = f'<div style="font-family:monospace">{html.escape(self.title)}</div>'
        if not self.rows:
            return title
        bars = list(map(_html_bar, self.spans)) or [""] * len(self.rows)
        body = "".join(
            row("td", cells, bar) for cells, bar in zip(self.rows, bars, strict=True)
        )
        return (
            f'{title}<div style="max-height:24em;overflow:auto"><table>'
            f"<thead>{row('th', self.header, 'timeline')}</thead><tbody>{body}</tbody>"
            "</table></div>"
        )


def change_first(reason: str) -> str:
    """Moves a reason's path to the end, where a long one hides nothing."""
    if match := re.fullmatch(r"(\.[^\s]+): ([^;]*)", reason):
        path, change = match.groups()
        return f"{change}, at {path}"
    return reason


def _text_bar(span: Span) -> str:
    if span is None:
        return ""
    start = min(int(span[0] * _BAR_WIDTH), _BAR_WIDTH - 1)
    end = max(round(span[1] * _BAR_WIDTH), start + 1)
    return ("·" * start + "█" * (end - start)).ljust(_BAR_WIDTH, "·")


def _html_bar(span: Span) -> str:
    if span is None:
        return ""
    start, end = span
    return (
        f'<div style="width:12em;background:#8882"><div style="margin-left:{start:.1%};'
        f'width:{end - start:.1%};min-width:2px;height:0.9em;background:#3b82c4">'
        "</div></div>"
    )


class Tabular(abc.ABC):
    """Base of the reports that show as a table in a notebook."""

    @abc.abstractmethod
    def _table(self) -> Table: ...

    # With `_repr_html_`, treescope would show the table twice.
    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._table().html()}

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        from treescope import rendering_parts as parts

        table = self._table()
        # The header comes first, and has no details.
        cells_by_line = zip(table.lines(bars=True), [(), *table.rows], strict=False)
        title, *rest_of_title = textwrap.wrap(table.title, _TITLE_WIDTH) or [""]
        rows = parts.indented_children(
            [
                *map(parts.text, rest_of_title),
                *itertools.starmap(_foldable, cells_by_line),
            ]
        )
        rows = parts.fold_condition(expanded=rows)
        node = parts.siblings(parts.text(title), rows)
        return parts.build_custom_foldable_tree_node(
            node, path=path, expand_state=parts.ExpandState.EXPANDED
        )


def _foldable(line: str, cells: Sequence[str]) -> Any:
    """A row in treescope, which unfolds to the details of its cells."""
    from treescope import rendering_parts as parts

    details = [parts.text(detail) for detail in map(_detail_of, cells) if detail]
    if not details:
        return parts.text(line)
    below = parts.comment_color(parts.indented_children(details))
    node = parts.build_custom_foldable_tree_node(
        parts.fold_condition(expanded=below),
        label=parts.text(line),
        expand_state=parts.ExpandState.COLLAPSED,
    )
    return node.renderable

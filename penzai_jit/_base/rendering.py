"""Shows a layer that stands for another library's module, in treescope."""

from collections.abc import Iterable
from typing import NamedTuple

from .aliases import Renderer


class Member(NamedTuple):
    """A part of such a layer. It is shown under its `name`, and lies at `step`."""

    name: str
    step: str
    value: object


def render_module(
    kind: str,
    members: Iterable[Member],
    *,
    path: str | None,
    subtree_renderer: Renderer,
    note: str = "",
) -> object:
    """A foldable `kind(name=value, ...)`, with the note as a comment."""
    from treescope import formatting_util
    from treescope import rendering_parts as parts

    lines = []
    for name, step, value in members:
        rendered = subtree_renderer(value, None if path is None else path + step)
        lines.append(parts.siblings_with_annotations(f"{name}=", rendered))
    comment = parts.comment_color(parts.text(f" # {note}")) if note else None
    return parts.build_foldable_tree_node_from_children(
        prefix=parts.text(f"{kind}("),
        children=lines,
        comma_separated=True,
        suffix=")",
        path=path,
        background_color=formatting_util.color_from_string(kind),
        first_line_annotation=comment,
    )

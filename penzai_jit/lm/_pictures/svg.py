"""What the pictures share. They are built as element trees, so text stays text."""

import dataclasses
from collections.abc import Iterable
from xml.etree.ElementTree import Element, SubElement, tostring

from ..._base.aliases import Renderer

BLUE = "#2f7ed8"
RED = "#d9534f"
FONT_SIZE = 11
LETTER_WIDTH = 6.7


@dataclasses.dataclass(frozen=True, repr=False)
class Picture:
    """Shows in a notebook as a cell's last value, with `display`, or in treescope.

    Attributes:
        caption: What it shows.
        html: The whole picture, which a file can hold as it is.
    """

    caption: str
    html: str

    def __repr__(self) -> str:
        return self.caption

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": self.caption, "text/html": self.html}

    def __treescope_repr__(
        self, path: str | None, subtree_renderer: Renderer
    ) -> object:
        from treescope import rendering_parts as parts

        caption = parts.text(self.caption)
        # Treescope makes a frame as tall as its content is in a frame of no width.
        html = f'<div style="width:max-content;max-width:60em">{self.html}</div>'
        frame = parts.embedded_iframe(html, fallback_in_text_mode=caption)
        return parts.build_custom_foldable_tree_node(
            parts.fold_condition(collapsed=caption, expanded=frame),
            path=path,
            expand_state=parts.ExpandState.EXPANDED,
        )


def add(
    parent: Element, tag: str, text: str | None = None, /, **attributes: object
) -> Element:
    """A new child. An underscore in the name of an attribute stands for a hyphen."""
    as_text = {
        name.replace("_", "-"): f"{value:.4g}" if type(value) is float else str(value)
        for name, value in attributes.items()
    }
    child = SubElement(parent, tag, as_text)
    child.text = text
    return child


def escaped(text: str) -> str:
    """A text on one line, with an escape for each character that would not show."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)


def canvas(width: float, height: float) -> Element:
    """An empty panel. Its text has the notebook's colour, which suits a dark theme."""
    sizes = {"width": str(round(width)), "height": str(round(height))}
    font = {"font-size": str(FONT_SIZE), "fill": "currentColor"}
    return Element("svg", sizes | font, style="flex:none;max-width:none")


def picture(caption: str, panels: Iterable[Element]) -> Picture:
    # Without these classes, Jupyter would typeset what stands between two dollar signs.
    classes = {"class": "tex2jax_ignore mathjax_ignore"}
    root = Element("div", classes, style="font-family:monospace")
    add(root, "div", caption)
    style = "display:flex;flex-wrap:wrap;gap:12px;max-height:60em;overflow:auto"
    add(root, "div", style=style).extend(panels)
    return Picture(caption, tostring(root, "us-ascii", "html").decode())

"""A MkDocs hook that makes a page of each notebook, with a link to download it."""

import json
import pathlib

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

FOLDER = pathlib.Path(__file__).parent.parent / "notebooks"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path in sorted(FOLDER.glob("*.ipynb")):
        page = File.generated(config, f"notebooks/{path.stem}.md", content=_page(path))
        notebook = File.generated(
            config, f"notebooks/{path.name}", abs_src_path=str(path)
        )
        files.append(page)
        files.append(notebook)
    return files


def _page(path: pathlib.Path) -> str:
    """A notebook as Markdown, without its first cell, which installs the package."""
    _, introduction, *cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    download = f"[Download this notebook]({path.name}) to run it in Jupyter or Colab."
    return "\n\n".join([_markdown(introduction), download, *map(_markdown, cells)])


def _markdown(cell: dict[str, str | list[str]]) -> str:
    source = "".join(cell["source"])
    return f"```python\n{source}\n```" if cell["cell_type"] == "code" else source

"""The notebooks run, and a browser can unfold what they show."""

import importlib.metadata
import importlib.util
import json
import os
import pathlib
import shutil
import subprocess
import sys
import types

import pytest
import treescope

import penzai_jit as pj

from .helpers import blocks, ones

pytestmark = pytest.mark.notebook

FOLDER = pathlib.Path(__file__).parent.parent / "notebooks"
BROWSER = shutil.which("chromium") or shutil.which("chromium-browser")
# Without these, Chromium calls home as it starts.
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def with_marks(path):
    text = path.read_text()
    marks = [pytest.mark.torch] * ("torch" in text)
    marks += [pytest.mark.hub] * ("lm.load" in text or "from_pretrained" in text)
    return pytest.param(path, id=path.stem, marks=marks)


@pytest.mark.costly(
    "1_wrap_inspect_edit",
    "3_effect_handlers",
    "4_backends_and_torch",
)
@pytest.mark.parametrize("path", list(map(with_marks, sorted(FOLDER.glob("*.ipynb")))))
def test_a_notebook_runs(path, request, monkeypatch):
    import nbclient
    import nbformat

    if request.node.get_closest_marker("torch"):
        pytest.importorskip("torch")  # Or else the first cell would fetch gigabytes.
    if request.node.get_closest_marker("hub"):  # A real model repays its compile time.
        monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS", raising=False)
    if not os.environ.get("FULL_NOTEBOOKS"):
        monkeypatch.setenv("SHORT_NOTEBOOK", "1")
    notebook = nbformat.read(path, 4)
    assert "pip" in notebook.cells[0].source
    assert not any(cell.get("outputs") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell("print(sys.executable)"))
    nbclient.execute(notebook, cwd=FOLDER, timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert outputs[-1].text.strip() == sys.executable
    assert any("text/html" in output.get("data", ()) for output in outputs)


def run_install_cell(path, monkeypatch, versions):
    """The pip commands that it would run in a kernel that lacks the package."""
    commands = []
    found = [types.SimpleNamespace(name=k, version=v) for k, v in versions.items()]
    with monkeypatch.context() as patch:
        patch.chdir(FOLDER)
        patch.setattr(importlib.metadata, "distributions", lambda: found)
        patch.setattr(importlib.util, "find_spec", lambda _: None)
        patch.setattr(subprocess, "run", lambda command, **_: commands.append(command))
        exec("".join(json.loads(path.read_text())["cells"][0]["source"]), {})
    return commands


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda x: x.stem)
def test_the_install_cell_keeps_jax_and_numpy(path, monkeypatch):
    kernel = {"jax": "0.11.1", "jaxlib": "0.11.1", "NumPy": "2.1.3"}
    (command,) = run_install_cell(path, monkeypatch, kernel)
    assert command[-3:] == ["jax==0.11.1", "jaxlib==0.11.1", "numpy==2.1.3"]
    assert run_install_cell(path, monkeypatch, {})[0][-1].startswith("penzai-jit[")
    for old in ({"jax": "0.7.2"}, {"NumPy": "1.26.4"}):
        with pytest.raises(RuntimeError, match="Change runtime type"):
            run_install_cell(path, monkeypatch, kernel | old)


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium on the PATH")
def test_a_browser_unfolds_a_jitted():
    from playwright.sync_api import expect, sync_playwright

    model = pj.Jitted(blocks(12))
    model(ones())
    with treescope.active_expansion_strategy.set_scoped(
        lambda part: treescope.layout_algorithms.expand_to_depth(part, 0)
    ):
        html = treescope.render_to_html(model)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=BROWSER, args=QUIET)
        page = browser.new_page()
        page.set_content(f'<meta charset="utf-8">{html}')
        summary = page.get_by_text("jax, 12 regions, compiled")
        regions = page.get_by_text("each of .body.sublayers[0:12]")
        expect(page.get_by_text("Jitted").first).to_be_visible()
        expect(regions).to_be_hidden()
        page.get_by_text("Jitted").first.click()
        expect(summary).to_be_visible()
        expect(regions).to_be_visible()
        browser.close()

"""The examples in the README and the docs run, and their links lead somewhere."""

import pathlib
import re

import pytest

import penzai_jit as pj

from .helpers import import_nnx

ROOT = pathlib.Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


def assert_runs(sources, page):
    with pj.watch() as log:
        exec(compile("\n".join(sources), page, "exec"), {"__name__": "__main__"})
    assert log.calls


def with_marks(page):
    needs_torch = any("import torch" in example for example in examples(page))
    downloads = any("lm.load" in example for example in examples(page))
    marks = [pytest.mark.torch] * needs_torch + [pytest.mark.hub] * downloads
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("page", [with_marks(page) for page in PAGES if examples(page)])
def test_examples(page):
    sources = [x for x in examples(page) if "nnx" not in x]
    if any("flax" in source for source in sources):
        import_nnx()  # It skips where Flax does not import.
    assert_runs(sources, page)


@pytest.mark.slow
def test_examples_with_flax():
    import_nnx()
    found = [x for page in PAGES for x in examples(page) if "nnx" in x]
    imports = "import jax, jax.numpy as jnp, optax, penzai_jit as pj"
    assert_runs([imports, "from penzai import pz", *found], ROOT)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\(([\w/.]+\.(?:png|svg|ipynb))\)", page.read_text()):
        assert (page.parent / target).is_file()
    for file, anchor in re.findall(r"\]\(([\w/.]+\.md)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE
        )
        words = [re.sub(r"[^\w -]", "", heading).lower() for heading in headings]
        assert anchor in ["", *(heading.replace(" ", "-") for heading in words)]

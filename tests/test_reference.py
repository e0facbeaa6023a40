"""The API reference has every public name, and their examples run."""

import doctest
import functools
import operator
import pathlib
import re

import pytest

import penzai_jit as pj
from penzai_jit._backends import user_rules
from penzai_jit._tree import effects

PAGE = (pathlib.Path(__file__).parent.parent / "docs" / "api.md").read_text()
NAMES = pj.__all__ + [
    f"{module}.{name}"
    for module in ("array_api", "lm", "v1")
    for name in getattr(pj, module).__all__
]


def names_listed_in(text):
    paths = re.findall(r"^::: penzai_jit\.([a-zA-Z][\w.]*)$", text, re.MULTILINE)
    return [path for path in paths if "._" not in path]


# A result type is shown in the example of the function that returns it.
RESULT_TYPES = names_listed_in(PAGE.split("\n## Result types\n")[1].split("\n## ")[0])
NAMES_WITH_EXAMPLES = [name for name in NAMES if name not in RESULT_TYPES]


def docstring_of(name):
    return operator.attrgetter(name)(pj).__doc__


def example_of(name):
    return docstring_of(name).partition("Examples:")[2]


def needs_a_download(name):
    return bool(re.search("gpt2|tokenizer", example_of(name)))


def with_marks(name):
    if needs_a_download(name):
        return pytest.param(name, marks=[pytest.mark.torch, pytest.mark.hub])
    if "torch" in example_of(name):
        return pytest.param(name, marks=pytest.mark.torch)
    return name


@functools.cache
def pretrained():
    name = "distilbert/distilgpt2"
    return {"gpt2": pj.lm.load(name), "tokenizer": pj.lm.load_tokenizer(name)}


@pytest.fixture
def page_globals(tmp_path, monkeypatch):
    """The names that the page sets up. What an example changes is put back."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(user_rules, "_rules", {})
    monkeypatch.setattr(effects, "_registered", {})
    names = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    pj.clear_cache()
    yield names
    pj.use_disk_cache(None)


def test_the_page_has_every_public_name():
    assert sorted(names_listed_in(PAGE)) == sorted(NAMES)


@pytest.mark.parametrize("name", list(map(with_marks, NAMES_WITH_EXAMPLES)))
def test_the_example_runs(name, page_globals):
    test = doctest.DocTestParser().get_doctest(
        docstring_of(name), globs=page_globals, name=name, filename=None, lineno=None
    )
    if any("torch" in example.source for example in test.examples):
        test.globs["torch"] = pytest.importorskip("torch")
    if any("flax" in example.source for example in test.examples):
        pytest.importorskip("flax.linen", exc_type=ImportError)
    if needs_a_download(name):
        test.globs |= pretrained()
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    report = []
    failed, attempted = runner.run(test, out=report.append)
    assert attempted and not failed, "".join(report)

"""The API reference has every public name, and the example of each one runs."""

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


def docstring_of(name):
    return operator.attrgetter(name)(pj).__doc__


def with_marks(name):
    example = docstring_of(name).partition("Examples:")[2]
    downloads = bool(re.search("gpt2|tokenizer", example))
    marks = [pytest.mark.torch] * ("torch" in example or downloads)
    return pytest.param(name, marks=marks + [pytest.mark.hub] * downloads)


@functools.cache
def pretrained():
    name = "distilbert/distilgpt2"
    return {"gpt2": pj.lm.load(name), "tokenizer": pj.lm.load_tokenizer(name)}


@pytest.fixture
def given(tmp_path, monkeypatch):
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
    listed = re.findall(r"^::: penzai_jit\.([a-zA-Z][\w.]*)$", PAGE, re.MULTILINE)
    assert sorted(x for x in listed if "._" not in x) == sorted(NAMES)


@pytest.mark.parametrize("name", list(map(with_marks, NAMES)))
def test_the_example_runs(name, given):
    parser, report = doctest.DocTestParser(), []
    test = parser.get_doctest(docstring_of(name), given, name, None, None)
    if any("torch" in example.source for example in test.examples):
        test.globs["torch"] = pytest.importorskip("torch")
    if re.search("gpt2|tokenizer", docstring_of(name).partition("Examples:")[2]):
        test.globs |= pretrained()
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    failed, attempted = runner.run(test, out=report.append)
    assert attempted and not failed, "".join(report)

"""Keeps `docs/primitives.md` equal to the table. Run this file to write the page."""

import pathlib
import sys

from penzai_jit._backends import rules, table  # noqa: F401

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "primitives.md"
INTRODUCTION = """\
# Supported primitives

Every backend has a rule for each of these, with
[a few exceptions](backends.md#primitives). Some exist only in newer releases of JAX,
and a few are Equinox's or Lineax's.

This page is generated from the table of rules by
`python -m tests.backends.test_primitives_page`.

| Topic | Primitives |
| --- | --- |
"""


def page():
    rows = {}
    for name, module in sorted(table.TOPICS.items()):
        if not name.startswith("penzai_jit"):
            topic = sys.modules[module].__doc__.split(".")[0]
            rows.setdefault(topic, []).append(f"`{name}`")
    lines = [f"| {topic} | {' '.join(names)} |\n" for topic, names in rows.items()]
    return INTRODUCTION + "".join(sorted(lines))


def test_the_page_is_current():
    assert PAGE.read_text() == page()


if __name__ == "__main__":
    PAGE.write_text(page())

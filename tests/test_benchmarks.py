"""The benchmarks' verdicts, on figures that are made up. Nothing is timed."""

import math
import pathlib
import re

import pytest

from benchmarks.harness import at_least, at_most, run_sections

ROOT = pathlib.Path(__file__).parent.parent


@pytest.mark.parametrize(
    ("check", "value", "goal", "status", "verdict"),
    [
        (at_most, 1, 1, 0, "ceiling of at most 2: holds; goal of 1: met"),
        (at_most, 2, 1, 0, "ceiling of at most 2: holds; goal of 1: not met"),
        (at_most, 3, 1, 1, "ceiling of at most 2: BROKEN; goal of 1: not met"),
        (at_most, math.nan, None, 1, "ceiling of at most 2: BROKEN"),
        (at_least, 3, 3, 0, "ceiling of at least 2: holds; goal of 3: met"),
        (at_least, 2, 3, 0, "ceiling of at least 2: holds; goal of 3: not met"),
        (at_least, 1, None, 1, "ceiling of at least 2: BROKEN"),
        (at_least, math.nan, None, 1, "ceiling of at least 2: BROKEN"),
    ],
)
def test_only_a_ceiling_fails_the_run(check, value, goal, status, verdict, capsys):
    sections = {"one": lambda: check("Ratio", value, ceiling=2, goal=goal)}
    assert run_sections(sections) == status
    assert f"- Ratio: {value} ({verdict})\n" in capsys.readouterr().out


def test_the_summary_names_the_section_of_each_miss(capsys):
    sections = {
        "slow": lambda: at_most("Time", 3, ceiling=2),
        "hopeful": lambda: at_most("Memory", 2, ceiling=2, goal=1),
        "fine": lambda: at_most("Error", 0, ceiling=2),
    }
    assert run_sections(sections) == 1
    _, goals, ceilings = capsys.readouterr().out.split("\n### ")
    assert goals == "Goals that are not met\n\n- hopeful: Memory\n"
    assert ceilings == "Broken ceilings\n\n- slow: Time\n"


def test_the_page_names_every_section():
    source = (ROOT / "benchmarks" / "__main__.py").read_text()
    sections = re.findall(r'^    "([\w-]+)": \w+\.\w+,$', source, re.MULTILINE)
    page = (ROOT / "docs" / "benchmarks.md").read_text()
    assert "warm" in sections
    assert [name for name in sections if f"`{name}`" not in page] == []

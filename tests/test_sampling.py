"""A sampled run keeps a case of every test that is not marked `full`."""

import pytest

from . import sampling

TESTS = """
    import pytest

    cases = pytest.mark.parametrize("case", ["a", "b", "c"])

    @cases
    def test_plain(case): ...

    @pytest.mark.costly
    @cases
    def test_first(case): ...

    @pytest.mark.costly("b", "c")
    @cases
    def test_listed(case): ...

    @pytest.mark.costly("renamed")
    @cases
    def test_outdated(case): ...

    @pytest.mark.full
    def test_long(): ...
"""
COSTLY = ["first[a]", "listed[b]", "listed[c]", "outdated[a]"]


@pytest.mark.parametrize(
    "sample, plain", [("costly", "abc"), ("all", "a")], ids=["costly", "all"]
)
def test_the_cases_that_are_kept(pytester, sample, plain):
    pytester.makeini("[pytest]\nmarkers =\n costly\n full")
    path = pytester.makepyfile(TESTS)
    run = pytester.inline_run(path, f"--sample={sample}", plugins=[sampling])
    passed, _, _ = run.listoutcomes()
    names = [report.nodeid.partition("::test_")[2] for report in passed]
    assert names == [*(f"plain[{case}]" for case in plain), *COSTLY]

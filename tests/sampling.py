"""Shortens a test run by keeping representatives of the costly tests.

`--sample=costly` leaves out the tests marked `full`, and keeps only some cases of those
marked `costly`: the ids that the mark lists, or else the first. `--sample=all` does the
same, and also keeps only the first case of every other test.
"""

import collections

import pytest


def pytest_addoption(parser):
    parser.addoption("--sample", choices=["costly", "all"], help=__doc__)


@pytest.hookimpl(trylast=True)  # After `-m`, so that a kept case is one that can run.
def pytest_collection_modifyitems(config, items):
    sample = config.getoption("sample")
    if sample is None:
        return
    cases_of_tests = collections.defaultdict(list)
    for item in items:
        cases_of_tests[item.nodeid.partition("[")[0]].append(item)
    kept = set()
    for cases in cases_of_tests.values():
        kept.update(representatives(cases, samples_all=sample == "all"))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def representatives(cases, *, samples_all):
    if cases[0].get_closest_marker("full"):
        return []
    costly = cases[0].get_closest_marker("costly")
    if costly is None:
        return cases[:1] if samples_all else cases
    listed = [case for case in cases if case.callspec.id in costly.args]
    return listed or cases[:1]

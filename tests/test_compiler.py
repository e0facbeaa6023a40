"""The tests' store of programs changes neither answers nor counts."""

import inspect

import jax
import numpy as np
import pytest

import penzai_jit as pj

from .compiler import compiler, share_programs
from .helpers import blocks, check, compiles, ones


@pytest.fixture
def generated(tmp_path, monkeypatch):
    """The modules that get past a new, empty store."""
    if jax.default_backend() != "cpu":
        pytest.skip("only CPU programs are stored")
    modules, original = [], inspect.unwrap(compiler.backend_compile_and_load)

    def noting(backend, module, *rest):
        modules.append(module)
        return original(backend, module, *rest)

    monkeypatch.setattr(compiler, "backend_compile_and_load", noting)
    share_programs(tmp_path, monkeypatch)
    return modules


def test_a_stored_program_still_counts_as_a_compile(generated):
    model, x = blocks(3), ones()
    model(x)
    for expected in 1, 0:
        pj.clear_cache(), generated.clear()
        with compiles() as seen, pj.watch() as log:
            check(pj.Jitted(model), x)
        assert (seen.count, log.compiles, len(generated)) == (1, 1, expected)


def test_a_disk_cache_gets_a_program_that_is_in_the_store(generated, tmp_path):
    model, x = blocks(3), ones()
    check(pj.Jitted(model), x)
    pj.use_disk_cache(tmp_path / "disk")
    try:
        for kind in "compile", "load":
            pj.clear_cache()
            with pj.watch() as log:
                check(pj.Jitted(model), x)
            assert [e.kind for e in log.events if e.kind != "trace"] == [kind]
    finally:
        pj.use_disk_cache(None)


def test_programs_that_differ_in_one_element_are_kept_apart(generated):
    for last in 1, np.nextafter(np.float32(1), np.float32(2)):
        table = np.append(np.arange(5000), last).astype(np.float32)
        assert jax.jit(lambda i, table=table: jax.numpy.take(table, i))(5000) == last

"""A body that reads the environment, the clock or a file answers as it does eagerly."""

import datetime
import functools
import gzip
import importlib
import json
import logging
import os
import pathlib
import sys
import time
import types
import warnings
from time import perf_counter as seconds

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Apply, check, check_often, ones
from ..signature.test_staleness import assert_follows

NAME = "PENZAI_JIT_TEST_GAIN"


def blocks_of(read):
    return pz.nn.Sequential([Apply(lambda x, *_: x * float(read())) for _ in range(3)])


def assert_is_kept(body):
    jitted = pj.Jitted(body)
    jitted(ones())
    with pj.config(on_retrace="raise"):
        jitted(ones())


@pytest.mark.costly
@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ.get(NAME, 1),
        lambda: os.getenv(NAME) or 1,
        lambda: os.environ[NAME] if NAME in os.environ else 1,  # noqa: SIM401
        lambda: os.environb.get(NAME.encode(), 1),
        lambda: dict(os.environ).get(NAME, 1),
        lambda: os.path.expandvars(f"${NAME}").replace(f"${NAME}", "1"),
        pj.Jitted(lambda: os.getenv(NAME, "1")),
    ],
)
def test_an_environment_variable_is_part_of_the_key(read, monkeypatch):
    jitted = pj.Jitted(blocks_of(read))
    assert_follows(jitted, lambda: monkeypatch.setenv(NAME, "2"))
    assert_follows(jitted, lambda: monkeypatch.setenv(NAME, "3"))
    assert_follows(pj.Jitted(jitted.body), lambda: monkeypatch.delenv(NAME))


def test_only_the_variable_that_is_read_counts_and_no_log_shows_it(monkeypatch):
    monkeypatch.setenv(NAME, "12345")
    jitted = pj.Jitted(lambda x: x * int(os.environ[NAME]))
    jitted(ones())
    monkeypatch.setenv(f"{NAME}_OTHER", "1")
    assert not pj.explain(jitted, (ones(),)).will_trace
    monkeypatch.setenv(NAME, "54321")
    reasons = pj.explain(jitted, (ones(),)).reasons
    assert reasons == (f"environment variable {NAME}: its value changed",)


def test_a_body_that_changes_the_variable_that_it_reads(monkeypatch):
    def count(x):
        calls = int(os.environ[NAME])
        os.environ[NAME] = str(calls + 1)
        return x * calls

    monkeypatch.setenv(NAME, "1")
    jitted = pj.Jitted(count)
    with pytest.warns(UserWarning, match=f"changes and reads environment .*{NAME}"):
        assert [jitted(ones())[0] for _ in range(3)] == [1, 2, 3]


def read_in_a_block(path):
    with open(path) as file:
        return json.load(file)


def read_after_an_import(path):
    import numpy

    return numpy.loadtxt(path)


def read_compressed(path):
    with gzip.open(path.with_suffix(".gz"), "rt") as file:
        return file.read()


def read_a_file_whose_name_is_a_mode(path, name="w"):
    with open(f"{path.parent}/{name}") as file:
        return file.read()


@pytest.mark.parametrize(
    "read",
    [
        read_in_a_block,
        read_after_an_import,
        read_compressed,
        read_a_file_whose_name_is_a_mode,
        lambda path: path.read_text(),
        lambda path: pathlib.Path(str(path)).read_bytes(),
        lambda path: np.load(path.with_suffix(".npy")),
        lambda path, load=np.loadtxt: load(path),
        lambda path: sum(map(np.loadtxt, [path])),
        lambda path: os.path.getsize(path),
    ],
)
def test_a_file_is_read_on_every_call(read, tmp_path):
    path = tmp_path / "w"
    jitted = pj.Jitted(blocks_of(lambda: read(path)))
    with pytest.warns(UserWarning, match=f"reads a file at {__file__}:.*\n.*outside"):
        for gain in (2, 30, 400):
            path.write_text(str(gain))
            path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
            np.save(path.with_suffix(".npy"), gain)
            check(jitted, ones())


def test_the_fix_for_a_file_keeps_the_trace(tmp_path):
    path = tmp_path / "gain.npy"
    jitted = pj.Jitted(lambda x, gain: x * gain)
    with pj.config(on_retrace="raise"):
        for gain in (2, 3, 4):
            np.save(path, gain)
            assert jitted(ones(), np.load(path))[0] == gain


def test_a_file_that_is_open_already(tmp_path):
    path = tmp_path / "gains"
    path.write_text("2\n3\n")
    with path.open() as file, pytest.warns(UserWarning, match="reads a file"):
        jitted = pj.Jitted(lambda x: x * int(file.readline()))
        assert [jitted(ones())[0] for _ in range(2)] == [2, 3]


@pytest.mark.torch
def test_a_file_that_a_library_opens_for_the_body(tmp_path):
    import torch

    path = tmp_path / "gain.pt"
    jitted = pj.Jitted(lambda x: x * torch.load(path))
    with pytest.warns(UserWarning, match=f"reads a file at {__file__}"):
        for gain in (2, 3, 4):
            torch.save(gain, path)
            check(jitted, ones())


TIMER = types.SimpleNamespace(clock=time.monotonic_ns)


@pytest.mark.parametrize(
    "read",
    [
        lambda: time.time(),
        lambda: seconds(),
        lambda: TIMER.clock(),
        lambda: datetime.datetime.now(),
        lambda: os.urandom(8),
    ],
)
def test_the_clock_is_read_on_every_call(read):
    jitted = pj.Jitted(lambda x: (x, str(read())))
    with pytest.warns(UserWarning, match="reads the (clock|operating system's)"):
        assert len({jitted(ones())[1] for _ in range(3)}) == 3


def test_a_read_after_a_block_and_under_a_debugger():
    def parent(x, blocks, is_timed):
        x = blocks(x)
        if is_timed:
            return x, time.time_ns()
        return x, None

    def run():
        assert_is_kept(Apply(parent, blocks_of(lambda: 2), False))
        jitted = pj.Jitted(Apply(parent, blocks_of(lambda: 2), True))
        with pytest.warns(UserWarning, match="reads the clock"):
            assert len({jitted(ones())[1] for _ in range(2)}) == 2

    run()
    pj.clear_cache()
    old_hook = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        run()
    finally:
        sys.settrace(old_hook)


def test_a_file_that_is_read_once_costs_one_more_trace(tmp_path):
    path = tmp_path / "gain"
    path.write_text("2")
    gain = functools.cache(lambda: int(path.read_text()))
    jitted = pj.Jitted(lambda x: x * gain())
    jitted(ones())
    assert_is_kept(jitted.body)
    check_often(jitted, ones())


def test_writing_a_file_is_no_read(tmp_path):
    path = tmp_path / "log"

    def body(x, mode="a"):
        path.write_text("1")
        with open(tmp_path / "log", "a", encoding="utf-8") as file:
            file.write("2")
        with open(path, mode=mode) as file, (tmp_path / "other").open("w"):
            print(3, file=file)
        np.save(tmp_path / "shape.npy", x.shape)
        print(isinstance(x, np.memmap), file=sys.stdout)
        return x

    assert_is_kept(body)
    assert path.read_text() == "123\n"


def test_imports_logging_warnings_and_jax_do_not_count(tmp_path, monkeypatch):
    class Timed(logging.Handler):
        def emit(self, record):
            time.time()
            os.getenv(NAME)

    def body(x):
        logger.warning("tracing")
        warnings.warn("tracing", stacklevel=1)
        with jax.ensure_compile_time_eval():
            shift = jnp.arange(17.0).prod()
        return x * importlib.import_module("reads_as_it_loads").GAIN + shift

    source = "import os, time\nGAIN = 2\nSTART = time.time(), os.getenv('{}')\n"
    (tmp_path / "reads_as_it_loads.py").write_text(source.format(NAME))
    monkeypatch.syspath_prepend(tmp_path)
    logger = logging.Logger("timed")
    logger.addHandler(Timed())
    jitted = pj.Jitted(body)
    with pytest.warns(UserWarning, match="tracing"):
        jitted(ones())
    monkeypatch.setenv(NAME, "2")
    assert not pj.explain(jitted, (ones(),)).will_trace
    del sys.modules["reads_as_it_loads"]

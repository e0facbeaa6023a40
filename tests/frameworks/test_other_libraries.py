"""An installed library of which we know nothing."""

import importlib
import sys

import jax
import jax.numpy as jnp
import pytest

import penzai_jit as pj
from penzai_jit._signature import code

from .test_linen_and_haiku import no_trace

SOURCE = """
import itertools

_serials = itertools.count()

def make():
    def apply(x):
        next(_serials)
        return 2 * x

    return apply
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    """It is laid out as `pip install --target` leaves it, beside a user's own file."""
    (tmp_path / "bookish").mkdir()
    (tmp_path / "bookish/__init__.py").write_text(SOURCE)
    (tmp_path / "bookish-1.0.dist-info").mkdir()
    (tmp_path / "bookish-1.0.dist-info/RECORD").write_text("bookish/__init__.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("bookish")
    del sys.modules["bookish"]


def test_it_is_a_library_wherever_it_is_installed(library, tmp_path):
    assert not code.is_user_namespace(vars(library))
    assert code.is_user_namespace({"__name__": "own", "__file__": f"{tmp_path}/own.py"})


def test_the_warning_names_a_fix_that_works(library):
    x = jnp.ones(2)
    slow = pj.Jitted(library.make())
    slow(x)
    with pytest.warns(match="put `jax.jit` around"):
        slow(x)
    fixed = pj.Jitted(jax.jit(library.make()))
    fixed(x), fixed(x)
    with no_trace():
        assert fixed(x).tolist() == [2, 2]

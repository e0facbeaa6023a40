"""The attributes of Linen's scopes that `_linen/scopes.py` reads."""

import subprocess
import sys

import pytest

from penzai_jit._linen import scopes

from .examples import RNGS, nn


class Leaf(nn.Module):
    def __call__(self, look):
        return look(self)


class Parent(nn.Module):
    @nn.compact
    def __call__(self, look):
        root = self.scope
        seen = []

        def note(module):
            seen.append(look(root, module))

        Leaf(name="plain")(note)
        nn.remat(lambda module: module(note))(Leaf(name="transformed"))
        return seen


def seen_by(look):
    return Parent().apply({}, look, rngs=RNGS)


def test_paths_and_transformations():
    assert seen_by(scopes.path_in) == [("plain",), None]
    assert seen_by(lambda _, module: scopes.is_transformed(module)) == [False, True]


def test_drawn_keys():
    class Drawing(nn.Module):
        @nn.compact
        def __call__(self):
            before = scopes.has_drawn(self)
            Leaf()(lambda module: module.make_rng("dropout"))
            return before, scopes.has_drawn(self)

    assert Drawing().apply({}, rngs=RNGS) == (False, True)


def test_interceptors():
    assert not scopes.has_users_interceptors()
    with nn.intercept_methods(
        lambda proceed, args, kwargs, _: proceed(*args, **kwargs)
    ):
        assert scopes.has_users_interceptors()


@pytest.mark.full
def test_flax_is_imported_on_first_use_only():
    program = (
        "import sys, penzai_jit as pj\n"
        "pj.from_linen, pj.at_modules\n"
        "assert 'flax' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)

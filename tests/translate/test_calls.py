"""A call gives torch's answer, or an error that names what the export assumed."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from .oracle import check_call, translated  # noqa: E402
from .test_modules import Net, rows  # noqa: E402

BRANCHES = {
    "one row": lambda x: x + 1 if x.shape[0] == 1 else x,
    "long": lambda x: x + 1 if x.shape[1] > 4 else x,
    "even": lambda x: x + 1 if x.shape[1] % 2 == 0 else x,
    "square": lambda x: x + 1 if x.shape[0] == x.shape[1] else x,
    "many": lambda x: x + 1 if x.numel() > 9 else x,
    "squeeze": lambda x: x.squeeze().softmax(0) * x.squeeze().ndim,
    "loop": lambda x: sum(x[:, i] * i for i in range(x.shape[1])),
    "crop": lambda x: x[:, :4] * x[:, :4].shape[1] + x[:, 2:].numel(),
}


@functools.cache
def branching(name, shape):
    module = torch.nn.Sequential(Net(lambda _, x: BRANCHES[name](x)))
    return module, translated(module, torch.ones(shape))


@pytest.mark.parametrize("example", [(1, 3), (2, 6)])
@pytest.mark.parametrize("name", BRANCHES)
@given(batch=st.integers(1, 3), length=st.integers(1, 6), is_inner=st.booleans())
def test_no_shape_runs_the_wrong_branch(name, example, batch, length, is_inner):
    module, model = branching(name, example)
    x = torch.arange(float(batch * length)).reshape(batch, length)
    try:
        check_call(model[0] if is_inner else model, module, x)
    except ValueError as error:
        assert (batch, length) != example
        assert "Translate the module again" in str(error) and str(length) in str(error)


@pytest.mark.parametrize("example", [(1, 3), (2, 6)])
@pytest.mark.parametrize("name", ["one row", "squeeze", "loop"])
def test_any_example_serves_one_row_and_many(name, example):
    module, model = branching(name, example)
    for batch in (1, 2, 5):
        check_call(model, module, torch.randn(batch, example[1]))


def test_an_example_of_one_entry_serves_every_size():
    module = Net(lambda _, x: x * (1 + (x.shape[0] == 1) + 2 * (x.shape[1] == 1)))
    model = translated(module, torch.ones(1, 1))
    for shape in (1, 1), (1, 4), (3, 1), (3, 4):
        check_call(model, module, torch.randn(shape))


def test_an_error_names_the_assumption_and_its_line():
    text = r"input.shape\[1\] > 4 \(from test_calls.py, line \d+\).*shape \(2, 3\)"
    with pytest.raises(ValueError, match=text):
        pj.Jitted(branching("long", (2, 6))[1])(jnp.ones((2, 3)))


class Options(torch.nn.Module):
    def forward(self, x, y=None, scale=2, *, flip=False, parts=()):
        total = x * scale + y + sum(parts)
        return total.flip(0) if flip else total


@pytest.fixture(scope="module")
def options():
    x = rows()
    return translated(Options(), x, x, flip=True, parts=[x])


def test_arguments_are_bound_as_the_module_binds_them(options):
    x, y, z = rows(2), rows(2), rows(2)
    check_call(options, Options(), x, y=y, scale=2, parts=(z,), flip=True)
    x = np.ones((1, 4), np.float32)
    assert options(x, x, parts=[x], flip=True, token_positions=0).sum() == 16


X = jnp.ones((2, 4))


@pytest.mark.parametrize(
    "change, text",
    [
        ({"flip": False}, "flip=True, which this call lacks"),
        ({"flip": 1}, "flip=True, but got 1"),
        ({"scale": 3}, "'scale', which it was translated without"),
        ({"scael": 2}, "'scael'"),
        ({"y": None}, "'y', which this call lacks"),
        ({"y": 2.0}, "an array as y"),
        ({"y": X[0]}, "y to be float32 with 2 axes"),
        ({"y": X.astype(int)}, "it is int32"),
        ({"y": jnp.ones((3, 4))}, r"y to have the size x.shape\[0\], which is 2"),
        ({"y": pz.nx.wrap(X, "a", "b")}, "named axes"),
        ({"y": torch.ones(2, 4)}, "pj.convert"),
        ({"parts": [X, X]}, r"entries \[0\] in parts"),
    ],
)
def test_another_call_is_an_error(options, change, text):
    with pytest.raises(ValueError, match=text):
        options(X, **{"y": X, "flip": True, "parts": [X]} | change)


def test_arguments_that_were_one_tensor_must_stay_one():
    inner = Net(lambda _, a, b: a * 2 if a is b else a + b.sin())
    module = Net(lambda m, x: m.inner(x, x), inner=inner)
    model = translated(module, rows())
    check_call(pj.Jitted(model, regions=pj.TorchLayer), module, rows())
    with pytest.raises(ValueError, match="one tensor as both"):
        model.inner(X, X + 1)

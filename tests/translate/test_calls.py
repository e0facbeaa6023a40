"""A call gives torch's answer, or an error that names what the export assumed."""

import functools
import logging

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz

import penzai_jit as pj

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from penzai_jit._translate.export.modules import Example  # noqa: E402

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
    x = rows(2)
    y = rows(2)
    z = rows(2)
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


SLICES = [
    slice(-3, None),
    slice(2, None),
    slice(None, -2),
    slice(1, -1),
    slice(-4, 3, 2),
]


def test_a_slice_has_torchs_length_at_every_size():
    def parts(_, x):
        ends = [*SLICES, slice(x.shape[1] // 2, 4)]
        return [(x[:, s] + 1, x * x[:, s].shape[1]) for s in ends]

    module = Net(parts)
    model = pj.Jitted(translated(module, torch.ones(1, 7)))
    for length in (1, 2, 3, 5, 10):
        check_call(model, module, torch.randn(1, length))


class InChunks(torch.nn.Module):
    def forward(self, input_ids):
        padded = torch.nn.functional.pad(input_ids, (0, -input_ids.shape[1] % 8))
        return sum(padded[:, i * 8] for i in range(padded.shape[1] // 8))


@pytest.mark.parametrize(
    "example, length, text",
    [(5, 11, "at most 8 tokens"), (11, 5, "from 9 to 16 tokens")],
)
def test_whole_chunks_are_worded_as_a_range(example, length, text):
    module = InChunks()
    model = translated(module, torch.ones(2, example, dtype=int))
    for batch in (1, 3):
        with pytest.raises(ValueError, match=f"{text} along axis 1 of input_ids"):
            model(jnp.ones((batch, length), int))
    check_call(model, module, torch.arange(2 * example + 2).reshape(2, -1))


def test_an_export_that_is_discarded_prints_nothing(caplog, monkeypatch):
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    for function, x in (lambda m, x: m.w @ x, rows(4)), (lambda m, x: x + m.w, rows(1)):
        translated(Net(function, w=torch.ones(4, 4)), x)
    assert not [x for x in caplog.records if x.levelno >= logging.WARNING]
    logger.error("It is heard again.")
    assert "heard again" in caplog.text


@pytest.mark.slow
def test_a_transformer_takes_any_mask_without_a_hint(monkeypatch):
    monkeypatch.setattr(Example, "neighbours", lambda _: [])  # They only take time.
    torch.manual_seed(0)
    module = torch.nn.Transformer(4, 2, 1, 1, 4, batch_first=True).eval()

    def inputs(mask):
        x = torch.randn(1, len(mask), 4)
        return {"src": x, "tgt": x.cos(), "src_mask": mask, "tgt_mask": mask}

    causal = module.generate_square_subsequent_mask
    model = pj.Jitted(translated(module, **inputs(causal(3))))
    for mask in causal(5), causal(5).T:
        check_call(model, module, **inputs(mask))


def test_a_stack_of_the_users_layers_needs_the_hint():
    layer = Net(lambda _, x, is_causal, **masks: x + is_causal)
    layer.self_attn = torch.nn.MultiheadAttention(4, 1)
    module = torch.nn.TransformerEncoder(layer, 1, enable_nested_tensor=False)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(3)
    with pytest.raises(NotImplementedError, match="`is_causal=True`"):
        translated(module, rows(), mask=mask)
    model = translated(module, rows(), mask=mask, is_causal=True)
    check_call(model, module, rows(), mask=mask, is_causal=True)

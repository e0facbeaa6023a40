"""Each rule of the table gives torch's results and gradients."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj
from penzai_jit._translate import ops

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from .samples import EXACT, SAMPLES, TOO_WIDE  # noqa: E402


def operation_named(name):
    library, _, name = name.rpartition("::")
    if library == "transformers":
        importlib.import_module("transformers.integrations.moe")
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops, library or "aten"), packet)
    return getattr(found, overload or "default")


def arguments_in(case):
    return (case[:-1], case[-1]) if type(case[-1]) is dict else (case, {})


def weights_like(y):
    return np.cos(np.arange(y.size)).reshape(y.shape).astype(np.float32)


def in_torch(name, args, kwargs):
    """The results, and for some tensors the gradient of a weighted sum of the first."""
    args = jax.tree.map(lambda x: x.clone() if torch.is_tensor(x) else x, args)
    leaves = jax.tree.leaves(args)
    real = [i for i, x in enumerate(leaves) if getattr(x, "dtype", 0) == torch.float32]
    real = real[:-2] if "batch_norm" in name and "no_stats" not in name else real
    real = real[:2] if name == "binary_cross_entropy" else real
    for i in real:
        leaves[i].requires_grad_()
    found = operation_named(name)(*args, **kwargs)
    results = list(found) if isinstance(found, (tuple, list)) else [found]
    y = results[0]
    if not (y.requires_grad and y.dtype == torch.float32):
        return results, {}
    weights = torch.tensor(weights_like(y.detach().numpy()))
    try:
        slopes = torch.autograd.grad(
            y, [leaves[i] for i in real], weights, allow_unused=True
        )
    except RuntimeError as error:
        assert "not implemented" in str(error)
        return results, {}
    return results, {i: x for i, x in zip(real, slopes, strict=True) if x is not None}


def in_jax(name, args, kwargs, results, wanted):
    leaves, tree = jax.tree.flatten(pj.convert(args, "jax"))
    kwargs = pj.convert({k: x for k, x in kwargs.items() if k != "dtype"}, "jax")
    dtypes = [str(x.dtype).removeprefix("torch.") for x in results]
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}

    def run(varied, arrays):
        given = [(arrays | varied).get(i, x) for i, x in enumerate(leaves)]
        found = ops.apply(name, tree.unflatten(given), kwargs, dtypes)
        return (found[0] * weights_like(found[0])).sum() if varied else 0.0, found

    def both(arrays):
        return jax.grad(run, has_aux=True)({i: arrays[i] for i in wanted}, arrays)

    return both, arrays


def assert_close(ours, theirs, case):
    theirs = pj.convert(theirs, "jax")
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), case
    tolerance = 1e-2 if ours.dtype in (jnp.bfloat16, jnp.float16) else 2e-5
    ours, theirs = (np.asarray(x).astype(complex) for x in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=case)


def test_every_operation_has_samples():
    """Our own operations are tested through the modules that need them."""
    assert {x for x in ops.OPERATIONS if not x.startswith("penzai_jit::")} == {*SAMPLES}


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_an_operation_is_torchs(name):
    expected = []
    functions = []
    inputs = []
    for case in SAMPLES[name]:
        args, kwargs = arguments_in(case)
        results, slopes = in_torch(name, args, kwargs)
        expected.append((results, slopes))
        function, arrays = in_jax(name, args, kwargs, results, wanted=slopes)
        functions.append(function)
        inputs.append(arrays)
    # One program for all the cases, which is several times quicker to compile.
    run = jax.jit(lambda xs: [f(x) for f, x in zip(functions, xs, strict=True)])
    for i, (slopes, results) in enumerate(run(inputs)):
        pairs = list(zip(results, expected[i][0], strict=True))
        # The other results of `embedding_bag` differ between torch's own devices.
        for ours, theirs in pairs[:1] if "embedding_bag" in name else pairs:
            assert_close(ours, theirs, f"case {i}")
        for position, theirs in expected[i][1].items():
            is_defined = np.isfinite(theirs.numpy())
            ours = np.where(is_defined, slopes[position], 0)
            assert_close(
                ours, theirs.nan_to_num(0, 0, 0), f"case {i}, slope {position}"
            )


def prepared(name, case):
    """torch's first result, and a function that computes ours in one program."""
    args, kwargs = arguments_in(case)
    results, _ = in_torch(name, args, kwargs)
    function, arrays = in_jax(name, args, kwargs, results, wanted=())

    def ours():
        _, (first, *_) = jax.jit(function)(arrays)
        return np.asarray(first)

    return results[0].detach().numpy(), ours


@pytest.mark.parametrize("name", sorted(EXACT))
def test_what_torch_gets_exactly_is_exact(name):
    for case in EXACT[name]:
        expected, ours = prepared(name, case)
        np.testing.assert_array_equal(ours(), expected)


@pytest.mark.parametrize("name", sorted(TOO_WIDE))
def test_an_integer_that_needs_64_bits_is_an_error(name):
    for case in TOO_WIDE[name]:
        _, ours = prepared(name, case)
        with pytest.raises(Exception, match=r"32 bits|out of bounds for int32"):
            ours()


@pytest.mark.parametrize(
    "name, args",
    [
        ("embedding", lambda x, i: (x, i)),
        ("index_select", lambda x, i: (x, 0, i)),
        ("index.Tensor", lambda x, i: (x, [i])),
        ("gather", lambda x, i: (x, 0, i[None])),
        ("index_put", lambda x, i: (x, [i], x[0])),
        ("scatter.value", lambda x, i: (x, 0, i[None], 1.0)),
    ],
)
@pytest.mark.parametrize("index", [3, -4])
def test_an_index_out_of_range_is_an_error_or_nan(name, args, index):
    def run(index):
        return ops.apply(name, args(jnp.ones((3, 2)), index), {}, ["float32"])[0]

    with pytest.raises(IndexError, match=f"index {index} is out of range"):
        run(jnp.array([index]))
    assert np.isnan(jax.jit(run)(jnp.array([index]))).all()

"""Through a whole translation, exact results and gradients at edges are torch's."""

import math

import jax
import numpy as np
import pytest

import penzai_jit as pj
from penzai_jit._translate.ops import exact

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from torch.nn import functional  # noqa: E402

from .oracle import assert_agree, check_call, translated  # noqa: E402
from .test_modules import Net  # noqa: E402


def exact_results(_, x):
    """XLA would rewrite each of these in another way."""
    return {
        "by a constant": (x * 41 / 41).long(),
        "by a size": x * len(x) / len(x),
        "by a broadcast": x[:, None] * x / x,
        "of a broadcast": (x * 41).expand(3, -1) / 41,
        "of a constant": torch.full_like(x, 41) / 41,
        "of a quotient": x / 3 / 7,
        "by a root": 7 * x / (x * x).sqrt(),
        "mean": x[:, None].expand(3, -1, 41).mean(-1),
        "rounded by a sum": (x / 7 + 2**23) - 2**23,
        "log2": torch.log2(2**x).floor(),
    }


def test_an_accelerators_quotients_are_corrected():
    rng = np.random.default_rng(0)
    a, b = np.float32(rng.lognormal(sigma=10, size=(2, 1000)))
    a[:4] = [-0.0, np.inf, np.nan, 1]
    b[:4] = [3, 3, 3, 0]
    with np.errstate(divide="ignore"):
        expected = a / b
    estimate = expected * np.float32(rng.choice([1 - 2**-23, 1, 1 + 2**-23], 1000))
    corrected = jax.jit(exact._corrected)(estimate, a, b)
    np.testing.assert_array_equal(corrected, expected)
    assert np.signbit(corrected[0])


@pytest.mark.any_device
def test_exact_results_are_exact():
    x = torch.arange(1.0, 42)
    model = translated(Net(exact_results), x)
    array = pj.convert(x, "jax")
    optimised = jax.jit(
        model.__call__, compiler_options={"xla_backend_optimization_level": 3}
    )
    for run in (model, pj.Jitted(model), optimised, pj.OnNumpy(model)):
        results = run(array)
        for name, expected in exact_results(None, x).items():
            np.testing.assert_array_equal(results[name], expected, err_msg=name)


@pytest.mark.any_device
def test_a_quotient_stays_exact_where_only_the_dividend_is_mapped():
    x = torch.arange(1.0, 42)
    model = translated(Net(lambda _, a, b: a / b), x.clone(), x)
    counts = x.numpy()
    mapped = jax.vmap(pj.Jitted(model), (0, None))
    quotients = mapped(counts[:, None] * counts, counts)
    np.testing.assert_array_equal(quotients, counts[:, None].repeat(41, 1))


def at_edges(_, x):
    is_hidden = torch.arange(len(x))[:, None] == 1
    scores = x + torch.zeros_like(x).masked_fill(is_hidden, -math.inf)
    index = torch.tensor([0, 0, 1, 1]).expand(len(x), -1)
    return torch.stack(
        [
            (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 0.01),
            torch.ops.aten._safe_softmax(scores, -1),
            (x - 2.3).digamma(),
            x.scatter_reduce(1, index, x.flip(1), "prod"),
            torch.xlogy(x, x.abs() + 2),
            functional.celu(x * 50),
        ]
    )


def test_gradients_at_zero_and_on_masked_rows():
    x = torch.tensor([[0.0, 0, 0, 0], [1, 1, -2, 0.5], [2, 3, 0, -1]])
    model = pj.Jitted(translated(Net(at_edges), x))
    y, pullback = jax.vjp(model, pj.convert(x, "jax"))
    weights = np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape)
    expected = torch.autograd.functional.vjp(Net(at_edges), x, torch.tensor(weights))
    assert_agree((y, *pullback(weights)), expected, tolerance=2e-5)


def less_common(module, image, ids):
    matrix = image[:, 0, :3, :3] + 4 * torch.eye(3)
    rows = image[:, 0, 0]
    return (
        functional.grid_sample(image, image[..., :2], align_corners=False),
        functional.interpolate(image, (2, 3), mode="bicubic", antialias=True),
        functional.adaptive_max_pool2d(image, 3),
        module.bag(ids),
        module.bilinear(rows, rows),
        rows.median(),
        *rows.median(1),
        *rows.kthvalue(2),
        *rows.cummax(1),
        rows.logcumsumexp(1),
        torch.fmax(rows, -rows),
        torch.linalg.inv(matrix),
        torch.linalg.solve(matrix, matrix.mT),
        torch.linalg.solve_triangular(matrix, matrix.mT, upper=True),
    )


def test_less_common_operations_translate():
    torch.manual_seed(0)
    module = Net(
        less_common,
        bag=torch.nn.EmbeddingBag(6, 4),
        bilinear=torch.nn.Bilinear(5, 5, 2),
    )
    model = translated(module, torch.randn(2, 2, 4, 5), torch.randint(6, (2, 3)))
    images = torch.randn(4, 2, 4, 5)
    ids = torch.randint(6, (4, 5))
    for wrapper in (pj.Jitted, pj.OnNumpy, pj.OnTorch):
        check_call(wrapper(model), module, images, ids)

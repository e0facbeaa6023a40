"""A module runs once for each call, and its gradient is that run's."""

import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj

from ..helpers import assert_same, ones
from .torch_helpers import close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
nn = torch.nn

from .stateful_modules import Checkpointed, Coin, Counter, Recurrent  # noqa: E402

GRADIENTS = {
    "eager": jax.value_and_grad,
    "of Jitted": lambda f: jax.value_and_grad(pj.Jitted(f)),
    "in Jitted": lambda f: pj.Jitted(jax.value_and_grad(f)),
    "of jit": lambda f: jax.value_and_grad(jax.jit(f)),
    "in jit": lambda f: jax.jit(jax.value_and_grad(f)),
    "of OnTorch": lambda f: jax.value_and_grad(pj.OnTorch(f)),
    "in OnTorch": lambda f: pj.OnTorch(jax.value_and_grad(f)),
    "of OnNumpy in jit": lambda f: jax.jit(jax.value_and_grad(pj.OnNumpy(f))),
}
USES = {
    "once": (lambda f, x: f(x), lambda f, x: f(x)),
    "vmap": (
        lambda f, x: jax.vmap(f)(jnp.stack([x, 2 * x, -x])),
        lambda f, x: torch.stack([f(x), f(2 * x), f(-x)]),
    ),
    "scan": (
        lambda f, x: jax.lax.scan(lambda c, _: (f(c), None), x, length=3)[0],
        lambda f, x: f(f(f(x))),
    ),
}


def seed():
    random.seed(1)
    np.random.seed(1)


def hooked(module):
    seen = []
    module.register_forward_hook(lambda *args: seen.append(weakref.ref(args[-1])))
    return pj.FromTorch.from_module(module, "m"), seen


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("how", GRADIENTS)
def test_the_gradient_is_that_of_the_run(how, use):
    module = nn.Sequential(*map(Coin, ["python", "numpy", "own"]), Counter())
    reference, (ours, theirs) = copy.deepcopy(module), USES[use]
    layer, seen = hooked(module)
    seed()
    gradient = GRADIENTS[how](lambda x: ours(lambda x: layer(x), x).sum())
    found = [jax.block_until_ready(gradient(ones())) for _ in range(3)]
    assert len(seen) == (3 if use == "once" else 9)
    seed()
    for value, slope in found:
        x = torch.ones(4, requires_grad=True)
        expected = theirs(reference, x).sum()
        close(value, expected), close(slope, torch.autograd.grad(expected, x)[0])
    gc.collect()
    assert sum(ref() is not None for ref in seen) <= len(seen) // 3


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [lambda f: f, pj.Jitted, jax.jit, pj.OnTorch])
def test_pullbacks_that_are_called_twice_or_never(wrap):
    module = Counter()
    layer, seen = hooked(module)
    function = wrap(lambda x: layer(x))
    pullbacks = [jax.vjp(function, ones())[1] for _ in range(20)]
    for _ in range(2):
        for calls, pullback in enumerate(pullbacks, 1):
            close(pullback(ones())[0], module.weight.sum(0) * calls)
    del pullbacks, pullback
    for _ in range(60):
        jax.block_until_ready(jax.vjp(function, ones())[0])
    gc.collect()
    assert len(seen) == 80
    assert sum(ref() is not None for ref in seen) <= (10 if wrap is jax.jit else 0)


def test_pullbacks_inside_one_program():
    module = Counter()
    layer, seen = hooked(module)

    @jax.jit
    def function(x):
        _, pullback = jax.vjp(lambda x: layer(x), x)
        unused = jax.vjp(lambda x: layer(x), x)[0]
        return jax.lax.map(pullback, jnp.eye(4))[0] + pullback(x * 0)[0], unused

    for calls in 1, 3, 5:
        close(function(ones())[0], module.weight * calls)
    gc.collect()
    assert [ref() is not None for ref in seen] == [False] * 4 + [True, False]


def test_a_long_scan_and_jacobians():
    module = nn.Linear(4, 4)
    layer, seen = hooked(module)

    def total(x):
        return jax.lax.map(lambda s: layer(s * x), jnp.ones(100)).sum()

    for _ in range(2):
        close(jax.grad(total)(ones()), 100 * module.weight.sum(0))
    close(jax.jacrev(lambda x: layer(x))(ones()), module.weight)
    each = jax.vmap(jax.grad(lambda x: layer(x)[0]))(jnp.ones((2, 4)))
    close(each, module.weight[[0, 0]])
    assert len(seen) == 203


@pytest.mark.costly
@pytest.mark.parametrize("how", ["eager", "of Jitted", "of jit", "in jit"])
def test_several_threads(how):
    module = Counter()
    module.weight.data, module.bias.data = torch.eye(4), torch.zeros(4)
    layer = pj.FromTorch.from_module(module, "m")
    gradient = GRADIENTS[how](lambda x: layer(x) @ jnp.array([1.0, -1, 0, 0]))

    def work(scale):
        value, slope = gradient(jnp.array([1.0, 0, 0, 0]) * scale)
        assert value == slope[0] * scale
        return int(slope[0])

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(work, range(1, 61))) == list(range(1, 61))


@pytest.mark.parametrize("how", ["eager", "in Jitted", "in jit"])
def test_checkpoint(how):
    def gradient(module, **options):
        layer, seen = hooked(module)
        twice = jax.checkpoint(lambda x: layer(jnp.sin(layer(x, **options)), **options))
        return jax.block_until_ready(
            GRADIENTS[how](lambda x: twice(x).sum())(ones())
        ), seen

    module, key = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), jax.random.key(0)
    layer = pj.FromTorch.from_module(module, "m")
    found, seen = gradient(module, key=key)
    plain = jax.value_and_grad(
        lambda x: layer(jnp.sin(layer(x, key=key)), key=key).sum()
    )
    assert_same(found, plain(ones()))
    assert len(seen) == 4
    gc.collect()
    assert sum(ref() is not None for ref in seen) <= 2  # Only the second runs' graphs.
    for module in Counter(), Coin("python"):
        with pytest.raises(
            RuntimeError, match=r"another result when `jax\.checkpoint`"
        ):
            gradient(module)


def test_a_hook_that_removes_itself_is_in_the_gradient(way):
    module = nn.Linear(4, 4)
    handle = module.register_forward_hook(
        lambda *args: (handle.remove(), args[-1] * 3)[1]
    )
    layer = way(pj.FromTorch.from_module(module, "m"))
    for scale in 3, 1:
        close(jax.grad(lambda x: layer(x).sum())(ones()), scale * module.weight.sum(0))


def test_torchs_own_checkpoint(way):
    module, x = Checkpointed(4, 4), torch.ones(4, requires_grad=True)
    layer = way(pj.FromTorch.from_module(module, "m"))
    module(x).sum().backward()
    close(jax.grad(lambda x: layer(x).sum())(ones()), x.grad)


def test_a_gradient_through_an_attribute_is_refused():
    layer = pj.FromTorch.from_module(Recurrent(), "m")
    with pytest.raises(NotImplementedError, match="attribute 'hidden'"):
        jax.grad(lambda x: layer(layer(x)).sum())(ones())


def test_through_a_torch_module_twice():
    module = Counter()
    layer, seen = hooked(module)
    outer = pj.as_torch_module(
        lambda x, layer=layer: jax.lax.map(lambda x: layer(x), x)
    )
    x = torch.ones(2, 4, requires_grad=True)
    y = outer(x).sum()
    gc.collect()
    for _ in range(2):
        (slope,) = torch.autograd.grad(y, x, retain_graph=True)
        torch.testing.assert_close(
            slope, torch.tensor([[1], [2]]) * module.weight.sum(0)
        )
    del y
    gc.collect()
    assert [ref() for ref in seen] == [None] * 2

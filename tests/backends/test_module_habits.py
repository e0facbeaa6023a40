"""The result of `as_torch_module` does what torch's users expect of a module."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Apply, import_nnx

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

KEY = jax.random.key(0)
SCALE = 1.0


def compiled(module, **options):
    torch.compiler.reset()
    return torch.compile(module, backend="aot_eager", **options)


def dropout_of(library):
    """A module, and the keywords that it needs in training."""
    if library == "penzai":
        module = pj.as_torch_module(pz.nn.StochasticDropout(0.5), in_axes=["x"])
        return module, {"random_stream": pz.RandomStream.from_base_key(KEY)}
    if library == "nnx":
        nnx = import_nnx()
        return pj.as_torch_module(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), {}
    layer = pj.FromTorch.from_module(torch.nn.Dropout(), "m")
    return pj.as_torch_module(eqx.nn.Dropout() if library == "equinox" else layer), {
        "key": KEY
    }


@pytest.mark.costly
@pytest.mark.parametrize("library", ["penzai", "equinox", "nnx", "torch"])
def test_modes(library):
    (module, options), x = dropout_of(library), torch.ones(64)
    parent = torch.nn.ModuleList([module])
    for run in module, compiled(module):
        assert set(run(x, **options).tolist()) == {0, 2}
        parent.eval()
        assert torch.equal(run(x), x)
        parent.train()
    again = pj.as_torch_module(
        module.eval().to_layer(), in_axes=module._axes["in_axes"]
    )
    assert not again.training
    assert torch.equal(again(x), x)
    assert not torch.equal(again.train()(x, **options), x)


def test_a_random_stream_moves_on():
    layer, x = pz.nn.StochasticDropout(0.5), torch.ones(64, requires_grad=True)
    module = pj.as_torch_module(layer, in_axes=["x"])
    ours, theirs = (pz.RandomStream.from_base_key(KEY) for _ in range(2))
    for run in module, module, *[compiled(module)] * 2:
        expected = (
            layer(pz.nx.ones({"x": 64}), random_stream=theirs).unwrap("x").tolist()
        )
        y = run(x, random_stream=ours)
        assert y.tolist() == torch.autograd.grad(y.sum(), x)[0].tolist() == expected
    assert ours.offset.value == 4


class Normed(eqx.Module):
    linear: eqx.nn.Linear
    norm: eqx.nn.BatchNorm

    def __init__(self):
        self.linear = eqx.nn.Linear(4, 4, key=KEY)
        self.norm = eqx.nn.BatchNorm(4, "batch", mode="ema")

    def __call__(self, xs, state):
        def one(x):
            return self.norm(self.linear(x), state)

        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(xs)


def test_equinox_state_over_several_backward_passes():
    model, state = eqx.nn.make_with_state(Normed)()
    module, theirs = (
        pj.as_torch_module(model),
        eqx.nn.State.tree_unflatten(*state.tree_flatten()[::-1]),
    )
    for _ in range(3):
        x = torch.randn(5, 4)
        y, state = module(x, state)
        module.zero_grad()
        y.sin().sum().backward()

        def loss(model, x=x, old=theirs):
            y, new = model(jnp.asarray(x), old)
            return jnp.sin(y).sum(), new

        grads, theirs = eqx.filter_grad(loss, has_aux=True)(model)
        ours = module.get_parameter("linear.weight").grad
        np.testing.assert_allclose(ours, grads.linear.weight, atol=1e-4)


def test_a_hook_on_a_submodule_is_refused():
    module, seen = pj.as_torch_module(eqx.nn.MLP(4, 2, 3, 1, key=KEY)), []
    with pytest.raises(NotImplementedError, match=r"`pj\.FromNumpy`"):
        module.get_submodule("layers.0").register_forward_hook(print)
    module.register_forward_hook(lambda *args: seen.append(args[-1]))
    assert seen == [] and module(torch.ones(4)) is seen[0]


def test_a_compiled_module_follows_a_global(monkeypatch):
    module = pj.as_torch_module(
        Apply(lambda x, weight, _: x * weight * SCALE, jnp.ones(2))
    )
    run = compiled(torch.nn.Sequential(module), fullgraph=True)
    for scale in 1.0, 1.0, 3.0, 1.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert run(torch.ones(2)).tolist() == [scale] * 2


@pytest.mark.filterwarnings("ignore:.*every call is traced again")
def test_a_compiled_module_draws_anew():
    run = compiled(pj.as_torch_module(lambda x: x + np.random.normal()))
    assert len({run(torch.zeros(())).item() for _ in range(3)}) == 3


def test_a_compiled_module_refuses_a_large_integer():
    run = compiled(pj.as_torch_module(lambda x: x + 1), fullgraph=True)
    assert run(torch.tensor([5])).tolist() == [6]
    with pytest.raises(RuntimeError, match="does not fit in 32 bits"):
        run(torch.tensor([2**32 + 5]))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
def test_the_remainder_of_a_huge_quotient(dtype):
    with jax.enable_x64(dtype == "float64"):
        info = jnp.finfo(dtype)
        values = np.array(
            [info.max, 3e38, -7.25, 0.5, 0.3, info.tiny * 3, 0, np.inf], dtype
        )
        x, y = np.meshgrid(values, values)
        with np.errstate(all="ignore"):
            expected = np.fmod(np.float64(x), np.float64(y))
        np.testing.assert_array_equal(np.float64(pj.OnTorch(jnp.fmod)(x, y)), expected)

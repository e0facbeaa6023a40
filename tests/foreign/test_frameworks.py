"""A torch module trains, saves and switches mode with an Equinox or NNX model."""

import io
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import penzai_jit as pj

from ..helpers import assert_same, import_nnx
from .torch_helpers import close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
nn = torch.nn

KEY = jax.random.key(0)
X = jnp.sin(jnp.arange(24.0)).reshape(6, 4)


def sine(x):
    return jnp.sin(x)


def network():
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2))
    module[2].bias.requires_grad_(False)
    return module


def trained_in_torch(module):
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        module(pj.convert(X, "torch")).sin().mean().backward()
        optimiser.step()
    return module


def assert_modules(ours, theirs):
    torch.testing.assert_close(
        ours.state_dict(), theirs.state_dict(), atol=1e-5, rtol=1e-4
    )


@pytest.mark.parametrize("wrap", [lambda f: f, eqx.filter_jit, pj.Jitted])
def test_equinox(wrap):
    module = network()

    def make(module):
        layer = pj.FromTorch.from_module(module, "m", batched=True, framework="equinox")
        return eqx.nn.Sequential([layer, eqx.nn.Lambda(sine)])

    def loss(model, state):
        y, state = jax.vmap(model, (0, None), (0, None))(X, state)
        return y.mean(), state

    @wrap
    def step(model, state):
        grads, state = eqx.filter_grad(loss, has_aux=True)(model, state)
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, grads)), state

    model, state = eqx.nn.make_with_state(make)(module)
    for _ in range(3):
        model, state = step(model, state)
    assert_modules(model[0].to_module(state), trained_in_torch(module))

    eqx.tree_serialise_leaves(
        file := io.BytesIO(), (eqx.nn.inference_mode(model), state)
    )
    file.seek(0)
    loaded = eqx.tree_deserialise_leaves(file, eqx.nn.make_with_state(make)(network()))
    expected = module.eval()(pj.convert(X, "torch"))[0].sin()
    for model, state in loaded, pickle.loads(pickle.dumps(loaded)):
        close(wrap(model)(X[0], state)[0], expected)
    with pytest.raises(TypeError, match="Pass that state"):
        model(X[0])


def test_equinox_without_a_state():
    layer = pj.FromTorch.from_module(network(), "m", framework="equinox")
    with pytest.raises(TypeError, match="pass the state"):
        layer(X)
    assert eqx.nn.Sequential([eqx.nn.inference_mode(layer)])(X).shape == (6, 2)
    dropout = pj.FromTorch.from_module(nn.Dropout(), "m", framework="equinox")
    model = eqx.nn.Sequential([dropout])
    assert (model(X, key=KEY) != X).any()
    assert_same(eqx.nn.inference_mode(model)(X), X)
    assert_same(dropout(X, inference=True), X)


@pytest.mark.parametrize("how", ["eager", "nnx.jit", "Jitted"])
def test_nnx(how):
    nnx, module = import_nnx(), network()

    def make(module):
        return nnx.Sequential(
            pj.FromTorch.from_module(module, "m", framework="nnx"), sine
        )

    def step(model, optimiser):
        optimiser.update(model, nnx.grad(lambda model: model(X).mean())(model))

    model = make(module)
    optimiser = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    step = {"eager": step, "nnx.jit": nnx.jit(step), "Jitted": pj.Jitted(step)}[how]
    for _ in range(3):
        step(model, optimiser)
    assert_modules(model.layers[0].to_module(), trained_in_torch(module))

    fresh = make(network())
    nnx.update(fresh, nnx.to_pure_dict(nnx.state(model)))
    fresh.eval()
    expected = module.eval()(pj.convert(X, "torch")).sin()
    for other in (
        fresh,
        pickle.loads(pickle.dumps(fresh)),
        nnx.view(model, deterministic=True),
    ):
        close(other(X), expected)


def test_nnx_dropout():
    nnx = import_nnx()
    layer = pj.FromTorch.from_module(nn.Dropout(), "m", framework="nnx")
    model, rngs = nnx.Sequential(layer), nnx.Rngs(0)
    assert (model(X, rngs=rngs) != model(X, rngs=rngs)).any()
    model.eval()
    assert_same(model(X), X)


class Mixed(eqx.Module):
    own: object
    foreign: object

    def __call__(self, x):
        return self.foreign(x if self.own is None else self.own(x)).sum()


@pytest.mark.parametrize("wrap", [lambda m: m, pj.Jitted])
def test_penzais_parameters_are_not_left_out_in_silence(wrap):
    module = nn.Linear(4, 2)
    layer = pj.FromTorch.from_module(module, "m")
    model = Mixed(eqx.nn.Linear(4, 4, key=KEY), layer)
    slope = jax.grad(lambda x: wrap(model)(x))(X[0])
    close(slope, module.weight.sum(0) @ pj.convert(model.own.weight, "torch"))
    arrays, rest = eqx.partition(model, eqx.is_array)
    for attempt in (
        lambda: eqx.filter_grad(lambda m: wrap(m)(X[0]))(model),
        lambda: eqx.filter_jit(eqx.filter_grad(lambda m: wrap(m)(X[0])))(model),
        lambda: jax.grad(lambda x: wrap(eqx.combine(x, rest))(X[0]))(arrays),
        lambda: eqx.filter_grad(lambda m: m(X[0]))(Mixed(None, layer)),
    ):
        with pytest.raises(TypeError, match="framework='equinox'"):
            attempt()
    fixed = pj.FromTorch.from_module(module.requires_grad_(False), "m")
    grads = eqx.filter_grad(lambda m: wrap(m)(X[0]))(Mixed(model.own, fixed))
    close(grads.own.bias, module.weight.sum(0))


def test_nor_are_they_in_nnx():
    nnx = import_nnx()
    layer = pj.FromTorch.from_module(nn.Linear(4, 2), "m")

    class Model(nnx.Module):
        def __init__(self):
            self.own = nnx.Linear(4, 4, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return layer(self.own(x)).sum()

    with pytest.raises(TypeError, match="framework='nnx'"):
        nnx.grad(lambda model: model(X))(Model())


def test_an_unknown_framework():
    with pytest.raises(ValueError, match="framework must be"):
        pj.FromTorch.from_module(nn.Tanh(), "m", framework="haiku")

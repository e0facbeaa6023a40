"""Flax NNX variables are written back as Penzai's are."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import penzai_jit as pj

from ..helpers import assert_same, import_nnx

nnx = import_nnx()
errors = pytest.importorskip("flax.errors")


class Count(nnx.Variable):
    pass


class Noisy(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(4, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.count = Count(jnp.array(0))

    def __call__(self, x):
        self.count[...] += 1
        return self.dropout(self.norm(self.linear(x))) + self.count[...]


class Block(eqx.Module):
    inner: Noisy

    def __call__(self, x):
        return self.inner(x)


class Stack(eqx.Module):
    layers: list

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def noisy():
    return Noisy(nnx.Rngs(0))


def stack():
    rngs = nnx.Rngs(0)
    return Stack([Block(Noisy(rngs)) for _ in range(3)])


def tied():
    return Stack([Block(noisy())] * 2)


X = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)


def run(make, wrap, call=lambda model, x: model(x)):
    model = make()
    wrapped = wrap(model)
    return [call(wrapped, jnp.asarray(X)) for _ in range(5)], jax.tree.leaves(model)


def compare(make, wrap=pj.Jitted, *call):
    assert_same(run(make, wrap, *call), run(make, lambda model: model, *call), 1e-4)


@pytest.mark.parametrize("make", [noisy, stack, tied])
@pytest.mark.parametrize(
    "wrap", [pj.Jitted, lambda model: pj.Jitted(model, donate_state=True), pj.OnNumpy]
)
def test_state_is_kept(make, wrap):
    compare(make, wrap)


def test_equal_blocks_share_one_trace_for_all_calls():
    with pj.watch() as log:
        run(stack, pj.Jitted)
    assert [event.kind for event in log.events] == ["trace", "trace", "compile"]


def test_modes_and_metadata_take_effect():
    def call(model, x):
        module = pj.unwrap(model)
        (module.eval if module.count[...] % 2 else module.train)()
        return model(x)

    compare(noisy, pj.Jitted, call)
    var = Count(jnp.ones(()), factor=2)
    jitted = pj.Jitted(jax.tree_util.Partial(lambda var: var[...] * var.factor, var))
    assert [jitted() for _ in range(4)] == [2] * 4
    var.set_metadata(factor=3)
    assert jitted() == 3


def state_after(model, x):
    return model(x), jax.tree.leaves(model)


def batched(model, x):
    models = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), model)
    return jax.vmap(state_after)(models, jnp.stack([x, -x]))


@pytest.mark.parametrize("make", [noisy, stack])
@pytest.mark.parametrize(
    "call", [batched, eqx.filter_jit(state_after), nnx.jit(lambda model, x: model(x))]
)
def test_under_transformations(make, call):
    compare(make, pj.Jitted, call)


def test_a_write_that_nnx_refuses_changes_nothing():
    model = stack()
    before = jax.tree.leaves(model)
    for layer in (model, pj.Jitted(model)):
        with pytest.raises(errors.TraceContextError):
            jax.vmap(lambda x, layer=layer: layer(x))(X[None])
    assert_same(jax.tree.leaves(model), before)


def test_an_optimizer_step():
    def step(model, optimizer, x):
        model.train()
        loss, grads = nnx.value_and_grad(lambda m: (m(x) ** 2).mean())(model)
        optimizer.update(model, grads)
        return loss

    def train(step):
        model = noisy()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        losses = [step(model, optimizer, X) for _ in range(4)]
        return losses, jax.tree.leaves((model, optimizer))

    with pj.watch() as log:
        assert_same(train(pj.Jitted(step)), train(step), 1e-4)
    assert log.traces == 1


def test_a_module_in_a_closure_is_a_constant():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    jitted = pj.Jitted(lambda x: model(x))
    for _ in range(3):
        assert_same(jitted(X), model(X))
        model.bias[...] += 1


def test_verify_compares_the_state_and_leaves_it():
    class Tells(nnx.Module):
        def __init__(self):
            self.count = Count(jnp.array(0))

        def __call__(self, x):
            self.count[...] += 1 + isinstance(x, jax.core.Tracer)
            return x

    model = stack()
    before = jax.tree.leaves(model)
    assert pj.verify(pj.Jitted(model), (X,)).ok
    assert_same(jax.tree.leaves(model), before)
    assert pj.verify(pj.Jitted(Tells()), (X,)).detail == "variable 'Count'"


def test_an_attribute_that_a_call_adds_gets_a_warning():
    class Keeps(nnx.Module):
        def __call__(self, x):
            self.seen = nnx.Intermediate(x)

    with pytest.warns(UserWarning, match=r"edits the Keeps at \.body"):
        pj.Jitted(Keeps())(X)


@pytest.mark.torch
def test_state_becomes_a_torch_modules_buffers():
    import torch

    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    module = pj.as_torch_module(model)
    module(torch.tensor(X)), model(X)
    assert sorted(dict(module.named_buffers())) == ["mean.value", "var.value"]
    assert_same(module.to_layer().mean[...], model.mean[...])

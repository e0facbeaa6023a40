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


@pytest.mark.costly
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


@pytest.mark.costly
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


class Changes(nnx.Module):
    def __init__(self, change):
        self.change = change
        self.inner = noisy()
        self.total = jnp.zeros(())
        self.items = nnx.List([Count(jnp.array(1)), Count(jnp.array(2))])

    def __call__(self, x):
        self.change(self, x)
        return self.inner(x) + self.total


def swap(self, x):
    self.items[0], self.items[1] = self.items[1], self.items[0]


CHANGES = {
    "sow": lambda self, x: self.sow(nnx.Intermediate, "aux", x.sum()),
    "variable": lambda self, x: setattr(self, "seen", nnx.Intermediate(x * 2)),
    "array": lambda self, x: setattr(self, "total", self.total + x.sum()),
    "static": lambda self, x: setattr(self, "size", len(x)),
    "eval": lambda self, x: self.eval(),
    "module": lambda self, x: setattr(self, "more", nnx.Linear(4, 4, rngs=nnx.Rngs(1))),
    "delete": lambda self, x: hasattr(self, "items") and delattr(self, "items"),
    "append": lambda self, x: self.items.append(Count(x[0])),
    "swap": swap,
    "metadata": lambda self, x: self.inner.count.set_metadata(tag="counted"),
    "pop": lambda self, x: self.items.pop(),
}


@pytest.mark.costly
@pytest.mark.filterwarnings("ignore:Using 'Module.sow:DeprecationWarning")
@pytest.mark.parametrize("is_argument", [False, True])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_a_module_reaches_the_caller(name, is_argument):
    def run(wrap):
        model = Changes(CHANGES[name])
        x = jnp.asarray(X)
        step = wrap(lambda model, x: model(x)) if is_argument else wrap(model)
        results = [step(*[model] * is_argument, x) for _ in range(2)]
        model.inner.count[...] += 1  # It can still be changed at this level.
        paths = jax.tree.leaves_with_path(model)
        modes = model.inner.dropout.deterministic, getattr(model, "size", None)
        return results, list(map(list, paths)), modes, model.inner.count.get_metadata()

    assert_same(run(pj.Jitted), run(lambda f: f), 1e-4)


def test_a_cache_that_a_step_makes():
    def step(attention, x):
        attention.init_cache(x.shape)
        return attention(x[:, :1])

    def run(wrap):
        attention = nnx.MultiHeadAttention(2, 4, decode=True, rngs=nnx.Rngs(0))
        first = wrap(step)(attention, X[None])
        return first, wrap(attention)(X[None, 1:2]), attention.cache_index[...]

    assert_same(run(pj.Jitted), run(lambda f: f), 1e-4)


@pytest.mark.parametrize(
    "capture",
    [
        lambda wrap, model: nnx.capture(wrap(lambda m, x: m(x)), Count)(model, X),
        lambda wrap, model: nnx.capture(lambda m, x: m(x), Count)(wrap(model), X),
        lambda wrap, model: wrap(nnx.capture(lambda m, x: m(x), Count))(model, X),
    ],
)
def test_capture(capture):
    def run(wrap):
        model = Changes(lambda self, x: self.sow(Count, "aux", x.sum()))
        found = [capture(wrap, model) for _ in range(2)]
        return jax.tree.leaves(found), hasattr(model, "__captures__")

    eager = run(lambda f: f)
    assert_same(run(pj.Jitted), eager, 1e-4)
    assert len(eager[0]) == 4


class Sine(nnx.Module):
    """Not one of NNX's layers, whose `method_outputs` fail after a `tabulate`."""

    def __call__(self, x):
        return jnp.sin(x)


class Sowing(nnx.Module):
    def __init__(self):
        self.sine = Sine()

    def __call__(self, x):
        hidden = self.perturb("slope", self.encode(x))
        self.sow(nnx.Intermediate, "hidden", hidden)
        return hidden.sum()

    def encode(self, x):
        self.sow(nnx.Intermediate, "input", x)
        return self.sine(x)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda wrap, model: wrap(model),
        lambda wrap, model: wrap(wrap(model)),
        lambda wrap, model: wrap(model.encode),
    ],
)
@pytest.mark.parametrize("options", [{}, {"method_outputs": nnx.Intermediate}])
def test_capture_of_a_wrapper_gives_the_models_own_state(wrapped, options):
    def run(wrap):
        function = wrapped(wrap, Sowing())
        capture = nnx.capture(function, nnx.Intermediate, **options)
        return list(map(list, jax.tree.leaves_with_path([capture(X), capture(2 * X)])))

    eager = run(lambda f: f)
    assert_same(run(pj.Jitted), eager, 1e-4)
    assert len(eager) >= 4


def test_capture_of_a_wrapper_with_perturbations():
    def run(wrap):
        _, zeros = nnx.capture(wrap(Sowing()), nnx.Perturbation)(X)

        def loss(model, zeros):
            return nnx.capture(wrap(model), init=zeros)(X)

        return jax.tree.leaves(nnx.grad(loss, argnums=1)(Sowing(), zeros))

    assert_same(run(pj.Jitted), [jnp.ones(X.shape)])


def test_capture_of_a_forwarded_method_is_refused():
    model = Sowing()
    with pytest.raises(TypeError, match=r"capture nothing.\n.*Jitted\(model.encode\)"):
        nnx.capture(pj.Jitted(model).encode, nnx.Intermediate)
    assert "input" in nnx.capture(pj.Jitted(model.encode), nnx.Intermediate)(X)[1]


@pytest.mark.torch
def test_state_becomes_a_torch_modules_buffers():
    import torch

    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0))
    module = pj.as_torch_module(model)
    module(torch.tensor(X)), model(X)
    assert sorted(dict(module.named_buffers())) == ["mean.value", "var.value"]
    assert_same(module.to_layer().mean[...], model.mean[...])

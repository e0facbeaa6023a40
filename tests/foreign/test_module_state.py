"""All that a module writes is kept, and nothing else of the user's is touched."""

import copy
import dataclasses
import pickle
import random

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, ones
from .torch_helpers import close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
nn = torch.nn

from .stateful_modules import (  # noqa: E402
    ActNorm,
    Coin,
    Counter,
    Late,
    Quantiser,
    wav2vec2,
)


def normed():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    return nn.Sequential(
        first, nn.BatchNorm1d(4), nn.utils.spectral_norm(nn.Linear(4, 2))
    )


def floats(*shape):
    return lambda: torch.randn(shape)


TRAINED = {
    "wav2vec2": (wav2vec2, floats(2, 24)),
    "norms": (normed, floats(6, 4)),
    "max_norm": (
        lambda: nn.Embedding(5, 4, max_norm=1),
        lambda: torch.randint(5, (3,)),
    ),
    "quantiser": (Quantiser, floats(6, 4)),
    "flow": (
        lambda: nn.Sequential(ActNorm(), nn.Linear(4, 4), ActNorm()),
        floats(6, 4),
    ),
}


def first_array(result):
    return result["last_hidden_state"] if hasattr(result, "keys") else result


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [lambda f: f, pj.Jitted, jax.jit])
@pytest.mark.parametrize("name", TRAINED)
def test_five_steps_agree_with_torch(name, wrap):
    make, draw = TRAINED[name]
    module, batches = make(), [draw() for _ in range(5)]
    layer = pj.FromTorch.from_module(module, "m")
    unbound, params = pz.unbind_params(layer, freeze=True)
    unbound, state = pz.unbind_state_vars(unbound, freeze=True)
    optimiser = optax.sgd(0.1, momentum=0.5)

    def loss(params, state, x):
        live = [[v.unfreeze_as_copy() for v in own] for own in (params, state)]
        y = pz.bind_variables(unbound, live[0] + live[1])(x, key=jax.random.key(0))
        frozen = [tuple(v.freeze() for v in own) for own in live]
        return jnp.sin(first_array(y) + 1).mean(), frozen

    @wrap
    def step(params, state, moments, x):
        gradient = jax.value_and_grad(loss, has_aux=True)
        (value, (params, state)), grads = gradient(params, state, x)
        updates, moments = optimiser.update(grads, moments)
        return value, (optax.apply_updates(params, updates), state, moments)

    np.random.seed(0)
    carried, losses = (params, state, optimiser.init(params)), []
    for x in batches:
        value, carried = jax.block_until_ready(step(*carried, pj.convert(x, "jax")))
        losses.append(value)

    np.random.seed(0)
    theirs = torch.optim.SGD(module.parameters(), 0.1, momentum=0.5)
    for x, value in zip(batches, losses, strict=True):
        theirs.zero_grad()
        (expected := (first_array(module(x)) + 1).sin().mean()).backward()
        theirs.step()
        close(value, expected)
    trained = pz.bind_variables(unbound, carried[0] + carried[1]).to_module()
    torch.testing.assert_close(
        trained.state_dict(), module.state_dict(), atol=1e-4, rtol=1e-4
    )


def test_a_written_parameter_collects_both_calls_gradients():
    module, ids = nn.Embedding(3, 4, max_norm=0.5), torch.tensor([0, 2])
    layer = pj.FromTorch.from_module(module, "m")

    def loss(weight):
        own = dataclasses.replace(
            layer, parameters={"weight": pz.Parameter(value=weight, label="w")}
        )
        return (own(jnp.array([0, 2])) * own(jnp.array([2, 1]))).sum()

    (module(ids) * module(torch.tensor([2, 1]))).sum().backward()
    close(jax.grad(loss)(layer.parameters["weight"].value), module.weight.grad)


def test_a_write_that_only_a_later_call_makes(way):
    module, seen = nn.Sequential(Counter(), nn.Tanh()), []
    late = Late(4, 4)
    layers = [pj.FromTorch.from_module(x, n) for x, n in [(module, "a"), (late, "b")]]
    hook, scale = pj.FromNumpy(seen.append), pz.nn.ConstantRescale(jnp.float32(1))
    for by in 1, 1, 50, 1, 50:
        scale = pz.nn.ConstantRescale(jnp.float32(by))
        model = way(pz.nn.Sequential([hook, layers[0], scale, layers[1]]))
        close(model(ones()), late(module(torch.ones(4)) * by))
    assert len(seen) == 5
    close(layers[1].parameters["bias"].value, late.bias)


def test_a_write_that_cannot_be_kept_is_an_error():
    layer = pj.FromTorch.from_module(Late(4, 4), "m")
    frozen = pz.freeze_params(layer)
    frozen(ones())
    with pytest.raises(TypeError, match="parameter 'bias', which is frozen"):
        frozen(ones() * 9)
    with pytest.raises(Exception, match=r"(?s)'bias', which a trial run.*`pj.Jitted`"):
        jax.jit(lambda x: layer(x))(ones() * 9).block_until_ready()


@pytest.mark.parametrize("is_hooked", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, pj.Jitted, jax.jit])
def test_plain_attributes_move_on_and_are_copied(wrap, is_hooked):
    module = Counter(outputs=2)
    reference = copy.deepcopy(module)
    if is_hooked:
        module.register_forward_hook(do_nothing)
    layer = pj.FromTorch.from_module(module, "m")

    def check(layer, reference):
        pj.clear_cache()  # Or the many copies would bring a warning about speed.
        close(wrap(lambda x: layer(x))(ones()), reference(torch.ones(4)))

    check(layer, reference), check(layer, reference)
    check(dataclasses.replace(layer, training=False), reference)
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        check(other, copy.deepcopy(reference))
    assert layer.to_module().calls == 3
    check(layer, reference)
    assert module.calls == (4 if is_hooked else 0)


def do_nothing(*_):
    pass


RUNS = []


class Logging(nn.Linear):
    def forward(self, x):
        RUNS.append(x.detach().numpy().copy())
        return super().forward(x)


def test_with_real_values_the_users_code_sees_only_those(way):
    RUNS.clear()
    first, second = Logging(4, 3), Logging(3, 2)
    layers = [
        pj.FromTorch.from_module(x, str(i)) for i, x in enumerate([first, second])
    ]
    y = way(lambda x: layers[1](layers[0](x) * jnp.ones(3)) * jnp.ones(2))(ones())
    ours = RUNS.copy()
    close(y, second(first(torch.ones(4))))
    assert len(ours) == 2
    for a, b in zip(ours, RUNS[2:], strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)


def test_a_trial_touches_no_hook_file_or_generator(tmp_path):
    RUNS.clear()
    file = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (2,))
    module, seen = nn.Sequential(Coin("python"), Coin("numpy"), nn.Linear(4, 2)), []

    def add(_, args, y):
        file[:] += y.detach().numpy()

    module.register_forward_hook(add)
    layers = [pj.FromTorch.from_module(x, "m") for x in (module, Logging(4, 4))]
    states = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    with nn.modules.module.register_module_forward_hook(lambda *x: seen.append(x)):
        types = jax.eval_shape(lambda x: [layer(x) for layer in layers], ones())
    assert [x.shape for x in types] == [(2,), (4,)]
    assert (seen, RUNS, file.any()) == ([], [], False)
    now = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state().numpy()
    np.testing.assert_equal(now, (*states[:2], states[2].numpy()))
    assert_same(jax.jit(lambda x: layers[0](x))(ones()), np.array(file))


def test_a_frozen_parameter_stays_frozen():
    module = nn.Linear(4, 2)
    module.bias.requires_grad_(False)
    layer = pj.FromTorch.from_module(module, "m")
    assert [x.label for x in pz.unbind_params(layer)[1]] == ["m/weight"]
    grads = jax.grad(lambda m: m(ones()).sum())(pz.freeze_variables(layer))
    assert not grads.parameters["bias"].value.any()
    assert [x.requires_grad for x in layer.to_module().parameters()] == [True, False]


def test_a_hooked_layers_pickle_has_one_copy_of_the_weights():
    module = nn.Linear(256, 256)
    module.register_forward_hook(lambda _, args, y: y * 2)
    layer, x = pj.FromTorch.from_module(module, "m"), jnp.ones(256)
    layer.parameters["weight"].value *= 3
    data = cloudpickle.dumps(layer)
    assert len(data) < 1.2 * module.weight.nbytes
    assert_same(pickle.loads(data)(x), layer(x))


def test_64_bits_are_exact_or_refused():
    module, x = nn.Linear(4, 2).double(), torch.randn(4, dtype=torch.float64)
    with pytest.raises(TypeError, match=r"(?s)'weight' of 'm'.*jax_enable_x64"):
        pj.FromTorch.from_module(module, "m")
    with pytest.raises(ValueError, match="jax_enable_x64"):
        pj.FromTorch.from_module(nn.Identity(), "m")(x.numpy())
    with jax.enable_x64(True):
        layer = pj.FromTorch.from_module(module, "m")
        close(pj.Jitted(layer)(x.numpy()), module(x), 1e-14)
        assert torch.equal(layer.to_module().weight, module.weight)


def test_several_axes_need_their_order():
    x = pz.nx.wrap(jnp.arange(6.0).reshape(2, 3), "seq", "embedding")
    with pytest.raises(ValueError, match="in `axes`"):
        pj.FromTorch.from_module(nn.Softmax(-1), "m")(x)
    y = pj.FromTorch.from_module(nn.Softmax(-1), "m")(x[{"seq": 0}])
    close(y.unwrap("embedding"), torch.arange(3.0).softmax(0))


@pytest.mark.parametrize("make", [lambda: nn.BatchNorm2d(2), nn.Flatten])
def test_batched_takes_a_plain_array_for_one_element(way, make):
    module, xs = make(), torch.randn(3, 2, 4, 4)
    layer = pj.FromTorch.from_module(module, "m", batched=True)
    arrays = pj.convert(xs, "jax")
    close(way(layer)(arrays[0]), module(xs[:1])[0])
    close(way(lambda m, x: jax.vmap(lambda x: m(x))(x))(layer, arrays), module(xs))
    torch.testing.assert_close(layer.to_module().state_dict(), module.state_dict())


@pytest.mark.parametrize("wrap", [lambda f: f, pj.Jitted, jax.jit])
def test_ctc_loss(wrap):
    scores = torch.randn(6, 2, 4).log_softmax(2).requires_grad_()
    rest = torch.tensor([[1, 2], [3, 1]]), torch.tensor([6, 5]), torch.tensor([2, 1])
    layer = pj.FromTorch.from_module(nn.CTCLoss(), "m")
    gradient = wrap(jax.value_and_grad(lambda *args: layer(*args)))
    value, slope = gradient(*pj.convert((scores, *rest), "jax"))
    (expected := nn.CTCLoss()(scores, *rest)).backward()
    close(value, expected), close(slope, scores.grad)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.edges = (
            nn.Embedding(3, 2, sparse=True),
            torch.eye(3).to_sparse(),
        )

    def forward(self, ids):
        return torch.sparse.mm(self.edges, self.table(ids))


def test_sparse_tensors(way):
    module, ids = Graph(), torch.tensor([0, 2, 2])
    layer = pz.freeze_params(pj.FromTorch.from_module(module, "m"))
    grads = jax.grad(lambda m: way(m)(jnp.array([0, 2, 2])).sum())(layer)
    module(ids).sum().backward()
    close(grads.parameters["table.weight"].value, module.table.weight.grad.to_dense())
    module.register_buffer("kept", module.edges)
    with pytest.raises(
        TypeError, match=r"(?s)'kept' of 'm' is sparse.*plain attribute"
    ):
        pj.FromTorch.from_module(module, "m")

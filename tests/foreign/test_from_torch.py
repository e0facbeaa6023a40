import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._interop import libraries

from ..helpers import assert_same, compiles, ones, run_python
from .torch_helpers import close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
nn = torch.nn


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.high, self.low = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.high(x) if x.sum() > 0 else self.low(x)


def gpt2_block():
    from transformers.models.gpt2 import modeling_gpt2 as gpt2

    config = gpt2.GPT2Config(n_embd=8, n_head=2, attn_implementation="sdpa")
    return gpt2.GPT2Block(config, 0).eval(), [(2, 3, 8)], {}


def llama_block():
    from transformers.models.llama import modeling_llama as llama

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    config = llama.LlamaConfig(**sizes, attn_implementation="sdpa")
    rotary = llama.LlamaRotaryEmbedding(config)(torch.ones(1), torch.arange(3)[None])
    options = {"position_embeddings": rotary, "use_cache": False}
    return llama.LlamaDecoderLayer(config, 0), [(2, 3, 8)], options


MODULES = {
    "encoder": lambda: (nn.TransformerEncoderLayer(8, 2, 16).eval(), [(3, 2, 8)], {}),
    "convolution": lambda: (
        nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(inplace=True)),
        [(4, 2, 5, 5)],
        {},
    ),
    "lstm": lambda: (nn.LSTM(4, 3, 2), [(5, 2, 4)], {}),
    "bilinear": lambda: (nn.Bilinear(2, 3, 4), [(2,), (3,)], {}),
    "branching": lambda: (Branching(), [(4,)], {}),
    "gpt2": gpt2_block,
    "llama": llama_block,
}


@pytest.mark.parametrize("name", MODULES)
def test_outputs_gradients_and_buffers_match_torch(way, name):
    module, shapes, options = MODULES[name]()
    layer = pj.FromTorch.from_module(module, "m")
    unbound, variables = pz.unbind_variables(way(layer), freeze=True)
    params = [v for v in variables if isinstance(v, pz.ParameterValue)]
    state = [v for v in variables if isinstance(v, pz.StateVariableValue)]
    inputs = [torch.randn(shape) for shape in shapes]

    def loss(params, args, state):
        live = [v.unfreeze_as_copy() for v in state]
        model = pz.bind_variables(unbound, [*params, *live])
        ys = jax.tree.leaves(model(*args, **pj.convert(options, "jax")))
        return sum(jnp.sin(y).sum() for y in ys), (ys, [v.freeze() for v in live])

    for sign in 1, -1:
        args = [(x * sign).requires_grad_() for x in inputs]
        gradient = jax.grad(loss, (0, 1), has_aux=True)
        (grads, arg_grads), (ys, state) = gradient(
            params, pj.convert(args, "jax"), state
        )
        module.zero_grad()
        expected = jax.tree.leaves(module(*args, **options))
        sum(y.sin().sum() for y in expected).backward()
        for ours, theirs in zip(
            ys + arg_grads, expected + [x.grad for x in args], strict=True
        ):
            close(ours, theirs)
        for grad in grads:
            theirs = module.get_parameter(grad.label[2:])
            close(grad.value, theirs * 0 if theirs.grad is None else theirs.grad)
        for buffer in state:
            close(buffer.value, module.get_buffer(buffer.label[2:]))


def test_weights_are_variables_and_the_module_is_left_alone():
    module = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    module[2].weight = module[0].weight
    before, x = copy.deepcopy(module.state_dict()), jnp.arange(12.0).reshape(3, 4)
    layer = pj.Jitted(pj.FromTorch.from_module(module, "probe"))
    selection = pz.select(layer).at_instances_of(pz.Parameter)
    labels = {p.label for p in selection.get_sequence()}
    assert labels == {f"probe/{name}" for name, _ in module.named_parameters()}
    assert "probe/0.weight" in repr(layer.parameters)

    layer(x)
    edited = selection.apply(lambda p: pz.Parameter(value=p.value * 2, label=p.label))
    with compiles() as seen:
        y = edited(x)
    assert seen.count == 0
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    back = edited.to_module()
    assert back[2].weight is back[0].weight
    assert (back[1].num_batches_tracked.dtype, back[1].num_batches_tracked) == (
        torch.int64,
        2,
    )
    close(y, back(pj.convert(x, "torch")))
    for other in copy.deepcopy(edited), pickle.loads(pickle.dumps(edited)):
        assert_same(other(x), y)


def test_it_trains_with_optax():
    module, x = nn.Linear(4, 1), torch.randn(8, 4)
    unbound, params = pz.unbind_params(
        pj.FromTorch.from_module(module, "m", axes="x"), freeze=True
    )
    named = pz.nx.wrap(x.numpy(), "batch", "x")

    @jax.jit
    def step(params):
        def loss(params):
            return (pz.bind_variables(unbound, params)(named).data_array ** 2).mean()

        return optax.apply_updates(
            params,
            optax.sgd(0.1).update(jax.grad(loss)(params), (optax.EmptyState(),) * 2)[0],
        )

    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    for _ in range(3):
        params = step(params)
        optimiser.zero_grad()
        (module(x) ** 2).mean().backward()
        optimiser.step()
    close(pz.bind_variables(unbound, params).parameters["weight"].value, module.weight)


def test_a_change_to_an_argument_stays_inside(way):
    x = jnp.array([-1.0, 2.0])
    assert way(pj.FromTorch.from_module(nn.ReLU(inplace=True), "m"))(x).tolist() == [
        0,
        2,
    ]
    assert x.tolist() == [-1, 2]


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


def test_a_module_of_the_users_own_gets_copies_of_large_weights(way):
    module = Decaying(256, 256)
    layer, x = pj.FromTorch.from_module(module, "m"), jnp.ones(256)
    before = layer.parameters["weight"].value
    gradient = jax.grad(lambda x: way(layer)(x).sum())(x)
    close(before, module.weight, 0)
    close(layer.parameters["weight"].value, module.weight / 2, 0)
    close(gradient, module.weight.sum(0) / 2)


def test_dropout_has_one_mask_from_a_jax_key(way):
    layer, x = way(pj.FromTorch.from_module(nn.Dropout(0.5), "drop")), jnp.ones(64)
    state, key = torch.get_rng_state(), jax.random.key(0)
    y = layer(x, key=key)
    assert set(y.tolist()) == {0, 2}
    assert_same(jax.grad(lambda x: layer(x, key=key).sum())(x), y)
    assert_same(pj.unwrap(layer)(x, key=key), y)
    assert (layer(x, key=jax.random.key(1)) != y).any()
    assert torch.equal(torch.get_rng_state(), state)

    stream = pz.RandomStream.from_base_key(key)
    assert (layer(x, random_stream=stream) != layer(x, random_stream=stream)).any()
    with pytest.raises(ValueError, match="'drop' draws random numbers"):
        layer(x)
    assert_same(way(dataclasses.replace(pj.unwrap(layer), training=False))(x), x)


class Sometimes(nn.Module):
    """Calls `before`, and then drops out unless its input is zero."""

    def __init__(self, before):
        super().__init__()
        self.before = before

    def forward(self, x):
        self.before()
        return nn.functional.dropout(x, 0.5, self.training) if x.any() else x


def test_dropout_that_only_some_inputs_reach(way):
    x, key = jnp.ones(64), jax.random.key(0)
    layer = way(pj.FromTorch.from_module(Sometimes(int), "m"))
    assert not layer(x * 0, key=key).any()
    y = layer(x, key=key)
    assert set(y.tolist()) == {0, 2}
    assert_same(jax.grad(lambda x: layer(x, key=key).sum())(x), y)
    with pytest.raises(ValueError, match="'m' draws random numbers"):
        layer(x)


def test_another_threads_draw_is_not_the_modules():
    draws = []

    def let_another_thread_draw():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.rand, len(draws)).result()

    module, x = Sometimes(let_another_thread_draw).eval(), jnp.ones(64)
    layer = pj.FromTorch.from_module(module, "m")
    draws.append(1)
    assert_same(layer(x), x)


def test_each_element_of_a_batch_has_its_own_mask():
    layer = pj.FromTorch.from_module(nn.Dropout(0.5), "m", axes="x")
    y = layer(pz.nx.ones({"b": 2, "x": 64}), key=jax.random.key(0)).unwrap("b", "x")
    assert (y[0] != y[1]).any()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(0))
        self.register_buffer("offset", torch.ones(()))

    def forward(self, x):
        self.calls = self.calls + 1
        if x.sum() < 0:
            raise KeyError("negative")
        return x + self.offset


def test_only_written_buffers_are_written_and_not_after_an_exception(way):
    layer = pj.FromTorch.from_module(Counting(), "counter")
    offset, call = layer.buffers["offset"].value, way(layer)
    call(ones())
    with pytest.raises(KeyError, match=r"(?s)negative.*FromTorch 'counter'"):
        call(-ones())
    call(ones())
    assert layer.buffers["calls"].value == 2
    assert layer.buffers["offset"].value is offset


def test_statistics_need_the_whole_batch_at_once():
    x, module = pz.nx.wrap(jnp.arange(12.0).reshape(3, 4), "b", "x"), nn.BatchNorm1d(4)
    layer = pj.FromTorch.from_module(module, "m", axes="x", batched=True)
    close(
        pj.Jitted(layer)(x).unwrap("b", "x"), module(torch.arange(12.0).reshape(3, 4))
    )
    close(layer.buffers["running_mean"].value, module.running_mean)
    with pytest.raises(ValueError, match="updates its buffer 'calls'"):
        pj.FromTorch.from_module(Counting(), "m", axes="x")(x)


def test_a_caller_in_inference_mode_gets_the_gradient(way):
    module = nn.Linear(4, 1)
    with torch.inference_mode():
        layer = way(pj.FromTorch.from_module(module, "m"))
        close(jax.grad(lambda x: layer(x)[0])(ones()), module.weight[0])


class Views(nn.Module):
    def forward(self, x, half, empty):
        return x.T, x[:, ::2], x[0].expand(2, 3), x[0, 1], half * 2, empty, x.max(0)


def test_tensors_of_any_layout(way):
    x, half = jnp.arange(6.0).reshape(2, 3), jnp.ones(2, "bfloat16")
    ours = way(pj.FromTorch.from_module(Views(), "m"))(x, half, ones()[:0])
    views = x.T, x[:, ::2], x[:1].repeat(2, 0), x[0, 1], half * 2, ones()[:0]
    for a, b in zip(
        jax.tree.leaves(ours), [*views, x.max(0), x.argmax(0)], strict=True
    ):
        assert a.dtype == b.dtype
        np.testing.assert_array_equal(a, b)


def test_under_vmap_and_scan():
    module, xs = Branching(), torch.randn(5, 4)
    layer, arrays = pj.FromTorch.from_module(module, "m"), pj.convert(xs, "jax")
    expected = torch.stack([module(x) for x in xs])
    close(jax.vmap(lambda x: layer(x))(arrays), expected)
    close(jax.lax.map(lambda x: layer(x), arrays), expected)


class Inverse(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(x)


class Picky(nn.Module):
    def forward(self, x):
        assert x[0, 0] > 1.5
        return x[0]


def test_only_a_failed_trial_needs_out_like(way):
    x = jnp.eye(2) * 2
    layer = pj.FromTorch.from_module(Inverse(), "m")
    assert_same(jax.jit(lambda x: layer(x))(x), x / 4)
    layer = pj.FromTorch.from_module(Picky(), "m")
    with pytest.raises(AssertionError, match=r"(?s)(?=.*`out_like`).*FromTorch 'm'"):
        jax.jit(lambda x: layer(x))(x)
    declared = dataclasses.replace(layer, out_like=torch.ones(2))
    assert_same(jax.jit(lambda x: declared(x))(x), x[0])
    assert_same(way(layer)(x), x[0])


def test_through_as_torch_module_and_beside_numpy():
    module, x = nn.Linear(4, 2), torch.randn(4, requires_grad=True)
    sine = pj.FromNumpy(np.sin, vjp=lambda x, g: g * np.cos(x))
    outer = pj.as_torch_module(
        pz.nn.Sequential([pj.FromTorch.from_module(module, "m"), sine])
    )
    for call in outer, lambda x: module(x).sin():
        call(x).sum().backward()
    torch.testing.assert_close(outer.get_parameter("m/weight").grad, module.weight.grad)
    with pytest.raises(
        NotImplementedError, match=r"cannot be exported with `torch.export`"
    ):
        torch.export.export(outer, (x,))


def test_inside_on_torch_it_is_called_directly(monkeypatch):
    module, x = nn.Linear(4, 2), torch.ones(4)
    layer = pj.OnTorch(pj.FromTorch.from_module(module, "m"))
    monkeypatch.setattr(libraries.get("torch"), "to_numpy", None)
    with compiles() as xla:
        torch.testing.assert_close(layer(x), module(x))
    assert xla.count == 0


def test_bad_input():
    frozen = pz.freeze_variables(pj.FromTorch.from_module(Counting(), "m"))
    with pytest.raises(TypeError, match="'calls', which is frozen"):
        frozen(ones())
    with pytest.raises(TypeError, match=r"must be a torch.nn.Module"):
        pj.FromTorch.from_module(torch.sin, "m")
    with pytest.raises(ValueError, match="'weight' of 'm' has no value yet"):
        pj.FromTorch.from_module(nn.Linear(2, 2, device="meta"), "m")
    with pytest.raises(RuntimeError, match=r"(?s)cannot be multiplied.*FromTorch 'm'"):
        pj.FromTorch.from_module(nn.Linear(2, 2), "m")(ones())


def test_four_threads_make_a_thousand_calls():
    done = run_python("""
        import concurrent.futures
        import jax, jax.numpy as jnp, numpy as np, torch
        from penzai import pz
        import penzai_jit as pj

        module = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(0.5))
        layer = pj.FromTorch.from_module(module, "m")
        sine = pj.OnTorch(pz.nn.Elementwise(jnp.sin))
        model = pz.nn.Sequential([layer, pj.FromNumpy(np.tanh), sine])
        weights = pz.select(model).at_instances_of(pz.Parameter)
        models = [
            weights.apply(lambda p: pz.Parameter(value=p.value * i, label=p.label))
            for i in range(1, 5)
        ]
        keys = list(jax.random.split(jax.random.key(0), 5))
        x = jnp.ones(8)
        expected = [[m(x, key=key) for key in keys] for m in models]

        def work(thread):
            call, answers = pj.Jitted(models[thread]), expected[thread]
            return sum(
                np.allclose(call(x, key=keys[i % 5]), answers[i % 5], atol=1e-6)
                for i in range(250)
            )

        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            print(sum(pool.map(work, range(4))))
    """)
    assert done.stdout.strip() == "1000"


@pytest.mark.gpu("torch")
def test_on_a_gpu():
    module, x = nn.Linear(4, 4), torch.ones(4, requires_grad=True)
    layers = [
        pj.FromTorch.from_module(module, "m"),
        pj.OnTorch(jnp.tanh, device="cuda"),
    ]
    model = pj.Jitted(pz.nn.Sequential(layers))
    y, gradient = jax.value_and_grad(lambda x: model(x).sum())(ones())
    (expected := module(x).tanh().sum()).backward()
    close(y, expected, 1e-2), close(gradient, x.grad, 1e-2)
    assert pj.convert(gradient, "torch").is_cuda
    assert pj.FromNumpy(np.sin)(gradient).devices() == gradient.devices()
    assert pj.Jitted(pj.FromNumpy(np.sin))(gradient).devices() == gradient.devices()

"""Modules as PyTorch's users build them: hooked, patched and called with options."""

import copy
import dataclasses
import functools
import io
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, ones
from .torch_helpers import close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
nn, linear = torch.nn, torch.nn.functional.linear

GLOBAL = None


def by_global(x):
    return linear(x, GLOBAL.weight) * 2


class Patcher:
    def __init__(self, module):
        self.inner = module.forward

    def __call__(self, x):
        return self.inner(x) * 2


def replaced_forward(module, how):
    global GLOBAL
    GLOBAL, old, weight = module, module.forward, module.weight
    return {
        "closure": lambda x: old(x) * 2,
        "global": by_global,
        "weight": lambda x: x @ weight.T * 2,
        "method": types.MethodType(lambda self, x: linear(x, self.weight) * 2, module),
        "partial": functools.partial(lambda m, x: linear(x, m.weight) * 2, module),
        "object": Patcher(module),
    }[how]


@pytest.mark.parametrize(
    "how", ["closure", "global", "weight", "method", "partial", "object"]
)
def test_a_replaced_forward_sees_edited_weights(way, how):
    module = nn.Sequential(nn.Linear(4, 4, bias=False))
    module[0].forward = replaced_forward(module[0], how)
    before, x = module(torch.ones(4)), ones()
    layer = pj.FromTorch.from_module(module, "m")
    close(way(layer)(x), before)

    def edited(weight):
        return dataclasses.replace(layer, parameters={"0.weight": weight})

    assert_same(way(edited(jnp.eye(4)))(x), x * 2)
    gradient = jax.grad(lambda w: way(edited(w))(x).sum())(jnp.eye(4))
    assert_same(gradient, jnp.full((4, 4), 2.0))
    close(x * 2, edited(jnp.eye(4)).to_module()(torch.ones(4)))
    assert torch.equal(module(torch.ones(4)), before)


def test_a_patched_layer_can_be_pickled_and_copied():
    module = nn.Linear(4, 4, bias=False)
    module.forward = replaced_forward(module, "closure")
    layer = pj.FromTorch.from_module(module, "m")
    for other in pickle.loads(cloudpickle.dumps(layer)), copy.deepcopy(layer):
        other.parameters["weight"].value = jnp.eye(4)
        assert_same(pj.Jitted(other)(ones()), ones() * 2)


class Recorder:
    def __init__(self):
        self.seen = []

    def hook(self, module, args, output):
        self.seen.append(output.detach().numpy().copy())

    __call__ = hook


class Logger(Recorder):
    def __init__(self):
        super().__init__()
        self.file = io.StringIO()


def keep(seen, module, args, output):
    seen.append(output.detach())


@pytest.mark.parametrize("how", ["method", "object", "partial", "closure", "file"])
def test_hooks_write_to_the_users_objects_and_see_only_real_calls(way, how):
    module, recorder = (
        nn.Sequential(nn.Linear(4, 2)),
        (Logger if how == "file" else Recorder)(),
    )
    seen, names = recorder.seen, {module[0]: "first"}
    hooks = {
        "object": recorder,
        "partial": functools.partial(keep, seen),
        "closure": lambda m, _, y: seen.append(y) if names[m] else None,
    }
    module[0].register_forward_hook(hooks.get(how, recorder.hook))
    layer = way(pj.FromTorch.from_module(module, "m"))
    results = [layer(ones()), layer(ones() * 2), layer(jnp.ones((3, 4)))]
    assert len(seen) == len(results)
    for ours, theirs in zip(results, seen, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_hooks_fire_in_order_even_if_their_result_is_unused(way):
    seen, layers = [], []
    for name in "abc":
        module = nn.Linear(4, 4)
        module.register_forward_pre_hook(lambda *_, name=name: seen.append(name))
        layers.append(pj.FromTorch.from_module(module, name))
    way(lambda x: [layer(x) for layer in layers][-1])(ones())
    assert seen == ["a", "b", "c"]


def test_a_hook_can_keep_its_value_on_the_module(way):
    module = nn.Linear(4, 2)
    module.register_forward_hook(lambda m, _, y: setattr(m, "output", y))
    layer = pj.FromTorch.from_module(module, "m")
    jax.eval_shape(lambda x: layer(x), ones())
    assert not hasattr(module, "output")
    close(way(layer)(ones()), module.output)


def test_a_backward_hook_sees_the_gradient(way):
    module, seen = nn.Linear(4, 2), []
    module.register_full_backward_hook(lambda _, __, grads: seen.append(grads[0]))
    layer = way(pj.FromTorch.from_module(module, "m"))
    jax.grad(lambda x: 3 * layer(x).sum())(ones()).block_until_ready()
    assert [x.tolist() for x in seen] == [[3, 3]]


def test_a_forward_hook_can_ask_for_its_outputs_gradient(way):
    module, seen = nn.Linear(4, 2), []

    def watch(_, args, output):
        output.register_hook(seen.append)

    module.register_forward_hook(watch)
    layer = way(pj.FromTorch.from_module(module, "m"))
    close(layer(ones()), linear(torch.ones(4), module.weight, module.bias))
    assert not seen
    jax.block_until_ready(jax.grad(lambda x: 3 * layer(x).sum())(ones()))
    assert [x.tolist() for x in seen] == [[3, 3]]


class Clipping(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        y.register_hook(lambda gradient: gradient.clamp(max=1))
        return y


def test_a_forward_can_put_a_hook_on_a_tensor(way):
    module, x = Clipping(4, 2), torch.ones(4, requires_grad=True)
    layer = way(pj.FromTorch.from_module(module, "m"))
    (3 * module(x).sum()).backward()
    close(jax.grad(lambda x: 3 * layer(x).sum())(ones()), x.grad)


def test_a_hook_that_removes_itself_fires_once(way):
    module, seen = nn.Linear(4, 4), []

    def once(*_):
        seen.append("fired")
        handle.remove()

    handle = module.register_forward_hook(once)
    layer = way(pj.FromTorch.from_module(module, "m"))
    jax.block_until_ready(layer(layer(ones())))
    assert seen == ["fired"]


@pytest.mark.filterwarnings("ignore:`torch.jit.script:DeprecationWarning")
@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_scripted_part_follows_edited_weights(is_hooked):
    module = nn.Sequential(torch.jit.script(nn.Linear(4, 2)))
    if is_hooked:
        module.register_forward_hook(lambda *_: None)
    before = module(torch.ones(4))
    layer = pj.FromTorch.from_module(module, "m")
    for parameter in layer.parameters.values():
        parameter.value *= 2
    close(pj.Jitted(layer)(ones()), 2 * before)
    close(layer.to_module()(torch.ones(4)).detach().numpy(), 2 * before)
    assert torch.equal(module(torch.ones(4)), before)


class Cropper:
    def __init__(self):
        self.calls = 0

    def hook(self, module, args, output):
        self.calls += 1
        return torch.cat([output, output])[:3]


def test_a_hook_can_change_the_shape(way):
    module, cropper = nn.Linear(4, 2), Cropper()
    module.register_forward_hook(cropper.hook)
    y = way(pj.FromTorch.from_module(module, "m"))(ones())
    assert cropper.calls == 1
    close(y, module(torch.ones(4)))


def test_later_changes_to_a_hooked_module_have_no_effect(way):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval(), torch.ones(4)
    with module[0].register_forward_hook(lambda *args: args[-1] * 2):
        doubled, expected = pj.FromTorch.from_module(module, "m"), module(x)
    with module[0].register_forward_hook(lambda *args: args[-1] * 3):
        tripled = pj.FromTorch.from_module(module, "m")
    module.train()[0].weight.data.zero_()
    module.append(nn.Tanh())
    close(way(doubled)(ones()), expected)
    close(way(tripled)(ones()), expected * 1.5)
    assert (module.training, len(module), module[0].weight.any()) == (True, 3, False)


def test_a_hooked_module_is_restored_after_an_error_and_shared_by_threads():
    module = nn.Linear(4, 4, bias=False)
    module.register_forward_pre_hook(lambda m, args: 1 // int(args[0][0] != 7) and None)
    weight, layer = module.weight, pj.FromTorch.from_module(module, "m")
    with pytest.raises(ZeroDivisionError):
        layer(ones() * 7)
    assert module.weight is weight

    def work(scale):
        own = dataclasses.replace(layer, parameters={"weight": jnp.eye(4) * scale})
        return {float(pj.Jitted(own)(ones())[0]) for _ in range(20)}

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(work, range(3))) == [{0}, {1}, {2}]


class Scaled(nn.Module):
    def forward(self, x, **options):
        assert "token_positions" not in options
        return x * options.get("scale", 1)


def test_options_are_passed_on(way):
    layer, named = way(pj.FromTorch.from_module(Scaled(), "m")), pz.nx.ones({"seq": 2})
    for scale in 3, 4, ones() * 5:
        assert_same(layer(ones(), scale=scale, token_positions=named), ones() * scale)
    layer = way(pj.FromTorch.from_module(Scaled(), "m", axes="seq"))
    mask = pz.nx.arange("seq", 2) == 1
    assert_same(layer(named, scale=mask), named * mask)
    with pytest.raises(TypeError, match=r"'scale', which holds a variable"):
        layer(named, scale=pz.StateVariable(ones()))


def test_a_hugging_face_model(way):
    import transformers

    sizes = {
        "n_embd": 8,
        "n_head": 2,
        "n_layer": 2,
        "bos_token_id": 0,
        "eos_token_id": 0,
    }
    config = transformers.GPT2Config(vocab_size=9, **sizes)
    module, ids = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[1, 5, 2]])
    layer, x = way(pj.FromTorch.from_module(module, "gpt")), pj.convert(ids, "jax")
    with pytest.raises(TypeError, match=r"(?s)DynamicCache.*`use_cache=False`"):
        layer(x)
    with pytest.raises(TypeError, match=r"(?s)'past_key_values'.*`use_cache=False`"):
        layer(x, past_key_values=transformers.DynamicCache())
    options = {"use_cache": False, "output_hidden_states": True}
    ours, theirs = layer(x, **options), module(ids, **options)
    close(ours["logits"], theirs.logits)
    for pair in zip(ours["hidden_states"], theirs.hidden_states, strict=True):
        close(*pair)
    # That call has left transformers' own hooks on the module.
    again = way(pj.FromTorch.from_module(module, "gpt"))(x, **options)
    assert_same(again, ours)


class Force(nn.Module):
    def __init__(self, asks):
        super().__init__()
        self.net, self.asks = nn.Linear(4, 3), asks

    def forward(self, x):
        x = x.requires_grad_() if self.asks else x
        by = x, self.net.bias
        grads = torch.autograd.grad(self.net(x).sin().sum(), by, create_graph=True)
        return -grads[0] * grads[1].sum()


@pytest.mark.parametrize("asks", [False, True])
def test_a_forward_that_calls_autograd(way, asks):
    module, x = Force(asks), torch.ones(4, requires_grad=True)
    layer = way(pj.FromTorch.from_module(module, "m"))
    (expected := module(x)).sum().backward()
    close(layer(ones()), expected)
    close(jax.grad(lambda x: layer(x).sum())(ones()), x.grad)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.mask, self.tables = torch.arange(4.0), [torch.ones(4)]

    def forward(self, x):
        return super().forward(x) * self.mask + self.tables[0]


def test_plain_tensors_follow_the_module_to_its_device():
    module = Masked()
    skeleton = pj.FromTorch.from_module(module, "m").module
    weights, meta = dict(module.named_parameters()), torch.device("meta")
    moved = skeleton.run(
        lambda x: [x.mask, *x.tables], weights, training=True, device=meta
    )
    assert all(x.is_meta for x in moved)
    assert module.mask.is_cpu
    assert module.tables[0].is_cpu


def test_a_hooks_tensors_stay_the_users_on_another_device(monkeypatch):
    from penzai_jit._foreign import torch_attributes

    monkeypatch.setattr(torch_attributes, "_on", lambda x, _: x.clone())
    module, used = torch.nn.Linear(4, 4), []
    module.calls = module.alias = calls = torch.zeros(())
    module.seen = seen = [first := torch.zeros(4)]

    def hook(module, args, result):
        used.append(module.calls)
        module.calls += 1
        module.alias.add_(10)
        module.seen[0].add_(args[0])
        seen.append(result.detach())

    module.register_forward_hook(hook)
    layer = pj.Jitted(pj.FromTorch.from_module(module, "m"))
    layer(jnp.ones(4))
    calls.sub_(5)
    layer(jnp.ones(4))
    assert not any(x is calls for x in used)
    assert module.calls is calls and module.seen is seen and seen[0] is first
    assert (calls.item(), first.tolist(), len(seen)) == (17, [2] * 4, 3)

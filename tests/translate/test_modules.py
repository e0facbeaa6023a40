"""Modules that write in place, share parts, hide state or define gradients."""

import copy
import dataclasses
import pathlib
import pickle
import random
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._base import progress

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402

from .oracle import (  # noqa: E402
    assert_agree,
    check_call,
    check_gradients,
    check_submodules,
    translated,
)

nn = torch.nn


class Net(nn.Module):
    """Its `forward` is a function of the module and the input."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def net(function, **parts):
    torch.manual_seed(0)
    return Net(function, a=nn.Linear(4, 4), b=nn.Linear(4, 4), **parts)


def rows(count=3):
    return torch.randn(count, 4)


def write_to_a_view(m, x):
    y = m.a(x)
    column = y.T[1]
    column *= 2
    y[0, 2:] = 0
    y[y > 0.5] = -1
    return m.b(y) + column[:, None]


def write_to_a_viewed_result(m, x):
    y = m.c(m.a(x))
    y[:, 0] += 1
    return m.b(y)


def write_in_a_child(m, x):
    y = m.a(x)
    return m.b(m.relu(y)) + y


def write_to_a_result_that_is_an_argument(m, x):
    y = m.a(x)
    m.same(y).float().contiguous().mul_(3)
    return m.b(y)


def residual_in_place(m, x):
    y = m.same(m.a(x))
    y += x
    y.unsqueeze_(0)
    return m.relu(m.b(y))


def without_gradient(m, x):
    y = m.a(x)
    with torch.no_grad():
        scale = m.b(x)
        y.clamp_(-0.2, 0.2)
    return y * scale + (y * y).detach()


def in_inference_mode(m, x):
    with torch.inference_mode():
        shift = m.b(x) * 2
    return m.a(x) + shift


def write_through_data(m, x):
    y = m.a(x) * 4
    y.data.round_()
    return m.b(y)


def stash(m, x):
    m.kept = x * 2
    return x + 1


def write_to_a_dict(m, batch):
    batch["y"] = batch["x"].sin()
    return batch


class Jump(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, threshold, width):
        ctx.save_for_backward(x, threshold)
        ctx.width = width
        return x * (x > threshold), x > threshold

    @staticmethod
    def backward(ctx, slope, _):
        x, threshold = ctx.saved_tensors
        own = slope.clone()
        own[x < -0.5] = 0
        near = (x - threshold).abs() < ctx.width
        return own.clamp(-0.5, 0.5), -slope * near / x.shape[0], None


jump = Jump.apply

HABITS = {
    "a write to a view": write_to_a_view,
    "a write to a result that is a view": write_to_a_viewed_result,
    "a write in a child": write_in_a_child,
    "a write to a result that is an argument": write_to_a_result_that_is_an_argument,
    "a residual in place": residual_in_place,
    "no_grad and detach": without_gradient,
    "a result made under no_grad": lambda m, x: m.b(m.blind(m.a, x)) + m.a(x),
    "a checkpoint": lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True),
    "inference mode": in_inference_mode,
    "a write through data": write_through_data,
    "an attribute of a child": lambda m, x: m.b(m.stash(m.a(x)) * m.stash.kept),
    "a dict that is changed": lambda m, x: m.b(m.fill({"x": m.a(x)})["y"]),
    "a child's weight": lambda m, x: m.b(x @ m.a.weight + m.a.bias),
    "a sibling as an argument": lambda m, x: m.b(m.apply_it(m.a, x)),
    "a size as an argument": lambda m, x: m.b(m.scale(m.a(x), x.shape[0] * 2)),
    "a constant": lambda m, x: m.b(m.a(x)) * torch.tensor([1, 2, 3, 4]),
    "a backward of its own": lambda m, x: jump(m.a(x), m.b.bias, 0.5)[0] @ m.b.weight,
}


@pytest.mark.costly
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit(habit):
    module = net(
        HABITS[habit],
        c=Net(lambda _, x: (x * 2).T.T[:, :]),
        relu=nn.ReLU(inplace=True),
        same=nn.Dropout().eval(),
        stash=Net(stash),
        blind=Net(torch.no_grad()(lambda _, layer, x: layer(x))),
        fill=Net(write_to_a_dict),
        apply_it=Net(lambda _, layer, x: layer(x).tanh()),
        scale=Net(lambda _, x, n: x / n**0.5),
    )
    model = translated(module, rows())
    wrapped = pj.Jitted(model, regions=lambda layer: isinstance(layer, pj.TorchLayer))
    x = rows(5)
    for name in check_submodules(wrapped, module, x):
        if name == "fill" or (habit, name) == (list(HABITS)[3], "same"):
            continue  # A hook's new tensor would no longer be the argument.
        with module.get_submodule(name).register_forward_hook(lambda *a: a[2] * 1.5):
            check_call(
                pj.after(pj.at_modules(model, name), lambda y: y * 1.5), module, x
            )
    check_gradients(model, module, x)


def test_an_edit_leaves_the_other_uses_of_what_a_module_passes_on():
    module = net(lambda m, x: m.same(x) + 2 * x, same=nn.Identity())
    edited = pj.after(pj.at_modules(translated(module, rows()), "same"), pj.Patch(0.0))
    assert edited(jnp.ones((1, 4))).tolist() == [[2.0] * 4]


def test_shared_modules_and_tied_weights():
    shared = nn.Linear(4, 4)
    tied = nn.Linear(4, 4)
    tied.weight = shared.weight
    module = nn.Sequential(shared, nn.Tanh(), shared, tied)
    model = translated(module, rows())
    x = rows()
    assert model[0].weight is model[2].weight is model[3].weight
    check_gradients(model, module, x)
    assert len(pj.record(pj.at_modules(model, "2"), args=(x.numpy(),)).values) == 2
    with shared.register_forward_hook(lambda *a: -a[2]):
        check_call(pj.after(pj.at_modules(model, "2"), jnp.negative), module, x)
    model = pickle.loads(pickle.dumps(model))
    assert model[0].weight is model[3].weight


@pytest.mark.parametrize("view", [torch.t, torch.detach, lambda x: x[1:, 2:]])
def test_weights_that_share_only_memory_are_refused(view):
    module = net(lambda m, x: m.a(x) * m.b.weight.sum())
    module.b.weight = nn.Parameter(view(module.a.weight))
    with pytest.raises(NotImplementedError, match=r"'b' .* 'a.weight'.*\n.*clone"):
        translated(module, rows())


def test_the_fixes_for_weights_that_share_memory():
    module = net(lambda m, x: m.a(x) @ m.b.weight.t() @ m.untied)
    module.b.weight = module.a.weight
    module.untied = nn.Parameter(module.a.weight.t().clone())
    check_gradients(translated(module, rows()), module, rows())


@pytest.mark.parametrize("view_of", [lambda w: w.data, lambda w: w.detach()[0]])
def test_a_write_to_a_view_in_a_closure_leaves_the_weight_alone(view_of):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            view.mul_(2)
            return super().forward(x)

    module = Doubling(2, 2)
    view = view_of(module.weight)
    before = module.weight.detach().clone()
    with pytest.raises(NotImplementedError, match="stored view of 'weight'"):
        pj.translate_torch(module, args=(torch.ones(2, 2),))
    assert torch.equal(module.weight, before)


def test_a_stored_view_of_a_weight_is_refused_if_it_is_read():
    inner = net(lambda m, x: x @ m.transposed)
    inner.transposed = inner.a.weight.t()
    module = nn.Sequential(inner)
    with pytest.raises(NotImplementedError, match=r"'0' .* '0.a.weight'.*\nTake the"):
        translated(module, rows())
    inner.function = lambda m, x: x @ m.a.weight.t()
    check_gradients(translated(module, rows()), module, rows())


def test_disjoint_weights_in_one_storage_translate():
    module = net(lambda m, x: m.b(m.a(x)))
    flat = torch.randn(5, 8)
    module.a.weight = nn.Parameter(flat[:4, :4])
    module.b.weight = nn.Parameter(flat[:4, 4:])
    module.a.bias = nn.Parameter(flat[4, ::2])
    module.b.bias = nn.Parameter(flat[4, 1::2])
    check_call(translated(module, rows()), module, rows())


def test_a_module_that_runs_in_several_ways():
    def both(m, x):
        m.scale.by = 2
        y = m.scale(m.a(x)) + m.a(x[0])
        m.scale.by = 3
        return m.scale(y)

    module = net(both, scale=Net(lambda m, x: x * m.by))
    check_call(pj.Jitted(translated(module, rows())), module, rows(5))


def test_a_frozen_weight_does_not_train():
    module = net(lambda m, x: m.b(m.a(x)))
    module.a.requires_grad_(False)
    model = translated(module, rows())
    assert type(model.a.weight) is pz.StateVariable
    check_gradients(model, module, rows())


def average(m, x):
    old = m.mean
    m.mean = 0.5 * m.mean + x.mean(0).detach()
    m.history[1:] = m.history[:-1].clone()
    m.history[0] = x.sum().detach()
    return x - old + m.history.sum()


def test_buffers_that_it_updates_are_state():
    state = Net(average, mean=torch.zeros(4), history=torch.zeros(3))
    module = net(lambda m, x: m.norm(m.a(m.state(m.norm(x)))), state=state)
    module.norm = nn.BatchNorm1d(4)
    before = copy.deepcopy(module.state_dict())
    model = pj.Jitted(translated(module, rows()))
    assert_agree(module.state_dict(), before, tolerance=0)
    for count in (5, 3, 5):
        check_call(model, module, rows(count))
    ours = {x.label: x.value for x in pz.unbind_variables(model)[1]}
    assert_agree({name: ours[name] for name in before}, module.state_dict())


def test_the_module_and_the_generators_are_left_as_they_were():
    module = net(lambda m, x: m.a(x.mul_(2)))
    x = rows()
    states = [(part, dict(vars(part))) for part in module.modules()]
    weight = module.a.weight
    before = x.clone()
    seed = torch.get_rng_state()
    with torch.no_grad():
        model = translated(module, x)
    assert all(
        vars(part) == state and not part._forward_hooks for part, state in states
    )
    assert module.a.weight is weight and x.equal(before)
    assert torch.get_rng_state().equal(seed)
    weight.data.zero_()
    assert model.a.weight.value.all()
    assert "apply" not in vars(torch.autograd.Function.__mro__[1])


def test_it_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(progress, "is_interactive", lambda: True)
    monkeypatch.setattr(progress, "DELAY", 0)
    translated(net(lambda m, x: time.sleep(0.3) or m.a(x)), rows())
    assert "Translating" in capsys.readouterr().err


def test_hooks_that_only_compute_are_translated():
    module = net(lambda m, x: m.b(m.a(x)))
    shift = torch.ones(4)
    module.a.register_forward_hook(lambda _, args, y: torch.relu(y) + shift)
    nn.utils.parametrizations.weight_norm(module.b)
    check_gradients(translated(module, rows()), module, rows())


@dataclasses.dataclass
class Pair:
    first: object
    second: object = None


def test_results_keep_their_structure_and_pickle():
    module = net(lambda m, x: {"b": Pair([x, None, "text"]), "a": (x.max(0), len(x.T))})
    result = pj.Jitted(translated(module, rows()))(jnp.ones((2, 4)))
    result = pickle.loads(pickle.dumps(result))
    assert list(result) == ["b", "a"] and result["b"].first[1:] == [None, "text"]
    assert result["b"].second is None and list(result["b"]) == ["first"]
    assert result["a"][0].indices.tolist() == [0] * 4 and result["a"][1] == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_float_types(dtype):
    module = net(lambda m, x: m.a(x).softmax(-1) * 2).to(dtype)
    x = rows().to(dtype)
    with jax.enable_x64(dtype.itemsize == 8):
        ours = translated(module, x)(pj.convert(x, "jax"))
        assert_agree(ours, module(x), tolerance=1e-12 if dtype.itemsize == 8 else 1e-2)


def count(m, x):
    m.calls += 1
    return x * (m.calls > 100)


def remember(m, x):
    y = x - m.last[0]
    m.last = [x]
    return y


def hooked():
    seen = []
    layer = nn.Tanh()
    layer.register_forward_hook(lambda _, args, y: seen.append(y))
    return layer


REFUSED = {
    "operation `special_bessel_j0`": lambda: Net(
        lambda _, x: torch.special.bessel_j0(x)
    ),
    "`linalg_matrix_exp`": lambda: Net(
        lambda m, x: x @ torch.linalg.matrix_exp(m.own.weight),
        own=nn.Linear(4, 4),
    ),
    "decide a branch": lambda: Net(lambda _, x: x if x.sum() > 0 else -x),
    "decide a size": lambda: Net(lambda _, x: x * x[x > 0].mean()),
    "fails under torch.export": lambda: Net(
        lambda _, x: torch.from_numpy(np.sort(x.detach().numpy()))
    ),
    "attribute `calls`": lambda: Net(count, calls=0),
    "attribute `last`": lambda: Net(remember, last=[0.0]),
    "has the hook": hooked,
    "float64": lambda: Net(lambda _, x: x.double().cos().float()),
    "64-bit integers": lambda: Net(lambda _, x: ((x > 0).long() * 2**40 % 7).float()),
}


@pytest.mark.costly
@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_refused_can_stay_in_torch(cause, capfd):
    module = nn.Sequential(nn.Linear(4, 4), nn.Sequential(REFUSED[cause]()), nn.ReLU())
    fix = r".*\n.*in_torch=\['1.0'\].*FromTorch"
    with pytest.raises(NotImplementedError, match=f"'1.0' .*({cause}){fix}"):
        translated(module, rows())
    assert "def forward" not in capfd.readouterr().err
    model = pj.Jitted(translated(module, rows(), in_torch=["1.0"]))
    assert type(model[1][0]) is pj.FromTorch
    check_call(model, copy.deepcopy(module), rows(5))
    if "matrix_exp" in cause:
        check_gradients(model, module, rows())


@pytest.mark.costly
@pytest.mark.parametrize(
    "make",
    [
        nn.Dropout,
        lambda: nn.TransformerEncoderLayer(4, 1, 4),
        lambda: nn.LSTM(4, 4, 2, dropout=0.5),
        lambda: Net(lambda m, x: x * random.random() if m.training else x),
        lambda: Net(lambda m, x: x * np.random.rand() if m.training else x),
    ],
)
def test_random_numbers_are_refused(make):
    module = make()
    with pytest.raises(NotImplementedError, match=r"draws .*\n.*`.eval\(\)`"):
        translated(module, rows())
    check_call(pj.Jitted(translated(module.eval(), rows())), module, rows())


def test_a_backward_that_cannot_be_exported_is_an_error_only_for_gradients():
    class Opaque(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sign()

        @staticmethod
        def backward(ctx, slope):
            return slope if slope.sum() > 0 else -slope

    module = net(lambda m, x: Opaque.apply(m.a(x)))
    model = translated(module, rows())
    check_call(model, module, rows())
    with pytest.raises(NotImplementedError, match="`backward` of Opaque"):
        check_gradients(model, module, rows())


@pytest.mark.parametrize(
    "call, error, text",
    [
        (lambda m: pj.translate_torch(len), TypeError, "torch.nn.Module"),
        (lambda m: pj.translate_torch(m, args=rows()), TypeError, r"args=\(x,\)"),
        (lambda m: translated(m, jnp.ones(4)), TypeError, r"args\[0\].*\n.*pj.convert"),
        (lambda m: translated(m, rows(), f=len), TypeError, r"kwargs\['f'\]"),
        (lambda m: translated(m, rows(), in_torch="c"), ValueError, "nearest names"),
        (lambda m: translated(m, rows().T), NotImplementedError, "'a' .*\n.*example"),
        (lambda m: translated(m.to("meta"), rows()), ValueError, "no value yet"),
        (lambda m: translated(m.double(), rows()), TypeError, "64-bit mode"),
    ],
)
def test_bad_input(call, error, text):
    with pytest.raises(error, match=text):
        call(net(lambda m, x: m.a(x)))


def test_a_torch_below_our_bound_is_refused(monkeypatch):
    project = (pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text()
    bound = re.search(r'"torch>=([\d.]+)"', project)[1]
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    with pytest.raises(ImportError, match=f"needs torch {bound} or later, not 2.9.1"):
        translated(nn.Tanh(), rows())

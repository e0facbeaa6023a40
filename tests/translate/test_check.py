"""`translate_torch` compares with the module, and only a real difference stops it."""

import copy
import functools
import itertools
import random

import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")

from penzai_jit._translate.export.check import comparing, in_jax  # noqa: E402
from penzai_jit._translate.export.modules import Example  # noqa: E402

from .architectures import Architecture, causal  # noqa: E402
from .oracle import assert_agree, check_call, translated  # noqa: E402
from .test_modules import Net, net, rows  # noqa: E402

nn = torch.nn


@pytest.fixture(autouse=True)
def one_export(monkeypatch):
    """The check sees only the example's export, and the others only take time."""
    monkeypatch.setattr(Example, "neighbours", lambda _: [])


def wrong(change):
    """A module whose export has `change(x)` where torch has `x`."""
    return Net(lambda _, x: change(x) if torch.compiler.is_exporting() else x.clone())


@pytest.mark.costly
@pytest.mark.parametrize(
    "change, dtype",
    [
        (lambda x: x * 1.01, torch.float32),
        (lambda x: x.sqrt(), torch.float32),
        (lambda x: x.flip(0), torch.bfloat16),
    ],
)
def test_a_difference_names_the_first_submodule(change, dtype):
    module = net(lambda m, x: m.b(m.inner(m.a(x))), inner=nn.Sequential(wrong(change)))
    module.to(dtype)
    x = rows().to(dtype)
    text = r"'inner.0' is the first to differ .* in JAX .*\n.*in_torch=\['inner.0'\]"
    with pytest.raises(NotImplementedError, match=text):
        translated(module, x)
    model = translated(module, x, in_torch=["inner.0"])
    assert_agree(model(pj.convert(x, "jax")), module(x), tolerance=0.02)


@pytest.mark.parametrize("in_torch", [[], ["inner.b"]])
def test_a_wrong_argument_is_the_callers_fault(in_torch):
    inner = net(lambda m, x: m.b(x + torch.compiler.is_exporting()))
    with pytest.raises(NotImplementedError, match=r"'inner' is .* gives 'inner.b'"):
        translated(net(lambda m, x: m.inner(x), inner=inner), rows(), in_torch=in_torch)


def test_wrong_integers_and_wrong_state():
    module = nn.Sequential(wrong(lambda x: x + 1))
    with pytest.raises(NotImplementedError, match="has 100001 in JAX"):
        translated(module, torch.tensor([100_000]))

    def total(m, x):
        m.total += x.sum(0) * (1 + torch.compiler.is_exporting())
        return x

    with pytest.raises(NotImplementedError, match=r"'0' is the first .* `total`"):
        translated(nn.Sequential(Net(total, total=torch.zeros(4))), rows())


def test_state_outside_the_module_shows():
    steps = itertools.count(1)
    module = nn.Sequential(nn.Tanh(), Net(lambda _, x: x * next(steps)))
    with pytest.raises(NotImplementedError, match="'1' is the first to differ"):
        translated(module, rows())


@pytest.mark.slow
def test_a_first_call_that_rescales_the_weights():
    sizes = {"vocab_size": 50, "hidden_size": 8, "num_hidden_layers": 2}
    module = Architecture("RwkvModel", sizes | {"rescale_every": 1}, causal).build()
    before = copy.deepcopy(module.state_dict())
    inputs = {"input_ids": torch.tensor([[3]]), "use_cache": False}
    text = r"'blocks.1.attention.output' .* second call.*\n.*call the module once"
    with pytest.raises(NotImplementedError, match=text):
        translated(module, **inputs)
    assert_agree(module.state_dict(), before, tolerance=0)
    assert not module.layers_are_rescaled
    module(**inputs)
    model = pj.Jitted(translated(module, **inputs))
    for _ in range(2):
        check_call(model, module, **inputs)


@pytest.mark.parametrize("labels", [[3, 0, -1, 1], [0, 1, 2, 3]])
def test_a_loss_that_torch_exports_wrongly(labels):
    module = Net(lambda m, x, y: m.loss(x, y), loss=nn.MultiLabelMarginLoss())
    x = torch.tensor([[0.1, 0.2, 0.4, 0.8]])
    with pytest.raises(NotImplementedError, match=r"'loss' .*\n.*in_torch=\['loss'\]"):
        translated(module, x, torch.tensor([labels]))
    model = translated(module, x, torch.tensor([labels]), in_torch=["loss"])
    check_call(model, module, x, torch.tensor([[3, 0, -1, 1]]))


def remainder(m, x):
    """Zero, but for rounding."""
    return m.wide(x).tanh() - 2 * (2 * m.wide(x)).sigmoid() + 1


def in_place(m, x):
    y = m.wide(x).exp()
    return y.log_().sub_(m.wide(x)).mul_(1e7)


def in_16_bits(m, x):
    heads = m.wide(x).bfloat16()[None, None]
    y = nn.functional.scaled_dot_product_attention(heads, heads, heads)
    return (y * 999).sin().float()


ROUNDED = {
    "cancellation": lambda m, x: remainder(m, x) * 1e7,
    "cancellation in place": in_place,
    "a sign": lambda m, x: remainder(m, x) > 0,
    "an argmax": lambda m, x: remainder(m, x).argmax(-1),
    "routing": lambda m, x: m.wide.weight[remainder(m, x).topk(2).indices].sum(),
    "chaos": lambda m, x: (m.wide(x).exp() * 1e7).sin(),
    "equal entries": lambda m, x: (m.wide(x) > 0).long().topk(5).indices,
    "16 bits inside": in_16_bits,
    "a tail": lambda m, x: nn.functional.gelu(m.wide(x) / 9 - 5.3) * 1e7,
    "subnormal numbers": lambda m, x: (m.wide(x) - 95).exp() > 0,
}


@pytest.mark.costly
@pytest.mark.parametrize("case", ROUNDED)
def test_rounding_alone_is_no_difference(case, monkeypatch):
    module = net(ROUNDED[case], wide=nn.Linear(4, 64))
    excused = []

    def spy(*values, is_explained=comparing._is_explained):
        excused.append(is_explained(*values))
        return excused[-1]

    monkeypatch.setattr(comparing, "_is_explained", spy)
    monkeypatch.setattr(comparing, "run_without_xla", lambda *_: None)
    translated(module, rows(8))
    assert any(excused), "The case is too tame: it is within the plain tolerance."


def test_a_module_that_the_adapter_cannot_run_is_checked_too(monkeypatch):
    def without_rules(body):
        raise NotImplementedError

    monkeypatch.setattr(in_jax, "OnTorch", without_rules)
    translated(wrong(lambda x: x + 0), rows())
    with pytest.raises(NotImplementedError, match="first to differ"):
        translated(wrong(lambda x: x + 1), rows())


@pytest.mark.any_device
def test_a_fault_shows_beside_what_rounding_explains():
    module = net(
        lambda m, x: (remainder(m, x).argmax(-1), m.off(x)),
        wide=nn.Linear(4, 64),
        off=wrong(lambda x: x * 1.01),
    )
    with pytest.raises(NotImplementedError, match="'off' is the first"):
        translated(module, rows(8))


def test_what_stays_in_torch_may_be_random_and_keeps_its_hooks_quiet():
    jitter = Net(lambda _, x: x + random.random() + np.random.default_rng().random())
    module = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), jitter, nn.Linear(4, 4))
    seen = []
    module[1].register_forward_hook(lambda *call: seen.append(call))
    x = rows()
    states = torch.get_rng_state(), random.getstate()
    translated(module, x, in_torch=["1", "2"])
    assert not seen
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[1]


def decay(m, x):
    with torch.no_grad():
        m.a.weight[0] *= 0.5
        m.b.weight.data.mul_(0.5)
    m.last_input = x
    return m.counter(m.norm(m.b(m.a(x))))


def count(m, x):
    m.calls += 1
    m.own.weight.data += 1
    return m.own(x) * m.calls


def test_neither_the_module_nor_the_translation_is_changed():
    counter = Net(count, calls=0, own=nn.Linear(4, 4))
    module = net(decay, norm=nn.BatchNorm1d(4), counter=counter)
    before = copy.deepcopy(module.state_dict())
    model = translated(module, rows(), in_torch=["counter"])
    assert_agree(module.state_dict(), before, tolerance=0)
    assert counter.calls == 0 and module.training and not hasattr(module, "last_input")
    ours = {x.label: x.value for x in pz.unbind_variables(model)[1]}
    assert_agree({name: ours[name] for name in before}, before, tolerance=0)


def double(weight):
    with torch.no_grad():
        weight.mul_(2)


class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, x):
        double(self.weight)
        return x * self.weight


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")
@pytest.mark.parametrize("writer", ["function", "closure", "submodule"])
def test_torchscript_does_not_write_to_the_users_weights(writer):
    scripted = torch.jit.script(double)
    weight = nn.Parameter(torch.ones(4))

    def forward(m, x):
        scripted(weight if writer == "closure" else m.weight)
        return x * m.weight

    if writer == "submodule":
        module = nn.Sequential(torch.jit.script(Doubling()))
        with pytest.raises(TypeError, match=r"'0' is TorchScript.*\n.*in_torch"):
            translated(module, rows())
        model = translated(module, rows(), in_torch=["0"])
    else:
        module = nn.Sequential(Net(forward, weight=weight))
        model = translated(module, rows())
    assert module[0].weight.tolist() == [1.0] * 4
    for _ in range(2):
        check_call(model, module, rows())


def test_a_global_cache_holds_real_tensors():
    ramp = functools.cache(lambda: torch.arange(4.0))
    module = Net(lambda _, x: x + ramp())
    check_call(translated(module, rows()), module, rows(5))


def test_the_users_settings_do_not_see_the_check():
    seen = []
    with pj.config(post_hook=lambda *call: seen.append(call), on_retrace="raise"):
        for size in (2, 3):
            translated(nn.Tanh(), rows(size))
    assert not seen


def test_an_example_that_torch_cannot_run():
    module = nn.Sequential(nn.Embedding(3, 2))
    with pytest.raises(NotImplementedError, match=r"'0' fails in torch .*\nPass an ex"):
        translated(module, torch.tensor([1, 3]))
    ids = torch.tensor([1, 2])
    check_call(translated(module, ids), module, ids)

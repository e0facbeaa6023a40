"""A module whose `train` does more than set flags gives torch's answer in each mode."""

import copy
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import import_nnx
from .torch_helpers import close

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
nn = torch.nn

X = jnp.linspace(-1, 1, 4)
T = torch.linspace(-1, 1, 4)


class Merging(nn.Module):
    """As in loralib, whose `train` also returns nothing."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.down = nn.Parameter(torch.randn(4, 2))
        self.up = nn.Parameter(torch.randn(2, 4))
        self.merged = []

    def add(self, change):
        self.weight.data += change

    def train(self, mode=True):
        super().train(mode)
        if mode and self.merged:
            self.add(-self.down @ self.up)
            self.merged.pop()
        elif not mode and not self.merged:
            self.add(self.down @ self.up)
            self.merged.append("adapter")

    def forward(self, x):
        return torch.tanh(
            x @ self.weight + (0 if self.merged else x @ self.down @ self.up)
        )


class MergingWithoutGrad(Merging):
    def add(self, change):
        with torch.no_grad():
            self.weight += change


class Replacing(Merging):
    def add(self, change):
        self.weight = nn.Parameter(self.weight + change)


class MergingForGood(Merging):
    train = nn.Module.train

    def eval(self):
        if not self.merged:
            self.add(self.down @ self.up)
            self.merged.append("adapter")
        return super().eval()


def hooked():
    module = nn.Sequential(Merging())
    module.register_forward_hook(lambda *_: None)
    return module


def in_eval_mode(module):
    module = copy.deepcopy(module)
    module.eval()
    return module


def switched(layer, training=False):
    return dataclasses.replace(layer, training=training)


@pytest.mark.parametrize(
    "build", [Merging, MergingWithoutGrad, Replacing, MergingForGood, hooked]
)
def test_an_adapter_is_merged_for_each_call(build):
    module = build()
    weights = copy.deepcopy(module.state_dict())
    layer = pj.FromTorch.from_module(module, "lora")
    reference = in_eval_mode(module)
    for call in switched(layer), pj.Jitted(switched(layer)), layer:
        close(call(X), reference(T))
    close(switched(layer).to_module()(T).detach(), reference(T))

    reference(T).sum().backward()
    slopes = jax.grad(lambda x: x(X).sum())(pz.freeze_params(switched(layer)))
    for name, theirs in reference.named_parameters():
        slope = 0 * theirs if theirs.grad is None else theirs.grad
        close(slopes.parameters[name].value, slope)
        close(layer.parameters[name].value, weights[name], tol=0)
        assert torch.equal(module.state_dict()[name], weights[name])


def test_an_adapter_that_starts_at_zero_and_is_trained():
    module = Merging()
    module.up.data.zero_()
    layer = pj.FromTorch.from_module(module, "lora")
    evaluate = pj.Jitted(switched(layer))
    close(evaluate(X), module(T))
    module.up.data.fill_(0.5)
    layer.parameters["up"].value += 0.5
    close(evaluate(X), module(T))


def test_the_layers_of_equinox_and_nnx():
    module = Merging()
    layer = pj.FromTorch.from_module(module, "lora", framework="equinox")
    close(pj.Jitted(eqx.nn.inference_mode(layer))(X), module(T))
    close(layer(X, inference=True), module(T))

    import_nnx()
    layer = pj.FromTorch.from_module(module, "lora", framework="nnx")
    layer.eval()
    close(pj.Jitted(layer)(X), module(T))
    close(layer.to_module()(T).detach(), module(T))


@pytest.mark.parametrize("scale", [0, 1])
def test_a_merged_adapter_cannot_be_switched_to_training(scale):
    module = Merging()
    module.up.data *= scale
    module.eval()
    layer = pj.FromTorch.from_module(module, "lora")
    with pytest.raises(ValueError, match=r"'weight'.*\n.*Call `.train\(\)`.*\n.*lora"):
        switched(layer, training=True)(X)
    close(layer(X), module(T))
    module.train()
    close(pj.FromTorch.from_module(module, "lora")(X), module(T))


class FrozenNorm(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval().requires_grad_(False)
        return self


def test_a_custom_train_that_leaves_the_weights_alone():
    module = FrozenNorm(nn.BatchNorm1d(2), nn.BatchNorm1d(2)).eval()
    layer = switched(pj.FromTorch.from_module(module, "norms"), training=True)
    close(pj.Jitted(layer)(X.reshape(2, 2)), module.train()(T.reshape(2, 2)))
    for name, theirs in module.named_buffers():
        close(layer.buffers[name].value, theirs)


def test_a_part_keeps_its_own_mode_after_a_switch():
    module = nn.Sequential(Merging(), nn.Dropout(0.5).eval())
    layer = pj.FromTorch.from_module(module, "lora")
    close(switched(layer)(X), module(T))
    close(layer(X), module(T))


class Caching(Merging):
    def train(self, mode=True):
        self.training = mode
        self.whole = self.weight + self.down @ self.up

    def forward(self, x):
        return x @ self.whole


class Deleting(Merging):
    def train(self, mode=True):
        super().train(mode)
        self.up = None


class Decaying(Merging):
    def forward(self, x):
        self.weight.data *= 0.5
        return super().forward(x)


def test_a_product_that_the_switch_keeps_is_current_and_has_no_gradient():
    module = Caching()
    layer = switched(pj.FromTorch.from_module(module, "lora"))
    close(layer(X), in_eval_mode(module)(T))
    with pytest.raises(NotImplementedError, match="attribute 'whole'"):
        jax.grad(lambda x: x(X).sum())(pz.freeze_params(layer))


@pytest.mark.parametrize(
    ("build", "message"), [(Deleting, "removes.* 'up'"), (Decaying, "Both.* 'weight'")]
)
def test_a_switch_that_the_layer_cannot_follow(build, message):
    module = build()
    layer = pj.FromTorch.from_module(module, "lora")
    with pytest.raises(ValueError, match=f"{message}.*\n.*before converting"):
        switched(layer)(X)
    close(layer(X), copy.deepcopy(module)(T))
    module.eval()
    close(pj.FromTorch.from_module(module, "lora")(X), module(T))

"""`before` edits a node's first argument, as a forward pre-hook does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, check

X = jnp.arange(3.0)


@pz.pytree_dataclass
class Echo(pz.nn.Layer):
    def __call__(self, /, *args, **kwargs):
        return [args, kwargs]


def before(node, layer):
    return pj.before(pz.select(node), layer)


def test_only_the_first_positional_argument_changes():
    edited = pj.Jitted(before(Echo(), lambda x, scale: x * scale))
    assert_same(check(edited, X, X, scale=3), [(3 * X, X), {"scale": 3}])


def test_without_one_the_first_keyword_changes():
    edited = pj.Jitted(before(Echo(), lambda x, a: x + a))
    assert_same(check(edited, z=X, a=X), [(), {"z": 2 * X, "a": X}])


def test_of_a_tuple_the_first_entry_changes():
    assert_same(before(Echo(), pj.Steer(1.0))((X, X)), [((X + 1, X),), {}])


def test_a_call_without_arguments_is_an_error():
    with pytest.raises(TypeError, match=r"(?s)Echo.*without any argument.*pj\.after"):
        before(Echo(), jnp.sin)()


def test_edits_run_in_the_order_in_which_they_were_added():
    node = pz.nn.Elementwise(jnp.square)
    edited = before(node, pj.Steer(1.0))
    edited = pj.after(pz.select(edited), pj.Steer(5.0))
    edited = before(edited, lambda x: 2 * x)
    assert_same(check(pj.Jitted(edited), X), (2 * (X + 1)) ** 2 + 5)
    assert edited.without_after() == node


def test_an_edit_has_a_gradient():
    def total(vector):
        return pj.Jitted(before(pz.nn.Elementwise(jnp.square), pj.Steer(vector)))(
            X
        ).sum()

    assert_same(jax.grad(total)(jnp.ones(3)), 2 * (X + 1))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"pj\.before takes a selection"):
        pj.before(Echo(), jnp.sin)
    with pytest.raises(TypeError, match="a layer or a function"):
        before(Echo(), X)
    with pytest.raises(ValueError, match=r"pj\.before has nothing to work on"):
        pj.before(pz.select(Echo()).at_instances_of(pz.nn.Linear), jnp.sin)


@pytest.mark.torch
def test_a_translated_module_answers_as_with_torchs_pre_hook():
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.Linear(3, 3)
            self.second = torch.nn.Linear(3, 3)

        def forward(self, x):
            return self.second(input=self.first(x)) + x

    net = Net()
    x = torch.arange(6.0).reshape(2, 3)
    model = pj.Jitted(pj.translate_torch(net, args=(x,)))
    seen = []
    model = pj.before(pj.at_modules(model, "*"), lambda x: 2 * x)
    model = pj.before(pj.at_modules(model, "first"), pj.Peek(seen.append))

    net.first.register_forward_pre_hook(lambda _, args: 2 * args[0])
    net.second.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {"input": 2 * kwargs["input"]}), with_kwargs=True
    )
    np.testing.assert_allclose(model(x.numpy()), net(x).detach(), atol=1e-5)
    assert_same(seen, [2 * x.numpy()])

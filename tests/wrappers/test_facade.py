"""A wrapper looks like what it wraps."""

import collections
import copy
import functools
import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Accumulate, assert_same, block, blocks, compiles, ones


class Module(eqx.Module):
    weight: object

    @pj.Jitted
    def __call__(self, x):
        return self.scaled(x) + 1

    @pj.Jitted(regions=None)
    def scaled(self, x, by=1):
        """Scales it."""
        return x * self.weight * by

    @pj.Jitted
    @pj.Jitted
    @functools.partial(jax.named_call, name="doubled")
    def doubled(self):
        return self.weight * 2


@pz.pytree_dataclass
class Layer(pz.nn.Layer):
    inner: list

    @pj.Jitted
    def __call__(self, x, **side_inputs):
        return functools.reduce(lambda x, layer: layer(x), self.inner, x)


def test_a_method_has_its_self_traced():
    assert_same(Module(ones())(ones()), ones() * 2)
    other, expected = Module(ones() * 3), ones() * 4
    with pj.config(on_retrace="raise"), compiles() as seen:
        assert_same(other(ones()), expected)
    assert seen.count == 0
    assert_same(other.scaled(ones(), by=2), ones() * 6)
    assert_same(Module.scaled(other, ones()), ones() * 3)
    assert_same(other.doubled(), ones() * 6)
    assert_same(eqx.filter_grad(lambda m: m(ones()).sum())(other).weight, ones())
    assert other.scaled.regions is None
    assert str(inspect.signature(other.scaled)) == "(x, by=1)"
    assert (other.scaled.__name__, other.scaled.__doc__) == ("scaled", "Scales it.")


def test_a_method_has_regions_and_state():
    total = pz.StateVariable(ones())
    layer = Layer([block(0), block(1), block(2), Accumulate(total)])
    eager = copy.deepcopy(pz.nn.Sequential(layer.inner))
    with pj.watch() as log:
        assert_same(layer(ones()), eager(ones()))
    assert log.compiles == 2
    assert_same(total.value, eager.sublayers[-1].total.value)
    twice = pj.Jitted(pz.nn.Sequential([layer, layer]))
    assert_same(twice(ones()), eager(eager(ones())))


def test_a_plain_class_and_other_kinds_of_member():
    class Plain:
        scale = 2
        negate = pj.Jitted(lambda x: -x)
        layer = pj.Jitted(block())

        @pj.Jitted
        def method(self, x):
            return x * self.scale

        @staticmethod
        @pj.Jitted
        def static(x):
            return x + 1

        @classmethod
        @pj.Jitted
        def of_class(cls, x):
            return x * cls.scale

    plain = Plain()
    assert plain.method(ones())[0] == 2
    plain.scale = 3
    assert plain.method(ones())[0] == 3
    members = plain.negate, plain.static, plain.of_class
    assert [f(ones())[0] for f in members] == [-1, 2, 2]
    assert plain.layer is Plain.layer


@pytest.mark.parametrize("wrap", [pj.Jitted, pj.OnNumpy, pj.v1.Jitted])
def test_a_functions_name_signature_and_doc(wrap):
    def attend(x, /, mask=None, *, scale: float = 1.0):
        """Attends."""

    wrapper = wrap(attend)
    assert inspect.signature(wrapper) == inspect.signature(attend)
    assert (wrapper.__name__, wrapper.__doc__) == ("attend", "Attends.")
    assert wrapper.__qualname__ == attend.__qualname__
    assert wrap(block()).__doc__ == wrap.__doc__
    assert isinstance(wrap.__doc__, str)
    assert inspect.signature(wrap(block())) == inspect.signature(block())
    assert functools.wraps(wrapper)(lambda: None).__name__ == "attend"


def test_length_items_and_iteration():
    body = eqx.nn.Sequential([eqx.nn.Lambda(jnp.sin), eqx.nn.Identity()])
    wrapper = pj.Jitted(body)
    assert (len(wrapper), list(wrapper)) == (2, list(body))
    assert wrapper[0] is body[0]
    assert wrapper[1:] == body[1:]
    assert list(reversed(wrapper)) == list(body)[::-1]
    assert pj.Jitted(eqx.nn.Sequential([]))
    plain = pj.Jitted(block())
    assert plain
    assert np.array([plain, plain]).shape == (2,)
    for use in (len, iter, lambda x: x[0]):
        with pytest.raises(TypeError, match="Block"):
            use(plain)


def test_vmap_does_not_render_the_model(monkeypatch):
    counts = collections.Counter()
    monkeypatch.setattr(pj.Jitted, "__repr__", lambda _: counts.update("r") or "")
    jax.vmap(pj.Jitted(blocks(2)))(jnp.ones((2, 4)))
    assert not counts


def test_lower():
    wrapper = pj.Jitted(lambda x, y, **options: 2 * x + y)
    lowered = wrapper.lower(jax.ShapeDtypeStruct((4,), "float32"), 4, test=1)
    assert "multiply" in lowered.as_text()
    compiled = lowered.compile()
    with compiles() as seen:
        assert np.array(compiled(ones(), 4, test=1))[0] == 6
    assert seen.count == 0
    with pytest.raises(TypeError, match="swap_backend"):
        pj.OnNumpy(abs).lower(ones())


def test_a_bodys_own_lower_comes_first():
    class Clip(eqx.Module):
        lower: float

        def __call__(self, x):
            return x.clip(self.lower)

    assert pj.Jitted(Clip(0.5)).lower == 0.5


def test_a_class_with_a_jitted_method_pickles():
    assert_same(pickle.loads(pickle.dumps(Module(ones())))(ones()), ones() * 2)

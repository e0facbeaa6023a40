"""A parent that tests `type(layer)` takes the same branch while it is recorded."""

import equinox as eqx
import jax.numpy as jnp
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import Accumulate, Apply, assert_same, import_nnx

X = jnp.arange(3.0)


@pz.pytree_dataclass
class PenzaiSquare(pz.nn.Layer):
    def __call__(self, x, /, **side_inputs):
        return x * x


class EquinoxSquare(eqx.Module):
    def __call__(self, x):
        return x * x


class PlainSquare:
    def __call__(self, x):
        return x * x


def nnx_square():
    class NnxSquare(import_nnx().Module):
        def __call__(self, x):
            return x * x

    return NnxSquare()


def by_type(x, layers, cls):
    for layer in layers:
        x = layer(x + 1 if type(layer) is cls else x)
    return x


def by_table(x, layers, cls):
    for layer, kind in zip(layers, map(type, layers), strict=True):
        x = layer(x + {cls: 1}.get(kind, 0))
    return x


def by_attribute(x, layers, cls):
    for layer in layers:
        x = layer(x + (layer.__class__ is cls))
    return x


def model_of(parent, build):
    first = build()
    is_shared = build is not PlainSquare  # Such an object cannot be copied.
    return Apply(parent, [first, first if is_shared else build()], type(first))


def second_site(model):
    return pz.select(model).at(lambda m: m.leaf[1])


@pytest.mark.parametrize("parent", [by_type, by_table, by_attribute])
@pytest.mark.parametrize(
    "build", [PenzaiSquare, EquinoxSquare, nnx_square, PlainSquare]
)
def test_values_and_gradients(build, parent):
    model = model_of(parent, build)
    sites = pz.select(model).at(lambda m: tuple(m.leaf), multiple=True)
    for enabled in (True, False):
        with pj.config(enabled=enabled):
            recording = pj.record(sites, args=(X,), measure=jnp.sum)
        first = (X + 1) ** 2
        assert_same(recording.values, (first, model(X)))
        assert_same(recording.gradients[0], 2 * (first + 1))


@pytest.mark.parametrize(
    "wrap",
    [
        pj.Jitted,
        pj.OnNumpy,
        lambda model: pj.Bucketed(pj.Jitted(model), "x"),
        lambda model: pz.nn.Sequential([pj.Jitted(model)]),
        lambda model: Apply(lambda x, inner, _: inner(x), pj.Jitted(model)),
    ],
)
def test_wrappers_and_state(wrap):
    total = pz.StateVariable(0.0 * pz.nx.wrap(X, "x"), label="total")
    model = Apply(by_type, [PenzaiSquare(), Accumulate(total)], PenzaiSquare)
    x = pz.nx.wrap(X, "x")
    site = pz.select(wrap(model)).at_instances_of(PenzaiSquare)
    assert_same(pj.record(site, args=(x,)).values[0], (x + 1) ** 2)
    assert_same(total.value, 0 * x)


def test_a_site_that_has_an_edit_keeps_it():
    model = model_of(by_type, PenzaiSquare)
    edited = pj.after(second_site(model), jnp.negative)
    assert_same(pj.record(second_site(edited), args=(X,)).values[0], edited(X))


def test_a_site_that_its_parent_copies_is_refused():
    def with_type(x, layers, cls):
        return eqx.filter_vmap(layers[1])(x + (type(layers[1]) is cls))

    def with_isinstance(x, layers, cls):
        if not isinstance(layers[1], cls):
            raise TypeError(f"{type(layers[1])} is not wanted")
        return eqx.filter_vmap(layers[1])(x + 1)

    message = r"\.leaf\[1\] run.*with_type reads.*\n.*isinstance"
    with pytest.raises(ValueError, match=message):
        pj.record(second_site(model_of(with_type, EquinoxSquare)), args=(X,))
    site = second_site(model_of(with_isinstance, EquinoxSquare))
    assert_same(pj.record(site, args=(X,)).values[0], (X + 1) ** 2)

"""Recorded values and gradients are those of hand-written layers in the eager model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import treescope
from penzai import pz
from penzai.models.transformer import model_parts
from penzai.toolshed import gradient_checkpointing
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj

from ..helpers import (
    Accumulate,
    Apply,
    Block,
    assert_same,
    block,
    blocks,
    compiles,
    linear,
    ones,
    tokens,
    transformer,
    values,
    vector,
)

MODEL = transformer(4)
WRAPS = [
    lambda x: x,
    pj.Jitted,
    pj.OnNumpy,
    lambda x: pj.Bucketed(pj.Jitted(x)),
    pj.Bucketed,
]


def measure(logits):
    return logits[{"seq": -1, "vocabulary": 3}]


def by_hand(sites, x, measure):
    saved = [pz.StateVariable(None) for _ in range(sites.count())]

    def after(layers):
        layers = iter(layers)
        return sites.apply(lambda site: pz.nn.Sequential([site, next(layers)]))

    def shifted(shifts):
        found = measure(after(Apply(lambda x, y, _: x + y, y) for y in shifts)(x))
        return getattr(found, "data_array", found)

    result = after(map(SaveIntermediate, saved))(x)
    found = [var.value for var in saved]
    return result, found, jax.grad(shifted)(jax.tree.map(jnp.zeros_like, found))


def assert_close(ours, eager):
    for a, b in zip(ours, eager, strict=True):
        np.testing.assert_allclose(a.order_like(b).data_array, b.data_array, atol=1e-4)


@pytest.fixture(scope="module")
def expected():
    return by_hand(pz.select(MODEL).at_instances_of(pz.nn.Softmax), tokens(), measure)


@pytest.mark.costly
@pytest.mark.parametrize("wrap", WRAPS)
def test_values_and_gradients(wrap, expected):
    model = wrap(MODEL)
    sites = pz.select(model).at_instances_of(pz.nn.Softmax)
    for given in (None, measure):
        found = pj.record(sites, args=(tokens(),), measure=given)
        assert_close([found.result, *found.values], [expected[0], *expected[1]])
        assert (found.gradients is None) == (given is None)
    assert_close(found.gradients, expected[2])
    assert type(eval("model" + found.paths[2])) is pz.nn.Softmax


@pytest.mark.costly
@pytest.mark.parametrize("given", [None, measure])
@pytest.mark.parametrize("cls", [pz.nn.Attention, model_parts.TransformerBlock])
def test_another_block_compiles_nothing(cls, given):
    sites = pz.select(pj.Jitted(MODEL)).at_instances_of(cls)
    pj.record(sites.pick_nth_selected(1), args=(tokens(),), measure=given)
    with compiles() as seen:
        pj.record(sites.pick_nth_selected(2), args=(tokens(),), measure=given)
    assert seen.count == 0


def test_every_block_is_traced_once():
    sites = pz.select(MODEL).at_instances_of(model_parts.TransformerBlock)
    with pj.watch() as log:
        found = pj.record(sites, args=(tokens(),))
    assert log.compiles == 3
    assert log.traces <= 3
    text = treescope.render_to_text(found)
    assert found.paths[1] in text
    assert "embedding:16" in text


def test_nested_sites_and_one_layer_in_two_places():
    model = pz.nn.Sequential([pz.nn.Sequential([layer := block(), layer]), block(1)])
    root = pz.select(model)
    sites = [root.at(lambda x: x.sublayers[0]), root.at_instances_of(Block), root]
    for enabled in (True, False):
        with pj.config(enabled=enabled):
            found = pj.record(sites, args=(ones(),), measure=jnp.sum)
        once, twice, last = layer(ones()), layer(layer(ones())), model(ones())
        assert_same(found.values, (twice, once, twice, last, last))
        slope = jax.grad(lambda x: model.sublayers[1](x).sum())(twice)
        assert_same(found.gradients[::2], (slope, slope, ones()))


class Net(eqx.Module):
    layers: list

    def __call__(self, rows, *, key):
        for layer in self.layers:
            assert isinstance(layer, eqx.nn.MLP) and layer.depth == 1
            rows = jax.vmap(jax.vmap(layer), 1, 1)(rows)
        return {"rows": rows, "best": rows.argmax()}


def test_an_equinox_model_that_maps_its_layers():
    net = Net([eqx.nn.MLP(4, 4, 8, 1, key=jax.random.key(i)) for i in range(2)])
    rows = jax.random.normal(jax.random.key(0), (2, 3, 4))
    sites = pz.select(net).at(
        lambda x: (x.layers[0], x.layers[1].layers[1]), multiple=True
    )
    given = {"args": (rows,), "kwargs": {"key": None}}
    found = pj.record(sites, **given, measure=lambda y: (y["rows"] ** 2).sum())
    assert_same(found.result, net(rows, key=None))
    first = jax.vmap(jax.vmap(net.layers[0]))(rows.swapaxes(0, 1))
    rest = jax.vmap(jax.vmap(net.layers[1]))
    assert_same(found.values, (first, rest(first)))
    slope = jax.grad(lambda x: (rest(x) ** 2).sum())(first)
    assert_same(found.gradients, (slope, 2 * rest(first)))


def test_a_value_that_vmap_does_not_reach():
    model = Apply(lambda x, f, _: jax.vmap(lambda y: y + f(ones()))(x), block())
    found = pj.record(pz.select(model).at_instances_of(Block), args=(jnp.ones((3, 4)),))
    assert_same(found.values[0], jnp.stack([block()(ones())] * 3))


def test_a_tree_with_integers():
    site = Apply(
        lambda x, *_: {"x": x * 2, "best": pz.nx.wrap(x.argmax()), "name": "a"}
    )
    model = pz.nn.Sequential([site, Apply(lambda y, *_: y["x"] * 3)])
    sites = pz.select(model).at(lambda x: x.sublayers[0])
    (found,) = pj.record(sites, args=(ones(),), measure=jnp.sum).gradients
    assert_same(found, {"x": ones() * 3, "best": None, "name": "a"})


@pytest.mark.parametrize("wrap", [lambda x: x, pj.Bucketed])
@pytest.mark.parametrize("given", [None, lambda y: y.data_array.sum()])
def test_variables_are_left_alone(wrap, given):
    model = pz.nn.Sequential(
        [Accumulate(pz.StateVariable(jnp.ones(()))), pz.nn.Identity()]
    )
    model = Apply(lambda x, f, _: x * f(1.0), model)
    before, model = values(model), wrap(pj.Jitted(model, donate_state=True))
    sites = pz.select(model).at_instances_of(pz.nn.Identity)
    found = pj.record(sites, args=(pz.nx.ones({"seq": 3}),), measure=given)
    assert found.values == (4,)
    assert all(
        a is b and not a.is_deleted()
        for a, b in zip(values(model), before, strict=True)
    )


def test_inside_penzais_checkpoint():
    model = gradient_checkpointing.Checkpointed(blocks(2))
    found = pj.record(
        pz.select(model).at_instances_of(Block), args=(ones(),), measure=jnp.sum
    )
    assert_same([found.values[0], found.gradients[1]], [block()(ones()), ones()])


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, f, _: x, r"\.leaf ran 0 times"),
        (lambda x, f, _: f(f(x)), r"\.leaf ran 2 times"),
        (lambda x, f, _: jax.lax.map(lambda y: f(y), x), r"inside a scan(.|\n)*\.leaf"),
        (lambda x, f, _: jax.checkpoint(lambda y: f(y))(x), r"\.leaf out of the"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*left a traced value")
def test_a_site_that_cannot_be_recorded(use, message):
    sites = pz.select(Apply(use, block())).at_instances_of(Block)
    with pytest.raises(ValueError, match=message):
        pj.record(sites, args=(ones(),))


def test_bad_arguments():
    root = pz.select(linear())
    for selection, options, message in [
        (linear(), {}, "takes a selection"),
        (root.at_instances_of(Block), {}, "is empty"),
        (root.at_instances_of(pz.Parameter), {}, r"\.weights is a Parameter"),
        ([root, pz.select(linear())], {}, "of one model"),
        (root, {"args": vector()}, "args must be a tuple"),
        (root, {"measure": 3}, "measure must be a function"),
        (root, {"measure": abs}, r"one real number, not float32\[4\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            pj.record(selection, **{"args": (vector(),)} | options)

"""A wrapper stays a model, before and after it has been called."""

import copy
import dataclasses
import io
import pickle

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
import treescope
from penzai import pz
from penzai.models.transformer import sampling_mode, simple_decoding_loop
from penzai.toolshed import basic_training, isolate_submodel, lora, save_intermediates

import penzai_jit as pj

from ..helpers import (
    assert_same,
    check,
    check_often,
    linear,
    ones,
    tokens,
    transformer,
    values,
    vector,
    weights_of,
)


def squash(x):
    return jnp.tanh(x)


def two_layers(seed=0):
    first, second = linear("first", seed), linear("second", seed)
    return pz.nn.Sequential([first, pz.nn.Elementwise(squash), second])


@pytest.fixture(params=["before a call", "after a call"])
def jitted(request):
    wrapper = pj.Jitted(two_layers())
    if request.param == "after a call":
        check_often(wrapper, vector())
    return wrapper


def test_its_only_child_is_the_body(jitted):
    assert isinstance(jitted, pz.nn.Layer)
    assert pz.is_pytree_dataclass_type(pj.Jitted)
    (child,), _ = jax.tree_util.flatten_one_level(jitted)
    assert child is jitted.body
    assert list(vars(jitted)) == [field.name for field in dataclasses.fields(jitted)]
    assert jitted == pj.Jitted(jitted.body)
    with pytest.raises(dataclasses.FrozenInstanceError):
        jitted.body = None


def test_edits(jitted):
    selection = pz.select(jitted).at_instances_of(pz.nn.Elementwise)
    for edited in [
        selection.set(pz.nn.Elementwise(jnp.sin)),
        selection.insert_after(pz.nn.ConstantRescale(3.0)),
        eqx.tree_at(lambda m: m.body.sublayers[0], jitted, linear("new", 5)),
        eqx.tree_at(lambda m: m.sublayers[0], jitted, linear("new", 6)),
        dataclasses.replace(jitted, body=linear("new", 7)),
    ]:
        assert isinstance(edited, pj.Jitted)
        assert (check(edited, vector()) != check(jitted, vector())).data_array.any()


def test_unbinding(jitted):
    unbound, params = pz.unbind_params(jitted, freeze=True)
    doubled = jax.tree.map(lambda x: x * 2, params)
    check(pz.bind_variables(unbound, doubled), vector())
    assert_same(unbound.stateless_call(params, vector())[0], jitted(vector()))


@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_pickles_hold_no_cache(jitted, pickler):
    data = pickler.dumps(jitted)
    assert data == pickler.dumps(pj.Jitted(jitted.body))
    assert b"penzai_jit._" not in data
    assert_same(check(pickle.loads(data), vector()), jitted(vector()))


def test_copies(jitted):
    twin = copy.deepcopy(jitted)
    weights_of(twin).value *= 2
    assert (check(twin, vector()) != check(jitted, vector())).data_array.any()
    assert_same(copy.copy(jitted)(vector()), jitted(vector()))


def test_saved_weights_load_into_another_model(jitted):
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, pz.freeze_variables(jitted))
    other = pj.Jitted(two_layers(seed=1))
    assert (other(vector()) != jitted(vector())).data_array.any()
    for like in (other, other.body):
        file.seek(0)
        loaded = eqx.tree_deserialise_leaves(file, pz.freeze_variables(like))
        assert_same(loaded(vector()), jitted(vector()))


def test_saved_equinox_weights():
    first, second = (
        pj.Jitted(eqx.nn.MLP(4, 4, 8, 2, key=jax.random.key(i))) for i in (0, 1)
    )
    first(ones()), second(ones())
    file = io.BytesIO()
    eqx.tree_serialise_leaves(file, first)
    file.seek(0)
    assert_same(eqx.tree_deserialise_leaves(file, second)(ones()), first.body(ones()))


def test_attributes_are_read_from_the_body(jitted):
    assert jitted.sublayers is jitted.body.sublayers
    assert "sublayers" in dir(jitted)
    with pytest.raises(AttributeError, match="nothing"):
        _ = jitted.nothing

    def body(x):
        return x

    body.regions, body._private, body.public = "theirs", 1, 2
    wrapper = pj.Jitted(body)
    assert (wrapper.regions, wrapper.public) == ("auto", 2)
    assert not hasattr(wrapper, "_private")


def test_it_renders_its_body(jitted):
    assert "Jitted" in repr(jitted)
    assert "Elementwise" in treescope.render_to_text(jitted)


def test_unwrap():
    layer, untouched = linear(), [linear()]
    inner = pj.Jitted(pj.Jitted(pz.nn.Sequential([pj.v1.Jitted(layer)])))
    tree = pj.unwrap({"z": inner, "a": untouched})
    assert list(tree) == ["z", "a"]
    assert tree["z"].sublayers[0] is layer
    assert tree["a"] is untouched
    assert isinstance(inner.body.body.sublayers[0], pj.v1.Jitted)


@pytest.mark.slow
def test_the_sampler():
    model = transformer()

    def sample(wrap):
        cached = sampling_mode.KVCachingTransformerLM.from_uncached(model, 8, {})
        return simple_decoding_loop.temperature_sample_pyloop(
            wrap(cached), tokens(3), jax.random.key(0)
        )

    expected = sample(lambda layer: layer)
    assert_same(sample(pj.Jitted), expected)
    assert_same(sample(lambda layer: pj.Jitted(layer, donate_state=True)), expected)


def test_lora_and_the_trainer(jitted):
    def loss(model, rng, state):
        value = (model(vector()).unwrap("x") ** 2).sum()
        return value, None, value

    selection = pz.select(pz.freeze_params(jitted))
    ours = lora.loraify_linears_in_selection(selection, 2, jax.random.key(1))
    eager = copy.deepcopy(ours.body)
    curves = []
    for model in (ours, eager):
        trainer = basic_training.StatefulTrainer.build(
            jax.random.key(0), model, optax.sgd(0.02), loss
        )
        curves.append([trainer.step() for _ in range(4)])
    assert_same(*curves)
    assert curves[0][-1] < curves[0][0]
    assert_same(ours(vector()), eager(vector()))


def test_isolate_submodel(jitted):
    ours, eager = (
        isolate_submodel.call_and_extract_submodel(
            pz.select(model).at_instances_of(pz.nn.Linear).pick_nth_selected(1),
            vector(),
        )
        for model in (jitted, jitted.body)
    )
    assert_same(ours, eager)


@pytest.mark.parametrize("shapes_only", [False, True])
def test_saving_all_intermediates(shapes_only):
    model = transformer(2)
    ours = save_intermediates.saving_all_intermediates(
        pj.Jitted(model), shapes_only=shapes_only
    )
    eager = copy.deepcopy(pj.unwrap(ours))
    for _ in range(2):
        assert_same(ours(tokens()), eager(tokens()))
        assert_same(values(ours), values(eager))

"""A dictionary as a layer: making, calling and training one."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit._padding.known_layers import is_per_position
from penzai_jit.lm._sites.roles import Roles

from ..helpers import assert_same, compiles
from .dictionaries import NEW, assert_close, named, results_of

KINDS = "top_k", "relu", "jump_relu", "gated"
X = np.random.default_rng(0).normal(size=(5, 8)).astype(np.float32)


def new(kind="relu", **options):
    defaults = {"width": 8, "features": 16, "k": 3 if kind == "top_k" else None}
    return pj.lm.Dictionary.new(jax.random.key(0), kind=kind, **defaults | options)


def stored(name):
    pytest.importorskip("safetensors")
    return pj.lm.load_dictionary(NEW / name), named(results_of(NEW / name)["x"])


@pytest.mark.costly("jump_relu")
@pytest.mark.parametrize("kind", [*KINDS, "skip"])
def test_optax_trains_every_weight(kind):
    optax = pytest.importorskip("optax")
    dictionary = new(transcoder=True, skip=True) if kind == "skip" else new(kind)
    slots, start = pz.unbind_params(dictionary, freeze=True)
    x = named(np.random.default_rng(0).normal(size=(64, 8)).astype(np.float32))
    optimizer = optax.adam(0.02)

    def loss(weights):
        error = pz.bind_variables(slots, weights)(x) - x
        return jnp.mean(error.data_array**2)

    @jax.jit
    def train(weights, state):
        value, gradient = jax.value_and_grad(loss)(weights)
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(weights, updates), state, value

    weights = start
    state = jax.jit(optimizer.init)(weights)
    losses = []
    for _ in range(60):
        weights, state, value = train(weights, state)
        losses.append(float(value))
    assert losses[-1] < losses[0] / 3
    for before, after in zip(start, weights, strict=True):
        assert not np.allclose(before.value.data_array, after.value.data_array)


def test_a_threshold_has_a_gradient_only_near_its_jump():
    from penzai_jit.lm._dictionaries.sparsity import jump_relu

    values = np.float32([0.4, 0.49, 0.51, 0.6])
    gradient = jax.jit(jax.grad(lambda *args: jump_relu(*args).sum(), (0, 1)))
    by_value, by_threshold = gradient(values, np.full(4, 0.5, np.float32))
    np.testing.assert_array_equal(by_value, [0, 0, 1, 1])
    np.testing.assert_allclose(by_threshold, [0, -10, -10, 0])


def test_top_k_keeps_no_more_than_k_of_equal_values():
    dictionary = new("top_k")
    dictionary.encoder_bias.value = pz.nx.ones({"features": 16})
    features = pj.Jitted(dictionary.encode)(named(np.zeros_like(X)))
    assert pj.to_numpy(features, "seq", "features").sum(axis=1).tolist() == [3] * 5


@pytest.mark.full  # The test of equal values stands for it.
@pytest.mark.parametrize("kind", KINDS)
def test_a_nan_in_the_input_is_not_hidden(kind):
    for nan in np.nan, -np.nan:
        output = new(kind)(named(np.full_like(X, nan)))
        assert np.isnan(output.data_array).all()


@pytest.mark.costly
@pytest.mark.parametrize("name", ["layer_norm", "constant_norm", "z", "jumprelu_skip"])
def test_the_linear_part_is_how_decoding_changes(name):
    dictionary, x = stored(name)

    @pj.Jitted
    def both_ways(layer, x):
        features = layer.encode(x)
        change = features * features - 1
        difference = layer.decode(features + change, x) - layer.decode(features, x)
        return layer._linear_part(change, x), difference.order_like(x)

    linear, difference = both_ways(dictionary, x)
    assert_same(linear.order_like(x), difference, tol=1e-4)


@pytest.mark.full  # The test of the linear part runs a normalization.
@pytest.mark.parametrize("name", ["layer_norm", "constant_norm"])
def test_a_row_of_zeros_has_a_finite_gradient(name):
    dictionary, x = stored(name)
    gradient = jax.grad(lambda x: dictionary(x).data_array.sum())(0 * x)
    assert np.isfinite(gradient.data_array).all()


def test_centring_takes_the_mean_away_and_gives_it_back():
    plain = new()
    centred = pj.Jitted(dataclasses.replace(plain, centres=True))
    mean = X.mean(axis=1, keepdims=True)
    expected = pj.to_numpy(pj.Jitted(plain)(named(X - mean)), "seq", "embedding")
    assert_close(centred(named(X)), expected + mean, "embedding")


@pytest.mark.costly
@pytest.mark.parametrize("kind", KINDS)
def test_a_new_length_in_a_bucket_compiles_nothing(kind):
    dictionary = new(kind)
    assert is_per_position(dictionary, ("batch", "seq"))
    bucketed = pj.Bucketed(dictionary)
    expected = pj.to_numpy(bucketed(named(X)), "seq", "embedding")
    assert_close(pj.Jitted(dictionary)(named(X)), expected, "embedding")
    with compiles() as seen:
        shorter = bucketed(named(X[:3]))
    assert seen.count == 0
    assert_close(shorter, expected[:3], "embedding")


@pytest.mark.costly
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_sixteen_bits_are_computed_in_float32(dtype):
    dictionary = pj.Jitted(dataclasses.replace(new(), normalization="layer_norm"))
    x = (300 * X).astype(dtype)  # Its squares overflow float16.
    assert_same(dictionary(named(x)), dictionary(named(x.astype(np.float32))))


def test_the_order_of_axes_does_not_matter():
    dictionary, x = stored("z")
    output = pj.Jitted(dictionary)(x.order_as("projection", "seq", "heads"))
    assert_close(output, results_of(NEW / "z")["output"], "heads", "projection")


def test_labels_clash_neither_with_each_other_nor_with_a_models():
    both = pz.nn.Sequential([new(block=1), new(block=1)])
    assert len(pz.unbind_params(both)[1]) == 8
    assert not Roles()._of(both)


def test_it_pickles_under_its_public_name():
    dictionary = new("gated", site="mlp_post", block=2)
    data = pickle.dumps(dictionary)
    assert b"_dictionaries" not in data
    copy = pickle.loads(data)
    assert_same(pz.freeze_params(copy), pz.freeze_params(dictionary))
    assert copy.decoder.value.named_shape == {"features": 16, "neurons": 8}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "topk"}, 'kind must be one of "relu"'),
        ({"kind": "top_k", "k": None}, "k must be an integer from 1 to 16"),
        ({"kind": "top_k", "k": 17}, "k must be an integer from 1 to 16"),
        ({"k": 3}, "k has no effect"),
        ({"width": 0}, "width must be a positive integer"),
        ({"features": 2.0}, "features must be a positive integer"),
        ({"skip": True}, "Pass transcoder=True"),
        ({"transcoder": True, "site": "z"}, "reads the input of an MLP"),
        ({"transcoder": True, "site": "resid_pre"}, "reads the input of an MLP"),
        ({"block": "1"}, "block must be an integer"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        new(**options)


def test_a_seed_is_no_key():
    with pytest.raises(TypeError, match=r"jax.random.key\(0\)"):
        pj.lm.Dictionary.new(0, width=8, features=16)


def test_a_wrong_input_is_refused_with_both_shapes():
    with pytest.raises(ValueError, match=r"8 values along 'embedding'.*'embedding': 4"):
        new().encode(named(X[:, :4]))
    with pytest.raises(ValueError, match=r"'heads' and 'projection'.*'embedding': 8"):
        new(site="z").encode(named(X))
    with pytest.raises(TypeError, match="axes all have names"):
        new().encode(X)
    with pytest.raises(ValueError, match=r'"features": 16.*\'embedding\': 8'):
        new().decode(named(X))


@pytest.mark.parametrize("name", ["layer_norm", "z", "jumprelu_skip"])
def test_decoding_says_when_it_needs_the_input(name):
    dictionary, _ = stored(name)
    features = pz.nx.wrap(np.zeros(16, np.float32), "features")
    with pytest.raises(ValueError, match=r"decode\(features, x\)"):
        dictionary.decode(features)

"""A Keras model is traced once, follows its weights, and is never left with tracers."""

import os

import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj

from ..helpers import assert_same
from .test_linen_and_haiku import X, no_trace

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")


@pytest.fixture(scope="module")
def keras():
    os.environ["KERAS_BACKEND"] = "jax"
    return pytest.importorskip("keras", exc_type=ImportError)


def model_of(keras):
    inner = keras.Sequential([keras.layers.Dense(8)])
    for _ in range(5):  # Deeper than a snapshot goes into an unknown library's objects.
        inner = keras.Sequential([inner])
    layers = [inner, keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    return keras.Sequential([keras.Input((8,)), *layers])


def values_of(variables):
    return [variable.value for variable in variables]


def test_it_is_traced_once_and_follows_changes(keras):
    model = model_of(keras)
    jitted = pj.Jitted(model)
    assert_same(jitted(X), model(X))
    with no_trace():
        for _ in range(5):
            assert_same(jitted(X), model(X))
    jitted.set_weights([2 * x for x in model.get_weights()])
    assert_same(jitted(X), model(X))
    model.layers[1].epsilon = 1.0
    assert_same(jitted(X), model(X))
    assert_same(pj.OnNumpy(model)(X), model(X))
    np.testing.assert_allclose(jitted.predict(X, verbose=0), model(X), atol=1e-5)


def test_training_changes_nothing_and_names_the_way_that_works(keras):
    model = model_of(keras)
    before = values_of(model.variables)
    with pytest.raises(TypeError, match="stateless_call"):
        pj.Jitted(model)(X, training=True)
    assert all(a is b for a, b in zip(before, values_of(model.variables), strict=True))

    step = pj.Jitted(model.stateless_call)
    weights = values_of(model.trainable_variables)
    _, state = step(weights, values_of(model.non_trainable_variables), X, training=True)
    _, state = step(weights, state, X, training=True)
    expected = model.stateless_call(weights, state, X, training=True)
    with no_trace():
        assert_same(step(weights, state, X, training=True), expected)


def test_a_loss_is_not_dropped(keras):
    layer = keras.layers.Dense(2, activity_regularizer="l2")
    layer.build(X.shape)
    with pytest.raises(TypeError, match=r"(?s)add a loss.*stateless_call"):
        pj.Jitted(layer)(X)


def test_a_subclass_that_is_built_by_its_first_call(keras):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)
            self.scale = 2.0

        def call(self, x):
            return self.dense(x) * self.scale

    model = Model()
    jitted = pj.Jitted(model)
    for scale in 2.0, 2.0, 3.0:
        model.scale = scale
        assert_same(jitted(X), model(X))


def test_a_scope_around_the_call_gives_the_weights(keras):
    layer = keras.layers.Dense(2)
    jitted = pj.Jitted(layer)
    layer.build(X.shape)
    assert jitted(X).any()
    with keras.StatelessScope([(layer.kernel, jnp.zeros((8, 2)))]):
        assert not jitted(X).any()
    assert jitted(X).any()


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_a_mask_is_never_lost(keras):
    tokens = jnp.array([[1, 2, 0, 0]])
    embed = keras.layers.Embedding(5, 4, mask_zero=True)
    pool = keras.layers.GlobalAveragePooling1D()
    expected = pool(embed(tokens))
    jitted_embed = pj.Jitted(embed)
    jitted_pool = pj.Jitted(pool)
    for _ in range(5):
        assert_same(pool(jitted_embed(tokens)), expected)
        jitted_pool(jnp.ones((1, 4, 4)))
    with pytest.raises(TypeError, match=r"keras\.Sequential"):
        jitted_pool(embed(tokens))
    assert_same(pj.Jitted(keras.Sequential([embed, pool]))(tokens), expected)

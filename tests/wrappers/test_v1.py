"""Penzai's V1 code runs with only the import changed."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import pytest
from penzai.deprecated.v1 import pz
from penzai.deprecated.v1.example_models import gemma
from penzai.deprecated.v1.toolshed import isolate_submodel

import penzai_jit as pj

from ..helpers import assert_same, compiles

Jitted = pj.v1.Jitted
sampling = gemma.sampling_mode
TOKEN = pz.nx.arange("seq", 1)


@pytest.fixture(scope="module")
def uncached():
    config = gemma.model_core.GemmaTransformerConfig(
        num_heads=1,
        embedding_dim=4,
        projection_dim=4,
        single_kv_head=False,
        mlp_hidden_dim=4,
        num_decoder_blocks=1,
        vocab_size=8,
        parameter_dtype="float32",
        activation_dtype="float32",
    )
    model = gemma.model_core.GemmaTransformer.from_config(config)
    return pz.nn.initialize_parameters(model, jax.random.key(0))


def around_the_handlers(sampler):
    return dataclasses.replace(sampler, body=Jitted(sampler.body))


@pytest.mark.parametrize("wrap", [Jitted, around_the_handlers])
def test_gemmas_steps_share_a_trace(uncached, wrap):
    users_layer = pz.nn.Elementwise(lambda x: x * 2)
    softmax = pz.select(uncached).at_instances_of(pz.nn.Softmax)
    edited = softmax.insert_after(users_layer)
    sampler, state = sampling.GemmaKVCachingTransformer.from_uncached(edited, 4, {})
    wrapped = wrap(sampler)
    for step in range(4):
        inputs = sampling.GemmaKVCachingInputs.from_basic_subsegments(TOKEN, state)
        with compiles() as seen, pj.watch() as log:
            logits, state = wrapped(inputs)
        assert_same((logits, state), sampler(inputs))
        assert type(state.cache_end_index) is int
        assert "cache_end_index" not in str(log)
        if step > 1:  # The first step gives the caches another order of axes.
            assert (log.traces, seen.count) == (0, 0)


def test_a_recording_returns_a_python_integer_too(uncached):
    sampler, state = sampling.GemmaKVCachingTransformer.from_uncached(uncached, 4, {})
    inputs = sampling.GemmaKVCachingInputs.from_basic_subsegments(TOKEN, state)
    sites = pz.select(Jitted(sampler)).at_instances_of(pz.nn.Softmax)
    assert_same(pj.record(sites, args=(inputs,)).result, sampler(inputs))


@pz.pytree_dataclass
class Repeat(pz.Layer):
    """Needs the integer's value, and would take a tracer for "no count"."""

    count: Any

    def __call__(self, x):
        count = self.count.ask()
        return x * 2**count if isinstance(count, int) else x


@pz.pytree_dataclass
class ReachIn(pz.Layer):
    attention: Any

    def __call__(self, x):
        return Repeat(self.attention.kv_cache_end_index)(self.attention(x))


def cached(layer=lambda attention: attention):
    """The least model in which Penzai's attention reads a side input, and its state."""
    attention = pz.nn.Attention(
        input_to_query=pz.nn.Identity(),
        input_to_key=pz.nn.Identity(),
        input_to_value=pz.nn.Identity(),
        query_key_to_attn=pz.nn.Identity(),
        attn_value_to_output=lambda pair: pair[1],
    )
    caching = pz.nn.KVCachingAttention.from_uncached(
        attention,
        "seq",
        4,
        cached_axes={},
        cache_end_index_tag="index",
        state_category="kv_cache",
    )
    body = pz.nn.Sequential([layer(caching)])
    model = pz.de.WithSideInputsFromInputTuple.handling(body, ["index"])
    return pz.de.handle_local_states(model, "kv_cache")


def at(index, state):
    return (pz.nx.ones({"seq": 1}), index), state


def assert_answers_as_unwrapped(jitted, state):
    for index in 1, 2, -1:
        assert_same(jitted(at(index, state)), jitted.body(at(index, state)))


def beside(attention):
    return pz.nn.Sequential([attention, Repeat(pz.de.SideInputRequest("index"))])


@pytest.mark.parametrize("layer", [beside, ReachIn])
def test_a_users_layer_gets_the_integer(layer):
    model, state = cached(layer)
    assert_answers_as_unwrapped(Jitted(model), state)


def test_a_reader_that_is_added_in_place_gets_the_integer():
    model, state = cached()
    jitted = Jitted(model)
    assert_answers_as_unwrapped(jitted, state)
    assert not pj.explain(jitted, (at(3, state),)).will_trace
    layers = model.body.body.sublayers
    layers.append(Repeat(layers[0].kv_cache_end_index))
    assert_answers_as_unwrapped(jitted, state)


def test_a_replaced_method_gets_the_integer(monkeypatch):
    model, state = cached()
    jitted = Jitted(model)
    jitted(at(0, state))
    monkeypatch.setattr(
        pz.nn.KVCachingAttention,
        "__call__",
        lambda self, x: Repeat(self.kv_cache_end_index)(x),
    )
    assert_answers_as_unwrapped(jitted, state)


def test_other_integers_stay_static():
    assert Jitted(pz.nn.Identity())((2**40, 3)) == (2**40, 3)
    assert Jitted(pz.nn.Sequential([jnp.arange]))(3).tolist() == [0, 1, 2]


@pytest.mark.parametrize("wrap", [Jitted, lambda body: Jitted(Jitted(body))])
def test_a_dropout_is_extracted_with_its_random_state(wrap):
    def extracted(wrap):
        dropouts = [pz.nn.StochasticDropout(rate) for rate in (0.1, 0.5, 0.2)]
        body = pz.nn.Sequential([dropouts[0], wrap(pz.nn.Sequential(dropouts))])
        model = pz.de.WithRandomKeyFromArg.handling(body)
        layers = pz.select(model).at_instances_of(pz.nn.StochasticDropout)
        argument = pz.nx.ones({"features": 16}), jax.random.key(0)
        return isolate_submodel.call_and_extract_submodel(
            layers.pick_nth_selected(2), argument
        )

    ours = extracted(wrap)
    eager = extracted(lambda body: body)
    assert ours.submodel.starting_offset == eager.submodel.starting_offset == 2
    assert_same(ours.saved_input, eager.saved_input)
    assert_same(ours.saved_output, eager.saved_output)
    assert_same(ours.submodel(ours.saved_input), eager.saved_output)

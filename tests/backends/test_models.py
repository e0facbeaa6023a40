"""Whole models on each backend."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import sampling_mode, simple_decoding_loop
from penzai.models.transformer.variants import gpt_neox

import penzai_jit as pj

from ..adapters import available_adapters
from ..helpers import assert_same, check, compiles, tokens, transformer, values


def neox(**options):
    config = gpt_neox.GPTNeoXTransformerConfig(
        num_attention_heads=2,
        embedding_dim=16,
        projection_dim=8,
        mlp_hidden_dim=32,
        num_decoder_blocks=2,
        vocab_size=32,
        rope_subset_size=4,
        rope_wavelength=10_000,
        layernorm_epsilon=1e-5,
        activation_fn="gelu_exact",
        parameter_dtype=jnp.float32,
        activation_dtype=jnp.float32,
        **options,
    )
    return gpt_neox.build_gpt_neox_transformer(config, jax.random.key(0))


def gemma(**options):
    return transformer(
        2,
        mlp_variant="geglu_approx",
        tie_embedder_and_logits=True,
        query_head_multiplier=2,
        final_logit_softcap=30.0,
        attn_logits_soft_cap=50.0,
        use_post_attn_norm=True,
        **options,
    )


MODELS = {"llama": functools.partial(transformer, 2), "gemma": gemma, "neox": neox}


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("stacked", [False, True])
def test_transformers_and_their_gradients(name, stacked):
    model, x = MODELS[name](use_layer_stack=stacked), tokens()
    params = pz.unbind_params(model, freeze=True)[1]

    def gradient(layer):
        def loss(params):
            logits = pz.bind_variables(pz.unbind_params(layer)[0], params)(x)
            return jnp.tanh(logits.data_array).mean(), logits

        return jax.grad(loss, has_aux=True)

    expected = jax.jit(gradient(model))(params)
    for adapter in available_adapters():
        assert_same(adapter(model)(x), expected[1])
        assert_same(gradient(adapter(model))(params), expected)


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("stacked", [False, True])
def test_sampling_with_a_kv_cache(name, stacked):
    def sample(wrap):
        model = sampling_mode.KVCachingTransformerLM.from_uncached(
            MODELS[name](use_layer_stack=stacked), cache_len=8, batch_axes={}
        )
        drawn = simple_decoding_loop.temperature_sample_pyloop(
            wrap(model), tokens(3), jax.random.key(1), max_sampling_steps=3
        )
        return drawn, values(model)

    expected = sample(pj.Jitted)
    for adapter in available_adapters():
        assert_same(sample(adapter), expected)


@pytest.mark.costly
def test_a_bfloat16_model_verifies(adapter):
    if adapter is pj.OnCupy:
        pytest.importorskip("cupy", "14")
    dtypes = {"parameter_dtype": jnp.bfloat16, "activation_dtype": jnp.bfloat16}
    assert pj.verify(adapter(transformer(1, **dtypes)), (tokens(),)).ok


@pytest.mark.costly
def test_a_call_compiles_nothing_and_equal_blocks_are_lowered_once(adapter):
    model, x = transformer(6), tokens()
    with compiles() as seen, pj.watch() as log:
        adapter(model)(x)
    assert seen.count == log.compiles == 0
    assert [event.kind for event in log.events].count("lower") == 2

    shorter = pz.select(model).at(lambda m: m.body.sublayers[2]).remove_from_parent()
    with pj.watch() as log:
        check(adapter(shorter), x)
    assert [event.path for event in log.events if event.kind == "lower"] == [".body"]


def equinox_layers():
    nn, k = eqx.nn, jax.random.key(0)
    layers = {
        "Linear": (nn.Linear(4, 3, key=k), (4,)),
        "MLP": (nn.MLP(4, 3, 5, 2, key=k), (4,)),
        "Identity": (nn.Identity(), (4,)),
        "Lambda": (nn.Lambda(jax.nn.relu), (4,)),
        "Sequential": (nn.Sequential([nn.MLP(4, 4, 4, 1, key=k)] * 2), (4,)),
        "Dropout": (nn.Dropout(), (9,)),
        "LayerNorm": (nn.LayerNorm(4), (4,)),
        "RMSNorm": (nn.RMSNorm(4), (4,)),
        "GroupNorm": (nn.GroupNorm(2, 4), (4, 3)),
        "WeightNorm": (nn.WeightNorm(nn.Linear(4, 3, key=k)), (4,)),
        "RotaryPositionalEmbedding": (nn.RotaryPositionalEmbedding(4), (3, 4)),
    }
    for n in 1, 2, 3:
        shape = (2, *[5] * n)
        for name, args, options in [
            ("Conv", (2, 4, 3, 2, 1), {"key": k, "groups": 2}),
            ("ConvTranspose", (2, 3, 3, 2), {"key": k}),
            ("MaxPool", (3, 2, 1), {}),
            ("AvgPool", (2, 2), {"use_ceil": True}),
            ("AdaptiveAvgPool", (2,), {}),
            ("AdaptiveMaxPool", (3,), {}),
        ]:
            layers[f"{name}{n}d"] = getattr(nn, f"{name}{n}d")(*args, **options), shape
    cases = {
        name: (layer, shape, lambda layer, x: layer(x, key=jax.random.key(3)))
        for name, (layer, shape) in layers.items()
    }
    tied = nn.Linear(4, 4, key=k), nn.Linear(4, 4, key=k)
    return cases | {
        "Embedding": (nn.Embedding(5, 4, key=k), (4,), lambda m, x: m(x.argmax())),
        "PReLU": (nn.PReLU(), (4,), lambda m, x: m(x)),
        "GRUCell": (nn.GRUCell(4, 4, key=k), (4,), lambda m, x: m(x, x)),
        "LSTMCell": (nn.LSTMCell(4, 4, key=k), (4,), lambda m, x: m(x, (x, x))),
        "MultiheadAttention": (
            nn.MultiheadAttention(2, 4, dropout_p=0.3, key=k),
            (3, 4),
            lambda m, x: m(x, x, x, key=jax.random.key(3)),
        ),
        "Shared": (
            nn.Shared(tied, lambda t: t[1].weight, lambda t: t[0].weight),
            (4,),
            lambda m, x: m()[1](x),
        ),
    }


@pytest.mark.slow
@pytest.mark.full
def test_every_equinox_layer_and_its_gradient():
    def both(layer, x, call):
        def loss(inputs):
            y = call(*inputs)
            return sum(jnp.sin(part).sum() for part in jax.tree.leaves(y)), y

        return eqx.filter_grad(loss, has_aux=True)((layer, x))

    def everything(layers, inputs):
        return {
            name: jax.tree.leaves(both(layers[name], inputs[name], call))
            for name, (_, _, call) in cases.items()
        }

    cases, rng = equinox_layers(), np.random.default_rng(0)
    layers = {name: layer for name, (layer, _, _) in cases.items()}
    inputs = {
        n: rng.normal(size=case[1]).astype("float32") for n, case in cases.items()
    }
    expected = eqx.filter_jit(everything)(layers, inputs)
    for adapter in available_adapters():
        for name, ours in adapter(everything)(layers, inputs).items():
            assert_same(ours, expected[name], tol=1e-4)

    classes = {n for n, c in vars(eqx.nn).items() if isinstance(c, type)}
    bases = {"Conv", "ConvTranspose", "Pool", "AdaptivePool", "StatefulLayer"}
    stateful = {"BatchNorm", "SpectralNorm", "State", "StateIndex"}
    assert classes - bases - stateful == set(cases)


def test_stateful_equinox_layers(adapter):
    key, x = jax.random.key(0), jnp.arange(12.0).reshape(3, 4)
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(4, "batch", mode="batch")

    def batched(layer):
        return jax.vmap(layer, (0, None), (0, None), axis_name="batch")

    def fresh():
        return jax.tree.map(lambda x: x, state)

    expected = jax.tree.leaves(batched(norm)(x, fresh()))
    for layer in adapter(batched(norm)), batched(adapter(norm)):
        assert_same(jax.tree.leaves(layer(x, fresh())), expected)

    spectral, state = eqx.nn.make_with_state(eqx.nn.SpectralNorm)(
        eqx.nn.Linear(4, 3, key=key), "weight", key=key
    )
    ours, eager = (layer(x[1], fresh()) for layer in (adapter(spectral), spectral))
    assert_same(jax.tree.leaves(ours), jax.tree.leaves(eager))

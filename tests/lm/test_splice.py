"""Spliced dictionaries, against transformers with hooks and against plain calls."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import compiles
from .checkpoints import IDS, as_matrix, reference_of
from .edits import assert_rows, batch_of, named
from .hooks import Hooked, as_numpy, divisor
from .test_linearize import measure
from .test_sites import MODEL, ROWS, TOKENS, close, value
from .test_sites_of_families import pair  # noqa: F401

FEATURES = 12
HALF_OFF = pj.Patch(0.0, where=pz.nx.arange("features", FEATURES) < 6)


def dictionary(width=16, seed=0, **options):
    """One whose weights are all random."""
    new = pj.lm.Dictionary.new(
        jax.random.key(0), width=width, features=FEATURES, **options
    )
    generator = np.random.default_rng(seed)
    for weight in jax.tree.leaves(new):
        shape = weight.value.named_shape
        data = generator.normal(scale=0.3, size=[*shape.values()]).astype(np.float32)
        weight.value = pz.nx.wrap(data, *shape)
    return new


def in_torch(ours):
    """A ReLU dictionary's `encode` and `decode`."""
    import torch

    encoder, encoder_bias, decoder, decoder_bias = (
        torch.tensor(np.array(x.value.data_array)) for x in jax.tree.leaves(ours)[:4]
    )
    shift = 0 if ours.is_transcoder else decoder_bias
    return (
        lambda x: torch.relu((x - shift) @ encoder + encoder_bias),
        lambda features: features @ decoder + decoder_bias,
    )


def half_off(features):
    return features * (np.arange(FEATURES) >= 6).astype(np.float32)


def assert_logits(model, expected):
    found = as_matrix(model(named(IDS)))
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.torch
@pytest.mark.costly
@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_autoencoders_and_transcoders_are_hooks(pair):  # noqa: F811
    model, hooked = pair
    own = hooked.blocks[2]
    z_width = hooked.blocks[1].output_matrix()[..., 0].numel()
    at_z = dictionary(z_width, site="z", block=1)
    at_stream = dictionary(32, seed=1, site="resid_pre", block=2)
    transcoder = dictionary(32, seed=2, transcoder=True, block=2)
    reader = own.module.mlp
    if own.is_beside_experts:
        transcoder = dataclasses.replace(transcoder, site="resid_mid")
        reader = own.second_norm
    read = []

    def hook(ours, error):
        encode, decode = in_torch(ours)

        def replace(target):
            features = encode(read.pop() if ours.is_transcoder else target)
            missed = target - decode(features) if error else 0
            return decode(half_off(features)) + missed

        return replace

    for error in True, False:
        spliced = model
        for ours in at_z, at_stream, transcoder:
            spliced = pj.lm.splice(spliced, ours, error=error)
        if error:
            assert_logits(spliced, hooked.run(IDS))
        for name in "z", "resid_pre", transcoder.site:
            spliced = pj.lm.at(spliced, f"{name}.features").insert_after(HALF_OFF)
        before = [
            (hooked.blocks[1].output, hook(at_z, error)),
            (reader, read.append),
        ]
        after = [
            (hooked.blocks[1].module, hook(at_stream, error)),
            (own.last_norm or own.module.mlp, hook(transcoder, error)),
        ]
        assert_logits(spliced, hooked.run(IDS, before, after))


@pytest.fixture(scope="module")
def gpt2_pair(tmp_path_factory):
    reference = reference_of("gpt2")
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    return pj.Jitted(pj.lm.load(folder)), Hooked(reference)


@pytest.mark.torch
def test_a_pickle(gpt2_pair):
    model, _ = gpt2_pair
    transcoder = dictionary(32, transcoder=True, block=1)
    transcoder = dataclasses.replace(transcoder, reads_before_gain=True)
    model = pj.lm.linearize(pj.lm.splice(model, transcoder))
    model = pj.lm.splice(model, dictionary(32, site="embed"), error=False)
    opened = pickle.loads(pickle.dumps(model))
    close(opened(named(IDS)), model(named(IDS)), 0)


@pytest.mark.torch
@pytest.mark.full  # `test_autoencoders_and_transcoders_are_hooks` stands for it.
@pytest.mark.parametrize("reads", ["before the gain", "resid_mid"])
def test_transcoders_that_read_earlier_values(gpt2_pair, reads):
    model, hooked = gpt2_pair
    own = hooked.blocks[1]
    ours = dictionary(32, transcoder=True, block=1)
    encode, decode = in_torch(ours)
    if reads == "resid_mid":
        ours = dataclasses.replace(ours, site="resid_mid")
    else:
        ours = dataclasses.replace(ours, reads_before_gain=True)
    streams = []

    def replace(_):
        x = streams.pop()
        if reads != "resid_mid":
            x = (x - x.mean(-1, keepdim=True)) / divisor(own.second_norm, x)[..., None]
        return decode(encode(x))

    before = [(own.second_norm, streams.append)]
    expected = hooked.run(IDS, before, [(own.module.mlp, replace)])
    assert_logits(pj.lm.splice(model, ours, error=False), expected)
    spliced = pj.lm.splice(model, ours)
    found = pj.lm.activations(spliced, named(IDS), "mlp_norm")["mlp_norm"]
    expected = hooked.sites(IDS)["mlp_norm"]
    np.testing.assert_allclose(as_numpy(found, "mlp_norm"), expected, atol=1e-4)


@pytest.mark.torch
@pytest.mark.costly("gpt2")
def test_attributions_add_up_to_the_logit(pair):  # noqa: F811
    model, hooked = pair
    if hooked.reference.config.model_type.startswith(("gemma4_text", "qwen3_5")):
        pytest.skip("More than its MLPs is nonlinear.")
    cap = getattr(hooked.reference.config, "final_logit_softcapping", None)
    for block in range(4):
        transcoder = dictionary(32, seed=block, transcoder=True, block=block)
        model = pj.lm.splice(model, transcoder)
    # Each feature is then a source, and takes the credit from what it read.
    model = pj.lm.at(pj.lm.linearize(model), "mlp_norm").insert_after(
        jax.lax.stop_gradient
    )
    tokens = named(IDS)

    def logit(logits):
        x = measure(logits).unwrap()
        return jax.numpy.arctanh(x / cap) * cap if cap else x

    def total(values, gradients):
        return float((values * gradients).data_array.sum())

    first = pj.lm.activations(model, tokens, "resid_pre", block=0, measure=logit)
    later = pj.lm.activations(model, tokens, ["features", "error"], measure=logit)
    shares = [total(x[name], x.gradients[name]) for x in (first, later) for name in x]
    frozen, weights = pz.unbind_params(model, freeze=True)
    gradients = jax.grad(lambda x: logit(pz.bind_variables(frozen, x)(tokens)))(weights)
    biases = [
        total(weight.value, gradient.value)
        for weight, gradient in zip(weights, gradients, strict=True)
        if weight.label.endswith((".bias", "decoder_bias"))
    ]
    shares.append(sum(biases))
    assert min(map(abs, shares)) > 1e-4
    assert sum(shares) == pytest.approx(float(logit(pair[0](tokens))), abs=1e-3)


SAE = dictionary(site="resid_pre", block=1)
SPLICED = pj.lm.splice(MODEL, SAE)
ABLATED = pj.lm.at(SPLICED, "features").insert_after(HALF_OFF)


def test_features_and_errors_are_sites():
    x = value(MODEL, "resid_pre")
    sites = ["features", "error", "resid_pre"]
    found = pj.lm.activations(ABLATED, TOKENS, sites, block=1, measure=measure)
    features = HALF_OFF(SAE.encode(x))
    close(found["features"], features)
    close(found["error"], x - SAE(x))
    close(found["resid_pre"], SAE.decode(features) + x - SAE(x))
    slope = found.gradients["resid_pre"]
    close(found.gradients["error"], slope)
    by_features = (slope * SAE.decoder.value).untag("embedding").sum()
    close(found.gradients["features"], by_features)


def test_without_edits_the_values_are_exactly_the_models():
    close(SPLICED(TOKENS), MODEL(TOKENS), 0)
    no_error = pj.lm.at(SPLICED, "error").insert_after(pj.Patch(0.0))
    close(no_error(TOKENS), pj.lm.splice(MODEL, SAE, error=False)(TOKENS))


@pytest.mark.full  # `test_attributions_add_up_to_the_logit` rests on it too.
def test_the_error_is_a_constant_for_derivatives():
    x = value(MODEL, "resid_pre")
    error = x - SAE(x)
    by_hand = pj.lm.at(MODEL, "resid_pre", 1).insert_after(lambda x: SAE(x) + error)
    ours, expected = (
        pj.lm.activations(model, TOKENS, "embed", measure=measure).gradients["embed"]
        for model in (SPLICED, by_hand)
    )
    close(ours, expected)

    def by_weights(model_with):
        frozen = pz.freeze_params(SAE)
        return jax.grad(lambda x: measure(model_with(x)(TOKENS)).unwrap())(frozen)

    site = pj.lm.at(MODEL, "resid_pre", 1)
    ours = by_weights(lambda sae: pj.lm.splice(pj.Jitted(MODEL), sae))
    expected = by_weights(lambda sae: site.insert_after(lambda x: sae(x) + error))
    close(ours.encoder.value, expected.encoder.value)
    close(ours.decoder.value, expected.decoder.value)


def bucketed(model):
    return pj.Bucketed(pj.Jitted(model), sizes=(8,))


@pytest.mark.costly("OnNumpy")
@pytest.mark.parametrize("wrap", [pj.Jitted, bucketed, pj.OnNumpy])
def test_padded_batches_and_generation(wrap):
    transcoder = dictionary(transcoder=True, skip=True, kind="top_k", k=3, block=2)
    model = pj.lm.splice(ABLATED, transcoder)
    steer = pj.Steer(1.0, positions=slice(2, None))
    model = pj.lm.at(model, "features", block=2).insert_after(steer)
    plain = pj.OnNumpy(model)  # It compiles nothing for each new length.
    batch = batch_of(ROWS)
    expected = [as_matrix(plain(named(row))) for row in ROWS]
    assert_rows(wrap(model)(batch), batch.mask, expected)
    row = list(ROWS[1])
    steps = pj.lm.generate_steps(
        wrap(model), named(row), max_new_tokens=3, sites="features"
    )
    for step in steps:
        whole = pj.lm.activations(plain, named(row), ["features", "logits"])
        close(step.activations["features"][{"seq": 0}], whole["features"][{"seq": -1}])
        close(step.logits[{"seq": 0}], whole["logits"][{"seq": -1}])
        row.append(int(step.tokens.data_array[0]))


def test_a_sweep_over_features():
    def ablate(site, feature):
        here = pz.nx.arange("features", FEATURES) == feature
        return pz.nn.Sequential([site, pj.Patch(0.0, where=here)])

    selection = pj.lm.at(pj.Jitted(SPLICED), "features")
    table = pj.sweep(
        selection, ablate, values=range(4), args=(TOKENS,), measure=measure
    )
    for feature in range(4):
        edited = selection.apply(lambda x, i=feature: ablate(x, i))
        close(table[{"site": 0, "value": feature}], measure(edited(TOKENS)))


@pytest.mark.costly("autoencoder")
@pytest.mark.parametrize("kind", ["autoencoder", "transcoder"])
def test_dictionaries_of_one_shape_share_their_programs(kind):
    options = {"transcoder": True} if kind == "transcoder" else {"site": "resid_post"}

    def edited(block):
        ours = dictionary(seed=block, block=block, **options)
        model = pj.lm.splice(pj.Jitted(MODEL), ours)
        return pj.lm.at(model, "features").insert_after(HALF_OFF)

    edited(0)(TOKENS)
    model = edited(1)
    with compiles() as seen:
        found = model(TOKENS)
    assert seen.count == 0
    close(found, pj.unwrap(model)(TOKENS))


def test_several_in_one_block_have_longer_names():
    second = dictionary(seed=1, site="resid_pre", block=1)
    model = pj.lm.splice(ABLATED, second)
    with pytest.raises(ValueError, match=r"'resid_pre\.features' or 'resid_pre_2\."):
        pj.lm.at(model, "features")
    expected = second.encode(value(ABLATED, "resid_pre"))
    close(value(model, "resid_pre_2.features"), expected)


def test_a_site_outside_the_blocks():
    model = pj.lm.splice(MODEL, SAE, site="embed")
    close(value(model, "features", None), SAE.encode(value(MODEL, "embed", None)))


@pytest.mark.parametrize(
    ("ours", "options", "message"),
    [
        (dictionary(8, site="resid_pre", block=0), {}, r"reads 8 .*'embedding': 16"),
        (SAE, {"site": "mlp_post"}, r"along 'embedding', but .*'neurons'"),
        (SAE, {"site": "pattern"}, "No dictionary can read the site 'pattern'"),
        (SAE, {"site": "nowhere"}, "no site 'nowhere'"),
        (SAE, {"block": 3}, "no block 3"),
        (SAE, {"site": "embed", "block": 0}, "outside the blocks"),
        (dictionary(), {}, "names no site"),
        (dictionary(site="resid_pre"), {}, "names no block"),
        (dictionary(transcoder=True, block=0), {"site": "z"}, "A transcoder reads"),
        (dataclasses.replace(SAE, reads_before_gain=True), {}, "only a transcoder"),
    ],
)
def test_dictionaries_that_do_not_fit(ours, options, message):
    with pytest.raises(ValueError, match=message):
        pj.lm.splice(MODEL, ours, **options)


def test_sites_that_are_gone_without_the_error_term():
    model = pj.lm.splice(MODEL, dictionary(transcoder=True, block=1), error=False)
    for site in "error", "mlp_post":
        with pytest.raises(ValueError, match=f"no site '{site}'"):
            pj.lm.at(model, site, block=1)
    assert pj.lm.at(model, "mlp_post").count() == 2


def test_the_log_names_a_features_site():
    model = pj.Jitted(SPLICED)
    model(TOKENS)
    edited = pj.lm.at(model, "features").insert_after(pj.Steer(np.float32(2)))
    assert "block 1, resid_pre, features" in str(pj.explain(edited, (TOKENS,)))


@pytest.mark.full  # `test_padded_batches_and_generation` stands for it.
@pytest.mark.parametrize("kind", ["relu", "jump_relu", "top_k", "gated"])
def test_a_new_length_compiles_nothing(kind):
    ours = dictionary(kind=kind, k=3 if kind == "top_k" else None, transcoder=True)
    model = pj.lm.splice(pj.lm.linearize(ABLATED), ours, block=2)
    model = pj.Bucketed(pj.Jitted(model), sizes=(8,))
    sites = ["features", "error", "mlp_scale"]

    def use(tokens):
        model(tokens)
        pj.lm.activations(model, tokens, sites)
        return pj.lm.activations(model, tokens, sites, measure=measure).gradients

    use(named([3, 4, 5, 6, 7]))
    tokens = named([3, 4, 5, 6, 7, 8])
    with compiles() as seen:
        found = use(tokens)
    assert seen.count == 0
    plain = pj.lm.activations(pj.unwrap(model), tokens, sites, measure=measure)
    close(found["features"], plain.gradients["features"])


@pytest.mark.full  # Other tests have each of these tools with other edits.
def test_logit_attribution_and_edges_with_a_transcoder():
    model = pj.lm.splice(pj.Jitted(MODEL), dictionary(transcoder=True, block=1))
    model = pj.lm.at(model, "features").insert_after(HALF_OFF)
    shares = pj.lm.logit_attribution(model, TOKENS, 7)
    np.testing.assert_allclose(shares["edits"].data_array, 0, atol=1e-4)
    other = TOKENS[{"seq": pz.slice[::-1]}]
    close(pj.lm.patch_edges(model, other, 1.0)(TOKENS), model(other))
    with pytest.raises(ValueError, match="A Spliced changes the stream"):
        pj.lm.edges(SPLICED)


@pytest.mark.torch
@pytest.mark.full  # `test_autoencoders_and_transcoders_are_hooks` stands for it.
def test_sixteen_bits(gpt2_pair):
    _, hooked = gpt2_pair
    model = pj.Jitted(pj.lm.load(hooked.reference, dtype="bfloat16"))
    ours = dictionary(32, site="resid_post", block=1)
    spliced = pj.lm.splice(model, ours)
    tokens = named(IDS)
    close(spliced(tokens).astype("float32"), model(tokens).astype("float32"), 0)
    ablated = pj.lm.at(spliced, "features").insert_after(HALF_OFF)
    assert ablated(tokens).dtype == "bfloat16"
    stream = pj.lm.activations(model, tokens, "resid_post", block=1)["resid_post"]
    found = pj.lm.activations(spliced, tokens, "features", block=1)["features"]
    assert found.dtype == "float32"
    close(found, ours.encode(stream))

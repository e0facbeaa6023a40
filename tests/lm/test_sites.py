"""Named sites on wrapped and edited models, in batches and in generation."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import (
    TransformerBlock,
    TransformerFeedForward,
)
from penzai.toolshed import lora
from penzai.toolshed.gradient_checkpointing import Checkpointed
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj
from penzai_jit.lm._sites.names import OUTSIDE_BLOCKS
from penzai_jit.lm._sites.placing import with_sites

from ..helpers import compiles, tokens, transformer
from .edits import alone, assert_rows, batch_of, named

MODEL = transformer(3, query_head_multiplier=2)  # Penzai's class, with grouped queries.
TOKENS = tokens()
ROWS = [[3, 17, 5, 31, 8], [9, 4, 12]]
SITES = [
    x.name
    for x in pz.select(with_sites(transformer(1)))
    .at_instances_of(pj.lm.Site)
    .get_sequence()
]
VECTOR = pz.nx.wrap(np.linspace(-1, 1, 16, dtype=np.float32), "embedding")
WITHOUT_HEAD = pj.Patch(0.0, where=pz.nx.arange("heads", 4) == 1)


def close(a, b, tolerance=1e-4):
    a, b = a.canonicalize(), (0 * a + b).canonicalize()
    np.testing.assert_allclose(a.data_array, b.data_array, atol=tolerance)


def value(model, site, block=1):
    return pj.lm.activations(model, TOKENS, site, block=block)[site]


def select(cls, block=1, model=MODEL):
    blocks = pz.select(model).at_instances_of(TransformerBlock)
    return blocks.pick_nth_selected(block).at_instances_of(cls)


def with_adapters(model):
    """A low-rank adapter that is not zero, beside each matrix."""
    blocks = pz.select(model).at_instances_of(TransformerBlock)
    linears = blocks.at_instances_of(pz.nn.Linear).where(lambda x: x.in_axis_names)
    model = lora.loraify_linears_in_selection(linears, 2, jax.random.key(0))
    for weight in pz.unbind_params(model)[1]:
        weight.value += 0.1 * weight.label.endswith("LoRA_B.weights")
    return model


def test_a_copy_costs_no_compile_and_is_made_once():
    model = pj.Jitted(pj.lm.LanguageModel(MODEL.body, MODEL.metadata))
    structure = jax.tree.structure(MODEL)
    expected = model(TOKENS)
    copy = pj.lm.at(model, "result").deselect()
    with compiles() as seen:
        found = copy(TOKENS)
    assert seen.count == 0
    close(found, expected, 0)
    assert jax.tree.structure(MODEL) == structure
    assert len(SITES) == 24
    for site in SITES:
        edited = pj.lm.at(copy, site).insert_after(pj.Steer(1.0))
        again = pj.lm.at(edited, site).deselect()
        assert jax.tree.structure(again) == jax.tree.structure(edited)
    selections = [pj.lm.at(model, "z", [2, 0]), pj.lm.at(model, "embed")]
    values = pj.record(selections, args=(TOKENS,)).values
    close(pz.nx.stack(values[:2], "block"), value(model, "z", [2, 0]))
    close(values[0], value(model, "z", -1))


@pytest.mark.costly
@pytest.mark.parametrize("site", ["resid_pre", "resid_post", "k", "result"])
def test_a_moved_edit_compiles_nothing(site):
    model = pj.Jitted(MODEL)
    edited = [pj.lm.at(model, site, i).insert_after(pj.Steer(0.5)) for i in range(3)]
    edited[1](TOKENS)
    with compiles() as seen:
        edited[2](TOKENS), site == "resid_pre" or edited[0](TOKENS)
    assert seen.count == 0


def test_each_value_patches_back_and_includes_its_edits():
    model = pj.OnNumpy(MODEL)
    found = pj.lm.activations(model, TOKENS, SITES, block=1)
    for site, own in found.items():
        block = None if site in OUTSIDE_BLOCKS else 1
        edited = pj.lm.at(model, site, block).insert_after(pj.Patch(0.5 * own))
        edited = pj.after(pj.lm.at(edited, site, block), pj.Steer(0.5 * own))
        again = pj.lm.activations(edited, TOKENS, {site, "logits"}, block=1)
        close(again[site], own), close(again["logits"], found["logits"])


@pytest.mark.costly
@pytest.mark.parametrize("is_sited", [False, True])
@pytest.mark.parametrize(
    ("cls", "site"),
    [
        (pz.nn.Softmax, "pattern"),
        (pz.nn.Attention, "attn_out"),
        (pz.nn.Elementwise, "mlp_pre"),
        (TransformerFeedForward, "mlp_out"),
        (TransformerBlock, "resid_post"),
    ],
)
def test_a_site_includes_edits_that_were_made_by_class(cls, site, is_sited):
    model = pj.lm.at(MODEL, "z").deselect() if is_sited else MODEL
    part = select(cls, model=model)
    edit = pz.nn.ConstantRescale(2.0)
    ways = (
        [part.insert_before]
        if site == "mlp_pre"
        else [
            part.insert_after,
            lambda x: pj.after(part, x),
            lambda x: part.apply(lambda node: pz.nn.Sequential([node, x])),
        ]
    )
    for way in ways:
        close(value(pj.OnNumpy(way(edit)), site), 2 * value(pj.OnNumpy(MODEL), site))


@pytest.mark.parametrize("wrap", [pj.Jitted, Checkpointed])
def test_wrapped_parts(wrap):
    for cls in TransformerBlock, pz.nn.Attention:
        close(value(select(cls).apply(wrap), "z"), value(MODEL, "z"))


def test_a_knockout_is_the_same_at_z_result_and_pattern():
    sites = (pj.lm.at(pj.Jitted(MODEL), x, -1) for x in ("z", "result", "pattern"))
    first, *others = (x.insert_after(WITHOUT_HEAD)(TOKENS) for x in sites)
    assert abs(first - MODEL(TOKENS)).data_array.max() > 1e-2
    for other in others:
        close(other, first)


@pytest.mark.costly
@pytest.mark.parametrize("site", ["rot_k", "pattern", "result", "resid_pre"])
def test_batches_buckets_and_generation(site):
    edit = pj.Steer(0.3, positions=slice(1, None))
    edit = pj.Patch(0.0, WITHOUT_HEAD.where) if site == "pattern" else edit
    saved = pz.StateVariable(None)
    edits = pz.nn.Sequential([edit, SaveIntermediate(saved)])
    model = pj.lm.at(pj.Jitted(MODEL), site, 1).insert_after(edits)
    batch = batch_of(ROWS)
    assert_rows(pj.Bucketed(model)(batch), batch.mask, [alone(model, x) for x in ROWS])
    new = pj.lm.generate(model, batch, max_new_tokens=3)[{"batch": 0}]
    generated = saved.value[{"batch": 0}]
    whole = named([*ROWS[0], *new.unwrap("seq")[:2].tolist()])
    found = pj.lm.activations(pj.Bucketed(model), whole, [site, "logits"], block=1)
    close(generated, found[site])
    best = found["logits"].unwrap("seq", "vocabulary").argmax(-1)[-3:]
    assert best.tolist() == new.unwrap("seq").tolist()


def test_gradients_and_stopping_early():
    def measure(logits):
        return logits[{"seq": -1, "vocabulary": 3}].unwrap()

    found = pj.lm.activations(MODEL, TOKENS, ["v", "embed"], block=[1], measure=measure)
    site = pj.lm.at(pj.Jitted(MODEL), "v", 1)
    own = found["v"][{"block": 0}]
    slope = jax.grad(lambda x: measure(site.insert_after(pj.Patch(x))(TOKENS)))(own)
    close(found.gradients["v"][{"block": 0}], slope)
    assert pickle.loads(pickle.dumps(found)).gradients.keys() == {"v", "embed"}
    seen = []
    hooked = pj.lm.at(MODEL, "mlp_pre", 1).insert_after(pj.FromNumpy(seen.append))
    assert (
        pj.lm.activations(hooked, TOKENS, ["z", "resid_pre"], block=1).gradients is None
    )
    assert not seen


def test_a_sweep_over_heads():
    def edit(node, head):
        return pz.nn.Sequential([node, pj.Patch(0.0, pz.nx.arange("heads", 4) == head)])

    def measure(logits):
        return logits[{"seq": -1, "vocabulary": 3}]

    sites = pj.lm.at(MODEL, "z", [2, 0])
    found = pj.sweep(sites, edit, values=range(4), args=(TOKENS,), measure=measure)
    edited = pj.lm.at(MODEL, "z", 2).insert_after(WITHOUT_HEAD)
    close(found[{"site": 0, "value": 1}], measure(edited(TOKENS)))


def test_low_rank_adapters_and_frozen_weights():
    model = pz.freeze_params(with_adapters(MODEL))
    found = pj.lm.activations(model, TOKENS, ["z", "result", "attn_out"], block=1)
    matrix = pj.lm.weights(model, "o", 1)
    assert abs(matrix - pj.lm.weights(MODEL, "o", 1)).data_array.max() > 1e-2
    close((found["z"] * matrix).untag("projection").sum(), found["result"])
    close(found["result"].untag("heads").sum(), found["attn_out"])
    close(pj.lm.logit_attribution(model, TOKENS, 3)["edits"], 0)


def test_the_loss_of_a_batch_and_its_gradient():
    model = pj.Jitted(MODEL)
    batch = batch_of(ROWS)
    first, second = (pj.lm.loss(model, named(x)) for x in ROWS)
    np.testing.assert_allclose(
        pj.lm.loss(model, batch), (4 * first + 2 * second) / 6, 1e-5
    )
    frozen = pz.freeze_params(model)
    slopes = jax.tree.leaves(jax.grad(pj.lm.loss)(frozen, batch))
    assert all(jnp.isfinite(x).all() for x in slopes) and any(x.any() for x in slopes)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("site", "block", "edit", "is_an_edit"),
    [
        ("resid_post", 1, pj.Steer(VECTOR), True),
        ("resid_pre", 0, pj.Project(VECTOR), True),
        ("attn_out", 2, pj.Patch(0.0), True),
        ("final_norm", None, pj.Steer(VECTOR), True),
        ("logits", None, pj.Steer(2.0), True),
        ("embed", None, pj.Steer(VECTOR), False),
        ("z", 1, WITHOUT_HEAD, False),
        ("result", 1, WITHOUT_HEAD, False),
        ("mlp_out", 1, pj.Patch(0.0), False),
    ],
)
def test_attribution_with_edits(site, block, edit, is_an_edit):
    model = pj.lm.at(pj.OnNumpy(MODEL), site, block).insert_after(edit)
    batch = batch_of(ROWS)
    target = pz.nx.wrap([[3, 4], [5, 6]], "batch", "answer")
    shares = pj.lm.logit_attribution(model, batch, target)
    parts = (
        x.untag(*x.named_shape.keys() & {"block", "heads"}) for x in shares.values()
    )
    close(sum(x.sum() for x in parts), model(batch)[{"vocabulary": target}])
    assert (abs(shares["edits"]).data_array.max() > 1e-3) == is_an_edit
    if edit is WITHOUT_HEAD:
        close(shares["heads"][{"block": 1, "heads": 1}], 0)


def test_a_share_is_what_scaling_its_source_changes():
    found = pj.lm.activations(MODEL, TOKENS, ["result", "resid_post"])
    stream = found["resid_post"][{"block": 2}]
    part = found["result"][{"block": 1, "heads": 2}]

    def unscaled(x):
        size = pz.nx.nmap(jnp.sqrt)((x * x).untag("embedding").mean() + 1e-6)
        return pj.lm.unembed(MODEL, x)[{"vocabulary": 3}] * size, size

    share = pj.lm.logit_attribution(MODEL, TOKENS, 3)["heads"][{"block": 1, "heads": 2}]
    close(share, unscaled(part)[0] / unscaled(stream)[1])


WITH_POST_NORMS = transformer(1, use_post_attn_norm=True)


def division_in(model, label):
    """The `RMSStandardize` of the norm whose scale has a label."""
    norms = pz.select(model).at_instances_of(pz.nn.RMSLayerNorm)
    norm = norms.where(lambda x: label in pz.unbind_params(x)[1][0].label)
    return norm.at_instances_of(pz.nn.RMSStandardize)


@pytest.mark.costly
@pytest.mark.parametrize("label", ["final_norm", "post_attention_norm"])
@pytest.mark.parametrize(
    "replace",
    [
        lambda division: division.set(pz.nn.Identity()),
        lambda division: division.remove_from_parent(),
        lambda division: division.set(pz.nn.ConstantRescale(0.3)),
        lambda division: division.set(pz.nn.Standardize("embedding")),
    ],
)
def test_attribution_after_a_norms_division_was_replaced(replace, label):
    model = pj.OnNumpy(replace(division_in(WITH_POST_NORMS, label)))
    shares = pj.lm.logit_attribution(model, TOKENS, 3)
    total = shares["embed"] + shares["bias"] + shares["mlp"].untag("block").sum()
    total += shares["heads"].untag("block", "heads").sum()
    close(total, model(TOKENS)[{"vocabulary": 3}])
    assert shares["bias"].named_shape == {"seq": 5}


@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class HalvingStandardize(pz.nn.RMSStandardize):
    def __call__(self, x, **side_inputs):
        return super().__call__(x) / 2


@pytest.mark.parametrize(
    ("label", "title"),
    [("final_norm", "The final norm"), ("post_attention_norm", "attention of block 0")],
)
@pytest.mark.parametrize(
    "layer",
    [
        pz.nn.Elementwise(jnp.tanh),
        pz.nn.RMSStandardize(("seq", "embedding")),
        HalvingStandardize("embedding"),
    ],
)
def test_attribution_names_a_norm_whose_division_is_unknown(layer, label, title):
    model = division_in(WITH_POST_NORMS, label).set(layer)
    message = rf"{title} .* {type(layer).__name__} at \.body.*\n.*Identity"
    with pytest.raises(ValueError, match=message):
        pj.lm.logit_attribution(model, TOKENS, 3)
    if label == "post_attention_norm":
        with pytest.raises(ValueError, match="RMSLayerNorm changes the stream"):
            pj.lm.edges(model)


def test_attribution_names_a_norm_that_was_taken_apart():
    norms = pz.select(WITH_POST_NORMS).at_instances_of(pz.nn.RMSLayerNorm)
    model = norms.pick_nth_selected(1).apply(lambda x: pz.nn.Sequential(x.sublayers))
    with pytest.raises(ValueError, match=r"block 0 has been replaced.*\n.*Keep"):
        pj.lm.logit_attribution(model, TOKENS, 3)


def test_pickles():
    edited = pj.lm.at(pj.Jitted(MODEL), "result", 1).insert_after(WITHOUT_HEAD)
    edited = pz.select(edited).at_instances_of(pz.nn.Elementwise).set(pz.nn.Identity())
    data = pickle.dumps(edited)
    assert b"_sites" not in data
    close(pickle.loads(data)(TOKENS), edited(TOKENS), 0)


STACKED = (
    pz.select(MODEL)
    .at(lambda m: m.body.sublayers)
    .apply(lambda x: [x[0], pz.nn.NamedGroup("blocks", x[1:4]), *x[4:]])
)
NO_MLP = select(TransformerFeedForward).set(pz.nn.Identity())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: pj.lm.at(MODEL, "hook_z"),
            "no site 'hook_z'.\nIts sites are: embed, ",
        ),
        (lambda: pj.lm.at(NO_MLP, "mlp_post", 1), "Block 1 has no site.*\n.*mlp_out"),
        (lambda: pj.lm.at(MODEL, "z", 3), "no block 3.\nIts blocks are 0 to 2"),
        (lambda: pj.lm.at(MODEL, "z", [0, -3]), "without repeats"),
        (lambda: pj.lm.at(MODEL, "z", True), "block must be"),
        (lambda: pj.lm.at(MODEL, "z", []), "block must be"),
        (lambda: pj.lm.at(MODEL, ["z"]), "site must be"),
        (lambda: pj.lm.at(MODEL, "embed", 0), "outside the blocks"),
        (lambda: pj.lm.at(MODEL.body, "z"), "must be a Penzai TransformerLM"),
        (lambda: pj.lm.at(STACKED, "z"), "cannot be numbered"),
        (lambda: pj.lm.activations(MODEL, TOKENS, []), "sites must be"),
        (lambda: pj.lm.activations(MODEL, "Hello", "z"), "tokenizer.encode"),
        (lambda: pj.lm.activations(MODEL, TOKENS + 40, "z"), "has the token 41"),
        (lambda: pj.lm.weights(NO_MLP, "mlp_in"), "Block 1 has no weights"),
        (lambda: pj.lm.unembed(MODEL, jnp.ones(16)), "stream must be"),
        (lambda: pj.lm.loss(MODEL, tokens(1)), "No text has two tokens"),
        (lambda: pj.lm.logit_attribution(MODEL, TOKENS, " a"), "token_id"),
        (lambda: pj.lm.logit_attribution(MODEL, TOKENS, -1), "has the token -1"),
        (lambda: pj.lm.logit_attribution(MODEL, TOKENS, tokens(2)), "target must be"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

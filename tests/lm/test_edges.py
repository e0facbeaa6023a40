"""Patching edges, and estimating the effect of that."""

import pickle

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock
from penzai.toolshed.save_intermediates import SaveIntermediate

import penzai_jit as pj

from ..helpers import compiles, transformer
from .edits import batch_of, named
from .test_sites import MODEL, VECTOR, WITHOUT_HEAD, close, select, with_adapters

ROWS = [[3, 17, 5, 31, 8], [9, 4, 12]]
OTHER_ROWS = [[3, 2, 5, 1, 8], [7, 7, 12]]
BATCH = batch_of(ROWS)
OTHERS = batch_of(OTHER_ROWS)
TOKENS = named(ROWS[0])
OTHER = named(OTHER_ROWS[0])
EDGES = pj.lm.edges(MODEL)
MASK = pz.nx.wrap(
    np.random.default_rng(0).random((16, 28), np.float32), "source", "destination"
)


def measure(logits):
    chosen = logits[{"seq": BATCH.last if "batch" in logits.named_shape else -1}]
    return jax.numpy.sin(chosen[{"vocabulary": 3}].data_array).sum()


def test_names():
    assert EDGES.sources[:6] == ("embed", "a0.h0", "a0.h1", "a0.h2", "a0.h3", "m0")
    assert EDGES.destinations[3:6] == ("a0.h3.q", "a0.h0.k", "a0.h1.k")
    assert EDGES.destinations[-2:] == ("m2", "logits")
    mask = EDGES.between(["a1.*", "embed"], "a1.h1.v") * 2.0
    assert EDGES.strongest(mask) == [("embed", "a1.h1.v", 2.0)]
    assert pickle.loads(pickle.dumps(EDGES)).sources == EDGES.sources


def edited(model):
    model = pj.lm.at(with_adapters(model), "result", 0).insert_after(WITHOUT_HEAD)
    for site in "resid_pre", "attn_out", "resid_mid", "resid_post", "final_norm":
        model = pj.after(pj.lm.at(model, site), pj.Steer(VECTOR, positions=1))
    model = pj.lm.at(model, "mlp_out").insert_after(pj.Project(VECTOR))
    return pj.lm.at(model, "q").insert_after(lambda x, **_: x - x.untag("seq").mean())


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [pj.OnNumpy, lambda x: pj.Bucketed(pj.Jitted(x))])
@pytest.mark.slow
def test_an_edited_model_on_a_padded_batch(wrap):
    model = wrap(edited(MODEL))
    for mask, given in (False, BATCH), (1.0, OTHERS):
        found = pj.lm.patch_edges(model, OTHERS, mask)(BATCH)
        close(
            found * BATCH.mask, pj.OnNumpy(pj.unwrap(model))(given) * BATCH.mask, 1e-3
        )
    found = pj.lm.patch_edges(model, OTHERS, MASK)(BATCH)
    tokens, other = (named(x[1]) for x in (ROWS, OTHER_ROWS))
    alone = pj.lm.patch_edges(model, other, MASK)(tokens)
    close(found[{"batch": 1, "seq": pz.slice[:3]}], alone, 1e-3)


@pytest.mark.costly
@pytest.mark.parametrize(
    "model", [pj.Jitted(edited(MODEL)), pj.OnNumpy(transformer(2, num_kv_heads=1))]
)
@pytest.mark.slow
@pytest.mark.full  # The next test stands for it.
def test_attribution_is_the_gradient_by_the_mask(model):
    slope = jax.grad(lambda x: measure(pj.lm.patch_edges(model, OTHERS, x)(BATCH)))
    ones = 1.0 + 0 * pj.lm.edges(model).exists
    first = slope(0 * ones)
    second = slope(0.5 * ones)
    assert abs(first).data_array.max() > 1e-2
    close(pj.lm.edge_attribution(model, BATCH, OTHERS, measure), first)
    found = pj.lm.edge_attribution(model, BATCH, OTHERS, measure, steps=2)
    close(found, (first + second) / 2)


@pytest.mark.slow
def test_many_steps_add_up_to_the_change_and_leave_state_alone():
    saved = pz.StateVariable(None)
    model = pj.lm.at(pj.Jitted(MODEL), "z", 1).insert_after(SaveIntermediate(saved))
    scores = pj.lm.edge_attribution(model, TOKENS, OTHER, measure, steps=64)
    assert saved.value is None
    change = measure(model(OTHER)) - measure(model(TOKENS))
    np.testing.assert_allclose(scores.data_array.sum(), change, atol=0.05)


def test_programs_depend_on_neither_the_depth_nor_the_mask():
    def run(model, mask):
        pj.lm.patch_edges(model, OTHER, mask)(TOKENS)
        pj.lm.edge_attribution(model, TOKENS, OTHER, measure)

    counts = []
    for depth in 7, 15:
        model = pj.Jitted(transformer(depth))
        pj.clear_cache()
        with pj.watch() as log:
            run(model, 0.5)
        counts.append(log.compiles)
    assert counts[0] == counts[1]
    mask = pj.lm.edges(model).exists
    with compiles() as seen:
        run(model, mask)
    assert seen.count == 0


@pytest.mark.slow
def test_a_sweep_and_reuse_skip_what_a_mask_leaves_alone():
    model = pj.Jitted(MODEL, reuse=True)
    masks = [EDGES.between(x, "logits") for x in ("a0.h1", "m1", "a2.h0")]
    with pj.watch() as log:
        expected = [measure(pj.lm.patch_edges(model, OTHER, x)(TOKENS)) for x in masks]
    assert sum(x.runs for x in log.runs[-1]) == len(EDGES.sources) // 5 + 2
    found = pj.sweep(
        pz.select(pj.Jitted(MODEL)),
        lambda whole, mask: pj.lm.patch_edges(whole, OTHER, mask),
        values=masks,
        args=(TOKENS,),
        measure=measure,
    )
    np.testing.assert_allclose(found.unwrap("site", "value")[0], expected, atol=1e-5)


@pytest.mark.slow
def test_the_tools_take_a_patched_model():
    patched = pj.lm.patch_edges(pj.Jitted(MODEL), OTHER, EDGES.between("*", "a1.h2.q"))
    ours, own, other = (
        pj.lm.activations(x, tokens, "q", block=1)["q"]
        for x, tokens in [(patched, TOKENS), (MODEL, TOKENS), (MODEL, OTHER)]
    )
    close(ours, pz.nx.nmap(jax.numpy.where)(pz.nx.arange("heads", 4) == 2, other, own))
    unpatched = pj.lm.patch_edges(MODEL, OTHER, 0)
    np.testing.assert_allclose(
        *(pj.lm.loss(x, TOKENS) for x in (unpatched, MODEL)), 1e-5
    )


ONE_BLOCK = transformer(1)


@pytest.mark.costly
@pytest.mark.parametrize(
    ("wrap", "prompts", "others"),
    [(pj.Jitted, TOKENS, OTHER), (jax.jit, BATCH, OTHERS)],
)
def test_a_mask_trains_in_a_compiled_step_that_closes_over_its_prompts(
    wrap, prompts, others
):
    def loss(mask):
        allowed = pj.lm.edges(ONE_BLOCK).between("*", "*")
        return measure(pj.lm.patch_edges(ONE_BLOCK, others, mask * allowed)(prompts))

    @wrap
    def step(mask):
        value, slope = jax.value_and_grad(loss)(mask)
        return value, mask - 0.01 * slope

    def attribute():
        return pj.lm.edge_attribution(ONE_BLOCK, prompts, others, measure)

    first, mask = step(0.0 * pj.lm.edges(ONE_BLOCK).exists.astype(np.float32))
    assert step(mask)[0] < first
    close(wrap(attribute)(), mask / -0.01)


def test_a_compiled_step_refuses_prompts_of_other_lengths():
    others = batch_of([ROWS[0], [1, 2]])
    step = jax.jit(lambda mask: pj.lm.patch_edges(ONE_BLOCK, others, mask)(BATCH))
    with pytest.raises(ValueError, match="3 tokens in row 1, but other_tokens has 2"):
        step(0.5)


def test_attribution_through_a_norm_with_a_full_matrix():
    axes = {"embedding": 16}
    matrix = pz.nn.Linear.from_config("mixing", jax.random.key(0), axes, axes)
    norm = pz.select(ONE_BLOCK).at_instances_of(pz.nn.RMSLayerNorm).pick_nth_selected(0)
    model = pj.OnNumpy(norm.at(lambda x: x.sublayers[1]).set(matrix))
    slope = jax.grad(lambda x: measure(pj.lm.patch_edges(model, OTHER, x)(TOKENS)))
    scores = pj.lm.edge_attribution(model, TOKENS, OTHER, measure)
    close(scores, slope(0 * scores))


def test_rows_of_other_lengths_are_an_error_or_nan():
    patched = pj.lm.patch_edges(MODEL, batch_of([ROWS[0], [1, 2]]), 0.5)
    with pytest.raises(ValueError, match="3 tokens in row 1, but other_tokens has 2"):
        patched(BATCH)
    found = pj.Jitted(patched)(BATCH).unwrap("batch", "seq", "vocabulary")
    assert np.isfinite(found[0]).all() and np.isnan(found[1]).all()


def edges_with(site, edit):
    return pj.lm.edges(pj.lm.at(MODEL, site, 1).insert_after(edit))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: edges_with("resid_post", pj.Patch(0.0)), "A Patch .* block 1"),
        (lambda: edges_with("resid_mid", pj.Project(VECTOR)), "A Project .* block 1"),
        (lambda: edges_with("attn_out", pj.Patch(0.0)), "no longer a sum"),
        (lambda: pj.lm.edges(select(TransformerBlock).apply(pj.Jitted)), "Block 1 or"),
        (lambda: pj.lm.edges(select(pz.nn.Attention).apply(pj.Jitted)), "Block 1 or"),
        (lambda: pj.lm.patch_edges(MODEL, OTHER, MASK.data_array), "mask must be"),
        (
            lambda: pj.lm.patch_edges(MODEL, OTHER, pz.nx.ones({"source": 3})),
            "mask must",
        ),
        (lambda: pj.lm.patch_edges(MODEL, OTHER, "all"), "mask must be"),
        (lambda: pj.lm.patch_edges(MODEL, "text", 0), "other_tokens must be"),
        (lambda: pj.lm.patch_edges(MODEL, OTHER + 40, 0), "has the token 43"),
        (lambda: pj.lm.patch_edges(MODEL, OTHERS, 0)(TOKENS), "equal length"),
        (lambda: pj.lm.edge_attribution(MODEL, TOKENS, OTHER, abs), "one real number"),
        (lambda: pj.lm.edge_attribution(MODEL, TOKENS, OTHER, abs, steps=0), "steps"),
        (lambda: EDGES.between("a1.h9", "logits"), "no source 'a1.h9'.\n.*a1.h"),
        (lambda: EDGES.show(MASK * np.nan), "NaN"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()

"""Sites that users add with `Mark`, and the sites of the norms."""

import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj
from penzai_jit.lm import Mark

from ..helpers import compiles
from .edits import named
from .test_sites import MODEL, TOKENS, VECTOR, close, select, value


@pz.pytree_dataclass
class Halving(pz.nn.Layer):
    """A user's layer with a site inside it."""

    inside: pz.nn.Layer

    def __call__(self, x, /, **side_inputs):
        return self.inside(x / 2, **side_inputs) * 2


def marked(site, block=None, model=MODEL, name="mine"):
    return pj.lm.at(model, site, block).insert_after(Mark(name))


@pytest.mark.costly("resid_pre")
@pytest.mark.parametrize("site", ["resid_pre", "resid_post", "z", "mlp_scale"])
def test_a_mark_belongs_to_its_sites_block(site):
    model = marked(site, 1)
    close(value(model, "mine"), value(MODEL, site))
    with pytest.raises(ValueError, match="Block 2 has no site 'mine'"):
        pj.lm.at(model, "mine", block=2)


def test_a_mark_in_a_users_layer_is_read_and_edited():
    model = pj.lm.at(MODEL, "resid_post", 1).insert_after(Halving(Mark("half")))
    close(value(model, "half"), value(MODEL, "resid_post") / 2)
    inside = pj.lm.at(model, "half").insert_after(pj.Steer(VECTOR))
    outside = pj.lm.at(MODEL, "resid_post", 1).insert_after(pj.Steer(2 * VECTOR))
    close(pj.Jitted(inside)(TOKENS), outside(TOKENS))


def test_the_block_of_a_mark_that_a_selection_inserted():
    blocks = pz.select(MODEL).at_instances_of(TransformerBlock)
    norms = pz.select(MODEL).at_instances_of(pz.nn.RMSLayerNorm)
    cases = [
        (select(pz.nn.Attention).insert_after(Mark("mine")), 1),
        (blocks.pick_nth_selected(2).insert_after(Mark("mine")), 2),
        (blocks.pick_nth_selected(0).insert_before(Mark("mine")), None),
        (norms.pick_nth_selected(6).insert_after(Mark("mine")), None),
        (marked("logits"), None),
    ]
    for model, block in cases:
        assert pj.lm.at(model, "mine").sites[0][1] == ("mine", block)
    with pytest.raises(ValueError, match="outside the blocks"):
        pj.lm.at(marked("embed"), "mine", block=0)


def test_all_blocks_are_those_with_the_mark():
    model = marked("final_norm", model=marked("mlp_out", [2, 0]), name="end")
    found = pj.lm.activations(model, TOKENS, ["mine", "end", "mlp_out", "final_norm"])
    close(found["mine"], found["mlp_out"][{"block": pz.slice[::2]}])
    close(found["end"], found["final_norm"])


def test_marks_in_generation():
    model = marked("embed", model=marked("mlp_out", 1), name="start")
    sites = ["mine", "start", "mlp_out", "embed"]
    steps = pj.lm.generate_steps(
        pj.Jitted(model), named([3, 17, 5]), max_new_tokens=2, sites=sites, block=1
    )
    for step in steps:
        close(step.activations["mine"], step.activations["mlp_out"])
        close(step.activations["start"], step.activations["embed"])


def test_an_idle_mark_costs_no_compile():
    pj.Jitted(pj.lm.at(MODEL, "z").deselect())(TOKENS)
    model = pj.Jitted(select(pz.nn.Attention).insert_after(Mark("mine")))
    with compiles() as seen:
        pj.lm.at(model, "mlp_scale").deselect()(TOKENS)
    assert seen.count == 0


def test_names_that_would_be_ambiguous():
    with pytest.raises(ValueError, match="not that of a model's own site"):
        Mark("resid_pre")
    with pytest.raises(TypeError, match="name must be a string"):
        Mark(3)
    twice = marked("z", 1, marked("q", 1))
    with pytest.raises(ValueError, match=r"Block 1 has 2 sites.*\n.*name of its own"):
        pj.lm.at(twice, "mine")
    with pytest.raises(ValueError, match="outside its blocks, and also in them"):
        pj.lm.at(marked("embed", model=marked("z", 1)), "mine")
    dotted = marked("z", 1, marked("q", 1, name="a.mine"), name="b.mine")
    with pytest.raises(ValueError, match=r"Ask for 'a\.mine' or 'b\.mine'"):
        pj.lm.at(dotted, "mine")
    assert pj.lm.at(dotted, "b.mine").count() == 1


@pytest.mark.costly("mlp")
@pytest.mark.parametrize("part", ["attn", "mlp", "final"])
def test_an_edited_scale_is_what_the_norm_divides_by(part):
    block = None if part == "final" else 1
    scale = value(MODEL, f"{part}_scale", block)
    edited = pj.lm.at(MODEL, f"{part}_scale", block).insert_after(pj.Patch(4 * scale))
    normalized = value(MODEL, f"{part}_norm", block)
    close(value(edited, f"{part}_norm", block), normalized / 4)


def test_the_readouts_with_an_edited_final_scale():
    edited = pj.lm.at(MODEL, "final_scale").insert_after(pj.Patch(3.0))
    stream = value(MODEL, "resid_post", block=-1)
    close(pj.lm.unembed(edited, stream), MODEL(TOKENS))
    shares = pj.lm.logit_attribution(edited, TOKENS, 7)
    np.testing.assert_allclose(shares["edits"].data_array, 0, atol=1e-4)
    plain = pj.lm.logit_attribution(MODEL, TOKENS, 7)
    close(shares["mlp"] * 3, plain["mlp"] * value(MODEL, "final_scale", None))

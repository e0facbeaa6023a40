"""Logs, explanations and errors name a place as the user would."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import treescope
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock

import penzai_jit as pj
from penzai_jit._tree.place_names import PlaceNames

from ..helpers import ones, tokens, transformer

STEER = pj.Steer(jnp.array(0.1))


@pytest.fixture(scope="module")
def plain():
    return transformer(3)


def traced(body, **options):
    """A wrapper that later ones are compared with. Nothing is compiled."""
    model = pj.Jitted(body, **options)
    pj.lower(model, (tokens(),))
    return model


def block_of(model, index):
    return pz.select(model).at_instances_of(TransformerBlock).pick_nth_selected(index)


def explained(model):
    return [x.strip() for x in repr(pj.explain(model, (tokens(),))).splitlines()[1:]]


def test_an_edit_at_each_kind_of_site(plain):
    model = traced(plain)
    for site in "resid_pre", "q", "z", "result", "resid_mid", "mlp_pre", "resid_post":
        for block in 0, 2:
            edit, compiles = explained(pj.lm.at(model, site, block).insert_after(STEER))
            assert edit == f"block {block}, {site}: Steer inserted"
            assert f"programs: block {block}" in compiles
    for site in "embed", "final_norm", "logits":
        edited = pj.lm.at(model, site).insert_after(STEER)
        assert explained(edited)[0] == f"{site}: Steer inserted"


def test_other_edits_beside_those_at_sites(plain):
    model = traced(plain)
    steered = pj.lm.at(model, "z", block=1).insert_after(STEER)
    softmax = block_of(steered, 1).at_instances_of(pz.nn.Softmax)
    assert explained(softmax.remove_from_parent())[:-1] == [
        "block 1, z: Steer inserted",
        "block 1, Attention: Softmax removed",
    ]
    shorter = block_of(model, 1).remove_from_parent()
    assert explained(shorter)[0] == "block 1: TransformerBlock removed"
    activation = block_of(model, 2).at_instances_of(pz.nn.Elementwise)
    assert explained(activation.set(pz.nn.Elementwise(jax.nn.relu))) == [
        "block 2, TransformerFeedForward, Elementwise.fn: silu -> relu",
        "It will compile, unless it has equal programs: block 2",
    ]


def test_an_edit_that_has_moved(plain):
    traced(pj.lm.at(plain, "z", block=0).insert_after(STEER))
    moved = pj.lm.at(pj.Jitted(plain), "resid_post", block=1).insert_after(STEER)
    assert explained(moved)[:-1] == [
        "block 1, resid_post: Steer inserted",
        "block 0, z: Steer removed",
    ]


def test_a_log_has_names_and_keeps_the_paths(plain):
    model = traced(plain, reuse=True)
    edited = pj.lm.at(model, "resid_post", block=1).insert_after(STEER)
    with pj.watch() as log:
        edited(tokens())
    (whole,) = [x for x in log.events if (x.kind, x.path) == ("trace", ".body")]
    assert whole.summary == "block 1, resid_post: Steer inserted"
    path, _, _ = whole.reason.partition(":")
    assert type(eval(f"edited{path}")) is pj.Steer
    compiled = {x.place: x.path for x in log.events if x.kind == "compile"}
    assert eval(f"edited{compiled['block 1, resid_post']}").name == "resid_post"
    assert "pieces, block 0 to block 2" in repr(log)
    assert "sublayers" not in repr(log)
    assert repr(pickle.loads(pickle.dumps(log))) == repr(log)
    assert path in log._repr_mimebundle_()["text/html"]
    assert path in treescope.render_to_html(log, compressed=False)


def test_a_lowering_names_its_programs(plain):
    assert "\n  block 0 and 2 more: " in repr(pj.lower(pj.Jitted(plain), (tokens(),)))


def test_an_error_names_its_layer(plain):
    edited = pj.lm.at(pj.Jitted(plain), "z", block=1).insert_after(pz.nn.Softmax("no"))
    with pytest.raises(ValueError, match="no") as caught:
        edited(tokens())
    path, name = caught.value.__notes__[:2]
    assert path.startswith("Raised in the layer at .body.body.sublayers[2]")
    assert name == "That is the Softmax in block 1, z."


def test_each_of_two_models_numbers_its_own_blocks(plain):
    both = pz.nn.BranchAndAddTogether([plain, plain])
    traced(both)
    softmax = block_of(pj.Jitted(both), 4).at_instances_of(pz.nn.Softmax)
    edit, _ = explained(softmax.remove_from_parent())
    assert edit == "block 1, Attention: Softmax removed"


class Block(eqx.Module):
    scale: int

    def __call__(self, x):
        return x * self.scale


class Stack(eqx.Module):
    blocks: list

    def __call__(self, x):
        for block in self.blocks:
            x = block(x)
        return x


def test_a_module_has_the_name_that_selects_it():
    pj.lower(pj.Jitted(Stack([Block(1), Block(1)])), (ones(),))
    edited = pj.Jitted(Stack([Block(1), Block(2)]))
    assert "blocks.1.scale: 1 -> 2" in repr(pj.explain(edited, (ones(),)))
    with pj.watch() as log:
        pj.lower(edited, (ones(),))
    assert pj.at_modules(edited, log.events[0].place).get() == Block(2)
    with pytest.raises(TypeError, match=r"That is the module 'blocks\.1'"):
        pj.Jitted(Stack([Block(1), Block(None)]))(ones())


@pytest.mark.full
@pytest.mark.torch
def test_a_translated_module_has_its_torch_name():
    torch = pytest.importorskip("torch")
    inner = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.ReLU())
    model = pj.translate_torch(torch.nn.Sequential(inner), args=(torch.ones(2, 4),))
    x = jnp.ones((2, 4))
    pj.lower(pj.Jitted(model), (x,))
    edited = pj.after(pj.at_modules(pj.Jitted(model), "0.1"), jnp.sin)
    assert "\n  0.1: TorchLayer -> an edited TorchLayer" in repr(
        pj.explain(edited, (x,))
    )


def test_nothing_is_named_while_nobody_watches(plain, monkeypatch):
    def refuse(*_):
        raise AssertionError("A name was looked up.")

    model = traced(plain)
    monkeypatch.setattr(PlaceNames, "_children_of", refuse)
    for block in 0, 1:
        traced(pj.lm.at(model.body, "z", block).insert_after(STEER))
    with pytest.raises(AssertionError, match="looked up"):
        explained(pj.lm.at(model, "z", block=2).insert_after(STEER))


def test_no_error_prints_a_whole_tree(plain):
    sites = pj.lm.at(plain, "z")
    for call, shown in [
        (lambda: pj.lm.activations(plain, tokens(), sites), "not a SiteSelection."),
        (lambda: pj.lm.activations(plain, tokens(), [sites]), "a list of 1 that"),
        (lambda: pj.lm.at(plain, "z", block=plain), "not a TransformerLM."),
        (lambda: pj.Jitted(abs, reuse=plain), "not a TransformerLM."),
    ]:
        with pytest.raises(TypeError, match=shown) as caught:
            call()
        assert len(str(caught.value)) < 250
    recording = pj.record(sites, args=(tokens(),), result=False)  # The fix it names.
    assert len(recording.values) == 3

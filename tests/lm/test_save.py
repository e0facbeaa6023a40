"""A saved model has the same bits, and an edit or an old folder is never lost."""

import dataclasses
import itertools
import json
import os
import pathlib
import pickle

import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer.model_parts import TransformerBlock
from penzai.toolshed import lora

import penzai_jit as pj

from ..helpers import assert_same, values
from .checkpoints import IDS, SETTINGS, as_matrix, logits_of, reference_of
from .edits import named

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def model():
    return pj.lm.load(reference_of("llama"))


def assert_opens(model, folder):
    import transformers

    reference, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    for own in model, pj.lm.load(folder):
        ours = as_matrix(pj.OnNumpy(own)(named(IDS)))
        np.testing.assert_allclose(ours, logits_of(reference), atol=1e-3)
    return reference


def contents(folder):
    found = folder.rglob("*")
    return {x.relative_to(folder): x.is_file() and x.read_bytes() for x in found}


@pytest.mark.costly
@pytest.mark.filterwarnings("ignore:The activations of gemma3")
@pytest.mark.parametrize("name", SETTINGS)
def test_every_family(name, tmp_path):
    reference = reference_of(name)
    reference.generation_config.eos_token_id = [5, 6]
    reference.save_pretrained(tmp_path / "source")
    for dtype in "bfloat16", "float16", "float32":
        model = pj.lm.load(tmp_path / "source", dtype=dtype)
        pj.lm.save(model, tmp_path)
        again = pj.lm.load(tmp_path, dtype=dtype)
        assert_same(values(again), values(model), 0)
    opened = assert_opens(model, tmp_path)
    assert type(opened).__name__ == opened.config.architectures[0]
    assert opened.generation_config.eos_token_id == [5, 6]
    np.testing.assert_allclose(logits_of(opened), logits_of(reference), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("llama", {"rope_theta": 500000, "rope_scaling": None}),
        (
            "llama",
            {"rope_theta": 50, "rope_scaling": {"type": "linear", "factor": 2.0}},
        ),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}),
        ("gemma3_text", {"rope_theta": 50.0, "rope_local_base_freq": 9.0}),
    ],
)
def test_a_config_of_transformers_4_keeps_its_spelling(tmp_path, name, spelling):
    reference_of(name).save_pretrained(tmp_path / "source")
    path = tmp_path / "source/config.json"
    fields = json.loads(path.read_text())
    del fields["rope_parameters"], fields["dtype"]
    fields |= {"torch_dtype": "float16", "transformers_version": "4.43.0", **spelling}
    path.write_text(json.dumps(fields))
    model = pj.lm.load(tmp_path / "source")
    pj.lm.save(model, tmp_path / "saved")
    saved = json.loads((tmp_path / "saved/config.json").read_text())
    assert saved == fields | {"torch_dtype": "float32"}
    assert_opens(model, tmp_path / "saved")


def test_shards_replace_one_file_and_back(model, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("Mine")
    pj.lm.save(pj.lm.load(reference_of("gpt2")), tmp_path)
    whole = set(contents(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr("penzai_jit.lm._loading.save._SHARD_BYTES", 30_000)
        pj.lm.save(model, tmp_path)
    assert len([*tmp_path.glob("model-*")]) > 2
    assert_opens(model, tmp_path)
    pj.lm.save(model, tmp_path)
    assert set(contents(tmp_path)) == whole
    assert len({x.stat().st_mode for x in tmp_path.iterdir()}) == 1


def test_other_weights_wrappers_and_idle_sites(model, tmp_path):
    def transposed(weight):
        value = (weight.value * 2).order_as(*reversed(weight.value.named_shape))
        return pz.Parameter(value=value, label="any " + weight.label)

    blocks = pz.select(model).at_instances_of(TransformerBlock)
    edited = blocks.at_instances_of(pz.Parameter).apply(transposed)
    table = pz.select(edited).at_instances_of(pz.nn.EmbeddingLookup)
    edited = table.at_instances_of(pz.Parameter).apply(transposed)  # That unties it.
    edited = pz.freeze_params(pj.lm.at(edited, "z").deselect())
    pj.lm.save(pickle.loads(pickle.dumps(pj.Bucketed(pj.Jitted(edited)))), tmp_path)
    assert not assert_opens(edited, tmp_path).config.tie_word_embeddings


def change(cls, **fields):
    def edit(model):
        first = pz.select(model).at_instances_of(cls).pick_nth_selected(1)
        return first.apply(lambda x: dataclasses.replace(x, **fields))

    return edit


def blocks_of(model):
    return pz.select(model).at_instances_of(TransformerBlock).pick_nth_selected(3)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        *(
            (lambda x, at=at: pj.lm.at(x, at).insert_after(pj.Steer(1.0)), "a Steer")
            for at in ("resid_post", "result", "mlp_pre", "logits")
        ),
        (lambda x: pj.after(blocks_of(x), pj.Patch(0.0)), "a Patch"),
        (lambda x: blocks_of(x).remove_from_parent(), "has a TransformerBlock"),
        (lambda x: blocks_of(x).insert_after(blocks_of(x).get()), "a TransformerBlock"),
        (change(pz.nn.RMSStandardize, epsilon=0.5), "epsilon is 0.5"),
        (change(pz.nn.ConstantRescale, by=2.0), "by is 2.0"),
        (change(pz.nn.Elementwise, fn=abs), "has fn="),
        (change(pj.lm.ApplyScaledRoPE, scale=2.0), "has scale=2.0"),
        (change(pz.nn.BranchAndMultiplyTogether, branches=[]), "other parts"),
        (
            change(
                pz.nn.Linear, weights=pz.ParameterValue(value=pz.nx.ones({}), label="a")
            ),
            "has the shape",
        ),
        (
            lambda x: lora.loraify_linears_in_selection(blocks_of(x), 2, None),
            "where its config has",
        ),
    ],
)
def test_an_edit_is_refused_with_its_path(model, tmp_path, edit, message):
    edited = pj.Jitted(edit(model))
    with pytest.raises(ValueError, match=message) as caught:
        pj.lm.save(edited, tmp_path / "new")
    path = str(caught.value).partition("because ")[2].split()[0]
    assert eval("edited" + path) is not None and not contents(tmp_path)


def test_frequencies_from_another_processor(model, tmp_path):
    rope = pz.select(model).at_instances_of(pj.lm.ApplyScaledRoPE).get_sequence()[0]
    frequencies = tuple(np.nextafter(rope.frequencies, 0).tolist())
    moved = change(pj.lm.ApplyScaledRoPE, frequencies=frequencies)(model)
    pj.lm.save(moved, tmp_path)
    assert_opens(moved, tmp_path)


def test_a_layer_around_the_model_is_refused(model, tmp_path):
    with pytest.raises(ValueError, match="it is a Sequential"):
        pj.lm.save(pz.nn.Sequential([model, pj.Steer(1.0)]), tmp_path)


def test_a_model_of_an_earlier_release(model, tmp_path):
    metadata = dataclasses.replace(model.metadata, config=None)
    old = dataclasses.replace(model, metadata=metadata)
    with pytest.raises(ValueError, match="no config") as caught:
        pj.lm.save(old, tmp_path)
    names = {"pz": pz, "model": old, "fresh": pj.lm.load(reference_of("llama"))}
    pj.lm.save(eval(str(caught.value).splitlines()[-1], names), tmp_path)
    assert_opens(old, tmp_path)


@pytest.mark.parametrize(
    ("name", "error"),
    [("adapter_config.json", "holds an adapter"), ("config.json", "not a model's")],
)
def test_a_folder_with_something_to_lose(model, tmp_path, name, error):
    (tmp_path / name).write_text(json.dumps({"mine": 1}))
    with pytest.raises(FileExistsError, match=error):
        pj.lm.save(model, tmp_path)
    with pytest.raises(NotADirectoryError):
        pj.lm.save(model, tmp_path / name)
    assert [*contents(tmp_path)] == [pathlib.Path(name)]


@pytest.mark.parametrize("is_after", [False, True])
@pytest.mark.parametrize("is_new", [False, True])
def test_an_interrupted_save(model, tmp_path, monkeypatch, is_after, is_new):
    folder = tmp_path / "model"
    rename = os.rename
    if not is_new:
        reference_of("gpt2").save_pretrained(folder, max_shard_size="40KB")
    before = contents(tmp_path)
    for count in itertools.count():
        calls = itertools.count()

        def interrupted(*paths, count=count, calls=calls):
            is_due = next(calls) == count
            if is_after or not is_due:
                rename(*paths)
            if is_due:
                raise KeyboardInterrupt

        monkeypatch.setattr(os, "rename", interrupted)
        try:
            pj.lm.save(model, folder)
            break
        except KeyboardInterrupt:
            assert contents(tmp_path) == before
    assert count > 3 and [*tmp_path.iterdir()] == [folder]
    assert_opens(model, folder)


def test_a_full_disk(model, tmp_path, monkeypatch):
    def fail(*_):
        assert contents(tmp_path / "model") == own  # So a kill would leave it too.
        raise OSError("No space left on device")

    pj.lm.save(model, tmp_path / "model")
    before = contents(tmp_path)
    own = contents(tmp_path / "model")
    monkeypatch.setattr("safetensors.numpy.save_file", fail)
    with pytest.raises(OSError, match="No space"):
        pj.lm.save(model, tmp_path / "model")
    assert contents(tmp_path) == before

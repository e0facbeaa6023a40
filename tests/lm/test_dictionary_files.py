"""Loaded dictionaries equal SAELens's, or are refused with the setting's name."""

import json
import pathlib
import shutil
import types

import numpy as np
import pytest

import penzai_jit as pj

from . import write_dictionaries
from .dictionaries import (
    ABSENT,
    NEW,
    OLD,
    assert_gives,
    changed,
    read_arrays,
    results_of,
    updated,
    write_arrays,
)
from .hub import go_offline

pytest.importorskip("safetensors")

load = pj.lm.load_dictionary
WEIGHTS = "sae_weights.safetensors"
KWARGS = "model_from_pretrained_kwargs"
VERSION = "sae_lens_training_version"
CASES = [NEW / name for name in write_dictionaries.NEW]
CASES += [OLD / name for name in write_dictionaries.OLD]


def place_of(dictionary):
    return dictionary.site, dictionary.block, dictionary.is_transcoder


def assert_same_weights(ours, expected):
    for field in "encoder", "encoder_bias", "decoder", "decoder_bias", "threshold":
        weights = [getattr(x, field) for x in (ours, expected)]
        if weights != [None, None]:
            np.testing.assert_allclose(*(x.value.data_array for x in weights), 1e-6)


@pytest.mark.parametrize("folder", CASES, ids=lambda x: f"{x.parent.name}-{x.name}")
def test_a_file_gives_what_saelens_gave(folder):
    dictionary = load(folder)
    assert_gives(dictionary, results_of(folder))
    assert (dictionary.block, dictionary.model_name) == (1, "gpt2-small")
    assert not dictionary.centres


def test_the_oldest_files_are_centred_and_may_have_a_scaling_factor(tmp_path):
    config = {
        "model_name": "gpt2-small",
        "hook_point": "blocks.8.hook_resid_pre",
        "hook_point_head_index": None,
        "d_in": 8,
        "d_sae": 16,
        "dtype": "torch.float32",
        "lr": 0.0004,
    }
    weights = read_arrays(OLD / "scaled" / WEIGHTS)
    weights["scaling_factor"] = weights.pop("finetuning_scaling_factor")
    write_arrays(weights, tmp_path / WEIGHTS)
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    dictionary = load(tmp_path)
    assert place_of(dictionary) == ("resid_pre", 8, False)
    assert dictionary.centres and dictionary.subtracts_bias
    assert_same_weights(dictionary, load(OLD / "scaled"))


def test_a_threshold_may_be_stored_as_its_logarithm(tmp_path):
    weights = {"threshold": ABSENT, "log_threshold": np.ones(16, np.float32)}
    dictionary = load(changed(NEW / "jumprelu", tmp_path, weights=weights))
    np.testing.assert_allclose(dictionary.threshold.value.data_array, np.e, 1e-6)


CENTRED = {KWARGS: {"center_writing_weights": True}}
FOLDED = {KWARGS: {"fold_ln": True}}
EARLY = {VERSION: "3.19.0"}
GEMMA = {"model_name": "gemma-2b"}
NORM = {"hook_name": "blocks.1.ln2.hook_normalized"}
Z = {"hook_name": "blocks.1.attn.hook_z"}


@pytest.mark.parametrize(
    ("metadata", "site", "flag"),
    [
        (CENTRED, "resid_pre", "centres"),
        (CENTRED | GEMMA, "resid_pre", None),
        (CENTRED | {"model_name": "mine"}, "resid_pre", "centres"),
        (CENTRED | {"hook_name": "hook_embed"}, "embed", "centres"),
        (CENTRED | {"hook_name": "blocks.1.hook_mlp_out"}, "mlp_out", "centres"),
        (CENTRED | {"hook_name": "blocks.1.mlp.hook_post"}, "mlp_post", None),
        (CENTRED | Z, "z", None),
        (EARLY, "resid_pre", "centres"),
        (EARLY | GEMMA, "resid_pre", None),
        (EARLY | GEMMA | Z, "z", None),
        (EARLY | {KWARGS: {"center_writing_weights": False}}, "resid_pre", None),
        ({VERSION: "3.20.0"}, "resid_pre", None),
        ({VERSION: None}, "resid_pre", None),
        (NORM, "mlp_norm", None),
        (NORM | FOLDED, "mlp_norm", "reads_before_gain"),
        (NORM | GEMMA, "mlp_norm", "reads_before_gain"),
        (NORM | EARLY, "mlp_norm", "reads_before_gain"),
        (
            NORM | {"model_class_name": "TransformerBridge"},
            "mlp_norm",
            "reads_before_gain",
        ),
        (GEMMA | {"hook_name": "blocks.1.mlp.hook_in"}, "mlp_norm", None),
        (
            FOLDED | {"hook_name": "blocks.1.mlp.hook_in"},
            "mlp_norm",
            "reads_before_gain",
        ),
        ({"hook_name": "transformer.h.1"}, "resid_post", None),
        ({"hook_name": "model.language_model.layers.1"}, "resid_post", None),
        ({"hook_name": ABSENT}, None, None),
    ],
)
def test_the_site_allows_for_transformer_lens_processing(
    tmp_path, metadata, site, flag
):
    dictionary = load(changed(NEW / "standard", tmp_path, metadata=metadata))
    assert dictionary.site == site
    assert dictionary.block == (None if site in (None, "embed") else 1)
    assert dictionary.centres == (flag == "centres")
    assert dictionary.reads_before_gain == (flag == "reads_before_gain")


def test_unknown_processing_is_refused_until_the_config_says(tmp_path):
    changed(OLD / "gated", tmp_path, **{VERSION: None, KWARGS: ABSENT})
    with pytest.raises(ValueError, match=r"does not say.*center_writing_weights"):
        load(tmp_path)
    assert load(changed(OLD / "gated", tmp_path, **CENTRED, **{VERSION: None})).centres


ONES = np.ones(16, np.float32)
REFUSED = [
    ("standard", {"architecture": "temporal"}, "architecture='temporal'"),
    ("standard", {"architecture": "batchtopk"}, "save_inference_model"),
    ("standard", {"architecture": ABSENT}, "lacks the setting architecture"),
    ("standard", {"tied": True}, "tied=True"),
    ("standard", {"d_in": 9}, r"W_enc of shape \(8, 16\).*\(9, 16\)"),
    ("standard", {"d_sae": "16"}, "d_sae in .* must be an integer"),
    ("standard", {"apply_b_dec_to_input": "false"}, "must be true or false"),
    ("standard", {"reshape_activations": "other"}, "reshape_activations='other'"),
    ("standard", {"normalize_activations": "other"}, "normalize_activations='other'"),
    ("standard", {"normalize_activations": "expected_average_only_in"}, "the scaling"),
    ("standard", {"weights": {"threshold": ONES}}, r"\['threshold'\], which"),
    ("standard", {"weights": {"b_enc": ABSENT}}, r"lacks the weights \['b_enc'\]"),
    ("standard", {"weights": {"b_enc": ONES.astype(np.int8)}}, "b_enc in I8"),
    ("standard", {"weights": {"b_enc": ONES[0]}}, r"b_enc of shape \(\)"),
    ("standard", {"weights": {"scaling_factor": ONES[:8]}}, "scaling_factor of shape"),
    ("standard", {"metadata": {"hook_head_index": 0}}, "hook_head_index=0"),
    ("standard", {"metadata": {"hook_name": "blocks.1.attn.hook_q"}}, "hook_q"),
    ("standard", {"metadata": {"hook_name": "model.layers.1.mlp"}}, "no site"),
    ("standard", {"metadata": {"hook_name_out": "hook_embed"}}, "hook_name_out="),
    ("standard", {"metadata": EARLY | {"model_name": "mine"}}, "does not say"),
    ("standard", {"metadata": NORM | {"model_name": "mine"}}, "kind of norm"),
    ("z", {"metadata": EARLY}, "fold_value_biases"),
    ("z", {"metadata": {KWARGS: {"refactor_factored_attn_matrices": True}}}, "refac"),
    ("topk", {"k": 17}, "k=17"),
    ("topk", {"k": ABSENT}, "lacks the setting k"),
    ("transcoder", {"d_out": 4}, "d_out=4"),
    ("transcoder", {"apply_b_dec_to_input": True}, "apply_b_dec_to_input=True"),
    ("transcoder", {"normalize_activations": "layer_norm"}, "for a transcoder"),
    ("transcoder", {"metadata": Z}, "not an MLP's input"),
    (
        "transcoder",
        {"metadata": {"hook_name_out": "blocks.2.hook_mlp_out"}},
        "not that MLP's output",
    ),
    (OLD / "gated", {"activation_fn_str": "tanh-relu"}, "tanh-relu"),
    (OLD / "gated", {"activation_fn_str": "topk"}, "activation_fn='topk'"),
    (OLD / "gated", {"normalize_activations": True}, "the scaling"),
    (OLD / "gated", {"is_transcoder": True}, "is_transcoder=True"),
    (OLD / "topk", {"activation_fn_kwargs": {"k": 3, "signed": True}}, "signed=True"),
]


@pytest.mark.parametrize(("name", "changes", "message"), REFUSED)
def test_what_cannot_be_honoured_is_refused(tmp_path, name, changes, message):
    with pytest.raises(ValueError, match=message) as caught:
        load(changed(NEW / name, tmp_path, **changes))
    assert tmp_path.as_posix() in str(caught.value)


def write_first_scope(folder):
    folder.mkdir(parents=True)
    np.savez(folder / "params.npz", **read_arrays(NEW / "jumprelu" / WEIGHTS))
    return folder


@pytest.mark.parametrize(
    ("part", "place"),
    [
        ("res", ("resid_post", 20, False)),
        ("mlp", ("mlp_out", 20, False)),
        ("att", ("z", 20, False)),
        ("transcoders", ("mlp_norm", 20, True)),
    ],
)
def test_gemma_scope_has_its_site_in_its_path(tmp_path, part, place):
    repository = tmp_path / f"gemma-scope-2b-pt-{part}"
    path = "layer_20/width_16k/average_l0_71"
    folder = write_first_scope(repository / path)
    for dictionary in load(folder), load(repository, f"{path}/params.npz"):
        assert place_of(dictionary) == place
        assert dictionary.reads_before_gain == dictionary.is_transcoder
        assert dictionary.model_name == "google/gemma-2-2b"
    if part != "att":
        assert_gives(dictionary, results_of(NEW / "jumprelu"))


def test_gemma_scope_for_the_embedding_allows_for_its_scale(tmp_path):
    path = "gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6"
    dictionary = load(write_first_scope(tmp_path / path))
    assert place_of(dictionary) == ("embed", None, False)
    results = results_of(NEW / "jumprelu")
    scaled = {key: results[key] * np.float32(8**0.5) for key in ("x", "output")}
    assert_gives(dictionary, results | scaled)


SECOND = {
    "hf_hook_point_in": "model.layers.12.output",
    "hf_hook_point_out": "model.layers.12.output",
    "width": 16,
    "model_name": "google/gemma-3-1b-pt",
    "architecture": "jump_relu",
    "l0": 60,
    "affine_connection": False,
    "type": "sae",
}
SECOND_TRANSCODER = {
    "hf_hook_point_in": "model.layers.12.pre_feedforward_layernorm.output",
    "hf_hook_point_out": "model.layers.12.post_feedforward_layernorm.output",
    "affine_connection": True,
    "type": "transcoder",
}


def write_second_scope(folder, name="jumprelu", **settings):
    folder.mkdir(parents=True, exist_ok=True)
    weights = {key.lower(): x for key, x in read_arrays(NEW / name / WEIGHTS).items()}
    if "w_skip" in weights:
        weights["affine_skip_connection"] = weights.pop("w_skip").T
    write_arrays(weights, folder / "params.safetensors")
    (folder / "config.json").write_text(json.dumps(updated(SECOND, settings)))
    return folder


@pytest.mark.parametrize(
    ("path", "name", "settings", "site"),
    [
        ("resid_post/layer_12_width_16k_l0_big", "jumprelu", {}, "resid_post"),
        (
            "transcoder_all/layer_12_width_16k_l0_big_affine",
            "jumprelu_skip",
            SECOND_TRANSCODER,
            "mlp_norm",
        ),
    ],
)
def test_gemma_scope_2_with_or_without_a_config(tmp_path, path, name, settings, site):
    folder = write_second_scope(tmp_path / path, name, **settings)
    configured = load(tmp_path, path)
    (folder / "config.json").unlink()
    for dictionary in configured, load(tmp_path, path):
        assert place_of(dictionary) == (site, 12, bool(settings))
        assert not dictionary.reads_before_gain
        assert_gives(dictionary, results_of(NEW / name))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "clt"}, "type='clt'"),
        ({"type": "crosscoder"}, "type='crosscoder'"),
        ({"architecture": "top_k"}, "architecture='top_k'"),
        ({"scale": 2}, "scale=2"),
        ({"width": 32}, "32 features"),
        ({"affine_connection": True}, "only a transcoder"),
        ({"hf_hook_point_out": "model.layers.13.output"}, "not an MLP's input"),
        (SECOND_TRANSCODER, "lacks the weights .'affine_skip_connection'"),
    ],
)
def test_gemma_scope_2_refusals(tmp_path, settings, message):
    with pytest.raises(ValueError, match=message):
        load(write_second_scope(tmp_path, **settings))


def test_damaged_files_and_pickles_are_named(tmp_path):
    with pytest.raises(ValueError, match="which site they are for"):
        load(write_first_scope(tmp_path / "moved"))
    folder = write_first_scope(tmp_path / "gemma-scope-2b-pt-res/layer_0/width_16k/a")
    file = folder / "params.npz"
    for content in b"", b"version https://git-lfs", file.read_bytes()[:-40]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=r"params.npz is truncated"):
            load(folder)
    np.savez(file, W_enc=np.array([{}], object))
    with pytest.raises(ValueError, match="holds pickles"):
        load(folder)
    folder = changed(NEW / "standard", tmp_path / "saelens")
    (folder / WEIGHTS).write_bytes(b"version https://git-lfs")
    with pytest.raises(ValueError, match="truncated or damaged"):
        load(folder)
    (folder / WEIGHTS).unlink()
    with pytest.raises(FileNotFoundError, match=f"no {WEIGHTS}"):
        load(folder)


def test_bad_arguments():
    with pytest.raises(FileNotFoundError, match="has 12, such as 'gated'"):
        load(NEW, "gate")
    with pytest.raises(FileNotFoundError, match="Pass the `path` of one"):
        load(NEW)
    with pytest.raises(ValueError, match="path must be a folder inside"):
        load(NEW / "gated", "../standard")
    with pytest.raises(TypeError, match="path must be"):
        load(NEW, 8)
    with pytest.raises(TypeError, match="source must be"):
        load(None)


def test_the_hub_is_asked_for_one_dictionary_at_one_commit(publish, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    name = "JoshEngels/Mistral-7B-Residual-Stream-SAEs"

    def save(folder):
        changed(OLD / "scaled", folder / "a", normalize_activations=True)
        changed(NEW / "gated", folder / "b", architecture="temporal")
        shutil.copytree(NEW / "topk", folder / "c")
        (folder / "tokenizer_config.json").write_text("{}")

    publish(name, types.SimpleNamespace(save_pretrained=save), revision="early")
    dictionary = load(name, "a", revision="early")
    assert dictionary.normalization == "constant_norm_rescale"  # As SAELens lists it.
    with pytest.raises(ValueError, match="temporal"):
        load(name, "b", revision="early")
    with pytest.raises(FileNotFoundError, match="has 3, such as 'c'"):
        load(name, "cc", revision="early")
    (snapshot,) = pathlib.Path(hub.constants.HF_HUB_CACHE).glob("*/snapshots/*")
    files = {x.relative_to(snapshot).as_posix() for x in snapshot.rglob("*.*")}
    assert files == {"a/cfg.json", f"a/{WEIGHTS}", "b/cfg.json"}
    go_offline(monkeypatch)
    assert_same_weights(load(name, "a", revision="early"), dictionary)
    with pytest.raises(ConnectionError, match="not in the local cache"):
        load(name, "c", revision="early")


def test_gemma_scope_on_the_hub(publish):
    def save(folder):
        write_first_scope(folder / "layer_9/width_16k/average_l0_88")
        (folder / "tokenizer_config.json").write_text("{}")

    name = "google/gemma-scope-9b-it-res"
    publish(name, types.SimpleNamespace(save_pretrained=save))
    dictionary = load(name, "layer_9/width_16k/average_l0_88/")
    assert place_of(dictionary) == ("resid_post", 9, False)
    assert dictionary.model_name == "google/gemma-2-9b-it"


@pytest.fixture
def sae_lens():
    return pytest.importorskip("sae_lens", minversion="6")


@pytest.mark.torch
@pytest.mark.parametrize("name", write_dictionaries.NEW)
def test_an_object_in_memory_is_copied(sae_lens, name):
    settings = {"metadata": write_dictionaries.STREAM} | write_dictionaries.NEW[name]
    sae = write_dictionaries.made(settings)
    dictionary = load(sae)
    results = write_dictionaries.results(sae)
    sae.W_enc.data.zero_()
    assert_gives(dictionary, results)


@pytest.mark.torch
@pytest.mark.parametrize("name", ["Standard", "Gated", "JumpReLU", "TopK"])
def test_one_in_training_loads_from_memory_and_both_its_files(sae_lens, tmp_path, name):
    options = {"k": 3} if name == "TopK" else {}
    config = getattr(sae_lens, f"{name}TrainingSAEConfig")(d_in=8, d_sae=16, **options)
    sae = write_dictionaries.randomized(getattr(sae_lens, f"{name}TrainingSAE")(config))
    sae.post_optimizer_step()
    sae.save_model(tmp_path / "training")
    sae.save_inference_model(tmp_path / "inference")
    for source in sae, tmp_path / "training", tmp_path / "inference":
        assert_gives(load(source), write_dictionaries.results(sae))


@pytest.mark.torch
def test_an_object_with_code_of_its_own_is_refused(sae_lens):
    sae = write_dictionaries.made({"architecture": "standard"})
    with pytest.raises(ValueError, match="no path or revision"):
        load(sae, "blocks.1")
    with pytest.raises(TypeError, match="no autoencoder"):
        load(sae.cfg)
    sae.hook_sae_acts_post.add_hook(lambda x, hook: 2 * x)
    with pytest.raises(ValueError, match="hook on hook_sae_acts_post"):
        load(sae)
    sae.reset_hooks(including_permanent=True)
    assert load(sae).site is None
    sae.encode = lambda x: x
    with pytest.raises(ValueError, match="`encode` of its own"):
        load(sae)

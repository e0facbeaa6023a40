"""A checkpoint as it is really saved gives the same model, or a clear error."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from ..helpers import assert_same, run_python, values
from .checkpoints import IDS, LINEAR, as_matrix, logits_of, reference_of

pytestmark = pytest.mark.torch

TOKENS = pz.nx.wrap(np.array(IDS, np.int32), "seq")


def saved(folder, name="llama", **options):
    reference_of(name).save_pretrained(folder, **options)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    from safetensors.numpy import load_file, save_file

    path = folder / "model.safetensors"
    save_file(edit({key: x.copy() for key, x in load_file(path).items()}), path)


def assert_same_model(a, b):
    assert_same(values(pj.lm.load(a)), values(pj.lm.load(b)), 0)


def test_shards(tmp_path):
    sharded = saved(tmp_path / "sharded", max_shard_size="20KB")
    shards = sorted(sharded.glob("*.safetensors"))
    assert len(shards) > 2
    assert_same_model(sharded, saved(tmp_path / "whole"))
    shards[1].unlink()
    with pytest.raises(FileNotFoundError, match=f"lacks the shard {shards[1].name}"):
        pj.lm.load(sharded)


def test_the_index_decides(tmp_path):
    from safetensors.numpy import load_file, save_file

    sharded = saved(tmp_path / "sharded", max_shard_size="20KB")
    first, *_, last = sorted(sharded.glob("*.safetensors"))
    stale = {key: x * 0 for key, x in load_file(first).items()}
    save_file({**{k: x.copy() for k, x in load_file(last).items()}, **stale}, last)
    assert_same_model(sharded, saved(tmp_path / "whole"))
    for homes in [first.name], {}, {"a": 3}, {"a": "../whole/model.safetensors"}:
        index = json.dumps({"weight_map": homes})
        (sharded / "model.safetensors.index.json").write_text(index)
        with pytest.raises(ValueError, match="weight_map"):
            pj.lm.load(sharded)


def test_one_weight_under_two_keys(tmp_path):
    edit_weights(saved(tmp_path), lambda x: x | {"norm.weight": np.zeros(32)})
    with pytest.raises(ValueError, match="one weight twice"):
        pj.lm.load(tmp_path)


def test_a_config_that_names_its_weights(tmp_path):
    import transformers

    other = saved(tmp_path / "other")
    edit_weights(other, lambda found: {key: x * 2 for key, x in found.items()})
    edit_config(saved(tmp_path), transformers_weights="other/model.safetensors")
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same_model(tmp_path, other)
    assert_same_model(tmp_path, reference)


def test_a_file_is_not_opened_for_each_tensor(tmp_path, monkeypatch):
    import safetensors

    opened = []
    real = safetensors.safe_open
    reference_of("llama", num_hidden_layers=24).save_pretrained(tmp_path)
    monkeypatch.setattr(
        "safetensors.safe_open", lambda *x: opened.append(x) or real(*x)
    )
    pj.lm.load(tmp_path)
    assert len(opened) == 1


@pytest.mark.costly
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(
    "name", ["gpt2", "gemma2", "gemma", "gpt_neo", "gpt_oss", "olmo3", "smollm3"]
)
def test_half_precision(tmp_path, name, dtype):
    import torch

    reference = reference_of(name).to(getattr(torch, dtype))
    reference.save_pretrained(tmp_path / "half")
    reference.float().save_pretrained(tmp_path / "full")
    assert_same_model(tmp_path / "half", tmp_path / "full")
    model = pj.lm.load(tmp_path / "full", dtype=dtype)
    logits = pj.Jitted(model)(TOKENS)
    assert logits.dtype == dtype
    np.testing.assert_allclose(as_matrix(logits), logits_of(reference), atol=0.15)
    assert pj.lm.generate(model, TOKENS, max_new_tokens=2).named_shape == {"seq": 2}


def test_what_float16_cannot_hold(tmp_path):
    reference = reference_of("gemma3_text", num_hidden_layers=2)
    reference.model.layers[0].post_feedforward_layernorm.weight.data[:] = 1e5
    reference.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match='dtype="bfloat16"'):
        model = pj.lm.load(tmp_path, dtype="float16")
    assert np.isnan(as_matrix(pj.Jitted(model)(TOKENS))).all()
    logits = pj.OnNumpy(pj.lm.load(tmp_path, dtype="bfloat16"))(TOKENS)
    np.testing.assert_allclose(as_matrix(logits), logits_of(reference), atol=0.15)

    reference = reference_of("llama").bfloat16()
    reference.model.layers[0].mlp.up_proj.weight.data[0, 0] = 1e5
    reference.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"up_proj\.weight that are too large"):
        pj.lm.load(tmp_path, dtype="float16")


@pytest.mark.parametrize(
    "prefix", ["", "_orig_mod.transformer.", "module.transformer."]
)
def test_older_keys_and_buffers(tmp_path, prefix):
    def rename(weights):
        weights["transformer.h.0.attn.bias"] = np.ones((1, 1, 4, 4), bool)
        weights["lm_head.weight"] = weights["transformer.wte.weight"]
        return {k.replace("transformer.", prefix): x for k, x in weights.items()}

    edit_weights(saved(tmp_path / "old", "gpt2"), rename)
    assert_same_model(tmp_path / "old", saved(tmp_path / "new", "gpt2"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_older_config(tmp_path, encoding):
    path = saved(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    rope["type"] = rope.pop("rope_type")
    config |= {"rope_scaling": rope, "torch_dtype": config.pop("dtype")}
    path.write_text(json.dumps(config), encoding=encoding)
    logits = as_matrix(pj.Jitted(pj.lm.load(tmp_path))(TOKENS))
    np.testing.assert_allclose(logits, logits_of(reference_of("llama")), atol=1e-3)


def test_a_mistral_with_layer_types(tmp_path):
    import transformers

    kinds = ["full_attention", "sliding_attention"] * 2
    edit_config(saved(tmp_path, "mistral"), layer_types=kinds)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    logits = as_matrix(pj.Jitted(pj.lm.load(tmp_path))(TOKENS))
    np.testing.assert_allclose(logits, logits_of(reference), atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "='bert'.*\n.*gpt2, gpt_neo.*\n.*translate_torch"),
        ({"is_causal": False}, "is_causal=False"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "'spiral'"),
        ({"rope_parameters": {"rope_theta": None}}, "rope_theta=None"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta=0"),
        ({"rope_parameters": LINEAR | {"factor": -1.0}}, "factor=-1.0"),
        ({"model_type": "qwen2", "num_hidden_layers": 10**6}, "num_hidden_layers=1000"),
        ({"model_type": "mistral", "sliding_window": 0}, "sliding_window=0"),
        ({"model_type": "gemma3"}, "text_config=None"),
        ({"num_attention_heads": 0}, "num_attention_heads=0"),
        ({"num_key_value_heads": 0}, "num_key_value_heads=0"),
        ({"head_dim": 10**12}, "head_dim=1000"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
        ({"transformers_weights": "../x.safetensors"}, "transformers_weights="),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"hidden_size": "wide"}, "hidden_size='wide'"),
        ({"attention_bias": "no"}, "config.json that is not valid"),
        ({"tie_word_embeddings": False}, "lacks the weight lm_head.weight"),
        ({"num_hidden_layers": 5}, "lacks the weight layers.4"),
        ({"intermediate_size": 8}, r"gate_proj.weight with the shape \(24, 32\)"),
    ],
)
def test_a_config_that_is_refused(tmp_path, changes, message):
    edit_config(saved(tmp_path), **changes)
    with pytest.raises(ValueError, match=message):
        pj.lm.load(tmp_path)


def test_weights_that_disagree_with_their_config(tmp_path):
    edit_config(saved(tmp_path, "gpt2 untied"), tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="kept apart"):
        logits = as_matrix(pj.Jitted(pj.lm.load(tmp_path))(TOKENS))
    np.testing.assert_allclose(
        logits, logits_of(reference_of("gpt2 untied")), atol=1e-3
    )
    edit_config(tmp_path, tie_word_embeddings=False, n_layer=3)
    with pytest.warns(UserWarning, match="no use for: h.3"):
        pj.lm.load(tmp_path)


def test_damaged_files(tmp_path):
    path = saved(tmp_path) / "model.safetensors"
    whole = path.read_bytes()
    edit_weights(
        tmp_path, lambda found: {k: x.astype(np.int8) for k, x in found.items()}
    )
    with pytest.raises(ValueError, match="Quantised"):
        pj.lm.load(tmp_path)
    for content in (whole[:-9], whole[:50], b"", b"version https://git-lfs"):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
            pj.lm.load(tmp_path)
    with pytest.raises(NotADirectoryError, match="Pass the folder"):
        pj.lm.load(path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(ValueError, match="not valid JSON"):
        pj.lm.load(tmp_path)
    (tmp_path / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        pj.lm.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="neither a folder"):
        pj.lm.load(tmp_path / "absent")


def test_a_pickle_and_code_are_not_run(tmp_path):
    import torch
    import transformers

    reference = reference_of("llama")
    reference.config.save_pretrained(tmp_path)
    torch.save(reference.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="pickles") as caught:
        pj.lm.load(tmp_path)
    line = str(caught.value).splitlines()[-1]
    model = eval(line, {"pj": pj, "transformers": transformers})
    logits = as_matrix(pj.Jitted(model)(TOKENS))
    np.testing.assert_allclose(logits, logits_of(reference), atol=1e-3)

    (saved(tmp_path) / "own.py").write_text("raise SystemExit('It ran.')")
    edit_config(tmp_path, auto_map={"AutoConfig": "own.Config"})
    assert pj.lm.load(tmp_path).metadata.vocab_size == 40


@pytest.mark.slow
def test_without_a_network(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    done = run_python("""
        import penzai_jit as pj
        for load in pj.lm.load, pj.lm.load_tokenizer:
            try:
                load("openai-community/gpt2")
            except ConnectionError as error:
                print(error)
    """)
    assert done.stdout.count("the hub cannot be reached") == 2


def test_the_default_device_and_bad_arguments(tmp_path):
    device = jax.devices()[-1]
    with jax.default_device(device):
        leaves = jax.tree.leaves(pz.freeze_variables(pj.lm.load(saved(tmp_path))))
    assert all(x.devices() == {device} and not x.committed for x in leaves)
    assert (
        pj.lm.load(tmp_path, dtype=jnp.bfloat16).metadata.activation_dtype
        is jnp.bfloat16
    )
    for dtype in ("int8", "wide", None):
        with pytest.raises(ValueError, match="dtype must be"):
            pj.lm.load(tmp_path, dtype=dtype)
    with pytest.raises(TypeError, match="name must be"):
        pj.lm.load(3)


def test_more_tokens_than_positions(tmp_path):
    model = pj.Jitted(pj.lm.load(saved(tmp_path, "gpt2")))
    with pytest.raises(ValueError, match="only 40 positions"):
        model(pz.nx.zeros({"seq": 41}, int))
    tokens = pz.nx.arange("seq", 35)
    assert_same(pj.Bucketed(model)(tokens), model(tokens), 1e-4)


def test_loaded_weights_can_be_donated(tmp_path):
    _, params = pz.unbind_params(pj.lm.load(saved(tmp_path)), freeze=True)
    expected = jax.tree.map(jnp.negative, params)
    step = pj.Jitted(lambda p: jax.tree.map(jnp.negative, p), donate="all")
    assert_same(step(params), expected)

"""Qwen3.5 against transformers: plain calls, padding, wrappers and files."""

import functools
import json
import pickle
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from penzai import pz
from penzai.models.transformer import sampling_mode

import penzai_jit as pj

from ..helpers import compiles
from ..xla.test_sharding import mesh_of
from . import edits
from .checkpoints import DYNAMIC, YARN, as_matrix, assert_logits, logits_of
from .qwen3_5_models import DENSE, MOE, loaded, reference, text
from .test_adapters import with_adapter
from .test_meshes import assert_agree, study

pytestmark = pytest.mark.torch

each_family = pytest.mark.parametrize("name", [DENSE, MOE])


def assert_close(found, expected, tolerance=2e-4):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.costly(f"107-{DENSE}")
@each_family
@pytest.mark.parametrize("length", [1, 2, 32, 107])
def test_logits(name, length):
    assert_logits(loaded(name), reference(name), text(length))


@pytest.mark.full  # `test_logits` and tests/lm/test_families.py stand for it.
@each_family
def test_blocks_of_one_kind_share_a_program(name):
    source = reference(name, layer_types=("linear_attention", "full_attention") * 3)
    model = pj.lm.load(source)
    data = pickle.dumps(model)
    assert not re.search(rb"penzai_jit[a-z.]*\._|jax\._src\.nn", data)
    with pj.watch() as log:
        logits = pj.Jitted(pickle.loads(data))(edits.named(text(37)))
    assert log.compiles <= 4  # The two ends may be known from another model.
    assert_close(as_matrix(logits), logits_of(source, text(37)))


@pytest.mark.full  # `test_logits` stands for it.
@pytest.mark.parametrize(
    "changes",
    [
        {"linear_conv_kernel_dim": 1},
        {"linear_num_key_heads": 1},
        {"linear_num_key_heads": 1, "linear_num_value_heads": 1},
        {"num_key_value_heads": 1, "hidden_act": "gelu"},
        {"layer_types": ("linear_attention",)},
        {"rope_parameters": YARN | {"mrope_section": [1, 1, 0]}},
        {"rope_parameters": DYNAMIC | {"partial_rotary_factor": 0.5}},
    ],
    ids=str,
)
def test_other_settings(changes):
    source = reference(DENSE, **{"head_dim": 16} | changes)
    model = pj.OnNumpy(pj.lm.load(source))
    assert_logits(pj.unwrap(model), source, text(40))
    steps = list(pj.lm.generate_steps(model, edits.named(text(5)), max_new_tokens=3))
    ids = text(5) + [int(step.tokens.data_array[0]) for step in steps]
    assert_close(as_matrix(steps[-1].logits), logits_of(source, ids[:-1])[-1:])


@pytest.mark.full  # tests/graph/test_delta_rule.py stands for it.
@each_family
def test_gradients(name, tmp_path):
    """Saving the gradients as if they were weights gives them transformers' keys."""
    import torch

    ids = text(70)
    unbound, weights = pz.unbind_params(loaded(name), freeze=True)

    def loss(weights):
        model = pj.OnNumpy(pz.bind_variables(unbound, weights))
        return pj.lm.loss(model, edits.named(ids))

    stepped = jax.tree.map(np.add, weights, jax.grad(loss)(weights))
    pj.lm.save(pz.bind_variables(unbound, stepped), tmp_path)
    source = reference(name)
    source(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    found = dict(type(source).from_pretrained(tmp_path).named_parameters())
    for key, weight in source.named_parameters():
        change = (found[key] - weight).detach()
        np.testing.assert_allclose(change, weight.grad, 1e-3, 2e-6, err_msg=key)


MASKS = np.ones((5, 70), bool)
MASKS[0, :41] = MASKS[1, 2:] = MASKS[2, 30:66] = MASKS[3, ::2] = False


@pytest.mark.costly(f"OnNumpy-{MOE}")
@each_family
@pytest.mark.parametrize("wrap", [pj.OnNumpy, pj.OnTorch, pj.Jitted, pj.Bucketed])
def test_padding_anywhere(name, wrap):
    ids = np.where(MASKS, np.reshape(text(MASKS.size), MASKS.shape), 10**6)
    mask = edits.named(MASKS, "batch")
    model = loaded(name)
    model = wrap(pj.Jitted(model) if wrap is pj.Bucketed else model)
    logits = model(edits.named(ids, "batch"), attention_mask=mask)
    rows = [row[own].tolist() for row, own in zip(ids, MASKS, strict=True)]
    edits.assert_rows(logits, mask, [logits_of(reference(name), x) for x in rows])


@pytest.mark.full  # The test above stands for it.
def test_an_unwrapped_model_and_a_row_without_tokens():
    rows = [text(3), [], text(5)]
    ids, mask = edits.padded([np.int32(row) for row in rows], "left")
    logits = loaded(DENSE)(ids, attention_mask=mask)
    assert np.isfinite(logits.data_array).all()
    expected = [logits_of(reference(DENSE), x or [0])[: len(x)] for x in rows]
    edits.assert_rows(logits, mask, expected)


def _last_logit(logits):
    return logits[{"seq": -1, "vocabulary": 3}]


def _gradient(model, tokens):
    unbound, weights = pz.unbind_params(model, freeze=True)
    _, pullback = jax.vjp(lambda x: pz.bind_variables(unbound, x)(tokens), weights)
    ones = np.ones((tokens.named_shape["seq"], 40), np.float32)
    return pullback(pz.nx.wrap(jax.device_put(ones), "seq", "vocabulary"))


def _swept(model, tokens):
    return pj.sweep(
        pj.lm.at(model, "resid_pre", block=0),
        lambda site, x: pz.nn.Sequential([site, pj.Steer(x)]),
        values=[0.0, 1.0],
        args=(tokens,),
        measure=_last_logit,
    )


def _recorded(model, tokens):
    site = pj.lm.at(model, "resid_pre", block=0)
    return pj.record(site, args=(tokens,), measure=_last_logit).gradients


def _edited(model, tokens):
    return pj.lm.at(model, "z", block=0).insert_after(lambda x: 2 * x)(tokens)


USES = {
    "call": lambda model, tokens: model(tokens),
    "edited": _edited,
    "gradient": _gradient,
    "activations": lambda model, tokens: {
        **pj.lm.activations(model, tokens, "z", block=0)
    },
    "sweep": _swept,
    "record": _recorded,
}


@pytest.mark.costly(f"call-{DENSE}")
@each_family
@pytest.mark.parametrize("use", USES)
def test_a_new_length_within_a_size_compiles_nothing(name, use):
    bucketed = pj.Bucketed(pj.Jitted(loaded(name)), sizes=(48,))
    for length in 35, 36:
        USES[use](bucketed, edits.named(text(length)))
    for length in 45, 3:
        tokens = edits.named(text(length))
        with compiles() as seen:
            found = USES[use](bucketed, tokens)
        assert not seen.count
    expected = USES[use](pj.Jitted(loaded(name)), tokens)
    jax.tree.map(functools.partial(assert_close, tolerance=1e-3), found, expected)


@pytest.mark.full  # tests/lm/test_sixteen_bits.py stands for it.
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_are_as_close_as_in_transformers(dtype):
    import torch

    ids = text(107)
    source = reference(DENSE)
    exact = logits_of(source, ids)
    logits = pj.Jitted(pj.lm.load(source, dtype=dtype))(edits.named(ids))
    assert logits.dtype == dtype
    theirs = logits_of(source.to(getattr(torch, dtype)), ids)
    assert abs(as_matrix(logits) - exact).mean() < 1.2 * abs(theirs - exact).mean()


@pytest.mark.full  # tests/lm/test_meshes.py stands for it.
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_meshes(kind):
    # The sites of its two kinds of block can be stacked.
    source = reference(MOE, linear_num_value_heads=4, linear_value_head_dim=12)
    model = pj.lm.load(source, mesh=mesh_of(kind))
    logits = pj.Jitted(model)(edits.named(text(70)))
    assert_close(as_matrix(logits), logits_of(source, text(70)), 2e-3)
    with jax.set_mesh(mesh_of(kind)):
        found = study(model)
    assert_agree(found, study(pj.lm.load(source)))


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.full  # tests/lm/test_adapters.py stands for it.
@each_family
def test_lora(name, tmp_path):
    tuned = with_adapter(tmp_path, name)
    tuned.config.use_cache = False  # That needs a block with attention.
    assert any("in_proj_qkv.lora" in key for key, _ in tuned.named_parameters())
    assert_logits(pj.lm.load(tmp_path / "adapter"), tuned)
    assert_logits(pj.lm.load(tuned), tuned)


@pytest.mark.full  # tests/lm/test_torch_models.py stands for it.
def test_an_edited_torch_model_is_refused():
    source = reference(DENSE)
    source.model.layers[0].linear_attn.activation = "relu"
    with pytest.raises(ValueError, match=r"layers\.0\.linear_attn"):
        pj.lm.load(source)


# The fields of the published configs, with small sizes.
PUBLISHED = {
    "attention_bias": False,
    "attn_output_gate": True,
    "dtype": "bfloat16",
    "eos_token_id": 2,
    "full_attention_interval": 2,
    "head_dim": 16,
    "hidden_size": 32,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 8,
    "mamba_ssm_dtype": "float32",
    "mlp_only_layers": [],
    "mtp_num_hidden_layers": 1,
    "mtp_use_dedicated_embeddings": False,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rope_parameters": {
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000000,
        "rope_type": "default",
    },
    "vocab_size": 40,
}
EXPERTS = {
    "moe_intermediate_size": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "shared_expert_intermediate_size": 8,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
VISION |= {"out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2}


@pytest.mark.full  # tests/lm/test_files.py stands for it.
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_a_published_checkpoint_with_a_vision_tower(family, tmp_path):
    import transformers

    is_dense = family == "qwen3_5"
    own = (
        {"intermediate_size": 24, "tie_word_embeddings": True} if is_dense else EXPERTS
    )
    fields = {
        "text_config": PUBLISHED | own | {"initializer_range": 0.2},
        "vision_config": VISION,
        "tie_word_embeddings": is_dense,
    }
    written = json.dumps(fields | {"model_type": family})
    config = transformers.AutoConfig.for_model(family, **fields)
    source = transformers.AutoModelForImageTextToText.from_config(config)
    source = source.float().eval()
    tensors = {key: x.numpy() for key, x in source.state_dict().items()}
    tensors["mtp.fc.weight"] = np.ones((32, 64), np.float32)
    if is_dense:
        del tensors["lm_head.weight"]
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(written)
    model = pj.lm.load(tmp_path, dtype="float32")
    assert_logits(model, source)
    assert_logits(pj.lm.load(source), source)
    pj.lm.save(model, tmp_path / "saved")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    assert_logits(model, saved)


@pytest.mark.full  # `test_logits` stands for it.
@pytest.mark.parametrize(
    "older",
    [
        {"rope_theta": 50.0},
        {"rope_theta": 50.0, "partial_rotary_factor": 0.5},
        {"rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
    ids=str,
)
def test_older_spellings_and_defaults(older, tmp_path):
    import transformers

    reference(DENSE, head_dim=16).save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    for field in "rope_parameters", "partial_rotary_factor", "layer_types":
        fields.pop(field, None)
    fields |= older | {"full_attention_interval": 2}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    source = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_logits(pj.lm.load(tmp_path), source)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("linear_num_key_heads", 2),
        ("linear_conv_kernel_dim", 0),
        ("layer_types", ["linear_attention", "sliding_attention"]),
    ],
)
def test_a_bad_setting_is_named(field, value, tmp_path):
    reference(DENSE).save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields | {field: value}))
    with pytest.raises(ValueError, match=f"has {field}="):
        pj.lm.load(tmp_path)


def test_penzais_own_cache_is_refused():
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(loaded(DENSE), 8, {})
    with pytest.raises(ValueError, match="does not keep its state"):
        pj.OnNumpy(cached)(edits.named(text(3)))

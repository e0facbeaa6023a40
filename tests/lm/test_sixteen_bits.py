"""A 16-bit model is as close to the float32 one as transformers' own is."""

import functools
import re

import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import sampling_mode
from penzai.toolshed import model_rewiring

import penzai_jit as pj

from .checkpoints import IDS, as_matrix, logits_of, reference_of

pytestmark = pytest.mark.torch

FAMILIES = ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma2"]
TOKENS = pz.nx.wrap(np.array(IDS, np.int32), "seq")
BATCH = np.random.default_rng(0).integers(0, 40, (8, 24), np.int32)


def divergence(exact, found):
    p, q = (np.float64(x) for x in (exact, found))
    p, q = (x - np.logaddexp.reduce(x, -1, keepdims=True) for x in (p, q))
    return (np.exp(p) * (p - q)).sum(-1).mean()


def with_a_cache(model, length=32, **axes):
    cache = sampling_mode.KVCachingTransformerLM.from_uncached
    return cache(model, length, axes, pad_id=-1)


@pytest.fixture(scope="module")
def offset_keys(tmp_path_factory):
    """A Qwen2 with large biases on keys and queries, as the real ones and Pythia have.

    Its scores are large and differ by little, so 16 bits cannot hold them.
    """
    reference = reference_of("qwen2", num_hidden_layers=2)
    for block in reference.model.layers:
        # RoPE hardly turns these two entries of each head.
        for layer in block.self_attn.q_proj, block.self_attn.k_proj:
            layer.weight.data.view(4, 12, -1)[:, [5, 11]] = 0
            layer.bias.data.view(4, 12)[:, [5, 11]] = 64
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    return folder


@functools.cache
def their_logits(folder, dtype):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.inference_mode():
        return model(torch.tensor(BATCH)).logits.float().numpy()


def assert_accurate(layer, folder, dtype):
    logits = layer(pz.nx.wrap(BATCH, "batch", "seq"))
    assert logits.dtype == dtype
    exact = their_logits(folder, "float32")
    ours = divergence(exact, logits.unwrap("batch", "seq", "vocabulary"))
    assert ours <= 1.5 * divergence(exact, their_logits(folder, dtype))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
class TestLargeScores:
    def test_compiled(self, offset_keys, dtype):
        model = pj.lm.load(offset_keys, dtype=dtype)
        assert_accurate(pj.Jitted(model), offset_keys, dtype)

    def test_on_an_adapter(self, offset_keys, dtype, adapter):
        model = pj.lm.load(offset_keys, dtype=dtype)
        assert_accurate(adapter(model), offset_keys, dtype)

    def test_with_edits_and_a_cache(self, offset_keys, dtype):
        """These edits hold float32 arrays, and leave the answer as it is."""
        keep = model_rewiring.KnockOutAttentionHeads(pz.nx.ones({"heads": 4}))
        edits = pz.nn.Sequential([keep, pj.Patch(0.5, where=False)])
        model = pz.select(pj.lm.load(offset_keys, dtype=dtype))
        edited = model.at_instances_of(pz.nn.Softmax).insert_after(edits)
        cached = with_a_cache(edited, batch=8)
        assert_accurate(pj.Jitted(cached), offset_keys, dtype)
        states = pz.unbind_state_vars(cached.body)[1]
        assert {x.dtype.name for state in states for x in state.value} == {dtype}


@pytest.mark.costly
@pytest.mark.parametrize("name", FAMILIES)
def test_scores_beyond_float16_stay_finite_and_causal(tmp_path, name):
    reference = reference_of(name, num_hidden_layers=1)
    for key, weight in reference.named_parameters():
        if re.search(r"[qk]_(proj|norm)|c_attn|query_key_value", key):
            weight.data *= 400
    reference.save_pretrained(tmp_path)
    model = pj.OnNumpy(pj.lm.load(tmp_path, dtype="float16"))
    places = pz.select(model).at_instances_of(pj.lm.AttentionScores | pz.nn.Softmax)
    run = pj.record(places, args=(TOKENS,))
    scores, pattern = run.values
    assert abs(scores.data_array).max() > jnp.finfo(jnp.float16).max
    is_later = np.triu(np.ones((len(IDS), len(IDS)), bool), 1)
    heads = [x for x in pattern.named_shape if not x.endswith("seq")]
    weights = np.asarray(pattern.unwrap(*heads, "seq", "kv_seq"))
    assert not weights[..., is_later].any()
    np.testing.assert_allclose(weights.sum(-1), 1, atol=1e-6)
    assert run.result.dtype == jnp.float16
    assert np.isfinite(as_matrix(run.result)).all()


def test_every_dtype_has_the_same_paths(offset_keys):
    def layout(dtype):
        model = pz.select(pj.lm.load(offset_keys, dtype=dtype))
        attention = model.at_instances_of(pz.nn.Attention).get_sequence()[0]
        parts = attention.query_key_to_attn, attention.attn_value_to_output
        return [[type(layer) for layer in part.sublayers] for part in parts]

    assert layout("float32") == layout("float16") == layout("bfloat16")
    assert layout("float32") == [
        [pj.lm.AttentionScores, pz.nn.ApplyCausalAttentionMask, pz.nn.Softmax],
        [pj.lm.MixValues, pj.lm.PreciseLinear],
    ]


@pytest.mark.parametrize(
    ("name", "theirs"),
    [("gelu", "gelu"), ("gelu_tanh", "gelu_pytorch_tanh"), ("silu", "silu")],
)
def test_an_activation_rounds_once(name, theirs):
    import torch
    from transformers.activations import ACT2FN

    x = jnp.linspace(-3, 3, 201).astype(jnp.bfloat16)
    exact = ACT2FN[theirs](torch.tensor(np.float32(x))).numpy()
    ours = pj.OnNumpy(pj.lm.Activation(name))(x)
    assert ours.dtype == x.dtype
    np.testing.assert_allclose(np.float32(ours), exact, rtol=2**-8, atol=1e-6)


def test_an_unknown_activation():
    with pytest.raises(ValueError, match="one of gelu, gelu_tanh, relu, sigmoid, silu"):
        pj.lm.Activation("mish")


@pytest.mark.costly
@pytest.mark.hub
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pythia(dtype):
    import transformers

    name = "EleutherAI/pythia-14m"
    text = "When Mary and John went to the store, John gave a drink to Mary. " * 8
    tokens = pj.lm.load_tokenizer(name).encode(text)
    exact, theirs = (
        logits_of(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=x),
            tokens.unwrap("seq").tolist(),
        )
        for x in ("float32", dtype)
    )
    ours = as_matrix(pj.Jitted(pj.lm.load(name, dtype=dtype))(tokens))
    assert divergence(exact, ours) <= 1.5 * divergence(exact, theirs)

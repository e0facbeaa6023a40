"""A float32 model asks for full float32 products, unless the user sets otherwise."""

import contextlib
import re
import types

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import model_parts, sampling_mode

import penzai_jit as pj
from penzai_jit._graph import precision
from penzai_jit.demo._models import knock_out_head

from .checkpoints import IDS, as_matrix, logits_of, reference_of

pytestmark = pytest.mark.torch

TOKENS = pz.nx.wrap(np.array(IDS, np.int32), "seq")
CHOICES = {None: "HIGHEST", "bfloat16": "DEFAULT", "tensorfloat32": "HIGH"}


def tiny(name, folder, blocks=1):
    reference_of(name, num_hidden_layers=blocks).save_pretrained(folder)
    return pj.lm.load(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny("gpt_neox", tmp_path_factory.mktemp("model"), blocks=2)


def precisions_in(text):
    """Those of a lowered program's products. One that names none has the default."""
    dots = re.findall(r"stablehlo\.dot_general.*", text)
    found = (re.search(r"precision = \[(\w+), \1\]", dot) for dot in dots)
    return {match[1] if match else "DEFAULT" for match in found}


def precisions_of(function, *args):
    return precisions_in(jax.jit(lambda *x: function(*x)).lower(*args).as_text())


@pytest.mark.parametrize("name", ["gpt2", "llama", "qwen3", "gemma2"])
def test_each_family(tmp_path, name):
    settings = dict(jax.config.values)
    assert precisions_of(tiny(name, tmp_path), TOKENS) == {"HIGHEST"}
    assert jax.config.values == settings


def test_a_block_alone(model):
    block = pz.select(model).at_instances_of(model_parts.TransformerBlock)
    x = pz.nx.ones({"seq": 9, "embedding": 32})
    positions = pz.nx.arange("seq", 9)

    def call(x):
        return block.get_sequence()[0](x, token_positions=positions)

    assert precisions_of(call, x) == {"HIGHEST"}


def test_with_a_cache(model):
    def step(tokens):
        cache = sampling_mode.KVCachingTransformerLM.from_uncached
        return cache(model, 16, {})(tokens)

    assert precisions_of(step, TOKENS) == {"HIGHEST"}


def test_the_gradient(model):
    def loss(frozen):
        return pj.Jitted(frozen)(TOKENS).data_array.sum()

    gradient = jax.grad(loss)
    assert precisions_of(gradient, pz.freeze_params(model)) == {"HIGHEST"}


def test_a_wrappers_programs_follow_the_users_setting(model):
    jitted = pj.Jitted(model)
    for choice, expected in CHOICES.items():
        with jax.default_matmul_precision(choice):
            assert precisions_in(pj.lower(jitted, (TOKENS,)).as_text()) == {expected}


@pytest.mark.parametrize("choice", [None, "bfloat16"])
def test_generation(model, tmp_path, choice):
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision(choice))
        stack.callback(jax.config.update, "jax_dump_ir_to", "")
        jax.config.update("jax_dump_ir_to", str(tmp_path))
        pj.lm.generate(model, TOKENS, max_new_tokens=2)
    programs = "\n".join(x.read_text() for x in tmp_path.glob("*.mlir"))
    assert precisions_in(programs) == {CHOICES[choice]}


@pytest.mark.parametrize(("choice", "bits"), [(None, 23), ("tensorfloat32", 10)])
def test_what_verify_expects_of_a_gpu(model, monkeypatch, choice, bits):
    found = set()
    kept_bits = precision.kept_bits

    def on_a_gpu(asked, device):
        kept = kept_bits(asked, types.SimpleNamespace(platform="gpu"))
        found.add(kept)
        return kept

    monkeypatch.setattr(precision, "kept_bits", on_a_gpu)
    head = model.body.sublayers[-1]
    x = pz.nx.ones({"embedding": 32})
    with jax.default_matmul_precision(choice):
        assert pj.verify(pj.OnNumpy(head), (x,)).ok
    assert found == {bits}


def test_torchs_own_setting_does_not_round_it(model, request):
    import torch

    expected = pj.OnNumpy(model)(TOKENS)
    setting = torch.backends.mkldnn.matmul
    old = setting.fp32_precision
    setting.fp32_precision = "bf16"
    request.addfinalizer(lambda: setattr(setting, "fp32_precision", old))
    found = pj.OnTorch(model)(TOKENS)
    np.testing.assert_allclose(found.data_array, expected.data_array, atol=1e-4)


def test_an_edit_does_not_trace_the_input_projections_again(model, monkeypatch):
    jitted = pj.Jitted(model)
    traced = []
    contract = pz.nn.contract

    def counted(names, *operands):
        traced.append(names)
        return contract(names, *operands)

    monkeypatch.setattr("penzai.nn.linear_and_affine.contract", counted)
    counts = []
    for edited in jitted, knock_out_head(jitted, 0, 1), knock_out_head(jitted, 1, 2):
        traced.clear()
        with pj.watch() as log:
            edited(TOKENS)
        counts.append((log.compiles, ("embedding",) in traced))
    assert counts == [(3, True), (1, False), (0, False)]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "llama biased"])
def test_a_gpu_gives_the_logits_and_tokens_of_transformers(family):
    reference = reference_of(family)
    model = pj.lm.load(reference)
    x = TOKENS
    expected = logits_of(reference)
    np.testing.assert_allclose(as_matrix(pj.Jitted(model)(x)), expected, 2e-3, 2e-4)
    new = pj.lm.generate(model, x, max_new_tokens=1).unwrap("seq")
    assert new[0] == expected[-1].argmax()

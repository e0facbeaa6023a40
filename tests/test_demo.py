import re
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj
from penzai_jit.demo.__main__ import main
from penzai_jit.demo._models import knock_out_head

from .helpers import transformer

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@pytest.mark.full  # `.ci/run` runs this demo from the wheel.
@pytest.mark.slow
def test_the_built_in_demo(capsys):
    main([])
    out = capsys.readouterr().out
    assert out.count("Matches the unwrapped model") == 3
    assert re.findall(r"compiles: (\d+)", out) == ["3", "0", "1", "0"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match=r"\[lm\]"):
        pj.lm.load(REAL)
    with pytest.raises(SystemExit, match=r"\[lm\]"):
        main(["--model", REAL])


def test_a_head_that_is_not_there():
    with pytest.raises(IndexError, match="no head 2"):
        knock_out_head(transformer(2), 0, 2)


def assert_hugging_faces_logits(name, tolerance):
    import torch
    import transformers

    ids = [3, 17, 5, 31, 8, 22, 9]
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    with torch.inference_mode():
        expected = reference(torch.tensor([ids])).logits[0].numpy()
    logits = pj.Jitted(pj.lm.load(name))(pz.nx.wrap(jnp.array(ids), "seq"))
    np.testing.assert_allclose(
        logits.unwrap("seq", "vocabulary"), expected, atol=tolerance
    )


@pytest.mark.costly
@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}),
        ("llama", {"num_key_value_heads": 2, "tie_word_embeddings": True}),
        ("llama", {"num_key_value_heads": 1, "rms_norm_eps": 0.1}),
        ("gpt_neox", {"rotary_pct": 0.5, "rotary_emb_base": 50}),
        ("gpt_neox", {"hidden_act": "relu", "tie_word_embeddings": True}),
    ],
)
def test_loading_a_folder(tmp_path, kind, options):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert_hugging_faces_logits(tmp_path, 2e-4)


@pytest.mark.torch
@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("gpt_neox", {"hidden_act": "mish"}, "hidden_act"),
        ("phi", {}, "model_type='phi'"),
    ],
)
def test_models_that_would_be_wrong_are_refused(tmp_path, kind, options, message):
    import transformers

    transformers.AutoConfig.for_model(kind, **SIZES, **options).save_pretrained(
        tmp_path
    )
    with pytest.raises(ValueError, match=message):
        pj.lm.load(tmp_path)


@pytest.mark.costly
@pytest.mark.torch
@pytest.mark.hub
@pytest.mark.parametrize("name", [REAL, "EleutherAI/pythia-14m"])
@pytest.mark.full  # `test_real_weights` of tests/lm/test_families.py stands for it.
def test_real_weights(name):
    assert_hugging_faces_logits(name, 2e-3)


@pytest.mark.full  # `.ci/run` runs this demo from the wheel.
@pytest.mark.hub
def test_the_demo_generates_text(capsys):
    main(["--model", REAL])
    out = capsys.readouterr().out
    assert out.count("Matches the unwrapped model") == 3
    assert "The capital of France is Paris" in out

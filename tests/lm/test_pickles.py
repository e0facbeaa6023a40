"""The standard `pickle` stores a loaded model, and another process opens it."""

import pickle
import re

import numpy as np
import pytest
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj
from penzai_jit.demo._models import knock_out_head

from ..helpers import assert_same, run_python
from .checkpoints import IDS, as_matrix, reference_of

pytestmark = pytest.mark.torch

TOKENS = pz.nx.wrap(np.array(IDS, np.int32), "seq")


def edited(model):
    blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock)
    steer = pj.Steer(pz.nx.ones({"embedding": 32}))
    patch = pj.Patch(0.5, where=pz.nx.arange("embedding", 32) < 4)
    return knock_out_head(blocks.insert_after(pz.nn.Sequential([steer, patch])), 0, 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["gelu", "gelu_new", "silu", "relu"])
def test_each_activation_and_dtype(tmp_path, name, dtype):
    reference = reference_of("llama", num_hidden_layers=1, hidden_act=name)
    reference.save_pretrained(tmp_path)
    model = pz.freeze_params(edited(pj.lm.load(tmp_path, dtype=dtype)))
    assert_same(pickle.loads(pickle.dumps(model)), model, 0)


@pytest.mark.slow
@pytest.mark.full  # The test above and those of tests/test_stored.py stand for it.
def test_another_process_gets_the_same_logits(tmp_path):
    cases = [
        ("gpt2 untied", "float16", pj.OnNumpy),
        ("llama", "bfloat16", pj.OnNumpy),
        ("gemma2", "float32", lambda x: pj.Bucketed(pj.Jitted(x))),
    ]
    layers = []
    for name, dtype, wrap in cases:
        reference_of(name, num_hidden_layers=1).save_pretrained(tmp_path / name)
        layers.append(wrap(edited(pj.lm.load(tmp_path / name, dtype=dtype))))
    expected = [as_matrix(layer(TOKENS)) for layer in layers]
    data = pickle.dumps((layers, TOKENS))
    assert not re.search(rb"penzai_jit[a-z.]*\._|jax\._src\.nn", data)
    (tmp_path / "models").write_bytes(data)
    program = """
        import pickle, sys
        import numpy as np
        layers, tokens = pickle.load(open(sys.argv[1], "rb"))
        logits = [layer(tokens).unwrap("seq", "vocabulary") for layer in layers]
        np.save(sys.argv[2], np.array(logits, np.float32))
    """
    run_python(program, tmp_path / "models", tmp_path / "logits.npy")
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, atol=1e-5)

"""gpt-oss's attention, in which a learned logit takes a share from the keys."""

import jax
import numpy as np
import pytest
from penzai import pz
from penzai.toolshed import jit_wrapper

import penzai_jit as pj

from ..graph.test_attention import rewritten, tiled  # noqa: F401
from ..helpers import assert_same
from .checkpoints import IDS, as_matrix, logits_of, reference_of
from .edits import named

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def reference():
    return reference_of("gpt_oss", num_hidden_layers=2)


@pytest.fixture(scope="module")
def model(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    return pj.lm.load(folder)


def with_sinks(model, logit):
    weights = pz.select(model).at_instances_of(pz.Parameter)
    sinks = weights.where(lambda x: x.label.endswith("attention/sinks.logits"))
    return sinks.apply(lambda x: pz.Parameter(value=x.value * 0 + logit, label=x.label))


def patterns_of(model):
    softmaxes = pz.select(pj.OnNumpy(model)).at_instances_of(pz.nn.Softmax)
    patterns = pj.record(softmaxes, args=(named(IDS),)).values
    axes = "head_groups", "query_heads", "seq", "kv_seq"
    return np.array([x.unwrap(*axes) for x in patterns]).reshape(2, 4, 9, 9)


def test_the_pattern_leaves_the_sink_out(model, reference):
    import torch

    with torch.inference_mode():
        theirs = reference(torch.tensor([IDS]), output_attentions=True).attentions
    patterns = patterns_of(model)
    np.testing.assert_allclose(patterns, torch.cat(theirs), atol=1e-5)
    assert patterns.sum(-1).min() < 0.9


@pytest.mark.costly
@pytest.mark.parametrize(("logit", "total"), [(-np.inf, 1), (-1e4, 1), (1e4, 0)])
def test_extreme_sinks(model, logit, total):
    totals = patterns_of(with_sinks(model, logit)).sum(-1)
    np.testing.assert_allclose(totals, total, atol=1e-6)


def bucketed(model):
    return pj.Bucketed(pj.Jitted(model))


@pytest.mark.costly
@pytest.mark.parametrize("wrap", [pj.Jitted, bucketed])
def test_in_tiles(model, reference, tiled, wrap):  # noqa: F811
    pj.clear_cache()
    logits = as_matrix(wrap(model)(named(IDS)))
    np.testing.assert_allclose(logits, logits_of(reference), atol=1e-4)
    assert len(tiled) == 2


@pytest.mark.full  # `test_in_tiles` stands for it.
@pytest.mark.parametrize("wrap", [pj.Jitted, bucketed])
def test_the_gradient_in_tiles(model, tiled, wrap):  # noqa: F811
    unbound, weights = pz.unbind_params(model, freeze=True)

    def loss(weights, wrap):
        logits = wrap(pz.bind_variables(unbound, weights))(named(IDS))
        return (logits.data_array**2).mean()

    pj.clear_cache()
    gradient = jax.grad(loss)
    assert_same(gradient(weights, wrap), gradient(weights, jit_wrapper.Jitted), 1e-4)
    assert tiled

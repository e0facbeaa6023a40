"""`linearize` against transformers with its patterns and divisors detached."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

from .checkpoints import IDS, as_matrix
from .edits import Edit, named
from .hooks import as_numpy, divisor
from .test_sites import MODEL, TOKENS, close, select
from .test_sites_of_families import pair  # noqa: F401


def measure(logits):
    return logits[{"seq": -1, "vocabulary": 7}]


def detached_gradient(reference):
    """The measure's derivative by the embeddings."""
    import torch

    softmax = torch.nn.functional.softmax

    def held_softmax(x, *args, **kwargs):
        y = softmax(x, *args, **kwargs)
        return y.detach() if x.ndim == 4 else y  # A router's is not held.

    def held_norm(norm, inputs, result):
        (x,) = inputs
        scale = divisor(norm, x)[..., None]
        shift = getattr(norm, "bias", 0)
        return (result - shift) * scale / scale.detach() + shift

    embedded = []

    def keep(_module, _inputs, result):
        result.retain_grad()
        embedded.append(result)

    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(mock.patch.object(torch.nn.functional, "softmax", held_softmax))
        enter(reference.get_input_embeddings().register_forward_hook(keep))
        for module in reference.modules():
            if type(module).__name__.endswith("Norm"):
                enter(module.register_forward_hook(held_norm))
        reference(torch.tensor([IDS]), use_cache=False).logits[0, -1, 7].backward()
    return embedded[0].grad[0].numpy()


@pytest.mark.torch
@pytest.mark.costly
def test_values_and_derivatives(pair):  # noqa: F811
    model, hooked = pair
    if hooked.blocks[0].is_delta_net:
        with pytest.raises(ValueError, match="gated DeltaNet blocks, which have no"):
            pj.lm.linearize(model)
        return
    linear = pj.lm.linearize(model)
    tokens = named(IDS)
    np.testing.assert_allclose(as_matrix(linear(tokens)), hooked.run(IDS), atol=1e-3)
    found = pj.lm.activations(linear, tokens, "embed", measure=measure)
    np.testing.assert_allclose(
        as_numpy(found.gradients["embed"], "embed"),
        detached_gradient(hooked.reference),
        atol=1e-3,
        rtol=1e-3,
    )


@pytest.mark.full  # `test_values_and_derivatives` stands for it.
def test_sites_and_edits_that_are_older_or_newer():
    def edited(model):
        return pj.lm.at(model, "pattern", 1).insert_after(pj.Steer(0.0))

    sites = ["pattern", "attn_scores", "attn_scale", "embed"]
    with_sites = pj.lm.at(MODEL, "attn_scale").deselect()
    older, newer = (
        pj.lm.activations(model, TOKENS, sites, block=1, measure=measure).gradients
        for model in (
            pj.lm.linearize(edited(with_sites)),
            edited(pj.lm.linearize(MODEL)),
        )
    )
    for site in sites:
        close(older[site], newer[site])
        assert bool(older[site].data_array.any()) == (site != "attn_scores")


def test_it_is_done_once():
    linear = pj.lm.linearize(MODEL)
    again = pj.lm.linearize(linear)
    assert repr(jax.tree.structure(again)) == repr(jax.tree.structure(linear))


@pytest.mark.full  # `test_values_and_derivatives` stands for it.
def test_generation_and_edge_attribution():
    linear = pj.Jitted(pj.lm.linearize(MODEL))
    new = [pj.lm.generate(x, TOKENS, max_new_tokens=3) for x in (linear, MODEL)]
    close(*new)
    other = TOKENS[{"seq": pz.slice[::-1]}]

    def patched(mask):
        return measure(pj.lm.patch_edges(linear, other, mask)(TOKENS)).unwrap()

    exists = pj.lm.edges(linear).exists
    expected = jax.grad(patched)(exists * 0.0) * exists
    close(pj.lm.edge_attribution(linear, TOKENS, other, measure), expected)


def test_replaced_parts_are_refused():
    unknown = Edit(lambda x, _: x / abs(x).untag("embedding").max())
    model = select(pz.nn.RMSStandardize).set(unknown)
    with pytest.raises(ValueError, match=r"a Edit at .*cannot be held fixed"):
        pj.lm.linearize(model)
    model = select(pz.nn.RMSLayerNorm).apply(lambda x: pz.nn.Sequential(x.sublayers))
    with pytest.raises(ValueError, match=r"The norm .*scale cannot be held"):
        pj.lm.linearize(model)
    model = select(pz.nn.Attention).apply(lambda x: x.input_to_value)
    with pytest.raises(ValueError, match=r"The attention .*pattern cannot be held"):
        pj.lm.linearize(model)

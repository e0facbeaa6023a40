"""`Peek` and `before` do the same in a Penzai, Equinox or NNX model."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest

import penzai_jit as pj

from ..helpers import assert_same, compiles
from .models import DEPTH, MASK, TOKENS, build

ARGS = TOKENS, MASK


@pytest.fixture(params=["penzai", "equinox", "nnx"])
def own(request):
    return build(request.param)


def double(x):
    return 2 * x


def input_of(model, index):
    x = build("equinox").model.table[TOKENS]
    for block in list(model.blocks)[:index]:
        x = block(x, MASK)
    return x


@pytest.mark.costly
def test_before_a_block_is_after_the_one_in_front(own):
    edited = pj.before(pj.at_modules(own.model, "blocks.2"), double)
    expected = pj.after(pj.at_modules(own.model, "blocks.1"), double)
    assert isinstance(edited.blocks[2], pj.After)
    assert isinstance(edited.blocks[2], own.Block)
    assert_same(edited(*ARGS), expected(*ARGS))
    assert_same(pj.Jitted(edited)(*ARGS), expected(*ARGS), 1e-4)
    assert_same(pickle.loads(pickle.dumps(edited))(*ARGS), expected(*ARGS))


@pytest.mark.costly
def test_a_moved_peek_sees_each_input_and_compiles_nothing(own):
    seen = []
    peek = pj.Peek(seen.append)
    model = pj.Jitted(own.model)
    pj.before(pj.at_modules(model, "blocks.0"), peek)(*ARGS)
    with compiles() as moved:
        for index in range(1, DEPTH):
            result = pj.before(pj.at_modules(model, f"blocks.{index}"), peek)(*ARGS)
    assert moved.count == 0
    assert_same(result, own.model(*ARGS), 1e-4)
    assert_same(seen, [input_of(own.model, index) for index in range(DEPTH)], 1e-4)


@pytest.mark.costly
def test_a_recording_keeps_the_edit_before_its_site(own):
    edited = pj.before(pj.at_modules(pj.Jitted(own.model), "blocks.1"), jnp.sin)
    (value,) = pj.record(pj.at_modules(edited, "blocks.1"), args=ARGS).values
    expected = own.model.blocks[1](jnp.sin(input_of(own.model, 1)), MASK)
    np.testing.assert_allclose(value, expected, atol=1e-4)


def test_inserting_beside_a_field_names_the_fix(own):
    selection = pj.at_modules(own.model, "blocks.1.mlp")
    with pytest.raises(ValueError, match=r"(?s)\.mlp is not in a list.*pj\.after"):
        selection.insert_after(double)

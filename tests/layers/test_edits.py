"""`Patch` and `Steer`."""

import functools
from collections import OrderedDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from penzai import pz
from penzai.models.transformer import model_parts

import penzai_jit as pj

from ..helpers import assert_same, compiles, tokens, transformer
from ..lm.test_generate import MODEL, assert_greedy, listed

SIZES = {"a": 2, "b": 3, "c": 2}
subsets = st.lists(st.sampled_from("abc"), unique=True)


def random(seed, axes, positional=()):
    shape = [*positional, *(SIZES[axis] for axis in axes)]
    data = np.random.default_rng(seed).normal(size=shape).astype(np.float32)
    return pz.nx.NamedArray(
        OrderedDict((axis, SIZES[axis]) for axis in axes), jnp.asarray(data)
    )


@given(st.permutations("abc"), subsets, subsets, st.sampled_from([(), (4,), (1,)]))
def test_they_broadcast_by_name(order, own, masked, positional):
    x = random(0, order, (5, 4)).astype(jnp.bfloat16)
    value, mask = random(1, own, positional), random(2, masked) > 0
    for layer, new in (
        (pj.Patch(value, mask), value),
        (pj.Steer(value, mask), x + value),
    ):
        expected = pz.nx.nmap(jnp.where)(mask, new, x).astype(x.dtype).order_like(x)
        assert_same(layer(x), expected, 0)


def test_plain_arrays_views_and_numbers():
    x = jnp.arange(6).reshape(2, 3)
    assert_same(pj.Patch(9, np.array([[True], [False]]))(x), x.at[0].set(9))
    assert_same(pj.Steer(np.arange(3))(x, key=None), x + jnp.arange(3))
    view = pz.nx.wrap(x, "a", "b").untag("b")
    assert_same(
        pj.Steer(jnp.arange(3))(view).tag("b").unwrap("a", "b"), x + jnp.arange(3)
    )


@pytest.mark.parametrize("cls", [pj.Patch, pj.Steer])
def test_a_nan_outside_the_mask_does_not_leak(cls, adapter):
    value, mask = jnp.array([2, jnp.nan]), jnp.array([True, False])

    def total(value, x):
        return (adapter(cls(value, mask))(x) ** 2).sum()

    found = jax.value_and_grad(total, (0, 1))(value, jnp.ones(2))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(found))
    assert (found[1][0][1], found[1][1][1]) == (0, 2)


def test_another_value_or_mask_costs_no_trace():
    x = random(0, "ab")
    first, second = (
        pj.Jitted(pj.Patch(random(i, "b"), random(i, "a") > 0)) for i in (1, 2)
    )
    first(x)
    with compiles() as seen, pj.config(on_retrace="raise"):
        found = second(x)
    assert seen.count == 0
    assert_same(found, second.body(x))


def test_shapes_that_do_not_fit():
    x = random(0, "ab")
    with pytest.raises(
        ValueError, match=r"value has the shape {'c': 2}.* {'a': 2, 'b': 3}"
    ):
        pj.Patch(random(0, "c"))(x)
    with pytest.raises(ValueError, match=r"where has the shape {'a': 1}"):
        pj.Steer(1, pz.nx.ones({"a": 1}))(x)
    with pytest.raises(ValueError, match=r"shape \(3,\), which does not fit"):
        pj.Steer(jnp.ones(3))(x)
    with pytest.raises(TypeError, match="not a tuple"):
        pj.Steer(1)((x, x))
    with pytest.raises(TypeError, match="vector must be"):
        pj.Steer([1, 2])


def test_steering_a_generation():
    blocks = pz.select(pj.Jitted(MODEL)).at_instances_of(model_parts.TransformerBlock)
    vector = pz.nx.wrap(jnp.linspace(-3, 3, 16), "embedding")
    steered = blocks.pick_nth_selected(0).insert_after(pj.Steer(vector))
    new = listed(pj.lm.generate(steered, tokens(3), max_new_tokens=5))
    assert_greedy(steered, [1, 2, 3], new)
    assert new != listed(pj.lm.generate(MODEL, tokens(3), max_new_tokens=5))


def test_a_patching_table():
    def restore(block, position, saved):
        here = pz.nx.arange("seq", 5) == position
        return pz.nn.Sequential([block, pj.Patch(saved, where=here)])

    def measure(logits):
        return logits[{"seq": -1, "vocabulary": 2}]

    model, corrupt = transformer(3), tokens() + 7
    blocks = pz.select(model).at_instances_of(model_parts.TransformerBlock)
    clean = pj.record(blocks, args=(tokens(),))
    given = {"values": range(5), "args": (corrupt,), "measure": measure}
    table = pj.sweep(blocks, restore, per_site=clean.values, **given)
    for site, position in [(0, 1), (1, 4), (2, 4)]:
        edit = functools.partial(restore, position=position, saved=clean.values[site])
        edited = blocks.pick_nth_selected(site).apply(edit)
        assert_same(
            table[{"site": site, "value": position}], measure(edited(corrupt)), 1e-4
        )
    with pytest.raises(
        ValueError, match="per_site has 2 items, but the selection has 3"
    ):
        pj.sweep(blocks, restore, per_site=clean.values[:2], **given)

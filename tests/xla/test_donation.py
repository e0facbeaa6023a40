"""`donate_state` reuses the memory of written state, and of nothing else."""

import jax
import pytest
from penzai import pz
from penzai.models.transformer import sampling_mode

import penzai_jit as pj

from ..helpers import Accumulate, Apply, assert_same, ones, tokens, transformer, values


def pointer(array):
    return array.unsafe_buffer_pointer()


@pytest.mark.parametrize("regions", ["auto", None])
def test_donation_updates_a_kv_cache_in_place(regions):
    cached = sampling_mode.KVCachingTransformerLM.from_uncached(transformer(), 8, {})
    jitted = pj.Jitted(cached, regions=regions, donate_state=True)
    attention = (
        pz.select(cached).at_instances_of(pz.nn.KVCachingAttention).get_sequence()
    )

    def buffers():
        return jax.tree.leaves([layer.kv_cache.value for layer in attention])

    jax.block_until_ready(jitted(tokens(1)))
    old = buffers()
    addresses = list(map(pointer, old))
    jitted(tokens(1))
    assert all(array.is_deleted() for array in old)
    assert list(map(pointer, buffers())) == addresses


def test_state_is_not_donated_by_default():
    layer = Accumulate(pz.StateVariable(ones()))
    old = layer.total.value
    pj.Jitted(layer)(ones())
    assert_same(old, ones())


@pytest.mark.parametrize("share", [lambda x: x, jax.device_put])
def test_donation_with_one_buffer_in_many_places(share):
    def make():
        x = ones()
        totals = [Accumulate(pz.StateVariable(share(x))) for _ in "ab"]
        reader = Apply(lambda y, var, _: y, pz.StateVariable(share(x)))
        return pz.nn.Sequential([*totals, reader]), share(x)

    (ours, x), (eager, y) = make(), make()
    jitted = pj.Jitted(ours, donate_state=True)
    for _ in range(3):
        assert_same(jitted(x), eager(y))
        assert_same(values(ours), values(eager))


def test_donation_spares_arguments_and_results_that_became_state():
    def swap(x, state, _):
        first, second = state
        old = first.value
        first.value, second.value = x, second.value + old
        return old, second.value

    ours, eager = (Apply(swap, [pz.StateVariable(ones()) for _ in "ab"]) for _ in "ab")
    jitted = pj.Jitted(ours, donate_state=True)
    inputs = [ones() * k for k in range(4)]
    assert_same([jitted(x) for x in inputs], [eager(x) for x in inputs])


def test_donation_of_a_key():
    def advance(x, key, _):
        key.value, used = jax.random.split(key.value)
        return jax.random.bits(used)

    ours, eager = (Apply(advance, pz.StateVariable(jax.random.key(0))) for _ in "ab")
    jitted = pj.Jitted(ours, donate_state=True)
    assert_same([jitted(0) for _ in range(3)], [eager(0) for _ in range(3)])


def test_nothing_is_donated_under_a_transformation():
    layer = Accumulate(pz.StateVariable(ones()))
    old = layer.total.value
    jax.jvp(lambda k: pj.Jitted(layer, donate_state=True)(ones()) * k, (1.0,), (1.0,))
    assert not old.is_deleted()

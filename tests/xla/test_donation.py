"""`donate_state` reuses the memory of written state, and of nothing else."""

import equinox as eqx
import jax
import jax.numpy as jnp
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

    ours, x = make()
    eager, y = make()
    jitted = pj.Jitted(ours, donate_state=True)
    for _ in range(3):
        assert_same(jitted(x), eager(y))
        assert_same(values(ours), values(eager))


def test_donation_spares_arguments_and_results_that_became_state():
    def swap(x, state, _):
        first, second = state
        old = first.value
        first.value = x
        second.value = second.value + old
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


def test_arguments_are_donated():
    x = jnp.ones(4)
    y = jnp.ones(4)
    address = y.unsafe_buffer_pointer()
    result = pj.Jitted(jnp.add, donate="all-except-first")(x, y)
    assert (x.is_deleted(), y.is_deleted()) == (False, True)
    assert result.unsafe_buffer_pointer() == address
    assert pj.Jitted(jnp.add, donate="all")(result, result).tolist() == [4] * 4
    assert pj.Jitted(jnp.negative, donate="all")(x)[0] == -1
    assert x.is_deleted()


def test_what_is_returned_or_only_read_is_not_donated():
    kept = jnp.ones(4)
    constant = jnp.ones(4)
    weight = pz.Parameter(value=jnp.ones(4), label="w")
    step = pj.Jitted(lambda x, w: (x, x + 1, w.value + constant), donate="all")
    assert [x[0] for x in step(kept, weight)] == [1, 2, 2]
    assert not any(x.is_deleted() for x in (kept, weight.value, constant))


def test_a_method_donates_its_self():
    class Counter(eqx.Module):
        counts: jax.Array

        @pj.Jitted(donate="all")
        def advanced(self):
            return Counter(self.counts.at[0].add(1))

    first = Counter(jnp.ones(4))
    assert first.advanced().advanced().counts[0] == 3
    assert first.counts.is_deleted()


def test_a_warning_names_what_could_not_be_donated():
    with pytest.warns(UserWarning, match=r"not usable: argument 1\.") as caught:
        pj.Jitted(lambda x, y: x + y.sum(), donate="warn")(jnp.ones(4), jnp.ones(9))
    assert len(caught) == 1
    with pytest.raises(ValueError, match="donate must be one of"):
        pj.Jitted(abs, donate=True)


def test_no_argument_is_donated_under_a_transformation():
    x = jnp.ones(())
    negate = pj.Jitted(jnp.negative, donate="all")
    assert jax.grad(negate)(x) == -1
    assert not x.is_deleted()

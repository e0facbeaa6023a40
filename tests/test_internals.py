"""Fails when an undocumented attribute that we rely on changes."""

import jax
import jax.numpy as jnp
import pytest
from penzai import pz
from penzai.deprecated.v1 import pz as pz1

from penzai_jit._base import internals


def test_a_variable_keeps_its_value_in_one_plain_attribute():
    for var in (pz.Parameter(value=1.0, label="p"), pz.StateVariable(1.0)):
        assert set(vars(var)) == {"label", "metadata", internals.RAW_VALUE}
        assert internals.raw_value(var) is var.value
        setattr(var, internals.RAW_VALUE, marker := object())
        assert var.value is marker


def test_aval_is_typeof():
    def assert_agrees(x):
        assert internals.aval_of(x) == jax.typeof(x)

    for x in (
        jnp.ones(2),
        jnp.asarray(1.0),
        jax.random.key(0),
        jax.new_ref(jnp.ones(2)),
    ):
        assert_agrees(x)
    jax.jit(assert_agrees)(1.0)
    jax.vmap(assert_agrees)(jnp.ones(2))


def test_what_v1_effect_implementations_hold():
    seen = []

    @pz1.pytree_dataclass
    class Spy(pz1.Layer):
        rng: object
        out: object

        def __call__(self, x):
            stream = internals.stream_of(self.rng)
            self.rng.next_key()
            seen.extend([stream.base_key, stream.next_offset, stream.state])
            seen.append(vars(self.out)[internals.IMPL_TAG])

    key = jax.random.key(0)
    spy = Spy(pz1.de.RandomRequest(), pz1.de.SideOutputRequest("tag"))
    model = pz1.de.CollectingSideOutputs.handling(
        pz1.de.WithRandomKeyFromArg.handling(spy)
    )
    model((None, key))
    assert seen == [key, 1, "active", "tag"]


@pytest.mark.torch
def test_a_tensor_counts_writes_to_it():
    import torch

    x = torch.zeros(2)
    assert internals.writes_to(x) == 0
    x.detach()[0] *= 2
    assert internals.writes_to(x) > 0

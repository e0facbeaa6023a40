"""Fails when an undocumented attribute that we rely on changes."""

import jax
import jax.numpy as jnp
from penzai import pz

from penzai_jit._capture import internals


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

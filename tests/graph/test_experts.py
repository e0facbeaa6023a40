"""A mixture of experts runs in two ways, which agree in values, NaNs and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from penzai import pz

import penzai_jit as pj

EXPERTS = 8
TOKENS = 5  # Enough that all the experts run. For one token only the chosen ones do.


def mixture(x, logits, gate, up, down):
    def parameter(array, label):
        value = pz.nx.wrap(array, "experts", "neurons", "embedding")
        return pz.ParameterValue(value=value, label=label)

    layer = pj.lm.MixtureOfExperts(
        router=lambda _: pz.nx.wrap(logits, "seq", "experts"),
        gate=parameter(gate, "gate"),
        up=parameter(up, "up"),
        down=parameter(down, "down"),
        activation=pj.lm.Activation("silu"),
        count=2,
        normalizes=True,
    )
    return layer(pz.nx.wrap(x, "seq", "embedding")).unwrap("seq", "embedding")


def token_by_token(x, logits, *weights):
    rows = [mixture(x[i, None], logits[i, None], *weights) for i in range(TOKENS)]
    return jnp.concatenate(rows)


@jax.jit
def outcomes(*arrays):
    def outcome(function):
        result, pullback = jax.vjp(function, *arrays)
        return result, *pullback(jnp.ones_like(result))

    return outcome(mixture), outcome(token_by_token)


@pytest.mark.parametrize("oddity", [1.0, np.nan, np.inf])
@pytest.mark.parametrize("which", range(5), ids=["x", "logits", "gate", "up", "down"])
def test_all_experts_give_what_the_chosen_ones_do(which, oddity):
    random = np.random.default_rng(0)
    shapes = [(TOKENS, 4), (TOKENS, EXPERTS), *[(EXPERTS, 3, 4)] * 3]
    arrays = [random.normal(size=shape).astype(np.float32) for shape in shapes]
    arrays[1][:, 0] = [9, -9, -9, -9, -9]  # Only the first token chooses expert 0.
    arrays[which].flat[0] = oddity
    together, alone = outcomes(*arrays)
    assert np.isfinite(together[0][1:]).all()
    for ours, expected in zip(together, alone, strict=True):
        np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)

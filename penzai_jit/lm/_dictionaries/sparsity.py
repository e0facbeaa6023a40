"""The functions that turn most of one position's features off."""

import jax
import jax.numpy as jnp

BANDWIDTH = 0.05
"""The width of the window around a threshold in which it has a gradient."""


def top_k(values: jax.Array, k: int) -> jax.Array:
    """A vector with zeros in place of all but its `k` largest positive entries."""
    largest, indices = jax.lax.top_k(values, k)
    kept = jax.nn.relu(largest)
    return jnp.zeros_like(values).at[indices].set(kept, unique_indices=True)


@jax.custom_jvp
def step(values: jax.Array, threshold: jax.Array, height: jax.Array) -> jax.Array:
    """Zeros, whose derivative by `threshold` stands in for that of a step there.

    A feature jumps from 0 to `height` as its value passes its threshold. The true
    derivative by the threshold is 0, which would never train it. So it is taken from a
    ramp of width `BANDWIDTH` in place of the jump: a straight-through estimate.
    """
    return jnp.zeros_like(values)


@step.defjvp
def _step_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array]:
    values, threshold, height = primals
    _, threshold_change, _ = tangents
    is_near = jnp.abs(values - threshold) < BANDWIDTH / 2
    slope = jnp.where(is_near, -height / BANDWIDTH, 0)
    return jnp.zeros_like(values), (slope * threshold_change).astype(values.dtype)


def jump_relu(values: jax.Array, threshold: jax.Array) -> jax.Array:
    """Keeps the positive values that are over their thresholds."""
    kept = jnp.where(values <= threshold, 0, jax.nn.relu(values))  # A NaN is kept.
    return kept + step(values, threshold, jax.nn.relu(threshold))


def gated(gates: jax.Array, gate_bias: jax.Array, sizes: jax.Array) -> jax.Array:
    """Keeps the positive sizes whose gates are positive once their bias is added."""
    sizes = jax.nn.relu(sizes)
    return jnp.where(gates <= -gate_bias, 0, sizes) + step(gates, -gate_bias, sizes)

"""Distributions that are primitives. They spend keys in JAX's order."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._base.aliases import Arrays
from ..table import Implementation, Op, Rewrite, rewrite, rule
from .common import over_axes


def _gamma_sample(key: Array, alpha: Array, *, log_space: bool) -> Array:
    """Marsaglia and Tsang's method (2000)."""
    dtype = alpha.dtype
    is_small = ~(alpha >= 1)
    d = jnp.where(is_small, alpha + 1, alpha) - 1 / 3
    c = (1 / 3) / lax.sqrt(d)

    def draw_normal(state: Arrays) -> Arrays:
        key, fresh = jax.random.split(state[0])
        return key, jax.random.normal(fresh, (), dtype)

    def attempt(state: Arrays) -> Arrays:
        key, normal_key, uniform_key = jax.random.split(state[0], 3)
        first = draw_normal([normal_key])
        _, x = lax.while_loop(lambda s: 1 + s[1] * c <= 0, draw_normal, first)
        v = (1 + x * c) ** 3
        u = jax.random.uniform(uniform_key, (), dtype)
        rejected = u >= 1 - 0.0331 * (x * x) ** 2
        rejected &= lax.log(u) >= x * x / 2 + d * (1 - v + lax.log(v))
        return key, v, rejected

    key, boost_key = jax.random.split(key)
    first: Arrays = key, jnp.ones_like(d), jnp.array(True)
    _, v, _ = lax.while_loop(lambda s: s[2], attempt, first)
    u = jax.random.uniform(boost_key, (), dtype)
    if log_space:
        boost = jnp.where(is_small & (u > 0), lax.log1p(-u) / alpha, 0)
        return lax.log(d) + lax.log(v) + boost
    return d * v * jnp.where(is_small, (1 - u) ** (1 / alpha), 1)


@rewrite("random_gamma", keeps_keys=True)
def _gamma(op: Op, keys: Array, alpha: Array) -> Array:
    count = math.prod(alpha.shape[keys.ndim :])
    keys = jax.vmap(lambda key: jax.random.split(key, count))(keys.reshape(-1))
    log_space = op["log_space"]
    sample = jax.vmap(lambda key, a: _gamma_sample(key, a, log_space=log_space))
    return sample(keys.reshape(-1), alpha.reshape(-1)).reshape(alpha.shape)


def _count_arrivals(key: Array, rate: Array) -> Array:
    """Knuth's method: how many exponential gaps fit into `rate`."""

    def wait(state: Arrays) -> Arrays:
        key, count, elapsed = state
        key, fresh = jax.random.split(key)
        elapsed -= lax.log(jax.random.uniform(fresh, rate.shape, np.float32))
        return key, count + (elapsed < rate), elapsed

    zeros = jnp.zeros(rate.shape, np.float32)
    first: Arrays = key, zeros.astype(np.int32), zeros
    count = lax.while_loop(lambda state: (state[2] < rate).any(), wait, first)[1]
    return jnp.where(rate >= 0, count, -1)


def _transformed_rejection(key: Array, rate: Array) -> Array:
    """Hörmann's PTRS (1993), for rates of 10 or more. -1 marks an unfinished sample."""
    b = 0.931 + 2.53 * lax.sqrt(rate)
    a = 0.02483 * b - 0.059

    def propose(state: Arrays) -> Arrays:
        key, u_key, v_key = jax.random.split(state[0], 3)
        u = jax.random.uniform(u_key, rate.shape, rate.dtype)
        v = jax.random.uniform(v_key, rate.shape, rate.dtype)
        margin = 0.5 - abs(u - 0.5)
        k = lax.floor((2 * a / margin + b) * (u - 0.5) + rate + 0.43)
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b)
        is_under = lax.log(height) <= -rate + k * lax.log(rate) - lax.lgamma(k + 1)
        is_safe = (margin >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))
        is_good = is_safe | (is_under & (k >= 0) & ((margin >= 0.013) | (v <= margin)))
        return key, jnp.where((state[1] < 0) & is_good, k, state[1])

    first: Arrays = key, jnp.full_like(rate, -1)
    return lax.while_loop(lambda state: (state[1] < 0).any(), propose, first)[1]


@rule("random_poisson")
def _poisson(op: Op) -> Implementation:
    def sample(key: Array, rate: Array) -> Array:
        is_large = jnp.isfinite(rate) & (rate >= 10)
        large = _transformed_rejection(key, jnp.where(is_large, rate, 1e5))
        small = _count_arrivals(key, jnp.where(rate < 10, rate, -1))
        dtype = op.out.dtype
        return jnp.where(is_large, large.astype(dtype), small.astype(dtype))

    return Rewrite(over_axes(sample, op.ins[0].ndim), keeps_keys=True)

"""Special functions and Fourier transforms."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._interop.libraries.base import UnsupportedError
from ..table import Implementation, Op, Rewrite, formula, native, rule

_SCIPY_NAMES = {
    "erf": "erf",
    "erfc": "erfc",
    "digamma": "digamma",
    "zeta": "zeta",
    "erf_inv": "erfinv",
    "bessel_i0e": "i0e",
    "bessel_i1e": "i1e",
    "lgamma": "gammaln",
    "igamma": "gammainc",
    "igammac": "gammaincc",
}
_BETA_TERMS = 300


@rule(" ".join(_SCIPY_NAMES), widen="always")
def _special(op: Op) -> Implementation:
    function = op.lib.special(_SCIPY_NAMES[op.name])
    out = op.out

    def mended(x: Array) -> Array:
        result = native(function, out.shape, out.dtype, x)
        if op.name == "digamma":
            return jnp.where(x == 0, np.nan, result)
        return jnp.where(jnp.isinf(x), np.inf, result)

    def with_edges(a: Array, x: Array) -> Array:
        result = native(function, out.shape, out.dtype, a, x)
        at_zero, at_infinity = (0, 1) if op.name == "igamma" else (1, 0)
        is_valid = (a >= 0) & (x >= 0) & ((a > 0) | (x > 0))
        if op.name == "igamma":  # The series that JAX sums below 1 divides by `a`.
            is_valid &= (a > 0) | (x >= 1)
        cases = [~is_valid, x == 0, (a == 0) | (x == np.inf)]
        return jnp.select(cases, [np.nan, at_zero, at_infinity], result)

    if op.name.startswith("igamma"):
        return Rewrite(with_edges)
    return Rewrite(mended) if op.name in ("digamma", "lgamma") else function


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    def wide(*args: Array) -> Array:
        operands = jnp.broadcast_arrays(*(x.astype(np.float64) for x in args))
        return function(*operands).astype(args[-1].dtype)

    return wide


def _polygamma(order: Array, x: Array) -> Array:
    sign = jnp.where(order % 2 == 0, -1, 1)
    value = sign * lax.exp(lax.lgamma(order + 1)) * lax.zeta(order + 1, x)
    is_valid = (order >= 0) & (order == lax.floor(order))
    return jnp.where(is_valid, jnp.where(order == 0, lax.digamma(x), value), np.nan)


def _igamma_grad_a(a: Array, x: Array) -> Array:
    """Differentiates the sum over n of x^(a+n) e^-x / (a+n)! term by term."""
    is_valid = (a > 0) & (x >= 0) & ((x == 0) | jnp.isfinite(a + x))
    # The terms have the shape of a Poisson distribution around `a + n == x`.
    spread = 10 * lax.sqrt(x) + 50
    matters = is_valid & (x > 0) & (x - spread < a)
    a = jnp.where(matters, a, 1)
    x = jnp.where(matters, x, 1)

    def add_term(n: Array, total: Array) -> Array:
        size = lax.exp((a + n) * lax.log(x) - x - lax.lgamma(a + n + 1))
        return total + size * (lax.log(x) - lax.digamma(a + n + 1))

    count = 2 * jnp.where(matters, spread, 0).max().astype(np.int64)
    total = lax.fori_loop(0, count, add_term, jnp.zeros_like(x))
    return jnp.where(matters, total, jnp.where(is_valid, 0, np.nan))


def _gamma_sample_grad(a: Array, x: Array) -> Array:
    density = lax.exp((a - 1) * lax.log(x) - x - lax.lgamma(a))
    return jnp.where(x == 0, 0, -_igamma_grad_a(a, x) / density)


def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    """The continued fraction of DLMF 8.17.22, summed from its tail."""
    is_valid = (a >= 0) & (b >= 0) & (a + b > 0) & (x >= 0) & (x <= 1)
    is_zero = ((b == 0) & (x < 1)) | ((x == 0) & (a > 0))
    is_one = ((a == 0) & (x > 0)) | ((x == 1) & (b > 0))
    mirrored = x > (a + 1) / (a + b + 2)
    a, b = jnp.where(mirrored, b, a), jnp.where(mirrored, a, b)
    x = jnp.where(mirrored, 1 - x, x)

    def two_terms(step: Array, tail: Array) -> Array:
        m = _BETA_TERMS - 1 - step
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        return 1 + odd / (1 + even / tail)

    fraction = lax.fori_loop(0, _BETA_TERMS, two_terms, jnp.ones_like(x))
    log_beta = lax.lgamma(a) + lax.lgamma(b) - lax.lgamma(a + b)
    value = lax.exp(a * lax.log(x) + b * lax.log1p(-x) - log_beta) / (a * fraction)
    value = jnp.where(mirrored, 1 - value, value)
    return jnp.select([~is_valid, is_zero, is_one], [np.nan, 0, 1], value)


formula("polygamma", _in_float64(_polygamma))
formula("igamma_grad_a", _in_float64(_igamma_grad_a))
formula("random_gamma_grad", _in_float64(_gamma_sample_grad))


@rule("regularized_incomplete_beta", widen="always")
def _betainc(op: Op) -> Implementation:
    try:
        return op.lib.special("betainc")
    except UnsupportedError:
        return Rewrite(_in_float64(_incomplete_beta))


@rule("fft")
def _fft(op: Op) -> Implementation:
    lib = op.lib
    lengths = tuple(op["fft_lengths"])
    if not op.ins[0].size:
        return Rewrite(lambda _: jnp.zeros(op.out.shape, op.out.dtype))
    transform = getattr(lib.xp.fft, op["fft_type"].name.lower() + "n")
    axes = tuple(range(-len(lengths), 0))
    stored = lib.dtype(op.out.dtype)
    return lambda x: lib.cast(transform(x, lengths, axes), stored)

"""Chooses the next token from its logits."""

import functools
import math
import numbers
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.errors import expect
from ..._tree.flatten import is_key
from .._model.tokens import is_integer

_TOP_BIT = 29  # The highest that is set in a float32 of at most 1.


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_one_key(key: object) -> bool:
    if not isinstance(key, jax.Array):
        return False
    is_raw = key.dtype == np.uint32 and key.ndim == 1
    return is_raw or (is_key(key.dtype) and not key.ndim)


class NextToken(NamedTuple):
    """Each row's logits, and its likeliest token, or -1 if that logit is not finite."""

    logits: jax.Array | np.ndarray
    likeliest: jax.Array | np.ndarray

    @staticmethod
    def of(logits: jax.Array | np.ndarray) -> "NextToken":
        xp = np if isinstance(logits, np.ndarray) else jnp
        wide = logits.astype(np.float32)
        best = wide.argmax(axis=1)
        # The maximum is NaN if any entry is.
        return NextToken(logits, xp.where(xp.isfinite(wide.max(axis=1)), best, -1))


class Sampler(NamedTuple):
    """The options by which a token is chosen, as `generate` takes them."""

    temperature: float
    top_k: int | None
    top_p: float | None
    key: jax.Array | None

    @staticmethod
    def checked(
        temperature: float,
        top_k: int | None,
        top_p: float | None,
        key: jax.Array | None,
    ) -> "Sampler":
        ok = _is_number(temperature) and 0 <= temperature < math.inf
        expected = "a number of 0 or more"
        expect(ok, "temperature", expected, temperature, error=ValueError)
        ok = top_k is None or (is_integer(top_k) and top_k > 0)
        expect(ok, "top_k", "a positive integer or None", top_k, error=ValueError)
        ok = top_p is None or (_is_number(top_p) and 0 < top_p <= 1)
        expect(ok, "top_p", "over 0 and at most 1, or None", top_p, error=ValueError)
        if temperature == 0 and (top_k, top_p) != (None, None):
            raise ValueError(
                f"{'top_p' if top_k is None else 'top_k'} has no effect at "
                "temperature=0, which takes the likeliest token.\nPass temperature=1.0."
            )
        if temperature or key is not None:
            fix = "Sampling needs one, such as `key=jax.random.key(0)`."
            expect(_is_one_key(key), "key", "one random key", key, fix)
        if top_k is not None:
            top_k = int(top_k)
        return Sampler(temperature, top_k, top_p, key)

    def choose(self, next_token: NextToken, step: int) -> np.ndarray:
        """One token for each row. Nothing else leaves the logits' device."""
        best = np.asarray(next_token.likeliest)
        if (best < 0).any():
            raise FloatingPointError(
                f"The logits for new token {step} are NaN or infinite.\n"
                "Check the model's edits, or load it in float32."
            )
        if not self.temperature:
            return best
        top_p = None if self.top_p is None or self.top_p == 1 else _normal(self.top_p)
        chosen = _sample(
            next_token.logits,
            self.key,
            step=np.int32(step),
            temperature=_normal(self.temperature),
            top_p=top_p,
            top_k=self.top_k,
        )
        return np.asarray(chosen)


def _normal(value: float) -> np.float32:
    """In float32, a far smaller number would be 0 and a far larger one infinite."""
    return np.float32(min(max(float(value), 1e-30), 1e30))


@functools.partial(jax.jit, static_argnames="top_k")
def _sample(
    logits: jax.Array,
    key: jax.Array,
    *,
    step: jax.Array,
    temperature: jax.Array,
    top_p: jax.Array | None,
    top_k: int | None,
) -> jax.Array:
    logits = logits.astype(jnp.float32)
    count = logits.shape[1]
    scores = (logits - logits.max(axis=1, keepdims=True)) / temperature
    key = jax.random.fold_in(key, step)
    if top_k is None and top_p is None:
        return jax.random.categorical(key, scores)
    if top_k is None:
        assert top_p is not None
        return _draw(key, _nucleus(jax.nn.softmax(scores), top_p))
    scores, tokens = jax.lax.top_k(scores, min(top_k, count))
    if top_p is not None:  # These are sorted already, so they need no search.
        shares = jax.nn.softmax(scores)
        scores = jnp.where(shares.cumsum(axis=1) - shares < top_p, scores, -jnp.inf)
    return tokens[jnp.arange(len(tokens)), jax.random.categorical(key, scores)]


def _nucleus(shares: jax.Array, top_p: jax.Array) -> jax.Array:
    """The shares of each row's fewest likeliest tokens that reach `top_p`, and zeros.

    Sorting a vocabulary takes longer than a model's step. Floats that are not negative
    are in the order of their bits, so the smallest share to keep is found bit by bit.
    """

    def mass(is_counted: jax.Array) -> jax.Array:
        return jnp.where(is_counted, shares, 0).sum(axis=1, keepdims=True)

    def as_float(bits: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(bits, np.float32)

    def try_bit(index: jax.Array, bits: jax.Array) -> jax.Array:
        larger = bits | jnp.left_shift(np.int32(1), _TOP_BIT - index.astype(np.int32))
        return jnp.where(mass(shares >= as_float(larger)) >= top_p, larger, bits)

    no_bits = jnp.zeros((len(shares), 1), np.int32)
    least = as_float(jax.lax.fori_loop(0, _TOP_BIT + 1, try_bit, no_bits))
    # Of the tokens with just that share, as many of the first are kept as are needed.
    is_tied = shares == least
    earlier_ties = jnp.cumsum(is_tied, axis=1, dtype=np.int32) - 1
    is_needed = mass(shares > least) + earlier_ties * least < top_p
    return jnp.where((shares > least) | (is_tied & is_needed), shares, 0)


def _draw(key: jax.Array, weights: jax.Array) -> jax.Array:
    """A token for each row, in proportion to the weights, from one random number."""
    totals = jnp.cumsum(weights, axis=1)
    # Rounding can make the total rise at a weight of 0, so those are left out.
    totals = jnp.where(weights > 0, totals, -1)
    fraction = jax.random.uniform(key, (len(weights), 1), np.float32)
    return jnp.argmax(totals >= fraction * totals.max(axis=1, keepdims=True), axis=1)

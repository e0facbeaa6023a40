"""Chooses the next token from its logits."""

import functools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.errors import expect
from ..._tree.flatten import is_key
from .._model.tokens import is_integer


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class NextToken(NamedTuple):
    """Each row's logits, and its likeliest token, or -1 if that logit is not finite."""

    logits: jax.Array | np.ndarray
    likeliest: jax.Array | np.ndarray

    @staticmethod
    def of(logits: Any) -> "NextToken":
        xp = np if isinstance(logits, np.ndarray) else jnp
        wide = logits.astype(np.float32)
        best = wide.argmax(axis=1)
        # The maximum is NaN if any entry is.
        return NextToken(logits, xp.where(xp.isfinite(wide.max(axis=1)), best, -1))


class Sampler(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None
    key: jax.Array | None

    @staticmethod
    def checked(temperature: Any, top_k: Any, top_p: Any, key: Any) -> "Sampler":
        ok = _is_number(temperature) and 0 <= temperature < math.inf
        expect(ok, "temperature", "a number of 0 or more", temperature, "", ValueError)
        ok = top_k is None or (is_integer(top_k) and top_k > 0)
        expect(ok, "top_k", "a positive integer or None", top_k, "", ValueError)
        ok = top_p is None or (_is_number(top_p) and 0 < top_p <= 1)
        expect(ok, "top_p", "over 0 and at most 1, or None", top_p, "", ValueError)
        if temperature == 0 and (top_k, top_p) != (None, None):
            raise ValueError(
                f"{'top_p' if top_k is None else 'top_k'} has no effect at "
                "temperature=0, which takes the likeliest token.\nPass temperature=1.0."
            )
        if temperature or key is not None:
            is_array = isinstance(key, jax.Array)
            is_raw = is_array and key.dtype == np.uint32 and key.ndim == 1
            ok = is_raw or (is_array and is_key(key.dtype) and not key.ndim)
            fix = "Sampling needs one, such as `key=jax.random.key(0)`."
            expect(ok, "key", "one random key", key, fix)
        return Sampler(temperature, top_k and int(top_k), top_p, key)

    def choose(self, next_token: NextToken, step: int) -> np.ndarray:
        """One token for each row. Nothing else leaves the logits' device."""
        logits, best = next_token.logits, np.asarray(next_token.likeliest)
        if (best < 0).any():
            raise FloatingPointError(
                f"The logits for new token {step} are NaN or infinite.\n"
                "Check the model's edits, or load it in float32."
            )
        if not self.temperature:
            return best
        top_p = None if self.top_p is None or self.top_p == 1 else _normal(self.top_p)
        given = self.key, np.int32(step), _normal(self.temperature), top_p
        return np.asarray(_sample(logits, *given, self.top_k))


def _normal(value: float) -> np.float32:
    """In float32, a far smaller number would be 0 and a far larger one infinite."""
    return np.float32(min(max(float(value), 1e-30), 1e30))


@functools.partial(jax.jit, static_argnums=5)
def _sample(
    logits: jax.Array,
    key: jax.Array,
    step: jax.Array,
    temperature: jax.Array,
    top_p: jax.Array | None,
    top_k: int | None,
) -> jax.Array:
    logits, count = logits.astype(jnp.float32), logits.shape[1]
    scores = (logits - logits.max(axis=1, keepdims=True)) / temperature
    key = jax.random.fold_in(key, step)
    if top_k is None and top_p is None:
        return jax.random.categorical(key, scores)
    scores, tokens = jax.lax.top_k(scores, min(top_k or count, count))
    if top_p is not None:
        shares = jax.nn.softmax(scores)
        scores = jnp.where(shares.cumsum(axis=1) - shares < top_p, scores, -jnp.inf)
    return tokens[jnp.arange(len(tokens)), jax.random.categorical(key, scores)]

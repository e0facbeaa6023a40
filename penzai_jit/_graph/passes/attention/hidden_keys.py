"""Checks, as a program runs, that the keys which a mask hides have no effect.

A hidden key's weight is exactly 0 only if its fill is far below the scores that are
seen, and 0 times its value is 0 only if that value is finite.
"""

import functools
import math

import jax
import jax.numpy as jnp

from ...graph import shape_of
from .evaluation import Leaves, aligned, evaluate
from .formula import Term
from .softmax import Mask, Softmax

_MAX_FILL = -1e30
_MAX_SCORE = 1e29


def magnitude(array: jax.Array) -> jax.Array:
    """The largest absolute value, in float32.

    With `abs` before the reduction, XLA would make a copy of a transposed array.
    """
    ends = jnp.stack([array.max(initial=0), array.min(initial=0)])
    return jnp.abs(ends.astype(jnp.float32)).max()


def is_far_below(mask: Mask, leaves: Leaves) -> jax.Array:
    """Whether every score is finite, and so far above the fill that that weighs 0.

    The scores are never held at once. So their steps are evaluated on bounds, starting
    from the magnitude of each leaf.
    """
    checks = [leaves[mask.fill].array.astype(jnp.float32) <= _MAX_FILL]

    @functools.cache
    def bound_of(term: Term) -> jax.Array:
        if not term.terms:
            return magnitude(leaves[term].array)
        bound = _bound_of_step(term, [bound_of(operand) for operand in term.terms])
        # Half of the dtype's range leaves room for rounding.
        checks.append(bound <= min(_MAX_SCORE, float(jnp.finfo(term.dtype).max) / 2))
        return bound

    bound_of(mask.scores)
    return jnp.stack(checks).all()


def _bound_of_step(step: Term, bounds: list[jax.Array]) -> jax.Array:
    """`mask_of` admits only these steps, and only a scalar as a divisor."""
    assert step.eqn
    if step.name == "dot_general":
        (summed_axes, _), _ = step.eqn.params["dimension_numbers"]
        shape = shape_of(step.eqn.invars[0])
        return bounds[0] * bounds[1] * math.prod(shape[i] for i in summed_axes)
    if step.name == "mul":
        return bounds[0] * bounds[1]
    if step.name == "div":
        return bounds[0] / bounds[1]
    if step.name == "tanh":
        return jnp.ones_like(bounds[0])
    assert step.name == "convert_element_type"
    return bounds[0]


def seen_keys(softmax: Softmax, mask: Mask, key: int, leaves: Leaves) -> jax.Array:
    """The keys that some query sees. A query that sees none weighs them all alike."""
    is_seen = evaluate(mask.is_seen, leaves)
    conditions = [is_seen]
    if softmax.is_real:
        conditions.append(evaluate(softmax.is_real, leaves))
    dims, arrays = aligned(conditions)
    each_sees_some = jnp.array(arrays).all(0).any(dims.index(key)).all()
    other_dims = sorted(set(is_seen.dims) - {key})
    by_key = is_seen.along([*other_dims, key])
    return by_key.reshape(-1, by_key.shape[-1]).any(0) | ~each_sees_some

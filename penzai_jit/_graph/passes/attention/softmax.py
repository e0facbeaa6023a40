"""Recognises the usual pattern, a softmax of masked scores, and which keys it needs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core as jex_core

from .evaluation import Leaves, aligned, evaluate
from .formula import Attention, Term

_HIDDEN = -1e30  # A score at or below this gets a weight of exactly 0.
_FLOATS = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64  # Casts only round these.
_CASTS = "convert_element_type", "stop_gradient"
_CAPPING = {"dot_general", "convert_element_type", "div", "mul", "tanh"}


class Softmax(NamedTuple):
    """`Bucketed` adds masks for its padding, which stand around these terms."""

    quotient: Term  # The exponentials over their sum.
    scores: Term  # With the model's mask.
    real_keys: list[Term]  # The masks that hide padding from the maximum.
    is_padded: bool


class Mask(NamedTuple):
    scores: Term  # Before the mask.
    is_seen: Term
    fill: Term

    def hides(self, leaves: Leaves) -> jax.Array:
        return leaves[self.fill].array.astype(jnp.float32) <= _HIDDEN


def _is_scalar(term: Term) -> bool:
    return not (term.terms or term.spanned)


def _is_constant(term: Term, value: float) -> bool:
    return isinstance(term.var, jex_core.Literal) and bool(term.var.val == value)


def _is_masking(term: Term) -> bool:
    if term.name != "select_n" or term.terms[0].dtype != bool:
        return False
    return not term.terms[0].has_scores and _is_scalar(term.terms[1])


def _inside(
    term: Term, fill: float, masks: list[Term], end: Term | None = None
) -> Term:
    """Looks through casts, and through masks with this fill, which it lists."""
    while term is not end and term.dtype in _FLOATS:
        if _is_masking(term) and _is_constant(term.terms[1], fill):
            masks.append(term.terms[0])
        elif term.name not in _CASTS:
            break
        term = term.terms[-1]
    return term


def _operands(term: Term, name: str) -> list[Term]:
    if term.name != name:
        raise LookupError(name)
    return [*term.terms]


def softmax_of(attention: Attention) -> Softmax | None:
    if attention.result.name != "dot_general":
        return None
    pattern = attention.pattern
    padded, real_keys = list[Term](), list[Term]()
    try:
        weights, total = _operands(quotient := _inside(pattern, 0, padded), "div")
        (summed,) = _operands(_inside(total, np.nan, []), "reduce_sum")
        scores, highest = _operands(_operands(weights, "exp")[0], "sub")
        floor, highest = _operands(_inside(highest, np.nan, []), "max")
        (compared,) = _operands(highest, "reduce_max")
    except LookupError:
        return None
    if (
        _is_constant(floor, -np.inf)
        and _inside(summed, 0, padded) is weights
        and _inside(compared, -np.inf, real_keys, scores) is scores
    ):
        return Softmax(quotient, scores, real_keys, bool(padded or real_keys))
    return None


def mask_of(softmax: Softmax, key: int) -> Mask | None:
    """None if a second mask, or a bias, could make a score as low as the fill."""
    if not _is_masking(softmax.scores):
        return None
    is_seen, fill, scores = softmax.scores.terms
    steps = [x for x in scores.walk() if x.has_scores]
    others = (x for step in steps if step.name != "dot_general" for x in step.terms)
    is_capped = all(x.has_scores or _is_scalar(x) for x in others)
    if is_capped and {x.name for x in steps} <= _CAPPING and key in is_seen.spanned:
        return Mask(scores, is_seen, fill)
    return None


def seen_keys(softmax: Softmax, mask: Mask, key: int, leaves: Leaves) -> jax.Array:
    """The keys that have a weight. A query that sees none weighs them all alike."""
    own, *others = (evaluate(x, leaves) for x in (mask.is_seen, *softmax.real_keys))
    dims, masks = aligned([own, *others])
    sees_some = jnp.array(masks).all(0).any(dims.index(key)).all()
    by_key = own.along([*sorted({*own.dims} - {key}), key])
    is_seen = by_key.reshape(-1, by_key.shape[-1]).any(0)
    return is_seen | ~(sees_some & mask.hides(leaves))

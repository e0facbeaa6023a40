"""Recognises the usual pattern, a softmax of masked scores, on which shortcuts rest.

An attention in a form that this module does not know is computed just as it is written.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core as jex_core

from .formula import Attention, Term, is_same

FLOATS = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64
"""Casts among these only round, and each has an infinity."""

_CAPPING = {"dot_general", "convert_element_type", "div", "mul", "tanh"}


class Softmax(NamedTuple):
    """The terms of this pattern, in which each mask is optional:

        maximum = max(where(is_real, scores, -inf))
        weights = exp(scores - maximum)
        total = sum(where(is_real, weights, 0))
        pattern = where(pattern_mask, cast(weights / total), 0)

    `is_real` is the mask that `Bucketed` adds for its padding. So a real key's weight
    is at most 1, and the total is at least 1 if any key is real.
    """

    quotient: Term  # `weights / total`
    scores: Term  # With the model's mask.
    maximum: Term
    is_real: Term | None
    is_frozen: bool  # Whether there is a `stop_gradient` after the quotient.
    pattern_masks: list[Term]
    pattern_casts: list[Term]

    @property
    def is_normalized(self) -> bool:
        """Whether the pattern has just the keys that are in the total."""
        if self.is_real is None:
            return not self.pattern_masks
        are_same = [is_same(mask, self.is_real) for mask in self.pattern_masks]
        return bool(are_same) and all(are_same)


class Mask(NamedTuple):
    """The terms of `where(is_seen, scores, fill)`."""

    scores: Term
    is_seen: Term
    fill: Term


def _is_scalar(term: Term) -> bool:
    return not (term.terms or term.spanned)


def _is_constant(term: Term, value: float) -> bool:
    return isinstance(term.var, jex_core.Literal) and bool(term.var.val == value)


def _is_masking(term: Term) -> bool:
    if term.name != "select_n" or term.terms[0].dtype != bool:
        return False
    return not term.terms[0].has_scores and _is_scalar(term.terms[1])


def _is_filled_with(term: Term, fill: float) -> bool:
    return _is_masking(term) and _is_constant(term.terms[1], fill)


def _reduced(term: Term, reduction: str) -> Term | None:
    """The operand of `term`, if that is a reduction of this name."""
    return term.terms[0] if term.name == reduction else None


def _summed(total: Term) -> Term | None:
    """The operand of a sum, without the casts in which JAX sums 16 bits as float32."""
    if total.name != "convert_element_type":
        return _reduced(total, "reduce_sum")
    summed = _reduced(total.terms[0], "reduce_sum")
    return summed if summed and summed.dtype == jnp.float32 else None


def _is_widened(term: Term, original: Term) -> bool:
    """Whether `term` is `original`, or a cast of that to float32."""
    is_cast = term.name == "convert_element_type" and term.dtype == jnp.float32
    return term is original or (is_cast and term.terms[0] is original)


def _bare_maximum(term: Term) -> Term:
    """Looks through the steps that leave the value of a maximum above -inf as it is.

    `stop_gradient` and `max(-inf, x)` come from `jax.nn.softmax`. The third is the
    factor by which padding corrects the derivative of a maximum of -inf.
    """
    while term.name == "stop_gradient":
        (term,) = term.terms
    if term.name == "max" and _is_constant(term.terms[0], -np.inf):
        term = term.terms[1]
    if term.name != "mul" or term.terms[1].name != "select_n":
        return term
    maximum, factor = term.terms
    condition, usual_factor, *_ = factor.terms
    is_correction = (
        condition.name == "eq"
        and condition.terms[0] is maximum
        and _is_constant(condition.terms[1], -np.inf)
        and _is_constant(usual_factor, 1)
    )
    return maximum if is_correction else term


def softmax_of(attention: Attention) -> Softmax | None:
    """The attention's pattern as a `Softmax`, or None if it has another form."""
    if attention.result.name != "dot_general":
        return None
    masks = []
    casts = []
    is_frozen = False
    quotient = attention.pattern
    while quotient.name != "div":
        if _is_filled_with(quotient, 0):
            masks.append(quotient.terms[0])
        elif quotient.name == "convert_element_type" and quotient.dtype in FLOATS:
            casts.append(quotient)
        elif quotient.name == "stop_gradient":
            is_frozen = True
        else:
            return None
        quotient = quotient.terms[-1]

    weights, total = quotient.terms
    if weights.name != "exp" or weights.terms[0].name != "sub":
        return None
    scores, maximum = weights.terms[0].terms
    summed = _summed(total)
    compared = _reduced(_bare_maximum(maximum), "reduce_max")
    if summed is None or compared is None or quotient.dtype not in FLOATS:
        return None
    if _is_widened(summed, weights) and compared is scores:
        is_real = None
    elif (
        _is_filled_with(summed, 0)
        and _is_filled_with(compared, -np.inf)
        and _is_widened(summed.terms[2], weights)
        and compared.terms[2] is scores
        and is_same(summed.terms[0], compared.terms[0])
    ):
        is_real = summed.terms[0]
    else:
        return None
    return Softmax(
        quotient=quotient,
        scores=scores,
        maximum=maximum,
        is_real=is_real,
        is_frozen=is_frozen,
        pattern_masks=masks,
        pattern_casts=casts,
    )


def hides_only_padding(attention: Attention, softmax: Softmax) -> bool:
    """Whether the keys that are not real, if any, have had their values set to 0."""
    if softmax.is_real is None:
        return True
    values = attention.value_steps
    return _is_filled_with(values, 0) and is_same(values.terms[0], softmax.is_real)


def mask_of(softmax: Softmax, key: int) -> Mask | None:
    """The model's mask, if the scores inside it are a product that is scaled or capped.

    A second mask, or a bias, could make a score as low as the fill.
    """
    if not _is_masking(softmax.scores):
        return None
    is_seen, fill, scores = softmax.scores.terms
    if key not in is_seen.spanned or not scores.has_scores:
        return None
    steps = [term for term in scores.walk() if term.has_scores]
    if not all(map(_is_capping, steps)):
        return None
    if not all(map(_has_real_bound, scores.walk())):
        return None
    return Mask(scores, is_seen, fill)


def _has_real_bound(term: Term) -> bool:
    """A leaf may hold any real numbers, but a step on integers could wrap around."""
    return term.dtype in FLOATS if term.terms else term.dtype.kind != "c"


def _is_capping(step: Term) -> bool:
    """Whether bounds on the operands of a step give a bound on its result."""
    if step.name == "div":
        return _is_scalar(step.terms[1])
    if step.name == "mul":
        return all(term.has_scores or _is_scalar(term) for term in step.terms)
    return step.name in _CAPPING

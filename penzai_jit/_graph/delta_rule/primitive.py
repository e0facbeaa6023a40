"""The primitive of the delta rule, and of its derivatives.

Padding can widen neither a loop over chunks nor the reshape that makes them. It can
widen this, by adding tokens that are all zeros. Those change no derivative either, so
each derivative is the same primitive, with a parameter that says which it is. A
backward pass therefore keeps only the rule's inputs, and runs it again.
"""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir

from ..._base.aliases import Arrays, Aval
from .chunks import Tokens, in_chunks

DELTA_RULE = "penzai_jit_delta_rule"

Derivatives = tuple[Literal["jvp", "vjp"], ...]
"""What has been done to the rule, from first to last.

A "jvp" takes the inputs and their tangents, and gives the results' tangents. A "vjp"
takes the inputs and the results' cotangents, and gives the inputs' cotangents.
"""

_INPUTS = "state", *Tokens._fields


class Kinds(NamedTuple):
    """For each operand and result, the name of the rule's input that has its type."""

    operands: tuple[str, ...]
    results: tuple[str, ...]

    @staticmethod
    def of(derivatives: Derivatives) -> "Kinds":
        if not derivatives:
            return Kinds(operands=_INPUTS, results=("state", "value"))
        operands, results = Kinds.of(derivatives[:-1])
        if derivatives[-1] == "jvp":
            return Kinds(operands=operands + operands, results=results)
        return Kinds(operands=operands + results, results=operands)


def delta_rule(state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    """The state after some tokens, and their outputs. All arrays have one dtype."""
    state, outputs = _rule_p.bind(state, *tokens, derivatives=())
    return state, outputs


def computed(*operands: jax.Array, derivatives: Derivatives) -> Arrays:
    """The primitive's results, from JAX's own operations."""
    if not derivatives:
        return list(in_chunks(operands[0], Tokens(*operands[1:])))
    inner = functools.partial(computed, derivatives=derivatives[:-1])
    count = len(Kinds.of(derivatives[:-1]).operands)
    inputs = operands[:count]
    changes = operands[count:]
    if derivatives[-1] == "jvp":
        return jax.jvp(inner, inputs, changes)[1]
    _, pullback = jax.vjp(inner, *inputs)
    return list(pullback(list(changes)))


def _result_types(*operands: Aval, derivatives: Derivatives) -> list[Aval]:
    return [operands[_INPUTS.index(kind)] for kind in Kinds.of(derivatives).results]


def _jvp(
    operands: Arrays,
    tangents: Sequence[jax.Array | ad.Zero],
    *,
    derivatives: Derivatives,
) -> tuple[Arrays, Arrays]:
    results = _rule_p.bind(*operands, derivatives=derivatives)
    changes = map(ad.instantiate_zeros, tangents)
    return results, _rule_p.bind(*operands, *changes, derivatives=(*derivatives, "jvp"))


def _transposed(
    cotangents: Sequence[jax.Array | ad.Zero],
    *operands: jax.Array | ad.UndefinedPrimal,
    derivatives: Derivatives,
) -> list[jax.Array | None]:
    """A "jvp" is linear in its tangents and a "vjp" in its cotangents.

    Either way, the transpose is the other of the two at the same inputs.
    """
    *earlier, last = derivatives
    count = len(Kinds.of(tuple(earlier)).operands)
    results = _rule_p.bind(
        *operands[:count],
        *map(ad.instantiate_zeros, cotangents),
        derivatives=(*earlier, "vjp" if last == "jvp" else "jvp"),
    )
    pairs = zip(operands, [None] * count + results, strict=True)
    return [result if ad.is_undefined_primal(x) else None for x, result in pairs]


def _batched(
    operands: Arrays, axes: Sequence[int | None], *, derivatives: Derivatives
) -> tuple[Arrays, list[int]]:
    in_front = jax.vmap(lambda *arrays: arrays, in_axes=tuple(axes))(*operands)
    results = _rule_p.bind(*in_front, derivatives=derivatives)
    return results, [0] * len(results)


_rule_p = jex_core.Primitive(DELTA_RULE)
_rule_p.multiple_results = True
_rule_p.def_impl(jax.jit(computed, static_argnames="derivatives"))
_rule_p.def_abstract_eval(_result_types)
ad.primitive_jvps[_rule_p] = _jvp
ad.primitive_transposes[_rule_p] = _transposed
batching.primitive_batchers[_rule_p] = _batched
mlir.register_lowering(_rule_p, mlir.lower_fun(computed, multiple_results=True))

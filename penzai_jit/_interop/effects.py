"""The effects of host calls, which keep JAX from dropping or reordering them."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend import core as jex_core
from jax.interpreters import mlir

from .._base.aliases import Arrays, Effects
from .._base.internals import watch_tokens

Lowered = Sequence[mlir.ir.Value | Sequence[mlir.ir.Value]]
"""What a lowering rule returns: the MLIR values of each result."""


@functools.cache
def _effect_of(
    callback: Callable[..., object], *args: object, ordered: bool
) -> jex_core.Effect:
    """The effect that one of JAX's callbacks has."""
    with jax.core.eval_context():
        traced = jax.make_jaxpr(lambda: callback(lambda: None, *args, ordered=ordered))
        (effect,) = traced().effects
    return effect


def unordered() -> Effects:
    """An effect that JAX allows under every transformation."""
    return frozenset({_effect_of(jax.debug.callback, ordered=False)})


@functools.cache
def in_order() -> Effects:
    """As `unordered`, and JAX runs the calls that have it in the program's order.

    JAX goes by an effect's class. A debug callback's is allowed under `checkpoint` and
    in custom derivatives, and an `io_callback`'s on several devices. We need both.
    """
    debug_effect = _effect_of(jax.debug.callback, ordered=True)
    io_effect = _effect_of(io_callback, None, ordered=True)
    bases = type(debug_effect), type(io_effect)
    effect_class = type("HostCallEffect", bases, {"__module__": __name__})
    return frozenset({effect_class()})


def without_order(effects: Effects) -> Effects:
    if effects >= in_order():
        return (effects - in_order()) | unordered()
    return effects


def lower_in_order(
    ctx: mlir.LoweringRuleContext,
    function: Callable[..., Arrays],
    *operands: mlir.ir.Value,
) -> Lowered:
    """Lowers a function between two callbacks that take JAX's ordering token.

    The function's first operand is from the first, and it must return that first.
    """

    def between(*args: jax.Array) -> Arrays:
        zero = np.zeros((), np.int32)
        turn = io_callback(lambda: zero, zero, ordered=True)
        turn, *results = function(turn, *args)
        io_callback(lambda _: None, None, turn, ordered=True)
        return results

    watch_tokens()
    (ours,) = in_order()
    theirs = _effect_of(io_callback, None, ordered=True)
    inner = ctx.replace(tokens_in=mlir.TokenSet({theirs: ctx.tokens_in.get(ours)}))
    results = mlir.lower_fun(between, multiple_results=True)(inner, *operands)
    ctx.set_tokens_out(mlir.TokenSet({ours: inner.tokens_out.get(theirs)}))
    return results

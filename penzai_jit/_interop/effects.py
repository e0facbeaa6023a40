"""The effects of host calls, which keep JAX from dropping or reordering them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback
from jax.extend import core as jex_core
from jax.interpreters import mlir

from .._base.aliases import Arrays, Effects
from .._base.internals import watch_tokens


@functools.cache
def _effect_of(callback: Any, *args: object, ordered: bool) -> jex_core.Effect:
    with jax.core.eval_context():
        traced = jax.make_jaxpr(lambda: callback(lambda: None, *args, ordered=ordered))
        (effect,) = traced().effects
    return effect


def unordered() -> Effects:
    """An effect that JAX allows under every transformation."""
    return frozenset({_effect_of(jax.debug.callback, ordered=False)})


@functools.cache
def in_order() -> Effects:
    """The same, and JAX runs the calls that have it in the program's order.

    JAX goes by an effect's class. A debug callback's is allowed under `checkpoint` and
    in custom derivatives, and an `io_callback`'s on several devices. We need both.
    """
    debug = _effect_of(jax.debug.callback, ordered=True)
    bases = type(debug), type(_effect_of(io_callback, None, ordered=True))
    return frozenset({type("HostCallEffect", bases, {"__module__": __name__})()})


def without_order(effects: Effects) -> Effects:
    return effects - in_order() | unordered() if effects >= in_order() else effects


def lower_in_order(
    ctx: mlir.LoweringRuleContext, function: Callable[..., Arrays], *operands: Any
) -> Any:
    """Lowers a function between two callbacks that take JAX's ordering token.

    The function's first operand is from the first, and it must return that first.
    """

    def between(*args: jax.Array) -> Arrays:
        zero = np.zeros((), np.int32)
        turn, *results = function(io_callback(lambda: zero, zero, ordered=True), *args)
        io_callback(lambda _: None, None, turn, ordered=True)
        return results

    watch_tokens()
    (ours,), theirs = in_order(), _effect_of(io_callback, None, ordered=True)
    inner = ctx.replace(tokens_in=mlir.TokenSet({theirs: ctx.tokens_in.get(ours)}))
    results = mlir.lower_fun(between, multiple_results=True)(inner, *operands)
    ctx.set_tokens_out(mlir.TokenSet({ours: inner.tokens_out.get(theirs)}))
    return results

"""The table from primitive to rule, and the terms in which rules are written.

A rule runs once, when a graph is lowered. It is given an `Op` and returns how to
compute it: a function of stored arrays, a `Rewrite` into simpler primitives, a `View`
or an `Inline`. So whatever depends on shapes and dtypes alone costs nothing per call.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.extend import core as jex_core
from jax.typing import ArrayLike, DTypeLike

from .._base.aliases import Arrays, Aval, Axes, Eqn, Ints, Jaxpr
from .._base.internals import settings_of
from .._graph.graph import HOST_CALL, avals_of
from .._interop.libraries.base import Function, Library, Stored, is_narrow_float


class Rewrite(NamedTuple):
    """A JAX function of the operands. It is traced in 64-bit mode and lowered in turn.

    It sees a random key as one int64, unless `keeps_keys`.
    """

    function: Callable[..., object]
    keeps_keys: bool = False


class View(NamedTuple):
    """The first operand, permuted and then given the result's shape."""

    order: Axes | None = None


class Inline(NamedTuple):
    """A jaxpr to take the equation's place, given all operands or those listed."""

    jaxpr: Jaxpr
    operands: Ints | None = None


@dataclasses.dataclass(frozen=True)
class Op:
    """One equation on one library."""

    lib: Library
    eqn: Eqn
    layouts: Sequence[Axes]  # Each operand's axes, in their likely order in memory.
    lower: Callable[[Jaxpr], Function]  # For the jaxprs inside it.
    is_x64: bool  # Whether the user's code was traced in 64-bit mode.

    def __getitem__(self, name: str) -> Any:
        return self.eqn.params[name]

    def get(self, name: str, default: object = None) -> Any:
        return self.eqn.params.get(name, default)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def ins(self) -> list[Aval]:
        return avals_of(self.eqn.invars)

    @property
    def outs(self) -> list[Aval]:
        return avals_of(self.eqn.outvars)

    @property
    def out(self) -> Aval:
        return self.outs[0]

    @property
    def dtype(self) -> np.dtype:
        """The first operand's dtype."""
        return self.ins[0].dtype

    def traced(self, function: Callable[..., object]) -> jex_core.ClosedJaxpr:
        """The jaxpr of a function of the operands, in the user's 64-bit mode."""
        with settings_of(self.eqn), jax.enable_x64(self.is_x64):
            return jax.make_jaxpr(function)(*self.ins)

    def bind(self, *operands: ArrayLike, **changes: object) -> Any:
        """For a `Rewrite`: the same primitive on other operands."""
        return self.eqn.primitive.bind(*operands, **self.eqn.params | changes)


Implementation = Callable[..., object] | Rewrite | View | Inline
"""How to compute an equation."""
Rule = Callable[[Op], Implementation]
Widen = Literal["never", "if needed", "always"]

CALLBACKS = "debug_callback debug_print pure_callback io_callback"
RUN_EVERY_TIME = frozenset([*CALLBACKS.split(), HOST_CALL, "cond", "scan", "while"])
"""What must not be computed ahead of a call, even from constants."""

RULES: dict[str, Rule] = {}
TOPICS: dict[str, str] = {}
"""For each primitive, the module that entered its rule. The docs group them by it."""


def rule(names: str, *, widen: Widen = "never") -> Callable[[Rule], Rule]:
    """Enters a rule for each of some primitives, separated by spaces.

    `widen` says when floats of under 32 bits are computed in float32 and rounded once.
    """

    def enter(function: Rule) -> Rule:
        def widening(op: Op) -> Implementation:
            needs_widening = is_narrow_float if widen == "always" else op.lib.widens
            if any(needs_widening(aval.dtype) for aval in op.ins):
                return Rewrite(lambda *args: _in_float32(op, args))
            return function(op)

        for name in names.split():
            assert name not in RULES, name
            TOPICS[name] = _entering_module()
            RULES[name] = function if widen == "never" else widening
        return function

    return enter


def _entering_module() -> str:
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back:
        frame = frame.f_back
    return frame.f_globals["__name__"]


def _in_float32(op: Op, args: Arrays) -> Arrays:
    wide = [x.astype(np.float32) if is_narrow_float(x.dtype) else x for x in args]
    results = jax.tree.leaves(op.bind(*wide))
    return [x.astype(aval.dtype) for x, aval in zip(results, op.outs, strict=True)]


def rewrite(
    names: str, *, widen: Widen = "never", keeps_keys: bool = False
) -> Callable[[Callable[..., object]], Rule]:
    """As `rule`, for a `Rewrite` that is given the `Op` and then the operands."""

    def enter(function: Callable[..., object]) -> Rule:
        def rewriting(op: Op) -> Implementation:
            return Rewrite(functools.partial(function, op), keeps_keys=keeps_keys)

        return rule(names, widen=widen)(rewriting)

    return enter


def formula(
    names: str, function: Callable[..., object], *, widen: Widen = "never"
) -> None:
    """Enters a `Rewrite` that needs only the operands."""
    rule(names, widen=widen)(lambda op: Rewrite(function))


_native_p = jex_core.Primitive("penzai_jit_native")
_native_p.multiple_results = True
_native_p.def_abstract_eval(lambda *_, function, avals: avals)
rule(_native_p.name)(lambda op: op["function"])


def natives(function: Function, like: Sequence[Aval | Array], *args: Array) -> Arrays:
    """For a `Rewrite`: calls a library's function, with results `like` these."""
    avals = tuple(Aval(x.shape, x.dtype) for x in like)
    return _native_p.bind(*args, function=function, avals=avals)


def native(
    function: Callable[..., Stored], shape: Ints, dtype: DTypeLike, *args: Array
) -> Array:
    """As `natives`, for one result."""
    like = Aval(tuple(shape), np.dtype(dtype))
    return natives(lambda *arrays: [function(*arrays)], [like], *args)[0]

"""The table from primitive to rule, and the terms in which rules are written.

A rule runs once, when a graph is lowered. It is given an `Op` and returns how to
compute it: a function of stored arrays, a `Rewrite` into simpler primitives, a `View`
or an `Inline`. So whatever depends on shapes and dtypes alone costs nothing per call.
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.extend import core as jex_core

from .._interop.libraries.base import Axes, Library, is_narrow_float


class Rewrite(NamedTuple):
    """A JAX function of the operands. It is traced in 64-bit mode and lowered in turn.

    It sees a random key as one int64, unless `keeps_keys`.
    """

    function: Callable[..., Any]
    keeps_keys: bool = False


class View(NamedTuple):
    """The first operand, permuted and then given the result's shape."""

    order: Axes | None = None


class Inline(NamedTuple):
    """A jaxpr to take the equation's place, given all operands or those listed."""

    jaxpr: Any
    operands: Sequence[int] | None = None


@dataclasses.dataclass(frozen=True)
class Op:
    """One equation on one library.

    Attributes:
        layouts: For each operand, its axes in the order that they likely have in
            memory.
        lower: Turns an inner jaxpr into a function that returns a list.
    """

    lib: Library
    eqn: Any
    layouts: Sequence[Axes]
    lower: Callable[[Any], Callable[..., list[Any]]]

    def __getitem__(self, name: str) -> Any:
        return self.eqn.params[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.eqn.params.get(name, default)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def ins(self) -> list[Any]:
        return [atom.aval for atom in self.eqn.invars]

    @property
    def outs(self) -> list[Any]:
        return [var.aval for var in self.eqn.outvars]

    @property
    def out(self) -> Any:
        return self.eqn.outvars[0].aval

    @property
    def dtype(self) -> Any:
        """The first operand's."""
        return self.eqn.invars[0].aval.dtype

    def bind(self, *operands: Any, **changes: Any) -> Any:
        """For a `Rewrite`: the same primitive on other operands."""
        return self.eqn.primitive.bind(*operands, **self.eqn.params | changes)


Recipe = Callable[..., Any] | Rewrite | View | Inline
Rule = Callable[[Op], Recipe]

RULES: dict[str, Rule] = {}
TOPICS: dict[str, str] = {}
"""For each primitive, the module that entered its rule. The docs group them by it."""


def rule(
    names: str, widen: Literal["never", "if needed", "always"] = "never"
) -> Callable[[Rule], Rule]:
    """Enters a rule for each of some primitives, separated by spaces.

    Args:
        names: The primitives.
        widen: When floats of under 32 bits are computed in float32 and rounded once.
    """

    def enter(function: Rule) -> Rule:
        def widening(op: Op) -> Recipe:
            test = is_narrow_float if widen == "always" else op.lib.widens
            if any(test(aval.dtype) for aval in op.ins):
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


def _in_float32(op: Op, args: Sequence[Any]) -> list[Any]:
    wide = [x.astype(np.float32) if is_narrow_float(x.dtype) else x for x in args]
    results = jax.tree.leaves(op.bind(*wide))
    return [x.astype(aval.dtype) for x, aval in zip(results, op.outs, strict=True)]


def rewrite(names: str, function: Callable[..., Any], **options: Any) -> None:
    """Enters a `Rewrite` that needs no parameters."""
    rule(names, **options)(lambda op: Rewrite(function))


_native_p = jex_core.Primitive("penzai_jit_native")
_native_p.multiple_results = True
_native_p.def_abstract_eval(lambda *_, function, avals: avals)
rule(_native_p.name)(lambda op: op["function"])


def natives(
    function: Callable[..., Sequence[Any]], types: Sequence[tuple[Any, Any]], *args: Any
) -> list[Any]:
    """For a `Rewrite`: calls a library's function. `types` has shapes and dtypes."""
    avals = tuple(jax.core.ShapedArray(tuple(s), np.dtype(d)) for s, d in types)
    return _native_p.bind(*args, function=function, avals=avals)


def native(function: Callable[..., Any], shape: Any, dtype: Any, *args: Any) -> Any:
    """As `natives`, for one result."""
    return natives(lambda *arrays: [function(*arrays)], [(shape, dtype)], *args)[0]

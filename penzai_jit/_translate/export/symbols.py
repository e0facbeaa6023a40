"""torch's symbolic sizes, rewritten in terms of what one forward can see."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import sympy
import torch
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..._tree.templates import Slot
from ..program import Condition
from ..sizes import Number, Size
from .errors import UntranslatableError

Expression: TypeAlias = sympy.Basic
TorchNumber: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool | float
"""A size or another number in an export, which may be symbolic."""

_FUNCTIONS = {
    name: function
    for function, names in {
        "+": "Add",
        "*": "Mul",
        "/": "FloatTrueDiv IntTrueDiv",
        "//": "CleanDiv FloorDiv",
        "%": "Mod PythonMod",
        "**": "FloatPow Pow PowByNatural",
        "==": "Equality",
        "!=": "Unequality",
        "<": "StrictLessThan",
        "<=": "LessThan",
        ">": "StrictGreaterThan",
        ">=": "GreaterThan",
        "ceil": "CeilToInt ceiling",
        "floor": "FloorToInt floor",
        "float": "ToFloat",
        "int": "TruncToInt",
        "round": "RoundDecimal RoundToInt",
        **{x.lower(): x for x in ("Abs", "And", "Max", "Min", "Not", "Or")},
        **{x: f"OpaqueUnaryFn_{x}" for x in ("exp", "log", "log2", "sqrt")},
    }.items()
    for name in names.split()
}


def expression_of(size: TorchNumber) -> Expression:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def hint_of(size: TorchNumber) -> float:
    """A size's value in the example. Asking with `int` would add an assumption."""
    hint = size.node.hint if hasattr(size, "node") else size
    if hint is None:
        raise UntranslatableError("lets the values of a tensor decide a size or number")
    return hint


class Assumption(NamedTuple):
    """A test of sizes that the export took to hold, and words for where it did so."""

    test: Expression
    source: str = ""


def squeeze_assumptions(graph: Graph) -> Iterator[tuple[torch.SymInt, bool]]:
    """Each size that a `squeeze` tests, and whether the export got that test right."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) is not torch.ops.aten.squeeze:
            continue
        shape = node.args[0].meta["val"].shape
        dims = node.args[1] if len(node.args) > 1 else None
        if isinstance(dims, int):
            dims = [dims]
        sizes = [shape[dim] for dim in dims] if dims is not None and shape else shape
        ones = [size for size in sizes if hint_of(size) == 1]
        is_right = node.meta["val"].ndim == len(shape) - len(ones)
        for size in sizes:
            if isinstance(size, torch.SymInt):
                yield size, is_right


def assumptions_of(env: ShapeEnv, squeezed: Iterable[torch.SymInt]) -> list[Assumption]:
    """All that an export has assumed, with the sizes that a `squeeze` has tested."""
    # In reverse, so that a test which was made several times keeps its first source.
    sources = {
        env.replace(guard.expr): _source(str(guard.sloc))
        for guard in reversed(env.guards)
    }
    for checks in env.deferred_runtime_asserts.values():
        sources |= {env.replace(check.expr): "" for check in checks}
    for size in squeezed:
        relation = sympy.Eq if hint_of(size) == 1 else sympy.Ne
        sources[relation(expression_of(size), 1)] = " (for a `squeeze`)"
    return [
        Assumption(test, source)
        for test, source in reversed(sources.items())
        if test is not sympy.true
    ]


def _source(location: str) -> str:
    """Words for the line of code that torch names, unless that is torch's own."""
    match = re.search(r"\(([^()]+\.py):(\d+) in \S+\)", location)
    if not match:
        return ""
    file, line = match.groups()
    if os.path.exists(os.path.join(torch.__path__[0], file)):
        return ""
    return f" (from {os.path.basename(file)}, line {line})"


class KnownSizes:
    """The expressions whose values a forward can read off its slots."""

    def __init__(self) -> None:
        self._known: dict[Expression, Number] = {}
        self._products: list[Expression] = []

    def learn(self, expression: Expression, number: Number) -> None:
        if expression.free_symbols and expression not in self._known:
            self._known[expression] = number
            if expression.is_Mul:
                self._products.append(expression)

    def learn_shape(self, slot: int, shape: Iterable[TorchNumber]) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, torch.SymInt):
                self.learn(expression_of(size), Size("dim", (Slot(slot), axis)))

    def match(self, sizes: list[tuple[Expression, Number]]) -> list[Number | None]:
        """Learns from each size, or else says what it must equal. Symbols go first."""
        wanted: list[Number | None] = [None] * len(sizes)
        for i in sorted(range(len(sizes)), key=lambda i: not sizes[i][0].is_Symbol):
            expression, number = sizes[i]
            wanted[i] = self.express(expression)
            if wanted[i] is not None:
                continue
            # A size such as `2 * n + 1` tells `n`.
            offset, term = expression.as_coeff_Add()
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and symbol != expression and factor.is_Integer:
                shifted = Size("+", (number, -int(offset))) if offset else number
                self.learn(symbol, Size("//", (shifted, int(factor))))
                wanted[i] = self.express(expression)
            self.learn(expression, number)
        return wanted

    def express(self, expression: Expression) -> Number | None:
        """An expression in terms of slots, or None if they do not tell its value."""
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol or expression in self._known:
            return self._known.get(expression)
        function = _FUNCTIONS.get(type(expression).__name__)
        if function is None:
            raise UntranslatableError(f"computes the size `{expression}`")
        args = [self.express(arg) for arg in expression.args]
        known_args = tuple(arg for arg in args if arg is not None)
        if len(known_args) == len(args):
            return Size(function, known_args)
        return self._as_multiple(expression) if expression.is_Mul else None

    def _as_multiple(self, expression: Expression) -> Number | None:
        """A product as a multiple of a known one, whose factors may be unknown."""
        for product in self._products:
            rest = expression / product
            if sympy.denom(rest) != 1:
                continue
            factor = self.express(rest)
            if factor is not None:
                return Size("*", (self._known[product], factor))
        return None

    def conditions(
        self, env: ShapeEnv, assumptions: list[Assumption]
    ) -> list[Condition]:
        """The assumptions that the slots can check, and torch's unstated ranges."""
        conditions = []
        for assumption in assumptions:
            test = self.express(assumption.test)
            if test is not None:
                conditions.append(Condition(test, assumption.source))
        for expression, number in self._known.items():
            if expression.is_integer:
                bounds = env.bound_sympy(expression)
                for relation, limit in ((">=", bounds.lower), ("<=", bounds.upper)):
                    if limit.is_Integer and limit > 0:
                        test = Size(relation, (number, int(limit)))
                        conditions.append(Condition(test, source=""))
        return conditions

"""torch's symbolic sizes, rewritten in terms of what one forward can see."""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph

from ..._tree.templates import Slot
from ..program import Condition
from ..sizes import Number, Size
from .errors import UntranslatableError

Expression = Any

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


def expression_of(size: Any) -> Expression:
    return size.node.expr if hasattr(size, "node") else sympy.sympify(size)


def hint_of(size: Any) -> Any:
    """A size's value in the example. Asking with `int` would add an assumption."""
    if (hint := size.node.hint if hasattr(size, "node") else size) is None:
        raise UntranslatableError("lets the values of a tensor decide a size or number")
    return hint


class Assumption(NamedTuple):
    test: Expression
    source: str = ""


def squeeze_assumptions(graph: Graph) -> Iterator[tuple[Any, bool]]:
    """Each size that a `squeeze` tests, and whether the export got that test right."""
    for node in graph.nodes:
        if getattr(node.target, "overloadpacket", None) is torch.ops.aten.squeeze:
            shape, dims = node.args[0].meta["val"].shape, [*node.args[1:], None][0]
            dims = [dims] if isinstance(dims, int) else dims
            sizes = [shape[d] for d in dims] if dims is not None and shape else shape
            ones = [x for x in sizes if hint_of(x) == 1]
            is_right = node.meta["val"].ndim == len(shape) - len(ones)
            yield from ((x, is_right) for x in sizes if isinstance(x, torch.SymInt))


def assumptions_of(env: Any, squeezed: Iterable[Any]) -> list[Assumption]:
    found = {env.replace(x.expr): _source(str(x.sloc)) for x in reversed(env.guards)}
    for checks in env.deferred_runtime_asserts.values():
        found |= {env.replace(x.expr): "" for x in checks}
    for size in squeezed:
        relation = sympy.Eq if hint_of(size) == 1 else sympy.Ne
        found[relation(expression_of(size), 1)] = " (for a `squeeze`)"
    return [Assumption(*x) for x in reversed(found.items()) if x[0] is not sympy.true]


def _source(location: str) -> str:
    found = re.search(r"\(([^()]+\.py):(\d+) in \S+\)", location)
    is_torchs = found and os.path.exists(os.path.join(torch.__path__[0], found[1]))
    if not found or is_torchs:
        return ""
    return f" (from {os.path.basename(found[1])}, line {found[2]})"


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

    def learn_shape(self, slot: int, shape: Iterable[Any]) -> None:
        for axis, size in enumerate(shape):
            if isinstance(size, torch.SymInt):
                self.learn(expression_of(size), Size("dim", (Slot(slot), axis)))

    def match(self, sizes: list[tuple[Expression, Number]]) -> list[Number | None]:
        """Learns from each of these, or else says what it must equal."""
        wanted: list[Number | None] = [None] * len(sizes)
        for i in sorted(range(len(sizes)), key=lambda i: not sizes[i][0].is_Symbol):
            expression, number = sizes[i]
            if (known := self.express(expression)) is not None:
                wanted[i] = known
                continue
            offset, term = expression.as_coeff_Add()
            factor, symbol = term.as_coeff_Mul()
            if symbol.is_Symbol and symbol != expression and factor.is_Integer:
                shifted = Size("+", (number, -int(offset))) if offset else number
                self.learn(symbol, Size("//", (shifted, int(factor))))
                wanted[i] = self.express(expression)
            self.learn(expression, number)
        return wanted

    def express(self, expression: Expression) -> Number | None:
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Symbol or expression in self._known:
            return self._known.get(expression)
        if (function := _FUNCTIONS.get(type(expression).__name__)) is None:
            raise UntranslatableError(f"computes the size `{expression}`")
        if None not in (args := tuple(map(self.express, expression.args))):
            return Size(function, args)
        for product in self._products if expression.is_Mul else ():
            rest = expression / product
            if sympy.denom(rest) == 1 and (other := self.express(rest)) is not None:
                return Size("*", (self._known[product], other))
        return None

    def conditions(self, env: Any, assumptions: list[Assumption]) -> list[Condition]:
        """Those that it can check, and the ranges that torch relies on in silence."""
        found = [Condition(self.express(x.test), x.source) for x in assumptions]  # type: ignore[arg-type]
        for expression, number in self._known.items():
            if expression.is_integer:
                bounds = env.bound_sympy(expression)
                for relation, limit in (">=", bounds.lower), ("<=", bounds.upper):
                    if limit.is_Integer and limit > 0:
                        test = Size(relation, (number, int(limit)))
                        found.append(Condition(test, ""))
        return [x for x in found if x.test is not None]

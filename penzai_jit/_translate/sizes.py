"""Numbers that follow from the shapes of a call, as expressions that need no torch."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

from .._base.exports import pickled
from .._tree.templates import Slot


@pickled
@dataclasses.dataclass(frozen=True)
class Size:
    """A function of numbers, slots and other sizes. "dim" takes a slot and an axis."""

    function: str
    args: "tuple[Number, ...]"


Number = int | float | Slot | Size


_Function = Callable[..., float]


def _folded(function: _Function) -> _Function:
    """A function of any number of arguments, from one of two."""
    return lambda *args: functools.reduce(function, args)


_INFIX: dict[str, _Function] = {
    "+": _folded(operator.add),
    "*": _folded(operator.mul),
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "and": _folded(operator.and_),
    "or": _folded(operator.or_),
}
FUNCTIONS: dict[str, _Function] = {
    **_INFIX,
    **{x.__name__: x for x in (abs, float, int, max, min, round)},
    **{x: getattr(math, x) for x in ("ceil", "exp", "floor", "log", "log2", "sqrt")},
    "not": operator.not_,
    "dim": lambda x, axis: x.shape[axis],
}


def evaluate(number: object, values: Mapping[int, object]) -> Any:
    """The value of a size or a slot, given those of the slots. Others are their own."""
    if type(number) is Size:
        return FUNCTIONS[number.function](*[evaluate(x, values) for x in number.args])
    return values[number.index] if type(number) is Slot else number


def as_text(number: Number, names: Mapping[int, str], *, is_part: bool = False) -> str:
    """A number as Python code. As a part of another, it gets any brackets it needs."""
    if type(number) is not Size:
        return names[number.index] if type(number) is Slot else str(number)
    is_infix = number.function in _INFIX
    args = [as_text(arg, names, is_part=is_infix) for arg in number.args]
    if number.function == "dim":
        return f"{args[0]}.shape[{args[1]}]"
    if not is_infix:
        return f"{number.function}({', '.join(args)})"
    text = f" {number.function} ".join(args)
    return f"({text})" if is_part else text

"""Writes a straight line of calls as one Python function.

Every name in the source is generated. Functions and constants are its globals.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._base.aliases import Axes
from .._interop.libraries.base import Function, Library, Stored


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in the function being written."""

    shape: Axes
    constant: Stored | None = None  # The array itself, if it is known already.
    reshaped: "Value | None" = None  # The value that this one is a reshape of.
    permuted: "tuple[Value, Axes] | None" = None  # Or a permutation of, in this order.

    @property
    def layout(self) -> Axes:
        """The axes, in their likely order in memory."""
        axes = range(len(self.shape))
        if self.permuted is None:
            return tuple(axes)
        return tuple(sorted(axes, key=self.permuted[1].__getitem__))


class Line(NamedTuple):
    """One call in the function being written."""

    function: Callable[..., Any]
    operands: Sequence[Value]
    results: list[Value]
    unpacks: bool = False  # Whether `function` returns a sequence of arrays.
    has_effects: bool = False


class Writer:
    """Collects the lines of one function, and merges chains of views on the way."""

    def __init__(self, lib: Library) -> None:
        self._lib = lib
        self._lines: list[Line] = []

    def add(self, line: Line, *, folds: bool = True) -> list[Value]:
        """Adds a call or, if it `folds` and its operands are known, makes it now."""
        if folds and all(value.constant is not None for value in line.operands):
            known = line.function(*(value.constant for value in line.operands))
            shapes = [value.shape for value in line.results]
            return list(map(Value, shapes, known if line.unpacks else [known]))
        self._lines.append(line)
        return line.results

    def reshape(self, value: Value, shape: Axes) -> Value:
        if value.shape == shape:
            return value
        base = value.reshaped or value
        if base.shape == shape:
            return base
        (result,) = self.add(Line(lambda x: x.reshape(shape), [base], [Value(shape)]))
        result.reshaped = base
        return result

    def permute(self, value: Value, order: Axes) -> Value:
        shape = tuple(value.shape[axis] for axis in order)
        if value.permuted:
            value, first = value.permuted
            order = tuple(first[axis] for axis in order)
        moved = [axis for axis in order if value.shape[axis] != 1]
        if moved == sorted(moved):
            return self.reshape(value, shape)
        permute = self._lib.permute
        (result,) = self.add(Line(lambda x: permute(x, order), [value], [Value(shape)]))
        result.permuted = value, order
        return result

    def function(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Function:
        """The lines that matter. Each intermediate is freed after its last use."""
        namespace: dict[str, Any] = {}
        names: dict[Value, str] = {}
        numbers = itertools.count()

        def name(value: Value) -> str:
            if value not in names:
                names[value] = f"v{next(numbers)}"
                if value.constant is not None:
                    namespace[names[value]] = value.constant
            return names[value]

        def listed(values: Sequence[Value]) -> str:
            return ", ".join(map(name, values))

        live = set(outputs)
        parameters = set(inputs)
        code = [f"return [{listed(outputs)}]"]  # It is written from the last line up.
        for line in reversed(self._lines):
            if not line.has_effects and live.isdisjoint(line.results):
                continue
            dying = [
                value
                for value in dict.fromkeys([*line.operands, *line.results])
                if value not in live
                and value not in parameters
                and value.constant is None
            ]
            if dying:
                code.append(f"del {listed(dying)}")
            live.update(line.operands)
            callee = f"f{next(numbers)}"
            namespace[callee] = line.function
            target = listed(line.results)
            if line.unpacks:
                target = f"[{target}]"
            code.append(f"{target} = {callee}({listed(line.operands)})")
        code.append(f"def program({listed(inputs)}):")
        source = "\n    ".join(reversed(code))
        exec(compile(source, "<penzai_jit>", "exec"), namespace)
        return namespace["program"]

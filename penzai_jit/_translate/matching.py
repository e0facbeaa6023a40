"""Checks a call against what the export assumed, so that no wrong branch ever runs."""

import reprlib
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz

from .._base.aliases import Kwargs
from .._base.context import is_x64_enabled
from .._base.errors import TURN_ON_X64
from .._interop.convert import convert, library_of
from .._tree.flatten import is_array
from .._tree.templates import Slot
from .ops.table import dtype_named
from .program import ArrayType, Condition, Forward, is_same_literal
from .sizes import Size, as_text, evaluate
from .structure import Container, Template, as_static, split

AGAIN = "Translate the module again, with an example of this call."


class MismatchError(ValueError):
    """A call does not fit a forward.

    The text continues a sentence that starts with the layer's name.
    """


class AssumptionError(MismatchError):
    """A call has the types of a forward, but sizes that fail one of its conditions."""

    def __init__(self, forward: Forward, condition: Condition, slots: "Slots") -> None:
        super().__init__(
            f"was translated under the assumption "
            f"{as_text(condition.test, slots.names)}{condition.source}, but "
            f"{slots.shapes()}.\n{AGAIN}"
        )
        self.forward = forward
        self.condition = condition
        self.slots = slots


class Slots:
    """The values of one run of a forward, with names for those from outside."""

    def __init__(self) -> None:
        self.values: dict[int, Any] = {}
        self.names: dict[int, str] = {}

    def value_of(self, operand: object) -> Any:
        if type(operand) is tuple:  # A list in the graph.
            return [self.value_of(item) for item in operand]
        return evaluate(operand, self.values)

    def take_arguments(self, forward: Forward, arguments: Kwargs) -> None:
        """Fills the slots of a call's arguments, or raises if they do not fit."""
        expected = forward.arguments
        templates = dict(zip(expected.keys, expected.items, strict=True))
        for name in arguments.keys() - templates.keys():
            raise MismatchError(
                f"got the argument {name!r}, which it was translated without.\n{AGAIN}"
            )
        for name, template in templates.items():
            if name not in arguments:
                is_static = type(template) not in (Slot, Container)
                shown = f"{name}={template!r}" if is_static else repr(name)
                raise MismatchError(
                    f"was translated with the argument {shown}, which this call "
                    f"lacks.\nPass it. Or else: {AGAIN}"
                )
            self._take(template, arguments[name], name)
        self.check(forward.types)
        for condition in forward.conditions:
            if not evaluate(condition.test, self.values):
                raise AssumptionError(forward, condition, self)

    def shapes(self) -> str:
        return " and ".join(
            f"{self.names[slot]} has the shape {x.shape}"
            if hasattr(x, "shape")
            else f"{self.names[slot]} is {x}"
            for slot, x in self.values.items()
        )

    def _take(self, template: Template, value: object, name: str) -> None:
        if type(template) is Slot:
            if self.values.setdefault(template.index, value) is not value:
                raise MismatchError(
                    f"was translated with one tensor as both "
                    f"{self.names[template.index]} and {name}, but got two.\nTranslate "
                    "this submodule by itself, with an example of this call."
                )
            self.names.setdefault(template.index, name)
        elif type(template) is Container:
            parts = split(value)
            # JAX's transformations sort a dict. Any other order may mean something.
            keys = parts and list(parts.keys)
            if not parts or keys not in ([*template.keys], _sorted(template.keys)):
                raise MismatchError(
                    f"was translated with the entries {list(template.keys)} in {name}, "
                    f"but got {keys if parts else _shown(value)}.\n{AGAIN}"
                )
            items = dict(zip(parts.keys, parts.items, strict=True))
            rows = zip(template.keys, template.items, template.steps(), strict=True)
            for key, item, step in rows:
                self._take(item, items[key], name + step)
        elif not is_same_literal(as_static(value)[0], template):
            raise MismatchError(
                f"was translated with {name}={template!r}, but got {_shown(value)}."
                f"\n{AGAIN}"
            )

    def take_result(self, template: Template, value: object, name: str) -> None:
        """Only the arrays count, so a layer in a child's place need give no more."""
        if type(template) is Slot:
            self.values[template.index] = value
            self.names[template.index] = name
        elif type(template) is Container:
            parts = split(value)
            items = dict(zip(parts.keys, parts.items, strict=True)) if parts else {}
            rows = zip(template.keys, template.items, template.steps(), strict=True)
            for key, item, step in rows:
                self.take_result(item, items.get(key), name + step)

    def check(self, types: Sequence[ArrayType], fix: str = AGAIN) -> None:
        """Makes these slots hold JAX arrays of their types, or raises."""
        for wanted in types:
            value = self.values[wanted.slot]
            name = self.names[wanted.slot]
            self.values[wanted.slot] = _as_array(value, name, wanted, fix)
        for wanted in types:
            shape = self.values[wanted.slot].shape
            for axis, size in enumerate(wanted.shape):
                if size is None:
                    continue
                length = self.value_of(size)
                if length != shape[axis]:
                    is_fixed = type(size) not in (Size, Slot)
                    rule = "" if is_fixed else f"{as_text(size, self.names)}, which is "
                    raise MismatchError(
                        f"needs {self.names[wanted.slot]} to have the size {rule}"
                        f"{length} along axis {axis}, but its shape is {shape}.\n{fix}"
                    )


def _sorted(keys: Iterable[object]) -> list[object]:
    return sorted(keys, key=lambda key: (type(key).__name__, key))


def _shown(value: object) -> str:
    return "an array" if hasattr(value, "shape") else reprlib.repr(value)


def _as_array(
    x: Any, name: str, wanted: ArrayType, fix: str
) -> jax.Array | jax.ShapeDtypeStruct:
    if pz.nx.is_namedarray(x):
        raise MismatchError(
            f"takes plain arrays, but {name} has named axes.\nPut them in torch's "
            "order with `.unwrap(...)`."
        )
    if library_of(x) == "torch":
        raise MismatchError(
            f"takes JAX arrays, but {name} is a tensor.\nConvert the arguments with "
            '`pj.convert(arguments, "jax")`.'
        )
    if not (is_array(x) or isinstance(x, jax.ShapeDtypeStruct)):
        raise MismatchError(f"needs an array as {name}, not {_shown(x)}.\n{fix}")
    if wanted.dtype in ("float64", "complex128") and not is_x64_enabled():
        raise MismatchError(
            f"needs {name} in {wanted.dtype}, which JAX would round.\nTurn on 64-bit "
            f"mode with {TURN_ON_X64}."
        )
    x = convert(x, "jax") if library_of(x) == "numpy" else x
    dtype = dtype_named(wanted.dtype)
    is_widened = x.dtype.kind == dtype.kind == "i" and np.can_cast(x.dtype, dtype)
    if (x.dtype != dtype and not is_widened) or x.ndim != len(wanted.shape):
        raise MismatchError(
            f"needs {name} to be {dtype} with {len(wanted.shape)} axes, but it is "
            f"{x.dtype} of the shape {x.shape}.\n{fix}"
        )
    return x if x.dtype == dtype else jnp.asarray(x, dtype)

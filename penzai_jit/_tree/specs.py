"""Specs. A spec describes a tree: it is both a cache key and the plan to rebuild it.

Specs are tuples, so that they hash and compare without entering Python. They carry no
tag. Two classes are still never equal, because their first fields have different types.
"""

import functools
import struct
from typing import Any, NamedTuple, TypeGuard, TypeVar

from penzai.core import variables

from .._base.aliases import Aval, Axes
from .nodes import Kind

T = TypeVar("T")

_ATOM_TYPES = {type(None), bool, int, str, bytes}
_EXACT = frozenset({str, int})  # Tuples of these are equal only if they are the same.
_DOUBLE = struct.Struct("d")


class ViewLayout(NamedTuple):
    """The shape of a `NamedArrayView`'s data, and which of its axes are positional."""

    data_shape: Axes
    positional_axes: Axes


class ArraySpec(NamedTuple):
    """An array, a `NamedArray` or a `NamedArrayView`."""

    aval: Aval
    axes: tuple[tuple[str, int], ...] | None = None
    """Each named axis with its size or, in a view, its position in the data."""
    view: ViewLayout | None = None

    def named_shape(self) -> dict[str, int]:
        if self.axes and self.view:
            return {name: self.view.data_shape[axis] for name, axis in self.axes}
        return dict(self.axes or ())


class NodeSpec(NamedTuple):
    """A node, or a variable with its value as the one child."""

    kind: Kind
    statics: "Specs"
    children: "Specs"


class Alias(NamedTuple):
    """A variable that was met before."""

    number: int


class Blank(NamedTuple):
    """Stands for the next item of a list that is kept beside the spec."""

    what: str


class Atom(NamedTuple):
    """A simple value. A float is kept as bits, so that -0.0 and NaN compare exactly."""

    cls: type
    content: Any

    @property
    def value(self) -> object:
        return _DOUBLE.unpack(self.content)[0] if self.cls is float else self.content


Spec = ArraySpec | NodeSpec | Alias | Blank | Atom
Specs = tuple[Spec, ...]

STATIC = Blank("static")
"""An object that a snapshot keys by its content."""
LABEL = Blank("label")
"""The label of a variable or layer, which is keyed only if some code may read it."""
STAND_IN = Blank("stand-in")
"""A block that is left out of a copy. Only the spec for building that copy has one."""
LABEL_TYPES = (str, variables.AutoStateVarLabel, variables.ScopedStateVarLabel)


@functools.lru_cache(maxsize=256, typed=True)
def _shared_atom(value: object) -> Atom:
    """One spec for equal values. A model's thousands would keep the collector busy."""
    return Atom(type(value), value)


def keyed_by_equality(cls: type[T]) -> type[T]:
    """Decorates an immutable class whose `==` is exact, so that none is looked into."""
    _ATOM_TYPES.add(cls)
    return cls


def atom(value: Any) -> Atom | None:
    """The spec of a value that is immutable and simple, or None for any other."""
    cls = type(value)
    if cls in _ATOM_TYPES or (cls is tuple and _EXACT.issuperset(map(type, value))):
        return _shared_atom(value)
    return Atom(cls, _DOUBLE.pack(value)) if cls is float else None


def is_same(a: object, b: object) -> bool:
    """Identity, except that equal numbers and strings are the same."""
    if a is b:
        return True
    spec = atom(a)
    return spec is not None and spec == atom(b)


def is_named_array(spec: Spec) -> TypeGuard[ArraySpec]:
    """Whether a spec describes a `NamedArray`, as opposed to a view."""
    return isinstance(spec, ArraySpec) and spec.axes is not None and spec.view is None

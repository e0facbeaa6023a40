"""Reads, on every call, the arrays of a body that can be replaced or changed.

A reader keeps the variables, and never their arrays. Those would keep weights alive
after they have been replaced. It reads all its holders in one `map`, for speed.
"""

import abc
import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any, cast

import jax
from penzai import pz

from .._base.aliases import Arrays, Aval
from .._base.internals import RAW_VALUE, aval_of, raw_value
from .._tree import nodes
from .._tree.flatten import Flattener, from_numpy, needs_64_bits
from .._tree.specs import ArraySpec, NodeSpec, Spec, is_named_array, is_same
from .._tree.variables import Variable, is_standard, kind_of, nnx_value

_data_of = operator.attrgetter("data_array")
_named_data = operator.attrgetter(f"{RAW_VALUE}.data_array")
_axes_of = operator.attrgetter("named_axes")
_ONLY_NAMED = frozenset({pz.nx.NamedArray})
_ONLY_TUPLE = frozenset({tuple})


def same(new: Any, old: Any) -> bool:
    """Identity, except for the containers that a flatten function makes afresh."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if type(new) is dict:
        return same(tuple(new.items()), tuple(old.items()))
    if type(new) in (tuple, list, nodes.Parts):
        return len(new) == len(old) and all(map(same, new, old))
    return is_same(new, old)


class Reader(abc.ABC):
    """Fetches arrays from holders of one sort, such as variables of named arrays.

    It knows the type of each array, and its position among the body's.
    """

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.positions: list[int] = []
        self.avals: list[Aval] = []

    def add(self, holder: object, spec: Spec, flat: Flattener, position: int) -> None:
        """Adds a holder whose content has been flattened into `spec` and `flat`."""
        self.holders.append(holder)
        self.positions += range(position, position + len(flat.arrays))
        self.avals += map(jax.typeof, flat.arrays)

    @abc.abstractmethod
    def read(self) -> Arrays | None:
        """The arrays, or None if their types have changed."""

    def is_current(self) -> bool:
        """Checks whatever `read` leaves unchecked."""
        return True

    def _checked(self, arrays: Arrays) -> Arrays | None:
        return arrays if list(map(aval_of, arrays)) == self.avals else None


class NumpyLeaves(Reader):
    """NumPy arrays in the tree itself."""

    def read(self) -> Arrays | None:
        if any(map(needs_64_bits, self.holders)):
            return None
        arrays: list[Any] = list(map(from_numpy, self.holders))
        return arrays if list(map(jax.typeof, arrays)) == self.avals else None


class ArrayVariables(Reader):
    """Penzai variables that hold one plain array."""

    def read(self) -> Arrays | None:
        return self._checked(list(map(raw_value, self.holders)))


class NnxVariables(Reader):
    """Flax NNX variables that hold one plain array."""

    def read(self) -> Arrays | None:
        return self._checked(list(map(nnx_value, self.holders)))


class NamedVariables(Reader):
    """Variables that hold one named array: most of a Penzai model."""

    def __init__(self) -> None:
        super().__init__()
        self._axis_names: list[tuple[str, ...]] = []

    def add(self, holder: object, spec: Spec, flat: Flattener, position: int) -> None:
        super().add(holder, spec, flat, position)
        for named in spec.children if isinstance(spec, NodeSpec) else [spec]:
            self._axis_names.append(tuple(dict(cast(ArraySpec, named).axes or ())))

    def add_one(self, var: Variable, spec: ArraySpec, position: int) -> None:
        """As `add`, without a flattener for the variable's value."""
        self.holders.append(var)
        self.positions.append(position)
        self.avals.append(spec.aval)
        self._axis_names.append(tuple(dict(spec.axes or ())))

    def read(self) -> Arrays | None:
        return self._checked(list(map(_named_data, self.holders)))

    def is_current(self) -> bool:
        return self._have_their_axes(list(map(raw_value, self.holders)))

    def _have_their_axes(self, values: Sequence[object]) -> bool:
        return (
            _ONLY_NAMED.issuperset(map(type, values))
            and list(map(tuple, map(_axes_of, values))) == self._axis_names
        )


class NamedTupleVariables(NamedVariables):
    """Variables that hold a tuple of named arrays, as KV caches do."""

    def __init__(self) -> None:
        super().__init__()
        self._lengths: list[int] = []

    def add(self, holder: object, spec: Spec, flat: Flattener, position: int) -> None:
        super().add(holder, spec, flat, position)
        self._lengths.append(len(flat.arrays))

    def read(self) -> Arrays | None:
        tuples = list(map(raw_value, self.holders))
        if not _ONLY_TUPLE.issuperset(map(type, tuples)):
            return None
        values = list(chain.from_iterable(tuples))
        if list(map(len, tuples)) != self._lengths or not self._have_their_axes(values):
            return None
        return self._checked(list(map(_data_of, values)))

    def is_current(self) -> bool:
        return True


class TreeVariables(Reader):
    """Any other variables. Their values are flattened anew on every call."""

    def add(self, holder: object, spec: Spec, flat: Flattener, position: int) -> None:
        expected = (spec, flat.labels, flat.statics)
        super().add((holder, kind_of(holder).read, expected), spec, flat, position)

    def read(self) -> Arrays | None:
        arrays = []
        for var, read, (spec, labels, statics) in self.holders:
            flat = Flattener()
            if flat.value(var, read(var)) != spec or flat.labels != labels:
                return None
            if not same(flat.statics, statics):
                return None
            arrays += flat.arrays
        return arrays


def reader_for(var: Variable, spec: Spec) -> type[Reader]:
    """The fastest reader for a variable whose value has this spec."""
    if is_standard(var):
        if isinstance(spec, ArraySpec) and spec.view is None:
            return ArrayVariables if spec.axes is None else NamedVariables
        if isinstance(spec, NodeSpec) and spec.kind is nodes.TUPLE:
            if all(map(is_named_array, spec.children)):
                return NamedTupleVariables
    elif nodes.is_nnx_variable_type(type(var)) and type(spec) is ArraySpec:
        if spec.axes is None and isinstance(nnx_value(var), jax.Array):
            return NnxVariables
    return TreeVariables

"""Reads, on every call, the arrays of a body that can be replaced or changed.

A source keeps the holders of some arrays and never the arrays, which would pin weights
that have been replaced. It works on whole columns, for the same reason as `Watch`.
"""

import abc
import operator
from collections.abc import Sequence
from itertools import chain
from typing import Any

import jax
from penzai import pz

from .._base.internals import RAW_VALUE, aval_of, raw_value
from .._tree import nodes
from .._tree.flatten import Flattener, from_numpy
from .._tree.specs import ARRAY, NAMED, NODE, Spec, atom
from .._tree.variables import is_standard, kind_of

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
    if type(new) in (tuple, list):
        return len(new) == len(old) and all(map(same, new, old))
    token = atom(new)
    return token is not None and token == atom(old)


class Source(abc.ABC):
    """Holders of one sort, and where their arrays go among the body's."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.positions: list[int] = []
        self.avals: list[Any] = []

    def add(self, holder: Any, spec: Spec, flat: Flattener, position: int) -> None:
        """Adds a holder whose content has been flattened into `spec` and `flat`."""
        self.holders.append(holder)
        self.positions += range(position, position + len(flat.arrays))
        self.avals += map(jax.typeof, flat.arrays)

    @abc.abstractmethod
    def read(self) -> list[Any] | None:
        """The arrays, or None if their types have changed."""

    def is_current(self) -> bool:
        """Checks whatever `read` leaves unchecked."""
        return True

    def _checked(self, arrays: list[Any]) -> list[Any] | None:
        return arrays if list(map(aval_of, arrays)) == self.avals else None


class NumpyLeaves(Source):
    """NumPy arrays in the tree itself."""

    def read(self) -> list[Any] | None:
        arrays = list(map(from_numpy, self.holders))
        return arrays if list(map(jax.typeof, arrays)) == self.avals else None


class ArrayVariables(Source):
    def read(self) -> list[Any] | None:
        return self._checked(list(map(raw_value, self.holders)))


class NamedVariables(Source):
    """Variables that hold one named array: most of a Penzai model."""

    def __init__(self) -> None:
        super().__init__()
        self._axis_names: list[tuple[str, ...]] = []

    def add(self, holder: Any, spec: Spec, flat: Flattener, position: int) -> None:
        super().add(holder, spec, flat, position)
        for named in [spec] if spec[0] is NAMED else spec[3]:
            self._axis_names.append(tuple([name for name, _ in named[2]]))

    def read(self) -> list[Any] | None:
        return self._checked(list(map(_named_data, self.holders)))

    def is_current(self) -> bool:
        return self._have_their_axes(list(map(raw_value, self.holders)))

    def _have_their_axes(self, values: Sequence[Any]) -> bool:
        return (
            _ONLY_NAMED.issuperset(map(type, values))
            and list(map(tuple, map(_axes_of, values))) == self._axis_names
        )


class NamedTupleVariables(NamedVariables):
    """Variables that hold a tuple of named arrays, as KV caches do."""

    def __init__(self) -> None:
        super().__init__()
        self._lengths: list[int] = []

    def add(self, holder: Any, spec: Spec, flat: Flattener, position: int) -> None:
        super().add(holder, spec, flat, position)
        self._lengths.append(len(flat.arrays))

    def read(self) -> list[Any] | None:
        tuples = list(map(raw_value, self.holders))
        if not _ONLY_TUPLE.issuperset(map(type, tuples)):
            return None
        if list(map(len, tuples)) != self._lengths:
            return None
        values = list(chain.from_iterable(tuples))
        if not self._have_their_axes(values):
            return None
        return self._checked(list(map(_data_of, values)))

    def is_current(self) -> bool:
        return True


class TreeVariables(Source):
    """Any other variables. Their values are flattened anew on every call."""

    def add(self, holder: Any, spec: Spec, flat: Flattener, position: int) -> None:
        expected = (spec, flat.labels, flat.statics)
        super().add((holder, kind_of(holder).read, expected), spec, flat, position)

    def read(self) -> list[Any] | None:
        arrays = []
        for var, read, (spec, labels, statics) in self.holders:
            flat = Flattener()
            if flat.value(var, read(var)) != spec or flat.labels != labels:
                return None
            if not same(flat.statics, statics):
                return None
            arrays += flat.arrays
        return arrays


def source_for(var: Any, spec: Spec) -> type[Source]:
    """The fastest source for a variable whose value has this spec."""
    if is_standard(var):
        if spec[0] is ARRAY:
            return ArrayVariables
        if spec[0] is NAMED:
            return NamedVariables
        if spec[0] is NODE and spec[1] is nodes.TUPLE:
            if all(child[0] is NAMED for child in spec[3]):
                return NamedTupleVariables
    return TreeVariables

"""From a spec and its leaves back to a tree, in which what was one object stays one."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from penzai import pz

from .flatten import Numbers
from .specs import STATIC, Alias, ArraySpec, Atom, NodeSpec, Spec, atom
from .variables import Variable, VariableKind

Repeats = tuple[tuple[int, int], ...]
"""Places in a flattener's `objects`, each with the first that has the same object."""


def numbered(objects: Sequence[object]) -> Numbers:
    """From the id of each object to its first place."""
    places = range(len(objects) - 1, -1, -1)
    numbers = dict(zip(map(id, reversed(objects)), places, strict=True))
    numbers.pop(id(None), None)
    return numbers


def repeats_in(objects: Sequence[object], earlier: Numbers, start: int) -> Repeats:
    """The repeats among objects that follow `start` others, the `earlier` ones."""
    ids = set(map(id, objects))
    if len(ids) == len(objects) and earlier.keys().isdisjoint(ids):
        return ()
    own: Numbers = {}
    found = []
    for place, item in enumerate(objects, start):
        if item is not None:
            first = earlier.get(id(item), own.setdefault(id(item), place))
            # Python shares equal constant tuples, or not, as it likes.
            if first != place and not (type(item) is tuple and all(map(atom, item))):
                found.append((place, first))
    return tuple(found)


class Builder:
    """Rebuilds trees from their specs, in the order in which they were flattened.

    A variable's spec makes a new variable, which joins `variables`.
    """

    def __init__(
        self,
        arrays: Iterable[object],
        statics: Iterable[object] = (),
        labels: Iterable[object] = (),
        variables: Iterable[Variable] = (),
    ) -> None:
        self._arrays, self._statics = iter(arrays), iter(statics)
        self._labels, self.variables = iter(labels), list(variables)

    def build(self, spec: Spec) -> Any:
        if type(spec) is Atom:
            return spec.value if spec.cls is float else spec.content
        if type(spec) is NodeSpec:
            is_variable = type(spec.kind) is VariableKind
            return self.variable(spec) if is_variable else self.node(spec)
        if type(spec) is ArraySpec:
            return self.array(spec, next(self._arrays))
        if type(spec) is Alias:
            return self.variables[spec.number]
        return next(self._statics if spec is STATIC else self._labels)

    def array(self, spec: ArraySpec, data: object) -> object:
        return array_of(spec, data)

    def node(self, spec: NodeSpec) -> Any:
        statics = list(map(self.build, spec.statics))
        return spec.kind.join(statics, list(map(self.build, spec.children)))

    def variable(self, spec: NodeSpec) -> Variable:
        number = len(self.variables)
        self.variables.append(None)  # It is numbered before any variable inside it.
        self.variables[number] = Builder.node(self, spec)
        return self.variables[number]


class SharingBuilder(Builder):
    """Lists its `objects` as a flattener does, and puts in some that exist already."""

    def share(
        self, repeats: Repeats, objects: Iterable[object], fixed: Mapping[int, object]
    ) -> "SharingBuilder":
        """`objects` come before its own. `fixed` has the objects for some places."""
        self.objects, self._firsts, self._fixed = list(objects), dict(repeats), fixed
        self.kinds: list[VariableKind] = []  # Those of the variables that it makes.
        return self

    def variable(self, spec: NodeSpec) -> Variable:
        self.kinds.append(cast(VariableKind, spec.kind))
        return super().variable(spec)

    def array(self, spec: ArraySpec, data: object) -> object:
        data = self._listed(data)
        return data if spec.axes is None else self._listed(array_of(spec, data))

    def node(self, spec: NodeSpec) -> Any:
        return self._listed(super().node(spec))

    def _listed(self, made: object) -> object:
        place = len(self.objects)
        if place in self._fixed:
            made = self._fixed[place]
        elif place in self._firsts and self.objects[self._firsts[place]] is not None:
            made = self.objects[self._firsts[place]]
        self.objects.append(made)
        return made


def array_of(spec: ArraySpec, data: object) -> object:
    """`data` with the spec's names. This skips Penzai's slow constructors."""
    _, axes, view = spec
    if axes is None:
        return data
    array = object.__new__(pz.nx.NamedArrayView if view else pz.nx.NamedArray)
    state = array.__dict__
    if view:
        state["data_shape"], state["data_axis_for_logical_axis"] = view
        state["data_axis_for_name"] = dict(axes)
    else:
        state["named_axes"] = collections.OrderedDict(axes)
    state["data_array"] = data
    return array

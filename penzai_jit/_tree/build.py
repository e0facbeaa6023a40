"""From a spec and its leaves back to a tree, in which what was one object stays one."""

import collections
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from penzai import pz

from .._base.caches import per_object
from .flatten import Numbers
from .nodes import Kind, attribute_of
from .patterns import Pattern, recent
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


def repeats_in(
    objects: Sequence[object], earlier: Numbers, start: int, ids: set[int] | None = None
) -> Repeats:
    """The repeats among objects that follow `start` others, the `earlier` ones."""
    ids = ids or set(map(id, objects))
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
    """The leaves to rebuild trees from, in the order in which they were flattened.

    A variable's spec makes a new variable, which joins `variables`.
    """

    listed: Callable[[Any, Kind | None], object] | None = None
    """Is shown each array, and each node with its kind. It may return another."""

    def __init__(
        self,
        arrays: Iterable[object],
        statics: Iterable[object] = (),
        labels: Iterable[object] = (),
        variables: Iterable[Variable] = (),
    ) -> None:
        self.array, self.static = iter(arrays).__next__, iter(statics).__next__
        self.label, self.variables = iter(labels).__next__, list(variables)

    def variable(self, kind: VariableKind, make: "Maker") -> Variable:
        number = len(self.variables)
        self.variables.append(None)  # It is numbered before any variable inside it.
        self.variables[number] = make(self)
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

    def variable(self, kind: VariableKind, make: "Maker") -> Variable:
        self.kinds.append(kind)
        return Builder.variable(self, kind, make)

    def listed(self, made: Any, kind: Kind | None) -> object:
        place = len(self.objects)
        if place in self._fixed:
            made = self._fixed[place]
        elif place in self._firsts and self.objects[self._firsts[place]] is not None:
            made = self.objects[self._firsts[place]]
        self.objects.append(made)
        return made


Maker = Callable[[Builder], Any]
"""Rebuilds the tree of one spec."""


def maker_of(spec: Spec, known: dict[int, Maker] | None = None) -> Maker:
    """Reads the spec once, and a block's once for all the blocks that share it."""
    if type(spec) is NodeSpec:
        known = {} if known is None else known
        if id(spec) not in known:
            parts = [maker_of(x, known) for x in (*spec.statics, *spec.children)]
            known[id(spec)] = _node(spec, parts)
        return known[id(spec)]
    if type(spec) is Atom:
        value = spec.value
        return lambda _: value
    if type(spec) is ArraySpec:
        return _plain_array if spec.axes is None else _named_array(spec)
    if type(spec) is Alias:
        return lambda builder: builder.variables[spec.number]
    return _static if spec is STATIC else _label


def block_makers() -> dict[int, Maker]:
    """What is `known` to `maker_of` from earlier models."""
    return {id(x.spec): _maker_for(x) for _, x in recent.items()}


@per_object
def _maker_for(pattern: Pattern) -> Maker:
    return maker_of(pattern.spec)


_static, _label = operator.methodcaller("static"), operator.methodcaller("label")


def _plain_array(builder: Builder) -> object:
    return builder.listed(builder.array(), None) if builder.listed else builder.array()


def _named_array(spec: ArraySpec) -> Maker:
    def make(builder: Builder) -> object:
        if listed := builder.listed:
            return listed(array_of(spec, listed(builder.array(), None)), None)
        return array_of(spec, builder.array())

    return make


def _node(spec: NodeSpec, parts: list[Maker]) -> Maker:
    kind, count = spec.kind, len(spec.statics)
    cls, is_variable = kind.cls, type(kind) is VariableKind
    fields = kind.fields and list(zip(kind.fields, parts, strict=True))

    def make(builder: Builder) -> object:
        if fields:
            node: object = object.__new__(cls)
            state = attribute_of(node, "__dict__")
            for name, part in fields:
                state[name] = part(builder)
        else:
            values = [part(builder) for part in parts]
            node = kind.join(values[:count], values[count:])
        return (
            builder.listed(node, kind) if builder.listed and not is_variable else node
        )

    if isinstance(kind, VariableKind):
        return lambda builder: builder.variable(kind, make)
    return make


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

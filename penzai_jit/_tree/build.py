"""From a spec and its leaves back to a tree, in which what was one object stays one."""

import collections
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from penzai import pz

from .._base.caches import per_object
from .flatten import Numbers
from .nodes import attribute_of
from .patterns import Pattern, recent
from .specs import STAND_IN, STATIC, Alias, ArraySpec, Atom, NodeSpec, Spec, atom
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
    """The repeats among objects that follow `start` others, the `earlier` ones.

    A caller that has the objects' `ids` already may pass them.
    """
    ids = ids or set(map(id, objects))
    if len(ids) == len(objects) and earlier.keys().isdisjoint(ids):
        return ()
    firsts: Numbers = {}
    repeats = []
    for place, item in enumerate(objects, start):
        if item is not None:
            first = earlier.get(id(item), firsts.setdefault(id(item), place))
            # Python shares equal constant tuples, or not, as it likes.
            if first != place and not (type(item) is tuple and all(map(atom, item))):
                repeats.append((place, first))
    return tuple(repeats)


class Builder:
    """The leaves to rebuild trees from, in the order in which they were flattened.

    Attributes:
        next_array: Returns the next array. The statics and labels come likewise.
        variables: The variables that an `Alias` may refer to. A variable's spec makes
            a new one, which joins them.
    """

    on_object: Callable[[object], object] | None = None
    """Is shown each array and each node, and returns the object to use in its place."""

    def __init__(
        self,
        arrays: Iterable[object],
        statics: Iterable[object] = (),
        labels: Iterable[object] = (),
        variables: Iterable[Variable] = (),
    ) -> None:
        self.next_array = iter(arrays).__next__
        self.next_static = iter(statics).__next__
        self.next_label = iter(labels).__next__
        self.variables = list(variables)

    def variable(self, kind: VariableKind, make: "Maker") -> Variable:
        number = len(self.variables)
        self.variables.append(None)  # It is numbered before any variable inside it.
        self.variables[number] = make(self)
        return self.variables[number]


class SharingBuilder(Builder):
    """A builder that puts in objects which exist already. Call `share` before use.

    Attributes:
        objects: Each array and node so far, in the order of a flattener's list.
        kinds: The kind of each variable that it has made.
    """

    def share(
        self,
        repeats: Repeats,
        *,
        earlier: Iterable[object],
        fixed: Mapping[int, object],
    ) -> Self:
        """Says which places get an object that exists already.

        Args:
            repeats: The places that get the object of an earlier place.
            earlier: The objects whose places come before those that it makes.
            fixed: The objects to use as they are, by their places.
        """
        self.objects = list(earlier)
        self.kinds: list[VariableKind] = []
        self._firsts = dict(repeats)
        self._fixed = fixed
        return self

    def variable(self, kind: VariableKind, make: "Maker") -> Variable:
        self.kinds.append(kind)
        return Builder.variable(self, kind, make)

    def on_object(self, item: object) -> object:
        place = len(self.objects)
        if place in self._fixed:
            item = self._fixed[place]
        elif place in self._firsts and self.objects[self._firsts[place]] is not None:
            item = self.objects[self._firsts[place]]
        self.objects.append(item)
        return item


Maker = Callable[[Builder], Any]
"""Rebuilds the tree of one spec."""


def maker_of(spec: Spec, known: dict[int, Maker] | None = None) -> Maker:
    """Turns a spec into a function, so that the spec is read only once.

    `known` has makers by the ids of their specs. With it, blocks that share a spec
    share a maker.
    """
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
    if spec is STAND_IN:
        return _stand_in
    return _static if spec is STATIC else _label


def block_makers() -> dict[int, Maker]:
    """The makers of earlier models' blocks, to pass to `maker_of` as `known`."""
    return {id(pattern.spec): _maker_for(pattern) for _, pattern in recent.items()}


@per_object
def _maker_for(pattern: Pattern) -> Maker:
    return maker_of(pattern.spec)


_static = operator.methodcaller("next_static")
_label = operator.methodcaller("next_label")
_stand_in = operator.methodcaller("next_stand_in")


def _plain_array(builder: Builder) -> object:
    array = builder.next_array()
    return builder.on_object(array) if builder.on_object else array


def _named_array(spec: ArraySpec) -> Maker:
    def make(builder: Builder) -> object:
        data = builder.next_array()
        if on_object := builder.on_object:
            return on_object(array_of(spec, on_object(data)))
        return array_of(spec, data)

    return make


def _node(spec: NodeSpec, parts: list[Maker]) -> Maker:
    kind = spec.kind
    static_count = len(spec.statics)
    cls = kind.cls
    is_variable = type(kind) is VariableKind
    # A record is filled in directly, which is quicker than `kind.join`.
    fields = kind.fields and list(zip(kind.fields, parts, strict=True))

    def make(builder: Builder) -> object:
        if fields:
            node: object = object.__new__(cls)
            state = attribute_of(node, "__dict__")
            for name, part in fields:
                state[name] = part(builder)
        else:
            values = [part(builder) for part in parts]
            node = kind.join(values[:static_count], values[static_count:])
        if builder.on_object and not is_variable:
            return builder.on_object(node)
        return node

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

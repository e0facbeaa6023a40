"""Flattens a tree whose spec is known, in a third of the time that finding one takes.

A pattern is a tree of closures that check each node and collect its leaves, exactly as
the flattener would. For anything unusual they ask the flattener itself.
"""

import collections
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from penzai import pz

from .._base.caches import BoundedCache
from .._base.internals import aval_of
from . import nodes
from .nested_dicts import NestedDicts
from .nodes import attribute_of
from .specs import LABEL, LABEL_TYPES, STATIC, ArraySpec, Atom, NodeSpec, Spec
from .variables import Variable, VariableKind


class _Collector(Protocol):
    """The part of a `Flattener` that a pattern uses."""

    arrays: list[Any]
    labels: list[Hashable]
    objects: list[object]
    kinds: dict[nodes.Kind, None]
    array_types: set[type]

    def tree(self, tree: object) -> Spec: ...
    def static(self, value: object) -> Spec: ...
    def alias(self, owner: object) -> Spec | None: ...
    def number(self, var: Variable, owner: object, kind: nodes.Kind) -> None: ...
    def forget_objects(self, start: int) -> None: ...


_Match = Callable[[Any, _Collector], bool]
"""Whether a tree has some spec. If it has not, some leaves may have been collected."""


class Pattern:
    """A spec, turned into a function that flattens only the trees which have it.

    Use it through `Flattener.takes`, which undoes a match that fails.
    """

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._matches: dict[int, _Match] = {}  # By the id of a node's spec.
        self.match = self._match_for(spec)

    def _match_for(self, spec: Spec) -> _Match:
        if type(spec) is ArraySpec and spec.view is None:
            return _array(spec) if spec.axes is None else _named_array(spec)
        if type(spec) is not NodeSpec or spec.kind.is_effect:
            return _general(spec)
        if id(spec) not in self._matches:
            self._matches[id(spec)] = self._match_for_node(spec)
        return self._matches[id(spec)]

    def _match_for_node(self, spec: NodeSpec) -> _Match:
        if spec.kind is nodes.DICT and (layout := NestedDicts.of(spec)):
            return _nested_dicts(spec, layout)
        parts = [*map(_static, spec.statics), *map(self._match_for, spec.children)]
        if type(spec.kind) is VariableKind:
            return _variable(spec, parts) if spec.kind.fields else _general(spec)
        return _record(spec, parts) if spec.kind.fields else _container(spec, parts)


recent = BoundedCache[tuple[Hashable, type], Pattern](16)
"""The pattern of the latest blocks of each class, for each mode of flattening.

An edit leaves most blocks as they were, so the edited model's are matched at once.
Their spec is then one object, by which others find what they have made from it.
"""


def block_pattern(spec: NodeSpec, mode: Hashable) -> Pattern:
    """The pattern for a spec that two blocks share. It is kept in `recent`."""
    key = (mode, spec.kind.cls)
    pattern = recent.get(key)
    if pattern and pattern.spec == spec:
        return pattern
    return recent.put(key, Pattern(spec))


def _general(spec: Spec) -> _Match:
    return lambda tree, flat: flat.tree(tree) == spec


def _label(value: object, flat: _Collector) -> bool:
    flat.labels.append(value)
    return type(value) in LABEL_TYPES


def _static(spec: Spec) -> _Match:
    if spec is LABEL:
        return _label
    if type(spec) is Atom and spec.cls not in (float, tuple):
        cls, content = spec
        return lambda value, _: type(value) is cls and value == content
    if spec is STATIC:
        return lambda value, flat: flat.static(value) is STATIC
    return lambda value, flat: flat.static(value) == spec


def _array(spec: ArraySpec) -> _Match:
    aval = spec.aval

    def match(array: object, flat: _Collector) -> bool:
        if type(array) not in flat.array_types:
            return flat.tree(array) == spec
        flat.arrays.append(array)
        flat.objects.append(array)
        actual = aval_of(array)
        return actual is aval or actual == aval

    return match


def _named_array(spec: ArraySpec) -> _Match:
    aval = spec.aval
    axes = collections.OrderedDict(spec.axes or ())
    cls = pz.nx.NamedArray

    def match(array: pz.nx.NamedArray, flat: _Collector) -> bool:
        if type(array) is not cls:
            return flat.tree(array) == spec
        data = array.data_array
        if type(data) not in flat.array_types:
            return flat.tree(array) == spec
        flat.arrays.append(data)
        flat.objects += (data, array)
        actual_axes = array.named_axes
        actual_aval = aval_of(data)
        return (
            type(actual_axes) is type(axes)
            and actual_axes == axes
            and (actual_aval is aval or actual_aval == aval)
        )

    return match


def _record(spec: NodeSpec, parts: list[_Match]) -> _Match:
    """Matches a node whose statics and children are all of its `__dict__`."""
    kind = spec.kind
    count = len(parts)
    cls = kind.cls
    fields = list(zip(kind.fields or (), parts, strict=True))

    def match(node: object, flat: _Collector) -> bool:
        if type(node) is not cls:
            return False
        state = attribute_of(node, "__dict__")
        if len(state) != count:
            return False
        flat.kinds[kind] = None
        for name, part in fields:
            if not part(state[name], flat):
                return False
        flat.objects.append(node)
        return True

    return match


def _variable(spec: NodeSpec, parts: list[_Match]) -> _Match:
    kind = spec.kind
    count = len(parts)
    *statics, (value_name, match_value) = zip(kind.fields or (), parts, strict=True)

    def match(var: Variable, flat: _Collector) -> bool:
        if type(var) is not kind.cls:  # It may be acting as its copy.
            return flat.tree(var) == spec
        state = var.__dict__
        if len(state) != count or flat.alias(var):
            return False
        flat.number(var, var, kind)
        for name, part in statics:
            if not part(state[name], flat):
                return False
        start = len(flat.objects)
        is_same = match_value(state[value_name], flat)
        flat.forget_objects(start)
        return is_same

    return match


def _nested_dicts(spec: NodeSpec, layout: NestedDicts) -> _Match:
    def match(tree: object, flat: _Collector) -> bool:
        leaves = layout.leaves_of(tree)
        if leaves is None:
            return False
        if not flat.array_types.issuperset(map(type, leaves.arrays)):
            return flat.tree(tree) == spec
        flat.kinds[nodes.DICT] = None
        flat.arrays += leaves.arrays
        flat.objects += leaves.objects
        return list(map(aval_of, leaves.arrays)) == layout.avals

    return match


def _container(spec: NodeSpec, parts: list[_Match]) -> _Match:
    """Matches any other node, such as a list or a dict."""
    kind = spec.kind
    static_count = len(spec.statics)
    child_count = len(spec.children)

    def match(node: object, flat: _Collector) -> bool:
        node_parts = nodes.split(node)
        if not node_parts:
            return False
        actual_kind, statics, children = node_parts
        if actual_kind is not kind:
            return False
        if len(statics) != static_count or len(children) != child_count:
            return False
        flat.kinds[kind] = None
        for part, item in zip(parts, (*statics, *children)):  # noqa: B905
            if not part(item, flat):
                return False
        flat.objects.append(node)
        return True

    return match

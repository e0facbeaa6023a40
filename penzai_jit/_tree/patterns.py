"""Flattens a tree whose spec is known, in a third of the time that finding one takes.

A pattern is a tree of closures that check each node and collect its leaves, exactly as
the flattener would. For anything unusual they ask the flattener itself.
"""

import collections
from collections.abc import Callable, Hashable
from typing import Any

from penzai import pz

from .._base.caches import BoundedCache
from .._base.internals import aval_of
from . import nodes
from .nodes import attribute_of
from .specs import LABEL, LABEL_TYPES, STATIC, ArraySpec, Atom, NodeSpec, Spec
from .variables import VariableKind

_Match = Callable[[Any, Any], bool]
"""Takes a tree and a `Flattener`. If it fails, it may have collected some leaves."""


class Pattern:
    """For `Flattener.takes`."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self._made = spec, dict[int, _Match]()
        self.match = self._of(spec)

    def _of(self, spec: Spec) -> _Match:
        if type(spec) is ArraySpec and spec.view is None:
            return _array(spec) if spec.axes is None else _named_array(spec)
        if type(spec) is not NodeSpec or spec.kind.is_effect:
            return _general(spec)
        if id(spec) not in self._made:
            parts = [*map(_static, spec.statics), *map(self._of, spec.children)]
            if type(spec.kind) is VariableKind:
                found = _variable(spec, parts) if spec.kind.fields else _general(spec)
            else:
                found = (_record if spec.kind.fields else _container)(spec, parts)
            self._made[id(spec)] = found
        return self._made[id(spec)]


recent = BoundedCache[tuple[Hashable, type], Pattern](16)
"""That of the blocks of each class, for each mode of flattening.

An edit leaves most blocks as they were, so the edited model's are matched at once.
Their spec is then one object, by which others find what they have made from it.
"""


def block_pattern(spec: NodeSpec, mode: Hashable) -> Pattern:
    """For a spec that two blocks have been seen to share."""
    kept = recent.get(key := (mode, spec.kind.cls))
    return kept if kept and kept.spec == spec else recent.put(key, Pattern(spec))


def _general(spec: Spec) -> _Match:
    return lambda tree, flat: flat.tree(tree) == spec


def _label(value: object, flat: Any) -> bool:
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

    def match(array: Any, flat: Any) -> bool:
        if type(array) not in flat.array_types:
            return flat.tree(array) == spec
        flat.arrays.append(array)
        flat.objects.append(array)
        return (found := aval_of(array)) is aval or found == aval

    return match


def _named_array(spec: ArraySpec) -> _Match:
    aval, axes, cls = (
        spec.aval,
        collections.OrderedDict(spec.axes or ()),
        pz.nx.NamedArray,
    )

    def match(array: Any, flat: Any) -> bool:
        if (
            type(array) is not cls
            or type(data := array.data_array) not in flat.array_types
        ):
            return flat.tree(array) == spec
        flat.arrays.append(data)
        flat.objects += data, array
        own, found = array.named_axes, aval_of(data)
        return (
            type(own) is type(axes) and own == axes and (found is aval or found == aval)
        )

    return match


def _record(spec: NodeSpec, parts: list[_Match]) -> _Match:
    kind, count = spec.kind, len(parts)
    cls, fields = kind.cls, list(zip(kind.fields or (), parts, strict=True))

    def match(node: object, flat: Any) -> bool:
        if (
            type(node) is not cls
            or len(state := attribute_of(node, "__dict__")) != count
        ):
            return False
        flat.kinds[kind] = None
        for name, part in fields:
            if not part(state[name], flat):
                return False
        flat.objects.append(node)
        return True

    return match


def _variable(spec: NodeSpec, parts: list[_Match]) -> _Match:
    kind, count = spec.kind, len(parts)
    *statics, (value, of_value) = zip(kind.fields or (), parts, strict=True)

    def match(var: Any, flat: Any) -> bool:
        if type(var) is not kind.cls:  # It may be acting as its copy.
            return flat.tree(var) == spec
        if len(state := var.__dict__) != count or flat.alias(var):
            return False
        flat.number(var, var, kind)
        for name, part in statics:
            if not part(state[name], flat):
                return False
        start = len(flat.objects)
        is_same = of_value(state[value], flat)
        flat.forget_objects(start)
        return is_same

    return match


def _container(spec: NodeSpec, parts: list[_Match]) -> _Match:
    kind, counts = spec.kind, (len(spec.statics), len(spec.children))

    def match(node: object, flat: Any) -> bool:
        found = nodes.split(node)
        if (
            not found
            or found[0] is not kind
            or (len(found[1]), len(found[2])) != counts
        ):
            return False
        flat.kinds[kind] = None
        for part, item in zip(parts, (*found[1], *found[2])):  # noqa: B905
            if not part(item, flat):
                return False
        flat.objects.append(node)
        return True

    return match

"""From a tree to its spec and its leaves."""

import collections
import contextlib
import enum
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from penzai import pz

from .._base.context import is_x64_enabled
from .._base.errors import TURN_ON_X64
from .._base.internals import aval_of
from . import effects, nodes, patterns, specs
from .nodes import new
from .patterns import Pattern, block_pattern
from .specs import LABEL, LABEL_TYPES, STATIC, Alias, ArraySpec, NodeSpec, Spec, atom
from .variables import EffectImpl, Variable, is_variable, split_variable

Numbers = dict[int, int]
"""From the id of each variable to its number, which an `Alias` refers to."""

JAX_ARRAYS = (jax.Array, jax.core.Tracer, jax.Ref)
_TRACED = (jax.core.Tracer, jax.Ref)

_VARIABLE_TYPES = frozenset({pz.Parameter, pz.StateVariable})  # The usual ones.
_FEW = 5
_STR = frozenset({str})
_INT = frozenset({int})

# `isinstance(x, jax.Array)` goes through a metaclass, so its answers are remembered.
_array_types: set[type] = set()
_traced_types: set[type] = set()


class Mode(enum.Enum):
    """What counts as an array."""

    CALL = "JAX and NumPy arrays"
    ABSTRACT = "those, and each `jax.ShapeDtypeStruct`"
    # The user drew no boundary at a region, so what had a value must keep it.
    REGION = "only tracers"


_REGION = Mode.REGION  # Reading an enum's member is slow.


class BadLeafError(Exception):
    """A leaf cannot be captured. Whoever knows its path makes this a real error."""

    def __init__(self, leaf: object, explain: Callable[[str], Exception]) -> None:
        self.leaf = leaf
        self.explain = explain


def is_numpy(value: object) -> bool:
    """Whether `value` is a NumPy array or scalar of a type that JAX computes with."""
    return isinstance(value, (np.ndarray, np.generic)) and (
        value.dtype.kind in "biufc" or jax.dtypes.issubdtype(value.dtype, np.number)
    )


def is_key(dtype: DTypeLike) -> bool:
    """Whether this is the dtype of JAX's random keys."""
    is_plain = isinstance(dtype, np.dtype)
    return not is_plain and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def is_array(value: object) -> bool:
    return isinstance(value, JAX_ARRAYS) or is_numpy(value)


def needs_64_bits(value: np.ndarray | np.generic) -> bool:
    """Whether it is one number that JAX would round, as it would a Python float."""
    if value.ndim or value.dtype.kind not in "fc" or is_x64_enabled():
        return False
    with np.errstate(over="ignore"):
        return bool(from_numpy(value).item() != value.item() == value.item())


def from_numpy(value: np.ndarray | np.generic) -> np.ndarray:
    """A copy in JAX's dtype. Programs run later, when the original may have changed."""
    dtype = jax.dtypes.canonicalize_dtype(value.dtype.newbyteorder("="))
    copy = np.asanyarray(value).astype(dtype)
    if dtype != value.dtype and dtype.kind in "iu" and (copy != value).any():
        lost = np.asarray(value)[copy != value].flat[0]
        raise BadLeafError(
            value,
            lambda path: OverflowError(
                f"The NumPy {value.dtype} at {path} holds {lost}, which does not fit "
                f"in {dtype}, the widest type that JAX uses while 64-bit mode is off.\n"
                f"Turn it on with {TURN_ON_X64}, or cast the array yourself."
            ),
        )
    return copy


class Flattener:
    """Walks trees, returning a spec for each and collecting their leaves in order.

    Variables are numbered from `first`. Those that are `known`, by id, have a number.
    """

    matches = True  # Whether it may use patterns, which call few of its methods.

    def __init__(
        self, known: Numbers | None = None, first: int = 0, mode: Mode = Mode.CALL
    ) -> None:
        self.arrays: list[Any] = []
        self.statics: list[object] = []
        self.labels: list[Hashable] = []
        self.variables: list[Variable] = []
        self.effects: list[EffectImpl] = []
        self.objects: list[object] = []
        """Each array and node, after its parts. None if its identity means nothing."""
        self.has_copies = False  # Whether some of `arrays` are not the tree's own.
        self.indices: Numbers = {}
        self.kinds: dict[nodes.Kind, None] = {}
        self._known = known or self.indices
        self._first, self.mode = first, mode
        self.array_types = _traced_types if mode is _REGION else _array_types

    def tree(self, tree: Any) -> Spec:
        cls = type(tree)
        if cls in self.array_types:
            self.arrays.append(tree)
            self.objects.append(tree)
            return new(ArraySpec, (aval_of(tree), None, None))
        if cls is pz.nx.NamedArray or cls is pz.nx.NamedArrayView:
            if named := self.named_array(tree):
                return named
        if cls in _VARIABLE_TYPES:
            return self.alias(tree) or self.variable(tree)
        if parts := nodes.split(tree):
            return self.effect(tree) if parts[0].is_effect else self.node(tree, parts)
        if spec := atom(tree):
            return spec
        if is_variable(tree):
            return self.alias(tree) or self.variable(tree)
        if array := self._array(tree):
            return array
        return self.effect(tree) if nodes.is_effect_type(cls) else self.static(tree)

    def _array(self, value: Any) -> ArraySpec | None:
        """The slow way, for NumPy's arrays and the first of each of JAX's types."""
        if isinstance(value, _TRACED if self.mode is _REGION else JAX_ARRAYS):
            self.array_types.add(type(value))
            self.arrays.append(value)
            self.objects.append(value)
            return ArraySpec(aval_of(value))
        if self.mode is Mode.ABSTRACT and type(value) is jax.ShapeDtypeStruct:
            self.arrays.append(value)
            self.objects.append(None)
            return ArraySpec(jax.typeof(value))
        if self.mode is _REGION or not is_numpy(value) or needs_64_bits(value):
            return None
        self.objects.append(value if isinstance(value, np.ndarray) else None)
        self.has_copies = True
        return self.numpy(value)

    def static(self, value: object) -> Spec:
        if type(value) is not dict and (spec := atom(value)):
            return spec
        self.statics.append(value)
        return STATIC

    def numpy(self, value: np.ndarray) -> ArraySpec:
        array = from_numpy(value)
        self.arrays.append(array)
        return ArraySpec(jax.typeof(array))

    def named_array(self, array: pz.nx.NamedArrayBase) -> ArraySpec | None:
        """A short spec for the usual named array. Any other is an ordinary node."""
        data = array.data_array
        is_view = type(array) is pz.nx.NamedArrayView
        axes = array.data_axis_for_name if is_view else array.named_axes
        if (
            type(axes) is not (dict if is_view else collections.OrderedDict)
            or not _STR.issuperset(map(type, dict.keys(axes)))
            or not _INT.issuperset(map(type, dict.values(axes)))
        ):
            return None
        if type(data) in self.array_types:
            self.arrays.append(data)
            self.objects.append(data)
            aval = aval_of(data)
        elif spec := self._array(data):
            aval = spec.aval
        else:
            return None
        self.objects.append(array)
        view = None
        if is_view:
            positional = array.data_axis_for_logical_axis
            view = specs.ViewLayout(tuple(array.data_shape), tuple(positional))
        return new(ArraySpec, (aval, tuple(axes.items()), view))

    def node(self, node: object, parts: nodes.Parts) -> Spec:
        kind, statics, children = parts
        self.kinds[kind] = None
        static_specs = self._statics_of(kind, statics) if statics else ()
        if len(children) > _FEW and self.matches:
            found = self._many(children)
        else:
            found = tuple(map(self.tree, children))
        self.objects.append(node)
        return new(NodeSpec, (kind, static_specs, found))

    def _many(self, children: Sequence[object]) -> specs.Specs:
        """Once two in a row have one spec, the next are only checked against it."""
        found: list[Spec] = []
        for child in children:
            pattern = patterns.recent.get((self.mode, type(child)))
            if pattern and self.takes(pattern, child):
                spec = pattern.spec
            elif found[-1:] == [spec := self.tree(child)] and type(spec) is NodeSpec:
                spec = found[-1] = block_pattern(spec, self.mode).spec
            found.append(spec)
        return tuple(found)

    def expecting(self, pattern: Pattern | None, tree: object) -> Spec:
        return (
            pattern.spec if pattern and self.takes(pattern, tree) else self.tree(tree)
        )

    def takes(self, pattern: Pattern, tree: object) -> bool:
        """Flattens a tree if it has the pattern's spec, and otherwise does nothing."""
        lists: list[Any] = [self.arrays, self.statics, self.labels, self.variables]
        lists += self.effects, self.objects
        tables: list[Any] = [self.indices, self.kinds]
        starts, counts = list(map(len, lists)), list(map(len, tables))
        # A node may lack a field. For a bad leaf, the slow way gives the error.
        with contextlib.suppress(KeyError, BadLeafError):
            if pattern.match(tree, self):
                return True
        for items, start in zip(lists, starts, strict=True):
            del items[start:]
        for table, count in zip(tables, counts, strict=True):
            while len(table) > count:
                table.popitem()
        return False

    def alias(self, owner: object) -> Spec | None:
        index = self._known.get(id(owner), self.indices.get(id(owner)))
        return None if index is None else Alias(index)

    def number(self, var: Variable, owner: object, kind: nodes.Kind) -> None:
        self.indices[id(owner)] = self._first + len(self.variables)
        self.variables.append(var)
        self.kinds[kind] = None

    def variable(self, var: Variable) -> Spec:
        kind, statics, (value,) = split_variable(var)
        self.number(var, var, kind)
        static_specs = self._statics_of(kind, statics)
        return new(NodeSpec, (kind, static_specs, (self.value(var, value),)))

    def effect(self, impl: EffectImpl) -> Spec:
        """The caller decides afterwards whether those in `effects` may cross."""
        self.effects.append(impl)
        kind = effects.kind_of(impl)
        if kind is None:
            parts = nodes.split(impl)
            return self.node(impl, parts) if parts else self.static(impl)
        owner = kind.owner(impl) if kind.owner else impl
        if alias := self.alias(owner):
            return alias
        self.number(impl, owner, kind)
        statics = self._statics_of(kind, [impl.handler_id()] * len(kind.static_steps))
        # A subclass that remembers where values came from must not hold an effect.
        return NodeSpec(kind, statics, (Flattener.value(self, impl, kind.read(impl)),))

    def value(self, var: Variable, value: object) -> Spec:
        start = len(self.objects)
        try:
            spec = self.tree(value)
        except BadLeafError as error:
            error.leaf = var
            raise
        self.forget_objects(start)
        return spec

    def forget_objects(self, start: int) -> None:
        """States often start as one array of zeros, which must not cost a compile."""
        self.objects[start:] = [None] * (len(self.objects) - start)

    def _statics_of(self, kind: nodes.Kind, values: Sequence[object]) -> specs.Specs:
        at, static = kind.label_at, self.static
        if at < 0 or type(values[at]) not in LABEL_TYPES:
            return tuple(map(static, values))
        self.labels.append(values[at])
        return (*map(static, values[:at]), LABEL, *map(static, values[at + 1 :]))


class RegionFlattener(Flattener):
    """Treats a node with nothing traced in it as a static, so that it is not copied.

    The exceptions are the nodes that are `copied`, by id, and those that hold one. In a
    region's own layer, where that is None, only plain lists and dicts are statics.
    """

    def __init__(
        self,
        known: Numbers | None = None,
        first: int = 0,
        copied: Callable[[], Container[int]] | None = None,
    ) -> None:
        super().__init__(known, first, _REGION)
        self._copied, self._anchors = copied, 0
        self.matches = copied is None

    def node(self, node: object, parts: nodes.Parts) -> Spec:
        if self._copied is None and not (parts[0] is nodes.LIST or parts[0].keyed):
            return Flattener.node(self, node, parts)
        lists = self.statics, self.labels, self.objects
        starts, anchors = list(map(len, lists)), self._anchors + len(self.arrays)
        spec = super().node(node, parts)
        if anchors != self._anchors + len(self.arrays):
            return spec
        if (
            id(node) in self._copied()
            if self._copied
            else any(map(nodes.split, parts[2]))
        ):
            self._anchors += 1
            return spec
        for items, start in zip(lists, starts, strict=True):
            del items[start:]
        return self.static(node)

    def alias(self, owner: object) -> Spec | None:
        self._anchors += 1  # Every variable passes here.
        return super().alias(owner)

    def effect(self, impl: EffectImpl) -> Spec:
        self._anchors += 1
        return super().effect(impl)

    def forget_objects(self, start: int) -> None:
        """A variable's containers may be edited in place, but its arrays cannot."""
        arrays, objects = (*_TRACED, pz.nx.NamedArrayBase), self.objects
        if objects[start:] and type(objects[-1]) is not pz.nx.NamedArray:
            objects[start:] = [
                x if isinstance(x, arrays) else None for x in objects[start:]
            ]

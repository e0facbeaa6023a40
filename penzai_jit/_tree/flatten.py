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
_FEW_CHILDREN = 5  # A node with no more than this is not searched for repeated blocks.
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
    """Whether `value` is one number that JAX would round, as it does a Python float."""
    if value.ndim or value.dtype.kind not in "fc" or is_x64_enabled():
        return False
    with np.errstate(over="ignore"):
        rounded = from_numpy(value).item()
        exact = value.item()
        is_nan = exact != exact
        return bool(rounded != exact and not is_nan)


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

    `tree` is the entry, and passes each part to the method for its sort.

    Args:
        known: The numbers of the variables that an earlier flattener has met.
        first: The number to give to the first new variable.
        mode: What counts as an array.

    Attributes:
        arrays: The arrays. NumPy's are copied.
        statics: The static values that are not atoms.
        labels: The labels of variables and layers, which specs leave blank.
        variables: The new variables, and the effects that are carried like them.
        effects: Every V1 effect implementation, whether or not it may cross.
        objects: Each array and node, after its parts. None stands for one whose
            identity means nothing.
        aliases: The number of each variable that was met again.
        has_copies: Whether some of `arrays` are not the tree's own.
        indices: The numbers of the new variables.
        kinds: The kinds of all nodes and variables, as an ordered set.
        array_types: The classes that are known to be arrays in this mode.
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
        self.aliases: list[int] = []
        self.has_copies = False
        self.indices: Numbers = {}
        self.kinds: dict[nodes.Kind, None] = {}
        self._known = known or self.indices
        self._first = first
        self.mode = mode
        self.array_types = _traced_types if mode is _REGION else _array_types

    def tree(self, tree: object) -> Spec:
        """Returns a tree's spec, and collects its leaves. Usual cases come first."""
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
            if parts.kind.is_effect:
                return self.effect(tree)
            return self.node(tree, parts)
        if spec := atom(tree):
            return spec
        if is_variable(tree):
            return self.alias(tree) or self.variable(tree)
        if array := self._array(tree):
            return array
        if nodes.is_effect_type(cls):
            return self.effect(tree)
        return self.static(tree)

    def _array(self, value: Any) -> ArraySpec | None:
        """Collects an array whose class is not in `array_types`, or returns None.

        That is one of NumPy's, or the first of each of JAX's classes.
        """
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
        """An atom is its own spec. Any other static is collected and leaves a blank."""
        if type(value) is not dict:  # Each variable has one, so spare the call.
            if spec := atom(value):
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
        if len(children) > _FEW_CHILDREN:
            child_specs = self.many_children(node, children)
        else:
            child_specs = tuple(map(self.tree, children))
        self.objects.append(node)
        return new(NodeSpec, (kind, static_specs, child_specs))

    def many_children(self, node: object, children: Sequence[object]) -> specs.Specs:
        """The specs of a node's children, which may be a model's blocks."""
        child_specs: list[Spec] = []
        for child in children:
            self.add_sibling(child, child_specs)
        return tuple(child_specs)

    def add_sibling(self, child: object, child_specs: list[Spec]) -> None:
        """Flattens a node's next child, and appends its spec to those of the others.

        Once two in a row have one spec, the next are only checked against it.
        """
        if not self.matches:
            child_specs.append(self.tree(child))
            return
        pattern = patterns.recent.get((self.mode, type(child)))
        if pattern and self.takes(pattern, child):
            spec = pattern.spec
        else:
            spec = self.tree(child)
            if child_specs[-1:] == [spec] and type(spec) is NodeSpec:
                spec = block_pattern(spec, self.mode).spec
                child_specs[-1] = spec
        child_specs.append(spec)

    def expecting(self, pattern: Pattern | None, tree: object) -> Spec:
        """As `tree`, but quicker if the tree has the pattern's spec."""
        if pattern and self.takes(pattern, tree):
            return pattern.spec
        return self.tree(tree)

    def takes(self, pattern: Pattern, tree: object) -> bool:
        """Flattens a tree if it has the pattern's spec, and otherwise does nothing."""
        lists: tuple[list[Any], ...] = (
            self.arrays,
            self.statics,
            self.labels,
            self.variables,
            self.effects,
            self.objects,
            self.aliases,
        )
        tables: tuple[Numbers | dict[nodes.Kind, None], ...] = (
            self.indices,
            self.kinds,
        )
        starts = list(map(len, lists))
        counts = list(map(len, tables))
        # A node may lack a field. For a bad leaf, the slow way gives the error.
        with contextlib.suppress(KeyError, BadLeafError):
            if pattern.match(tree, self):
                return True
        # Take back what the pattern collected before it failed.
        for items, start in zip(lists, starts, strict=True):
            del items[start:]
        for table, count in zip(tables, counts, strict=True):
            while len(table) > count:
                table.popitem()
        return False

    def alias(self, owner: object) -> Spec | None:
        """The spec of a variable that has been met before, or None for a new one."""
        index = self._known.get(id(owner), self.indices.get(id(owner)))
        if index is None:
            return None
        self.aliases.append(index)
        return Alias(index)

    def number(self, var: Variable, owner: object, kind: nodes.Kind) -> None:
        """Collects a new variable, whose state is held by `owner`."""
        self.indices[id(owner)] = self._first + len(self.variables)
        self.variables.append(var)
        self.kinds[kind] = None

    def variable(self, var: Variable) -> Spec:
        kind, statics, (value,) = split_variable(var)
        self.number(var, var, kind)
        static_specs = self._statics_of(kind, statics)
        return new(NodeSpec, (kind, static_specs, (self.value(var, value),)))

    def effect(self, impl: EffectImpl) -> Spec:
        """Collects a V1 effect. The caller decides afterwards whether it may cross."""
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
        state = Flattener.value(self, impl, kind.read(impl))
        return NodeSpec(kind, statics, (state,))

    def value(self, var: Variable, value: object) -> Spec:
        """Flattens the value of a variable, which gets the blame for a bad leaf."""
        start = len(self.objects)
        try:
            spec = self.tree(value)
        except BadLeafError as error:
            error.leaf = var
            raise
        self.forget_objects(start)
        return spec

    def forget_objects(self, start: int) -> None:
        """Ignores the identity of the objects in a variable's value, from `start` on.

        States often start as one array of zeros, which must not cost a compile.
        """
        self.objects[start:] = [None] * (len(self.objects) - start)

    def _statics_of(self, kind: nodes.Kind, values: Sequence[object]) -> specs.Specs:
        label_at = kind.label_at
        static = self.static
        if label_at < 0 or type(values[label_at]) not in LABEL_TYPES:
            return tuple(map(static, values))
        self.labels.append(values[label_at])
        return (
            *map(static, values[:label_at]),
            LABEL,
            *map(static, values[label_at + 1 :]),
        )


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
        self._copied = copied
        # Counts all that, like a tracer, keeps the nodes above it from being statics.
        self._anchors = 0
        self.matches = copied is None

    def node(self, node: object, parts: nodes.Parts) -> Spec:
        if self._copied is None and not (parts.kind is nodes.LIST or parts.kind.keyed):
            return Flattener.node(self, node, parts)
        lists = (self.statics, self.labels, self.objects)
        starts = list(map(len, lists))
        anchors_before = self._anchors + len(self.arrays)
        spec = super().node(node, parts)
        if anchors_before != self._anchors + len(self.arrays):
            return spec
        if self._copied:
            stays_node = id(node) in self._copied()
        else:
            stays_node = any(map(nodes.split, parts.children))
        if stays_node:
            self._anchors += 1
            return spec
        # Take back the node's parts, and collect it whole.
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
        array_types = (*_TRACED, pz.nx.NamedArrayBase)
        objects = self.objects
        if objects[start:] and type(objects[-1]) is not pz.nx.NamedArray:
            objects[start:] = [
                x if isinstance(x, array_types) else None for x in objects[start:]
            ]

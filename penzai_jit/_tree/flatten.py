"""From a tree to its spec and its leaves, and back."""

import collections
import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike
from penzai import pz
from penzai.core import variables as pz_variables

from .._base.errors import TURN_ON_X64
from .._base.internals import aval_of
from . import effects, nodes, specs
from .nodes import new
from .specs import LABEL, STATIC, Alias, ArraySpec, Atom, NodeSpec, Spec, atom
from .variables import EffectImpl, Variable, VariableKind, split_variable

Numbers = dict[int, int]
"""From the id of each variable to its number, which an `Alias` refers to."""

JAX_ARRAYS = (jax.Array, jax.core.Tracer, jax.Ref)

_LABEL_TYPES = (str, pz_variables.AutoStateVarLabel, pz_variables.ScopedStateVarLabel)
_STR = frozenset({str})
_INT = frozenset({int})

# `isinstance(x, jax.Array)` goes through a metaclass, so its answers are remembered.
_array_types: set[type] = set()


class Mode(enum.Enum):
    """What counts as an array."""

    CALL = "JAX and NumPy arrays"
    ABSTRACT = "those, and each `jax.ShapeDtypeStruct`"
    # The user drew no boundary at a region, so what was NumPy must stay NumPy.
    REGION = "only JAX arrays"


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

    def __init__(
        self, known: Numbers | None = None, first: int = 0, mode: Mode = Mode.CALL
    ) -> None:
        self.arrays: list[Any] = []
        self.statics: list[object] = []
        self.labels: list[Hashable] = []
        self.variables: list[Variable] = []
        self.effects: list[EffectImpl] = []
        self.indices: Numbers = {}
        self.kinds: dict[nodes.Kind, None] = {}
        self._known = known or self.indices
        self._first, self.mode = first, mode

    def tree(self, tree: Any) -> Spec:
        cls = type(tree)
        if cls in _array_types:
            self.arrays.append(tree)
            return new(ArraySpec, (aval_of(tree), None, None))
        if cls is pz.nx.NamedArray or cls is pz.nx.NamedArrayView:
            if named := self.named_array(tree):
                return named
        if parts := nodes.split(tree):
            return self.effect(tree) if parts[0].is_effect else self.node(tree, parts)
        if spec := atom(tree):
            return spec
        if isinstance(tree, Variable):
            return self._alias(tree) or self.variable(tree)
        if isinstance(tree, JAX_ARRAYS):
            _array_types.add(cls)
            return self.tree(tree)
        if self.mode is not Mode.REGION and is_numpy(tree):
            return self.numpy(tree)
        if self.mode is Mode.ABSTRACT and cls is jax.ShapeDtypeStruct:
            self.arrays.append(tree)
            return ArraySpec(jax.typeof(tree))
        return self.effect(tree) if nodes.is_effect_type(cls) else self.static(tree)

    def static(self, value: object) -> Spec:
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
            or not _STR.issuperset(map(type, axes))
            or not _INT.issuperset(map(type, axes.values()))
        ):
            return None
        if type(data) in _array_types or isinstance(data, JAX_ARRAYS):
            self.arrays.append(data)
            aval = aval_of(data)
        elif self.mode is Mode.ABSTRACT and type(data) is jax.ShapeDtypeStruct:
            self.arrays.append(data)
            aval = jax.typeof(data)
        elif self.mode is not Mode.REGION and is_numpy(data):
            aval = self.numpy(data).aval
        else:
            return None
        view = None
        if is_view:
            positional = array.data_axis_for_logical_axis
            view = specs.ViewLayout(tuple(array.data_shape), tuple(positional))
        return new(ArraySpec, (aval, tuple(axes.items()), view))

    def node(self, node: object, parts: nodes.Parts) -> Spec:
        kind, statics, children = parts
        self.kinds[kind] = None
        static_specs = self._statics_of(kind, statics) if statics else ()
        found: list[Spec] = []
        for child in children:
            spec = self.tree(child)
            # Repeated blocks share one spec, which spares the garbage collector.
            found.append(found[-1] if found and spec == found[-1] else spec)
        return new(NodeSpec, (kind, static_specs, tuple(found)))

    def _alias(self, owner: object) -> Spec | None:
        index = self._known.get(id(owner), self.indices.get(id(owner)))
        return None if index is None else Alias(index)

    def _number(self, var: Variable, owner: object, kind: nodes.Kind) -> None:
        self.indices[id(owner)] = self._first + len(self.variables)
        self.variables.append(var)
        self.kinds[kind] = None

    def variable(self, var: Variable) -> Spec:
        kind, statics, (value,) = split_variable(var)
        self._number(var, var, kind)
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
        if alias := self._alias(owner):
            return alias
        self._number(impl, owner, kind)
        statics = self._statics_of(kind, [impl.handler_id()] * len(kind.static_steps))
        # A subclass that remembers where values came from must not hold an effect.
        return NodeSpec(kind, statics, (Flattener.value(self, impl, kind.read(impl)),))

    def value(self, var: Variable, value: object) -> Spec:
        try:
            return self.tree(value)
        except BadLeafError as error:
            error.leaf = var
            raise

    def _statics_of(self, kind: nodes.Kind, values: Sequence[object]) -> specs.Specs:
        at, static = kind.label_at, self.static
        if at < 0 or type(values[at]) not in _LABEL_TYPES:
            return tuple(map(static, values))
        self.labels.append(values[at])
        return tuple([LABEL if i == at else static(v) for i, v in enumerate(values)])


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
            return array_of(spec, next(self._arrays))
        if type(spec) is Alias:
            return self.variables[spec.number]
        return next(self._statics if spec is STATIC else self._labels)

    def node(self, spec: NodeSpec) -> Any:
        statics = list(map(self.build, spec.statics))
        return spec.kind.join(statics, list(map(self.build, spec.children)))

    def variable(self, spec: NodeSpec) -> Variable:
        number = len(self.variables)
        self.variables.append(None)  # It is numbered before any variable inside it.
        self.variables[number] = Builder.node(self, spec)
        return self.variables[number]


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

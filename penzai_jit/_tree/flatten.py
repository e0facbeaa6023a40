"""From a tree to its spec and its leaves, and back."""

import collections
import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from penzai import pz
from penzai.core import variables as pz_variables

from .._base.errors import TURN_ON_X64
from .._base.internals import aval_of
from . import effects, nodes
from .specs import (
    ALIAS,
    ARRAY,
    ATOM,
    FLOAT,
    LABEL,
    NAMED,
    NODE,
    STATIC,
    VARIABLE,
    VIEW,
    Spec,
    atom,
    float_value,
)
from .variables import Variable, split_variable

JAX_ARRAYS = (jax.Array, jax.core.Tracer, jax.Ref)

_STATIC: Spec = (STATIC,)
_LABEL: Spec = (LABEL,)
_LABEL_TYPES = (str, pz_variables.AutoStateVarLabel, pz_variables.ScopedStateVarLabel)
_STR = frozenset({str})
_INT = frozenset({int})

# `isinstance(x, jax.Array)` goes through a metaclass, so its answers are remembered.
_array_types: set[type] = set()


class Mode(enum.Enum):
    CALL = "JAX and NumPy arrays"
    ABSTRACT = "those, and each `jax.ShapeDtypeStruct`"
    # The user drew no boundary at a region, so what was NumPy must stay NumPy.
    REGION = "only JAX arrays"


class BadLeafError(Exception):
    """A leaf cannot be captured. Whoever knows its path makes this a real error."""

    def __init__(self, leaf: Any, explain: Callable[[str], Exception]) -> None:
        self.leaf = leaf
        self.explain = explain


def is_numpy(value: Any) -> bool:
    """Whether `value` is a NumPy array or scalar of a type that JAX computes with."""
    return isinstance(value, (np.ndarray, np.generic)) and (
        value.dtype.kind in "biufc" or jax.dtypes.issubdtype(value.dtype, np.number)
    )


def is_array(value: object) -> bool:
    return isinstance(value, JAX_ARRAYS) or is_numpy(value)


def from_numpy(value: Any) -> np.ndarray:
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

    Args:
        known: Variables that an earlier walk has numbered, from id to index.
        first_index: The index to give the first new variable.
        mode: What counts as an array.
    """

    def __init__(
        self,
        known: dict[int, int] | None = None,
        first_index: int = 0,
        mode: Mode = Mode.CALL,
    ) -> None:
        self.arrays: list[Any] = []
        self.statics: list[Any] = []
        self.labels: list[Any] = []
        self.variables: list[Any] = []
        self.effects: list[Any] = []
        self.indices: dict[int, int] = {}
        self.kinds: dict[nodes.Kind, None] = {}
        self._known = known or self.indices
        self._first_index = first_index
        self.mode = mode

    def tree(self, tree: Any) -> Spec:
        cls = type(tree)
        if cls in _array_types:
            self.arrays.append(tree)
            return (ARRAY, aval_of(tree))
        if cls is pz.nx.NamedArray or cls is pz.nx.NamedArrayView:
            if spec := self.named_array(tree):
                return spec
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
            return (ARRAY, jax.typeof(tree))
        return self.effect(tree) if nodes.is_effect_type(cls) else self.static(tree)

    def static(self, value: Any) -> Spec:
        if spec := atom(value):
            return spec
        self.statics.append(value)
        return _STATIC

    def numpy(self, value: Any) -> Spec:
        array = from_numpy(value)
        self.arrays.append(array)
        return (ARRAY, jax.typeof(array))

    def named_array(self, array: Any) -> Spec | None:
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
            aval = self.tree(data)[1]
        elif self.mode is not Mode.REGION and is_numpy(data):
            aval = self.numpy(data)[1]
        else:
            return None
        if is_view:
            shape, positional = array.data_shape, array.data_axis_for_logical_axis
            return (VIEW, aval, tuple(shape), tuple(positional), tuple(axes.items()))
        return (NAMED, aval, tuple(axes.items()))

    def node(self, node: Any, parts: nodes.Parts) -> Spec:
        kind, meta, children = parts
        self.kinds[kind] = None
        meta_specs = self._meta(kind, meta) if meta else ()
        specs: list[Spec] = []
        for child in children:
            spec = self.tree(child)
            # Repeated blocks share one spec, which spares the garbage collector.
            specs.append(specs[-1] if specs and spec == specs[-1] else spec)
        return (NODE, kind, meta_specs, tuple(specs))

    def _alias(self, owner: Any) -> Spec | None:
        index = self._known.get(id(owner), self.indices.get(id(owner)))
        return None if index is None else (ALIAS, index)

    def _number(self, var: Any, owner: Any, kind: nodes.Kind) -> None:
        self.indices[id(owner)] = self._first_index + len(self.variables)
        self.variables.append(var)
        self.kinds[kind] = None

    def variable(self, var: Any) -> Spec:
        kind, meta, (value,) = split_variable(var)
        self._number(var, var, kind)
        return (VARIABLE, kind, self._meta(kind, meta), (self.value(var, value),))

    def effect(self, impl: Any) -> Spec:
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
        meta = self._meta(kind, [impl.handler_id()] if kind.static_steps else [])
        return (VARIABLE, kind, meta, (Flattener.value(self, impl, kind.read(impl)),))

    def value(self, var: Any, value: Any) -> Spec:
        try:
            return self.tree(value)
        except BadLeafError as error:
            error.leaf = var
            raise

    def _meta(self, kind: nodes.Kind, meta: Sequence[Any]) -> Spec:
        at = kind.label_at
        if at < 0 or type(meta[at]) not in _LABEL_TYPES:
            return tuple([self.static(value) for value in meta])
        self.labels.append(meta[at])
        return tuple(
            [_LABEL if i == at else self.static(v) for i, v in enumerate(meta)]
        )


class Builder:
    """Rebuilds trees from their specs, in the order in which they were flattened.

    A variable's spec makes a new variable, which joins `variables`.
    """

    def __init__(
        self,
        arrays: Iterable[Any],
        statics: Iterable[Any] = (),
        labels: Iterable[Any] = (),
        variables: Iterable[Any] = (),
    ) -> None:
        self._arrays = iter(arrays)
        self._statics = iter(statics)
        self._labels = iter(labels)
        self.variables = list(variables)

    def build(self, spec: Spec) -> Any:
        tag = spec[0]
        if tag is NAMED:
            array = object.__new__(pz.nx.NamedArray)
            state = array.__dict__
            state["named_axes"] = collections.OrderedDict(spec[2])
            state["data_array"] = next(self._arrays)
            return array
        if tag is ATOM:
            return spec[2]
        if tag is ARRAY:
            return next(self._arrays)
        if tag is NODE:
            return self.node(spec)
        if tag is STATIC:
            return next(self._statics)
        if tag is LABEL:
            return next(self._labels)
        if tag is VARIABLE:
            index = len(self.variables)
            self.variables.append(None)
            self.variables[index] = self.variable(spec)
            return self.variables[index]
        if tag is FLOAT:
            return float_value(spec)
        if tag is ALIAS:
            return self.variables[spec[1]]
        assert tag is VIEW, spec
        view = object.__new__(pz.nx.NamedArrayView)
        view.__dict__.update(
            data_shape=spec[2],
            data_axis_for_logical_axis=spec[3],
            data_axis_for_name=dict(spec[4]),
            data_array=next(self._arrays),
        )
        return view

    def node(self, spec: Spec) -> Any:
        meta = list(map(self.build, spec[2]))
        return spec[1].join(meta, list(map(self.build, spec[3])))

    def variable(self, spec: Spec) -> Any:
        return Builder.node(self, spec)

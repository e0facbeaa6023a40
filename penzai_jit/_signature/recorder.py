"""Flattens a tree so that later calls need only check it.

A guard notices edits to its structure, and readers fetch the variables' current arrays.
"""

import functools
from typing import Any

import jax
import numpy as np
from penzai import pz

from .._base.aliases import Arrays
from .._base.internals import RAW_VALUE
from .._base.sequences import picker
from .._tree import nodes
from .._tree.flatten import BadLeafError, Flattener, Mode
from .._tree.nodes import Parts
from .._tree.specs import ArraySpec, Spec
from .._tree.variables import Variable, is_standard
from . import code
from .guard import Guard
from .readers import NamedVariables, NumpyLeaves, Reader, reader_for, same
from .spans import BodyFlattener


def nested_variable_error(path: str) -> Exception:
    return TypeError(
        f"The variable at {path} holds another variable or an effect in its value.\n"
        "Make each of them a field of a layer."
    )


class Recorder(BodyFlattener):
    """Flattens a body and records each place where it could change."""

    matches = False

    def __init__(self, mode: Mode, body: object) -> None:
        super().__init__(mode, body)
        self.guard = Guard()
        self._named = NamedVariables()
        self.readers: dict[type[Reader], Reader] = {NamedVariables: self._named}
        self._is_users = functools.cache(code.is_user_class)

    def node(self, node: Any, parts: nodes.Parts) -> Spec:
        kind, statics, children = parts
        is_users = self._is_users(kind.cls)
        if is_users:  # `%autoreload` gives it a new class.
            self.guard.attribute(node, "__class__")
        if kind is nodes.LIST:
            children = self.guard.items(node)
        elif kind.keyed:
            keys, children = self.guard.mapping(node)
            statics = keys
            if kind is nodes.DEFAULT_DICT:
                statics = (self.guard.attribute(node, "default_factory"), *keys)
        elif (is_users and kind.fields) or nodes.is_nnx_module_type(kind.cls):
            self.guard.mapping(nodes.attribute_of(node, "__dict__"))
        elif kind.fields is not None:  # `object.__setattr__` can change a frozen layer.
            self.guard.fields(nodes.attribute_of(node, "__dict__"))
        elif kind.mutable:
            self.guard.probe(node, lambda: same(nodes.split(node), parts))
        read = Parts(kind, statics, children) if kind.mutable else parts
        return Flattener.node(self, node, read)

    def numpy(self, value: np.ndarray) -> ArraySpec:
        flat = Flattener()
        spec = flat.numpy(value)
        self._take(NumpyLeaves, value, spec, flat)
        return spec

    def named_array(self, array: pz.nx.NamedArrayBase) -> ArraySpec | None:
        spec = super().named_array(array)
        if spec:
            axes = array.data_axis_for_name if spec.view else array.named_axes
            self.guard.mapping(axes)
            self.guard.fields(vars(array))
        return spec

    def variable(self, var: Variable) -> Spec:
        if is_standard(var):
            state = vars(var)
            self.guard.length(state)
            for name in state:
                if name != RAW_VALUE:
                    self.guard.binding(state, name)
        elif nodes.is_nnx_variable_type(type(var)):
            metadata = var.get_metadata()
            self.guard.probe(var, lambda: same(var.get_metadata(), metadata))
        return super().variable(var)

    def value(self, var: Variable, value: Any) -> Spec:
        if type(value) is pz.nx.NamedArray and is_standard(var):  # The usual case.
            start = len(self.arrays)
            if type(value.data_array) in self.array_types:
                if named := Flattener.named_array(self, value):
                    self.objects[-2:] = None, None
                    self._named.add_one(var, named, start)
                    return named
        flat = Flattener(mode=self.mode)
        spec = flat.value(var, value)
        if flat.variables:
            raise BadLeafError(var, nested_variable_error)
        self._take(reader_for(var, spec), var, spec, flat)
        self.objects += flat.objects
        return spec

    def _take(
        self, reader_type: type[Reader], holder: object, spec: Spec, flat: Flattener
    ) -> None:
        """Takes over what `flat` has found in a holder, which a reader is to fetch."""
        reader = self.readers.get(reader_type)
        if reader is None:
            reader = self.readers[reader_type] = reader_type()
        reader.add(holder, spec, flat, len(self.arrays))
        self.arrays += flat.arrays
        self.statics += flat.statics
        self.labels += flat.labels
        self.kinds.update(flat.kinds)


class Checker:
    """Checks the tree that a recorder has flattened. It holds no variable's value.

    Attributes:
        is_transient: Whether the tree holds tracers or V1 effects, and so cannot serve
            another call.
    """

    def __init__(self, flat: Recorder) -> None:
        self._guard = flat.guard
        self._readers = [x for x in flat.readers.values() if x.holders]
        # `arrays` pools the arrays that cannot change with those of each reader, and
        # then puts them in the order of the tree.
        read = [position for reader in self._readers for position in reader.positions]
        fixed = sorted(set(range(len(flat.arrays))).difference(read))
        self._fixed = [flat.arrays[position] for position in fixed]
        pool = fixed + read
        self._in_order = picker(sorted(range(len(pool)), key=pool.__getitem__))
        self.is_transient = bool(flat.effects) or any(
            isinstance(x, jax.core.Tracer) for x in self._fixed
        )

    def arrays(self) -> Arrays | None:
        """The tree's current arrays, or None if one has another type than before.

        They are the right ones only if `is_current`.
        """
        pool = self._fixed.copy()
        for reader in self._readers:
            try:
                arrays = reader.read()
            except (AttributeError, BadLeafError):  # It holds no usable array now.
                return None
            if arrays is None:
                return None
            pool += arrays
        return self._in_order(pool)

    def is_current(self) -> bool:
        """Whether the tree still has the structure that was recorded."""
        for reader in self._readers:
            if not reader.is_current():
                return False
        return self._guard.is_intact()

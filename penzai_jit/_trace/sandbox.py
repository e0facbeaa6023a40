"""A private copy of a call, which can be run without touching the user's variables."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
from penzai import pz

from .._base.aliases import Arrays
from .._base.sequences import are_identical
from .._signature import code
from .._signature.call import Call
from .._signature.snapshot import Snapshot
from .._signature.stamps import Origin
from .._signature.tripwire import Tripwire
from .._tree import nodes, redirects, variables
from .._tree.flatten import Builder, Flattener
from .._tree.specs import NodeSpec, Spec
from .._tree.variables import Variable
from .regions import Site
from .scope import with_stand_ins

_Found = tuple[Snapshot, Origin]


def _flattened(value: object) -> tuple[Spec, Flattener]:
    flat = Flattener()
    return flat.tree(value), flat


class _Tracked:
    """What a variable held when the run began."""

    __slots__ = ("_flat", "_value", "kind", "var")

    def __init__(self, var: Variable, kind: variables.VariableKind) -> None:
        self.var, self.kind = var, kind
        self._value = None if kind.updates else kind.read(var)
        # An array cannot change in place, and most are never looked at again.
        is_array = isinstance(self._value, (pz.nx.NamedArray, jax.core.Tracer))
        self._flat = None if is_array else _flattened(self._value)

    def first_arrays(self) -> Arrays:
        return (self._flat or _flattened(self._value))[1].arrays

    def first(self) -> object:
        if self._flat is None:
            return self._value
        spec, flat = self._flat
        return Builder(flat.arrays, flat.statics, flat.labels).build(spec)

    def was_written(self) -> bool:
        value = self.kind.read(self.var)
        if self._flat is None and value is self._value:
            return False
        spec, flat = self._flat or _flattened(self._value)
        new_spec, new = _flattened(value)
        return (
            new_spec != spec
            or new.labels != flat.labels
            or not are_identical(new.arrays + new.statics, flat.arrays + flat.statics)
        )

    def updates(self) -> Sequence[variables.Update]:
        kind, var = self.kind, self.var
        if kind.updates:
            return kind.updates(var)
        return [variables.Update(kind.read(var))] if self.was_written() else []


class _SandboxBuilder(Builder):
    """Also sets a tripwire on the containers that it makes, outside variables."""

    def __init__(self, *leaves: Iterable[object]) -> None:
        super().__init__(*leaves)
        self.tripwire = Tripwire()
        self.kinds: list[variables.VariableKind] = []
        self._in_variable = False

    def variable(self, spec: NodeSpec) -> Variable:
        kind = cast(variables.VariableKind, spec.kind)
        self.kinds.append(kind)
        # A side input's value is the handler's own object, and never written back.
        outer, self._in_variable = self._in_variable, kind.updates is None
        var = super().variable(spec)
        self._in_variable = outer
        return var

    def node(self, spec: NodeSpec) -> Any:
        node, kind = super().node(spec), spec.kind
        if kind.mutable and not self._in_variable:
            package = code.package_of(kind.cls.__module__)
            if kind is nodes.LIST:
                self.tripwire.items(node)
            elif kind.keyed:
                self.tripwire.mapping(node)
            # Equinox empties a `State` that has been used, only to catch a second use.
            elif hasattr(node, "__dict__") and package != "equinox":
                self.tripwire.mapping(vars(node))
        return node


class Sandbox:
    """The body and arguments of `call`, rebuilt around `arrays` and new variables."""

    def __init__(self, call: Call, arrays: Arrays, sites: Sequence[Site] = ()) -> None:
        body, flat = call.body, call.flat
        builder = _SandboxBuilder(
            arrays, body.tree_statics + flat.statics, body.label_list + flat.labels
        )
        self.body = builder.build(with_stand_ins(body.spec, sites))
        arguments = tuple(map(builder.build, call.arguments.specs))
        self.args = arguments[: len(call.args)]
        self.kwargs = dict(zip(call.kwargs, arguments[len(call.args) :], strict=True))
        self.containers = builder.tripwire  # Tells of edits to lists that it was given.
        self.values = list(map(_Tracked, builder.variables, builder.kinds))

        # Variables outside the call's trees that the run wrote. They keep their values.
        self.hidden_writes: list[tuple[Variable, _Found]] = []
        self._redirects: list[tuple[Variable, Variable]] = []
        self._hidden: list[tuple[_Tracked, _Tracked, _Found]] = []
        for snapshot in call.snapshots():
            for index, var in snapshot.shared.items():
                if variables.is_standard(var):
                    self._redirects.append((var, builder.variables[index]))
                else:
                    self._guard(var, (snapshot, "a global or closure"))
            for var, found in snapshot.hidden:
                self._guard(var, (snapshot, found))

    def _guard(self, var: Variable, found: _Found) -> None:
        kind = variables.kind_of(var)
        original = used = _Tracked(var, kind)
        if variables.is_standard(var):
            copy = variables.split_variable(var).join([original.first()])
            used = _Tracked(copy, kind)
            self._redirects.append((var, used.var))
        self._hidden.append((original, used, found))

    def run(self) -> object:
        try:
            with redirects.redirect(self._redirects):
                return self.body(*self.args, **self.kwargs)
        finally:
            for original, used, found in self._hidden:
                if used.was_written():
                    self.hidden_writes.append((original.var, found))
                    if used is original:
                        original.kind.write(original.var, original.first())

    def read_stale_variable(self) -> bool:
        """Whether another thread has set a hidden variable since the run read it."""
        return any(original.was_written() for original, _, _ in self._hidden)

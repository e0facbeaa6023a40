"""A wrapper's body, taken apart once and then only checked on each call.

Flattening a model takes longer than running a small one. So from its second call on, a
wrapper keeps the `Body`. A guard notices edits to its structure, and readers fetch the
variables' current arrays.
"""

import functools
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import jax
import numpy as np
from penzai import pz

from .._base.aliases import Arrays, Regions
from .._base.caches import BoundedCache
from .._base.features import FeatureRole, has_role
from .._base.internals import RAW_VALUE
from .._base.sequences import picker
from .._tree import nodes, paths
from .._tree.build import Repeats, numbered, repeats_in
from .._tree.flatten import BadLeafError, Flattener, Mode, Numbers, RegionFlattener
from .._tree.nodes import Parts
from .._tree.patterns import Pattern
from .._tree.redirects import is_redirecting
from .._tree.specs import STATIC, ArraySpec, NodeSpec, Spec, Specs
from .._tree.variables import Variable, is_standard
from . import code, reach
from .bytecode import Uses
from .guard import Guard
from .readers import NamedVariables, NumpyLeaves, Reader, reader_for, same
from .snapshot import Snapshot
from .stamps import Interned, intern
from .traced_code import NO_CODE, TracedCode

_MAX_SNAPSHOTS = 8

stock_snapshots = BoundedCache[Hashable, tuple[list[object], Snapshot]](512)
"""The snapshots of regions with only stock code and no data, by their statics' ids.

An edit rebuilds every block but leaves their statics, so each need only be checked. An
entry also holds the statics, which keeps their ids from being reused.
"""


def _nested_variable_error(path: str) -> Exception:
    return TypeError(
        f"The variable at {path} holds another variable or an effect in its value.\n"
        "Make each of them a field of a layer."
    )


class _Once(Flattener):
    """Flattens a body for one call."""

    def value(self, var: Variable, value: object) -> Spec:
        count = len(self.variables)
        spec = super().value(var, value)
        if len(self.variables) > count:
            raise BadLeafError(var, _nested_variable_error)
        return spec


class _Recorder(Flattener):
    """Flattens a body and records each place where it could change."""

    matches = False

    def __init__(self, mode: Mode) -> None:
        super().__init__(mode=mode)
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
            raise BadLeafError(var, _nested_variable_error)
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


class BodySpecs(NamedTuple):
    """The specs of a wrapper's body and of its `regions` option."""

    tree: Spec
    regions: Spec

    def roots(self, path: str) -> paths.Roots:
        return [(path, self.tree), ("regions", self.regions)]


_ArgumentSnapshot = tuple[Snapshot, Specs, list[object]]
"""A snapshot of arguments, their specs, and the other objects that it was made from."""


class Body:
    """A body's spec, statics and variables. It holds no variable's value."""

    def __init__(
        self, tree: object, regions: Regions, flat: Flattener, likely: Pattern | None
    ) -> None:
        self.tree = tree
        self.regions = regions
        self._is_region = flat.mode is Mode.REGION
        self.spec = flat.expecting(likely, tree)
        self.tree_statics = flat.statics.copy()
        self.key = intern(BodySpecs(self.spec, flat.static(regions)))
        self.statics = flat.statics
        self.effects = flat.effects
        self.variables = flat.variables
        self.variable_indices = flat.indices
        self.classes = [kind.cls for kind in flat.kinds]
        self.is_translated = any(
            has_role(x, FeatureRole.TRANSLATED) for x in self.classes
        )
        self.label_list = flat.labels
        self.label_numbers: dict[Hashable, int] = {}
        numbers = self.label_numbers
        pattern = [numbers.setdefault(label, len(numbers)) for label in flat.labels]
        self.labels = intern(("labels", *flat.labels))
        self.label_pattern = intern(("pattern", *pattern))  # Which labels are equal.
        self.objects = flat.objects
        self.traced: TracedCode | None = None  # The code of its last trace.
        self.snapshots: dict[TracedCode, Snapshot] = {}
        self._last_arguments: dict[TracedCode, _ArgumentSnapshot] = {}
        # It serves one call only if it is a region's, or holds tracers or V1 effects.
        self.is_transient = True
        if isinstance(flat, _Recorder):
            self._prepare_for_reuse(flat)

    @functools.cached_property
    def numbers(self) -> Numbers:
        return numbered(self.objects)

    @functools.cached_property
    def repeats(self) -> Interned[Repeats]:
        return intern(repeats_in(self.objects, {}, 0))

    @functools.cached_property
    def outline(self) -> Hashable:
        return intern((self.key, outline_of(self.statics)))

    def _prepare_for_reuse(self, flat: _Recorder) -> None:
        self._guard = flat.guard
        self._readers = [x for x in flat.readers.values() if x.holders]
        # `arrays` pools the arrays that cannot change with those of each reader, and
        # then puts them in the order of the tree.
        read = [position for reader in self._readers for position in reader.positions]
        fixed = sorted(set(range(len(flat.arrays))).difference(read))
        self._fixed = [flat.arrays[position] for position in fixed]
        pool = fixed + read
        self._in_order = picker(sorted(range(len(pool)), key=pool.__getitem__))
        self.is_transient = bool(self.effects) or any(
            isinstance(x, jax.core.Tracer) for x in self._fixed
        )

    def arrays(self) -> Arrays | None:
        """The body's current arrays, or None if one has another type than before.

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
        """Whether the body still has the structure that was captured."""
        for reader in self._readers:
            if not reader.is_current():
                return False
        return self._guard.is_intact()

    def adopt_snapshots(self, other: "Body") -> None:
        """Shares the snapshots of an equal block, if it has the very same statics."""
        if _are_same(self.statics, other.statics):
            self.snapshots = {
                traced: kept
                for traced, kept in other.snapshots.items()
                if not (kept.hidden or kept.names_variables)
            }

    def current_snapshot(self, traced: TracedCode) -> Snapshot:
        """A snapshot of the body's statics and of what its code names, as of now."""
        kept = self.snapshots.get(traced)
        if kept and kept.guard.is_intact():
            return kept
        new = self.new_snapshot(traced, self.variable_indices)
        self._last_arguments.pop(traced, None)
        if kept or len(self.snapshots) >= _MAX_SNAPSHOTS:
            # The other snapshots may be keeping replaced objects alive.
            self.snapshots = {}
            self._last_arguments = {}
        if self.is_transient or not (new.tracer_origins or is_redirecting()):
            self.snapshots[traced] = new
        return new

    def new_snapshot(self, traced: TracedCode, indices: Numbers) -> Snapshot:
        key = self.key, *map(id, self.statics)
        entry = stock_snapshots.get(key) if traced is NO_CODE else None
        if entry:
            _, kept = entry
            if kept.guard.is_intact():
                return kept
        uses = _uses_of_statics(self.key.value, traced)
        new = Snapshot(self.statics, self.classes, indices, traced, uses=uses)
        is_stock = traced is NO_CODE and not new.runs_user_code
        if self._is_region and is_stock and not _has_data(new):
            stock_snapshots.put(key, (self.statics, new))
        return new

    def argument_snapshot(
        self, flat: Flattener, specs: Specs, indices: Numbers, parent: Snapshot
    ) -> Snapshot:
        """A snapshot of the arguments' statics. A loop tends to pass the same ones."""
        traced = parent.traced
        inputs = [parent, *flat.kinds, *flat.statics]
        if last := self._last_arguments.get(traced):
            kept, kept_specs, kept_inputs = last
            if _are_same(inputs, kept_inputs) and kept.guard.is_intact():
                if not traced.functions or specs == kept_specs:  # They name the fields.
                    return kept
        classes = [kind.cls for kind in flat.kinds]
        uses = _uses_of_statics(specs, traced)
        new = Snapshot(flat.statics, classes, indices, traced, parent, uses=uses)
        self._last_arguments.pop(traced, None)
        # Arrays and variables are not kept: the caller may be about to drop them.
        is_light = not (_has_data(new) or _may_have_unread_data(new))
        if is_light and parent is self.snapshots.get(traced):
            self._last_arguments[traced] = new, specs, inputs
        return new


def _has_data(snapshot: Snapshot) -> bool:
    """Whether it has met an array or a variable, which keeping it would keep alive."""
    return bool(snapshot.has_arrays or snapshot.hidden or snapshot.names_variables)


def _may_have_unread_data(snapshot: Snapshot) -> bool:
    """Whether a function that has not run holds values, which were not looked at."""
    idle = snapshot.search.idle.values()
    return any(reach.captures_values(x) for functions in idle for x in functions)


def _are_same(news: Sequence[object], olds: Sequence[object]) -> bool:
    """Identity, except for the tuples that a flatten function makes on every call."""
    return len(news) == len(olds) and all(
        new is old or (type(new) is type(old) is tuple and _are_same(new, old))
        for new, old in zip(news, olds, strict=True)
    )


def _uses_of_statics(specs: Specs, traced: TracedCode) -> list[Uses | None]:
    """What the code does with each static in some trees, going by its field's name."""
    known: dict[int, list[Uses | None]] = {}  # Equal blocks share a spec.

    @functools.cache
    def of_field(cls: type, step: str, *, is_static: bool) -> Uses | None:
        if cls.__module__ in ("builtins", "collections"):
            return traced.uses_of(None)
        name = step.removeprefix(".")
        library_bases = [base for base in cls.__mro__ if not traced.follows_class(base)]
        is_librarys = cls in library_bases or any(
            name in getattr(base, "__annotations__", ()) for base in library_bases
        )
        if is_librarys or not name.isidentifier():
            return None  # A library reads it, and we do not see how.
        # `jax.tree.leaves` reaches a field that is not static, without naming it.
        uses = traced.uses_of(name, is_field=True)
        return uses if uses or is_static else traced.uses_of(None)

    def below(spec: Spec) -> list[Uses | None]:
        if spec is STATIC:
            return [traced.uses_of(None)]
        if type(spec) is not NodeSpec:
            return []
        if id(spec) in known:
            return known[id(spec)]
        cls = spec.kind.cls
        uses = []
        for step, static in paths.statics_of(spec):
            if static is STATIC:
                uses.append(of_field(cls, step, is_static=True))
        steps = spec.kind.child_steps or [""] * len(spec.children)
        for step, child in zip(steps, spec.children, strict=True):
            if child is STATIC:
                uses.append(of_field(cls, step, is_static=False))
            else:
                uses += below(child)
        known[id(spec)] = uses
        return uses

    if not traced.functions:
        return []
    return [uses for spec in specs for uses in below(spec)]


def outline_of(statics: Sequence[object]) -> tuple[object, ...]:
    """Enough about some statics to tell, as a rule, whose code will run."""
    return tuple([x.__code__ if type(x) is FunctionType else type(x) for x in statics])


def capture_body(
    tree: object,
    regions: Regions,
    mode: Mode,
    *,
    is_kept: bool = False,
    likely: Pattern | None = None,
) -> tuple[Body, Arrays]:
    """A new capture of `tree`, and its arrays. It takes longer if it `is_kept`."""
    if mode is Mode.REGION:
        flat: Flattener = RegionFlattener()
    elif is_kept:
        flat = _Recorder(mode)
    else:
        flat = _Once(mode=mode)
    return Body(tree, regions, flat, likely), tuple(flat.arrays)

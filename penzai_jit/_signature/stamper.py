"""Makes the stamp of one value: a hashable copy of as much of it as is read.

Each mutable object that is read on the way is recorded on a guard, so that a later call
can tell whether the stamp still holds without making it again.
"""

import array
import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import logging
import threading
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .._base.aliases import Args
from .._base.internals import RAW_VALUE
from .._tree import nodes, redirects, variables
from .._tree.flatten import JAX_ARRAYS, Numbers
from .._tree.specs import Alias, Atom, atom
from .._tree.variables import EffectImpl, Variable
from . import (
    code,
    foreign_state,
    frameworks,
    libraries,
    reach,
    stamps,
    storage,
    traced_code,
)
from .bytecode import STORE, Uses
from .guard import DELETED, MISSING, Guard, Key
from .inventory import Inventory
from .readers import same
from .search import CodeSearch
from .stamps import Buffer, Composite, Identity, Location, Origin, Stamp
from .traced_code import PASSED_ON, TracedCode, is_plain

if TYPE_CHECKING:
    import torch

# Objects nested deeper than this compare by identity. An instance of a library's class
# counts as many levels, because it tends to lead on to the library's own bookkeeping.
MAX_DEPTH = 64
_LIBRARY_OBJECT_DEPTH = 12

_SEQUENCES = (list, set, collections.deque)
_BUFFERS = (np.ndarray, bytearray, array.array, memoryview)
_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
# Immutable built-in classes, with the attributes that hold their content.
_PARTS: dict[type, tuple[str, ...]] = {
    complex: ("real", "imag"),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    **reach.PARTS,
}
# Hashable objects from these packages are values, and their own `==` can be trusted.
_VALUE_PACKAGES = frozenset(
    {"datetime", "decimal", "fractions", "pathlib", "re", "types", "typing"}
    | {"jax", "jaxlib", "numpy"}
)
# Their state changes as they are used, and no result is computed from it.
_NOT_DATA = logging.Logger, threading.Semaphore, threading.Condition, threading.Barrier
_NAMES_AND_SIZES = frozenset({str, int})
_MEMO = type(functools.cache(len))


def _are_axes(keys_and_values: Args) -> bool:
    types_in = map(type, keys_and_values)
    return len(keys_and_values) < 16 and _NAMES_AND_SIZES.issuperset(types_in)


@functools.lru_cache(maxsize=256)
def _axes_stamp(keys: Args, values: Args) -> Stamp:
    """A shortcut for dicts like `{"embedding": 64}`, of which a model has hundreds."""
    steps = tuple([Atom(type(key), key) for key in keys])
    parts = tuple([Atom(type(value), value) for value in values])
    return Composite(dict, steps, parts)


class Stamper(Inventory):
    """Stamps values one after another, and notes what it meets in them.

    The arguments are those of its subclass, `Snapshot`.
    """

    def __init__(
        self,
        tree_variables: Numbers,
        traced: TracedCode,
        parent: "Stamper | None",
        guard: Guard,
    ) -> None:
        super().__init__(parent)
        self.traced = traced
        self.guard = guard
        self.search = CodeSearch(guard, traced, is_first=parent is None)
        self.entries: dict[Origin, Stamp] = {}
        self.runs_user_code = bool(traced.functions)
        """Whether there is any code besides that of the stock libraries."""

        self._tree_variables = tree_variables
        self._origin: Origin = ""  # That of the entry which is being stamped.
        self._count = 0  # How many objects have been met under that origin.
        self._namesakes = collections.Counter[Origin]()
        # The objects of which only a part was read, by id, with the uses so far.
        self._partial: dict[int, set[Uses]] = {}
        if parent:
            self._partial = {key: set(seen) for key, seen in parent._partial.items()}

    def enter(self, origin: Origin, value: object, uses: Uses | None = None) -> None:
        """Adds the stamp of a value to `entries`."""
        if origin in self.entries:
            self._namesakes[origin] += 1
            origin = f"{origin} #{self._namesakes[origin] + 1}"
        self.guard.origin = origin
        self._origin = origin
        self._count = 0
        self.entries[origin] = self._stamp(value, depth=0, uses=uses)

    def _enter_axes(self, index: int, axes: object) -> bool:
        """As `enter`, in half the time, if it is a new dict of names and sizes."""
        if type(axes) is not dict or self._parent or self.traced.sinks is not None:
            return False
        if id(axes) in self.locations:
            return False
        self.guard.origin = index
        keys, values = self.guard.mapping(axes)
        if not _are_axes(keys + values):
            return False
        self.entries[index] = _axes_stamp(keys, values)
        location = self.locations[id(axes)] = nodes.new(Location, (index, 0, 0))
        self.objects[location] = axes
        return True

    def _stamp(self, value: Any, depth: int, uses: Uses | None = None) -> Stamp:
        """The stamp of as much of `value` as the `uses` read. None reads all of it."""
        if simple := atom(value):
            return simple
        cls = type(value)
        if cls is tuple and depth < MAX_DEPTH:
            return Composite(tuple, None, self._stamps(value, depth + 1, uses))
        if cls in weakref.ProxyTypes:
            return self._stamp(storage.referent_of(value), depth + 1, uses)
        if cls is not dict and isinstance(value, Variable):
            value = redirects.resolve(value, self._tree_variables)
            index = self._tree_variables.get(id(value))
            if index is not None and variables.is_standard(value):
                self.names_variables = True  # While tracing, it acts as its copy.
                return Alias(index)
        if cls is types.FunctionType or isinstance(value, (type, *JAX_ARRAYS)):
            uses = None
        if location := self.locate(value):
            if location.level:
                self.in_parent[id(value)] = location._replace(level=location.level - 1)
            if id(value) not in self._partial or uses in self._partial[id(value)]:
                return location
            # It has another name here, through which the code may read other parts.
            return Composite(location, ("",), (self._content(value, depth + 1, uses),))
        if depth >= MAX_DEPTH:
            return self._identity(value)
        if cls is not dict:
            if stamp := self._value_stamp(value, depth + 1, uses):
                return stamp

        location = self.locations[id(value)] = Location(self._origin, self._count)
        self.objects[location] = value
        self._count += 1
        stamp = self._content(value, depth + 1, uses)
        if self.traced.sinks is None:
            return stamp
        return Composite(self._identity(value), ("",), (stamp,))

    def _content(self, value: object, depth: int, uses: Uses | None) -> Stamp:
        """The stamp of what a mutable object holds, if the code reads any of it."""
        if uses is None:
            self._partial.pop(id(value), None)
        else:
            self._partial.setdefault(id(value), set()).add(uses)
        is_sink = self.traced.sinks and Identity(value) in self.traced.sinks
        if is_sink or (not callable(value) and self.traced.is_unread(value, uses)):
            return Atom(type, "unread")
        return self._object_stamp(value, depth, uses)

    def _stamps(
        self, values: Iterable[object], depth: int, uses: Uses | None = None
    ) -> tuple[Stamp, ...]:
        """The stamps of the parts of an object that has these `uses`."""
        uses = None if uses is None else PASSED_ON
        return tuple([self._stamp(value, depth, uses) for value in values])

    def _identity(self, value: object) -> Stamp:
        self.by_identity.append(value)
        return Identity(value)

    def _value_stamp(self, value: Any, depth: int, uses: Uses | None) -> Stamp | None:
        """The stamp of an immutable object, whose identity means nothing."""
        cls = type(value)
        if names := _PARTS.get(cls):
            parts = self._stamps([getattr(value, name) for name in names], depth, uses)
            return Composite(cls, tuple(f".{name}" for name in names), parts)
        if cls is frozenset:
            return Composite(cls, None, self._stamps(value, depth))
        if cls is jax.tree_util.PyTreeDef:
            parts = (value.node_data(), *value.children())
            return Composite(cls, None, self._stamps(parts, depth))
        if nodes.is_nnx_state_type(cls):  # Its flags, and not the trace that made it.
            return Atom(cls, jax.tree.structure(value))
        if isinstance(value, _VIEWS):
            viewed = self._mapping(storage.dict_behind(value), depth)
            return Composite(cls, ("",), (viewed,))
        if isinstance(value, weakref.ref):
            return Composite(cls, ("()",), (self._stamp(value(), depth),))
        if code.is_bound_builtin(value):
            self.runs_user_code = True  # It may change the user's object.
            method = None if uses is None else frozenset({(f".{value.__name__}",)})
            owner = self._stamp(value.__self__, depth, method)
            return Composite(value.__qualname__, (".__self__",), (owner,))
        if isinstance(value, np.generic):
            return Buffer.of(value)
        if (
            code.package_of(cls.__module__) in _VALUE_PACKAGES
            and cls.__eq__ is not object.__eq__
            and not isinstance(value, (type, *JAX_ARRAYS))
        ):
            with contextlib.suppress(TypeError):
                hash(value)
                self.by_equality.append(value)
                return Atom(cls, value)
        return None

    def _object_stamp(self, value: Any, depth: int, uses: Uses | None) -> Stamp:
        """The stamp of an object that has an identity, by the rule for its type."""
        cls = type(value)
        if uses and cls in traced_code.DICTS:
            uses_by_key = traced_code.items_read(uses)
            if uses_by_key is not None:
                entries = self._entries(value, uses_by_key, depth)
                keys = self._stamps(entries, depth)
                return Composite(cls, keys, tuple(entries.values()))
        if cls is dict or cls is types.MappingProxyType:
            return self._mapping(value, depth, uses)
        if cls in _SEQUENCES:
            items = self.guard.items(value)
            return Composite(cls, None, self._stamps(items, depth, uses))
        if isinstance(value, stamps.Sealed):
            self.runs_user_code = True
            return self._identity(value.identity)
        if cls is types.FunctionType:
            return self._function(value, depth)
        if cls is types.CodeType or cls is types.BuiltinFunctionType:
            return self._identity(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            named = traced_code.direct_attributes(uses - {STORE}) if uses else None
            self.search.add_module(vars(value), named)
            return self._identity(value)
        if isinstance(value, JAX_ARRAYS):
            self.has_arrays = True
            if isinstance(value, jax.core.Tracer):
                self.tracer_origins.append(self._origin)
            return self._identity(value)
        if variables.is_variable(value):
            return self._hidden_variable(value, depth)
        if cls is np.ndarray:
            return self._buffer(value, depth)
        if foreign_state.is_pandas_table(value):
            return self._table(value)
        if isinstance(value, _NOT_DATA) or cls is object:
            self._stamp(cls, depth)
            return self._identity(value)
        if cls is _MEMO:
            return self._memo(value, depth, uses)
        if code.package_of(cls.__module__) in ("jax", "jaxlib") and callable(value):
            if not jax.tree_util.is_tree_node(cls):
                return self._wrapper(value, depth)
        return self._instance(value, depth, uses)

    def _memo(self, memo: libraries.Memo, depth: int, uses: Uses | None) -> Stamp:
        self.memos.append((memo, self._origin))
        state = libraries.MemoState(memo)
        self.guard.probe(memo, state.is_current)
        results = Composite(list, None, self._stamps(state.results, depth, uses))
        parts = self._wrapper(memo, depth), Atom(int, state.clears), results
        return Composite(_MEMO, ("", " (times cleared)", " (results)"), parts)

    def _entries(
        self,
        state: dict[Key, object],
        uses_by_key: Mapping[Key, Uses | None],
        depth: int,
    ) -> dict[Key, Stamp]:
        """The stamps of some entries of a dict, apart from those only written."""
        entries = {}
        for key, uses in uses_by_key.items():
            if not self.traced.can_skip(state.get(key), uses):
                value = self.guard.binding(state, key)
                if value is not MISSING:
                    entries[key] = self._stamp(value, depth, uses)
        return entries

    def _mapping(
        self, mapping: Mapping[object, object], depth: int, uses: Uses | None = None
    ) -> Stamp:
        keys, values = self.guard.mapping(mapping)
        if _are_axes(keys + values):
            return _axes_stamp(keys, values)
        steps = self._stamps(keys, depth)
        return Composite(dict, steps, self._stamps(values, depth, uses))

    def _buffer(self, value: Any, depth: int) -> Stamp:
        self.has_arrays = True
        self.buffers.append((value, self._origin))
        stamp = Buffer.of(value)
        self.guard.probe(value, lambda: Buffer.of(value) == stamp)
        if stamp.dtype.hasobject:
            items = self._stamps(value.flat, depth)
            return Composite((stamp.dtype, stamp.shape), None, items)
        return stamp

    def _tensor(self, tensor: "torch.Tensor", depth: int) -> dict[str, Stamp]:
        """The stamps of a torch tensor's values, and of a gradient that is read."""
        self.has_arrays = True
        if foreign_state.has_own_memory(tensor):
            self.buffers.append((tensor, self._origin))
        state = foreign_state.tensor_state(tensor)
        self.guard.probe(tensor, lambda: foreign_state.tensor_state(tensor) == state)
        parts: dict[str, Stamp] = {"": Atom(type(tensor), state)}
        if "grad" in self.traced.uses and (tensor.is_leaf or tensor.retains_grad):
            gradient = self.guard.attribute(tensor, "grad")
            parts[".grad"] = self._stamp(gradient, depth)
        return parts

    def _table(self, table: object) -> Stamp:
        """pandas keeps a table's values in C, and only caches in its attributes."""
        self.has_arrays = True
        self.buffers.append((table, self._origin))
        state = foreign_state.pandas_state(table)
        self.guard.probe(table, lambda: foreign_state.pandas_state(table) == state)
        return Composite(self._identity(table), ("",), (stamps.Secret(state),))

    def _hidden_variable(self, var: Variable, depth: int) -> Stamp:
        self.hidden.append((var, self._origin))
        if nodes.is_nnx_variable_type(type(var)):
            parts = variables.split_variable(var)
            self.guard.probe(var, lambda: same(variables.split_variable(var), parts))
            content = self._stamps([*parts.statics, *parts.children], depth)
            return Composite(parts.kind, (*parts.kind.static_steps, ".value"), content)
        if not variables.is_standard(var):
            return self._instance(var, depth, uses=None)
        state = vars(var)
        self.guard.length(state)
        names = tuple(state)
        values = [self.guard.attribute(var, name) for name in names]
        steps = tuple(".value" if name == RAW_VALUE else f".{name}" for name in names)
        head = self._stamp(var.__class__, depth)
        return Composite(head, steps, self._stamps(values, depth))

    def _note_generator(self, generator: object, depth: int) -> None:
        self.runs_user_code = True
        self.guard.generator(generator)
        # A generator deep inside a library's object is taken for its own bookkeeping.
        is_hidden = foreign_state.generator_state(generator) is None
        if is_hidden and depth < _LIBRARY_OBJECT_DEPTH:
            self.iterators.append(self._origin)

    def _instance(self, value: Any, depth: int, uses: Uses | None) -> Stamp:
        """The stamp of an object whose class has no rule of its own."""
        cls: type = type(value)
        if foreign_state.is_generator_type(cls):
            self._note_generator(value, depth)
        if nodes.is_effect_type(cls) and not _is_read_only(cls):
            self.effects.append((value, self._origin))
        is_node = jax.tree_util.is_tree_node(cls)
        is_users = code.is_user_class(cls)
        is_record = (
            is_node or dataclasses.is_dataclass(cls) or traced_code.is_namespace(cls)
        )
        is_readable = is_record or is_users  # Whether its parts are all there is to it.
        if is_users:
            self.guard.attribute(value, "__class__")  # `%autoreload` replaces it.
        if frameworks.bookkeeping_of(cls):  # What is left of it is the model.
            is_readable = False
            uses = None
        elif not is_readable:
            uses = None
            if not foreign_state.is_torch_module_type(cls):  # Its parts are the model.
                depth += _LIBRARY_OBJECT_DEPTH
            # One that says what equals it, as NNX's mappings do, has no more to it.
            is_readable = cls.__eq__ is not object.__eq__ and cls.__hash__ is not None
        parts = {".__class__": self._stamp(cls, depth)}
        is_readable &= self._add_built_in_content(value, depth, uses, parts)

        state = storage.dict_of(value)
        attributes = {}
        if isinstance(value, enum.Enum):
            is_readable = False
            attributes = self._enum_attributes(value, depth)
        elif type(state) is dict:
            if not nodes.is_module_type(cls):
                self.guard.attribute(value, "__dict__")  # It can be replaced whole.
            attributes = self._attributes(cls, state, depth, uses)
        for name, stamp in attributes.items():
            parts[f".{name}"] = stamp
        for name in storage.slots_of(cls):
            slot_uses = None
            if uses and is_plain(cls):
                slot_uses = self.traced.uses_of(name, is_field=True)
            if not self.traced.can_skip(getattr(value, name, None), slot_uses):
                slot = self.guard.attribute(value, name)
                parts[f".{name}"] = self._stamp(slot, depth, slot_uses)

        # An object with nothing in it is a sentinel, which means its identity.
        by_content = is_readable and (is_record or len(parts) > 1 or bool(state))
        self.has_opaque_state |= not (is_readable or isinstance(value, enum.Enum))
        head = None if by_content else self._identity(value)
        return Composite(head, tuple(parts), tuple(parts.values()))

    def _enum_attributes(self, member: enum.Enum, depth: int) -> dict[str, Stamp]:
        """Its value and the user's attributes. The rest leads to the other members."""
        state = vars(member)
        self.guard.length(state)
        names = [name for name in state if name[0] != "_" or name[-1] != "_"]
        return self._entries(state, dict.fromkeys([*names, "_value_"]), depth)

    def _attributes(
        self, cls: type, state: dict[str, object], depth: int, uses: Uses | None
    ) -> dict[str, Stamp]:
        if bookkeeping := frameworks.bookkeeping_of(cls):
            self.guard.items(state.keys())
            wanted = dict.fromkeys(name for name in state if name not in bookkeeping)
            return self._entries(state, wanted, depth)
        names = self.traced.attributes_read(cls, state, uses)
        if names is None:
            keys, values = self.guard.mapping(state)
            value_uses = uses if uses and is_plain(cls) else None
            value_stamps = self._stamps(values, depth, value_uses)
            return dict(zip(keys, value_stamps, strict=False))
        self.guard.items(state.keys())  # A new attribute may be one that is named.
        self.guard.other_reads.append((id(state), DELETED))
        uses_by_name = {name: self.traced.uses_of(name) for name in names}
        return self._entries(state, uses_by_name, depth)

    def _add_built_in_content(
        self, value: Any, depth: int, uses: Uses | None, parts: dict[str, Stamp]
    ) -> bool:
        """Stamps what the object holds in C, and says whether that was all of it."""
        base = storage.built_in_base(type(value))
        if isinstance(value, dict):
            parts[""] = self._mapping(value, depth, uses)
            if isinstance(value, collections.defaultdict):
                factory = self.guard.attribute(value, "default_factory")
                parts[".default_factory"] = self._stamp(factory, depth)
        elif isinstance(value, _BUFFERS):
            parts[""] = self._buffer(value, depth)
        elif foreign_state.is_tensor(value):
            parts |= self._tensor(value, depth)
            return False
        elif base is contextvars.ContextVar:
            current = value.get(None)
            self.guard.probe(value, lambda: value.get(None) is current)
            parts[".get()"] = self._stamp(current, depth)
            return False
        elif base in _PARTS:
            for name in _PARTS[base]:
                parts[f".{name}"] = self._stamp(getattr(value, name), depth)
        elif isinstance(value, (*_SEQUENCES, tuple, frozenset)):
            items = self._stamps(self.guard.items(value), depth, uses)
            parts[""] = Composite(base, None, items)
        elif base in (int, float, str, bytes):
            parts[""] = self._stamp(value.__getnewargs__()[0], depth)
        else:
            return base in (object, types.SimpleNamespace)
        return True

    def _class(self, cls: type) -> Stamp:
        is_followed = self.traced.follows_class(cls)
        if is_followed:
            self.search.add_class(cls)
        self.runs_user_code |= is_followed or not code.is_stock(cls.__module__)
        if frameworks.of_module(cls.__module__):
            return Composite(self._identity(cls), None, self._call_methods(cls))
        return self._identity(cls)

    def _call_methods(self, cls: type) -> tuple[Stamp, ...]:
        """The methods that a user replaces to change all of a library's layers."""
        found = []
        for name in ("__call__", "call"):
            if type(getattr(cls, name, None)) is types.FunctionType:
                method = self.guard.attribute(cls, name)
                assert isinstance(method, types.FunctionType)
                is_users = code.is_user_namespace(method.__globals__)
                found.append(self._stamp(method, 0) if is_users else Identity(method))
        return tuple(found)

    def _function(self, function: types.FunctionType, depth: int) -> Stamp:
        self.runs_user_code |= not code.is_stock_namespace(function.__globals__)
        if not self.traced.follows_function(function):
            return self._wrapper(function, depth)
        self.search.add_function(function)
        return self._identity(function)

    def _wrapper(self, wrapper: object, depth: int) -> Stamp:
        """A library's callable. What it wraps is followed, its own state is not."""
        if libraries.is_stock_function(wrapper):
            return self._identity(wrapper)
        held = libraries.held_by(wrapper, self.guard)
        return Composite(self._identity(wrapper), None, self._stamps(held, depth))


def _is_read_only(impl_type: type[EffectImpl]) -> bool:
    return impl_type.effect_protocol().__name__ == "SideInputEffect"

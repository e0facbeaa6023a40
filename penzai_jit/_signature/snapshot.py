"""Keys static objects, globals and closure cells by their content."""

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
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._base.aliases import Args
from .._base.internals import RAW_VALUE
from .._tree import nodes, redirects, variables
from .._tree.flatten import JAX_ARRAYS, Numbers
from .._tree.specs import Alias, Atom, atom
from .._tree.variables import EffectImpl, Variable
from . import code, libraries, stamps
from .focus import CLOSURES, Focus
from .readers import same
from .search import CodeSearch
from .stamps import Buffer, Composite, Identity, Location, Origin, Stamp
from .tripwire import Tripwire

# Objects nested deeper than this compare by identity. An instance of a library's class
# counts as many levels, because it tends to lead on to the library's own bookkeeping.
MAX_DEPTH = 64
_LIBRARY_OBJECT_DEPTH = 12

_SEQUENCES = (list, set, collections.deque)
_BUFFERS = (np.ndarray, bytearray, array.array)
_PARTS: dict[type, tuple[str, ...]] = {
    complex: ("real", "imag"),
    slice: ("start", "stop", "step"),
    range: ("start", "stop", "step"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
# Hashable objects from these packages are values, and their own `==` can be trusted.
_VALUE_PACKAGES = frozenset(
    {"datetime", "decimal", "fractions", "pathlib", "re", "types", "typing"}
    | {"jax", "jaxlib", "numpy"}
)
_RANDOM = {("random", "Random"), ("torch", "Generator")} | {
    ("numpy", name) for name in ("RandomState", "Generator", "BitGenerator")
}
_NAMES_AND_SIZES = frozenset({str, int})
MEMO = type(functools.cache(len))
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


def _are_axes(keys_and_values: Args) -> bool:
    types_in = map(type, keys_and_values)
    return len(keys_and_values) < 16 and _NAMES_AND_SIZES.issuperset(types_in)


@functools.lru_cache(maxsize=256)
def _axes_stamp(keys: Args, values: Args) -> Stamp:
    """A shortcut for dicts like `{"embedding": 64}`, of which a model has hundreds."""
    steps, parts = (tuple([Atom(type(x), x) for x in xs]) for xs in (keys, values))
    return Composite(dict, steps, parts)


Overlap = tuple[tuple[int, Location], ...]
"""Places among a call's objects that code can also reach, and by which way."""
SnapshotKey = stamps.Interned[tuple[tuple[Origin, Stamp], ...]]


class Snapshot:
    """The content of some static objects, and of all that awake code names.

    Args:
        statics: The objects. They become the entries 0, 1, ...
        classes: The types of the tree's nodes, whose methods may run.
        tree_variables: The variables that are traced, from id to index.
        focus: The code that is awake.
        parent: A snapshot that this one continues. Its objects are not read again.
        ledger: What to record the reads on, for a snapshot that is not to be a key.
    """

    def __init__(
        self,
        statics: Sequence[object],
        classes: Iterable[type],
        tree_variables: Numbers,
        focus: Focus,
        parent: "Snapshot | None" = None,
        ledger: Tripwire | None = None,
    ) -> None:
        self.focus = focus
        self.entries: dict[Origin, Stamp] = {}
        self.tripwire = ledger or Tripwire()
        self.objects: dict[Location, Any] = {}
        self.locations: dict[int, Location] = {}
        self.by_identity: list[object] = []
        self.by_equality: list[object] = []
        self.hidden: list[tuple[Variable, Origin]] = []
        """Variables that only a global, a cell or a static object leads to."""
        self.effects: list[tuple[EffectImpl, Origin]] = []
        """Changeable V1 effect implementations that are reached that way."""
        self.names_variables = False  # Whether it leads to a variable of the tree.
        self.borrowed: dict[int, Location] = {}
        """Where the parent finds those of its objects that were met again, by id."""
        self.tracer_origins: list[Origin] = []
        self.has_arrays = False
        self.has_opaque_state = False
        self.generators: list[Origin] = []
        """Iterators and random generators, whose state cannot be read."""
        self.buffers: list[object] = []
        self.memos: list[Any] = []  # Functions under `functools.lru_cache`.
        self.body_overlap: Overlap | None = None  # Kept here by the call.
        self.runs_user_code = False
        """Whether there is code besides that of the libraries that we know."""

        self._parent, self._tree_variables = parent, tree_variables
        self._origin: Origin = ""
        self._count = 0
        self._namesakes = collections.Counter[Origin]()
        self.search = CodeSearch(self.tripwire, focus, is_first=parent is None)

        for index, value in enumerate(statics):
            if not (type(value) is dict and self._enter_axes(index, value)):
                self.enter(index, value)
        theirs = []
        for cls in classes:
            if self.search.follows_class(cls):
                self.enter(f"class {cls.__qualname__}", cls)
            elif not code.is_stock(cls.__module__):
                self.runs_user_code = True
            theirs.append(libraries.base_of(cls))
        if any(theirs):
            methods = libraries.methods_of(tuple(filter(None, theirs)), self.tripwire)
            self.entries["the method "] = methods.stamp
            for origin, value in methods.replaced:
                self.enter(origin, value)
        self.catch_up()
        if ledger is None:
            self.key = stamps.intern(tuple(self.entries.items()))

    def catch_up(self) -> None:
        """Enters what the search has left to find."""
        for origin, value, is_stock in self.search.run():
            if is_stock and callable(value) and libraries.is_stock(value):
                self.entries[origin] = Identity(value)
            else:
                self.enter(origin, value)

    def locate(self, value: object) -> Location | None:
        """Where this snapshot or one of its parents met `value`."""
        found = self.locations.get(id(value))
        if found is None and self._parent and (found := self._parent.locate(value)):
            return found._replace(level=found.level + 1)
        return found

    def fetch(self, location: Location) -> Any:
        if location.level and self._parent:
            return self._parent.fetch(location._replace(level=location.level - 1))
        return self.objects[location]

    def enter(self, origin: Origin, value: object) -> None:
        if origin in self.entries:
            self._namesakes[origin] += 1
            origin = f"{origin} #{self._namesakes[origin] + 1}"
        self.tripwire.origin = origin
        self._origin, self._count = origin, 0
        self.entries[origin] = self._stamp(value, 0)

    def _enter_axes(self, index: int, axes: dict[object, object]) -> bool:
        """As `enter`, in half the time, if it is a new dict of names and sizes."""
        if self._parent or self.focus.sinks is not None or id(axes) in self.locations:
            return False
        if not _are_axes((*axes, *axes.values())):
            return False
        self.tripwire.origin = index
        self.entries[index] = _axes_stamp(*self.tripwire.mapping(axes))
        location = self.locations[id(axes)] = nodes.new(Location, (index, 0, 0))
        self.objects[location] = axes
        return True

    def _stamp(self, value: Any, depth: int) -> Stamp:
        if simple := atom(value):
            return simple
        cls = type(value)
        if cls is tuple and depth < MAX_DEPTH:
            return Composite(tuple, None, self._stamps(value, depth + 1))
        if cls in weakref.ProxyTypes:
            return self._stamp(_referent(value), depth + 1)
        if cls is not dict and isinstance(value, Variable):
            value = redirects.resolve(value, self._tree_variables)
            index = self._tree_variables.get(id(value))
            if index is not None and variables.is_standard(value):
                self.names_variables = True  # While tracing, it acts as its copy.
                return Alias(index)
        if location := self.locate(value):
            if location.level:
                self.borrowed[id(value)] = location._replace(level=location.level - 1)
            return location
        if depth >= MAX_DEPTH:
            return self._identity(value)
        if cls is not dict and (stamp := self._value_stamp(value, depth + 1)):
            return stamp

        location = self.locations[id(value)] = Location(self._origin, self._count)
        self.objects[location] = value
        self._count += 1
        if self.focus.sinks is None:
            return self._object_stamp(value, depth + 1)
        if Identity(value) in self.focus.sinks:
            return self._identity(value)
        stamp = self._object_stamp(value, depth + 1)
        return Composite(self._identity(value), ("",), (stamp,))

    def _stamps(self, values: Iterable[object], depth: int) -> tuple[Stamp, ...]:
        return tuple([self._stamp(value, depth) for value in values])

    def _identity(self, value: object) -> Stamp:
        self.by_identity.append(value)
        return Identity(value)

    def _value_stamp(self, value: Any, depth: int) -> Stamp | None:
        """The stamp of an immutable object, whose identity means nothing."""
        cls = type(value)
        if names := _PARTS.get(cls):
            parts = self._stamps([getattr(value, name) for name in names], depth)
            return Composite(cls, tuple(f".{name}" for name in names), parts)
        if cls is frozenset:
            return Composite(cls, None, self._stamps(value, depth))
        if cls is jax.tree_util.PyTreeDef:
            parts = (value.node_data(), *value.children())
            return Composite(cls, None, self._stamps(parts, depth))
        if isinstance(value, weakref.ref):
            return Composite(cls, ("()",), (self._stamp(value(), depth),))
        if code.is_bound_builtin(value):
            self.runs_user_code = True  # It may change the user's object.
            owner = self._stamp(value.__self__, depth)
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

    def _object_stamp(self, value: Any, depth: int) -> Stamp:
        cls = type(value)
        if cls is dict or cls is types.MappingProxyType:
            return self._mapping(value, depth)
        if cls in _SEQUENCES:
            return Composite(cls, None, self._stamps(self.tripwire.items(value), depth))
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
            self.search.add_module(vars(value))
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
        if isinstance(value, (enum.Enum, logging.Logger)) or cls is object:
            self._stamp(cls, depth)
            return self._identity(value)
        if cls is MEMO:
            self.tripwire.memo(value)
            self.memos.append(value)
            return self._wrapper(value, depth)
        if code.package_of(cls.__module__) in ("jax", "jaxlib") and callable(value):
            if not jax.tree_util.is_tree_node(cls):
                return self._wrapper(value, depth)
        return self._instance(value, depth)

    def _mapping(self, mapping: Mapping[object, object], depth: int) -> Stamp:
        keys, values = self.tripwire.mapping(mapping)
        if _are_axes(keys + values):
            return _axes_stamp(keys, values)
        return Composite(dict, self._stamps(keys, depth), self._stamps(values, depth))

    def _buffer(self, value: Any, depth: int) -> Stamp:
        self.has_arrays = True
        self.buffers.append(value)
        stamp = self.tripwire.buffer(value)
        if stamp.dtype.hasobject:
            items = self._stamps(value.flat, depth)
            return Composite((stamp.dtype, stamp.shape), None, items)
        return stamp

    def _hidden_variable(self, var: Variable, depth: int) -> Stamp:
        self.hidden.append((var, self._origin))
        if nodes.is_nnx_variable_type(type(var)):
            parts = variables.split_variable(var)
            self.tripwire.probe(lambda: same(variables.split_variable(var), parts))
            content = self._stamps([*parts.statics, *parts.children], depth)
            return Composite(parts.kind, (*parts.kind.static_steps, ".value"), content)
        if not variables.is_standard(var):
            return self._instance(var, depth)
        state = vars(var)
        self.tripwire.length(state)
        names = tuple(state)
        values = [self.tripwire.attribute(var, name) for name in names]
        steps = tuple(".value" if name == RAW_VALUE else f".{name}" for name in names)
        head = self._stamp(var.__class__, depth)
        return Composite(head, steps, self._stamps(values, depth))

    def _instance(self, value: Any, depth: int) -> Stamp:
        cls: Any = type(value)
        if _advances_unseen(cls):
            self.generators.append(self._origin)
            self.runs_user_code = True
        if nodes.is_effect_type(cls) and not _is_read_only(cls):
            self.effects.append((value, self._origin))
        is_record = (
            dataclasses.is_dataclass(cls)
            or jax.tree_util.is_tree_node(cls)
            or cls.__name__ in ("SimpleNamespace", "Namespace")
        )
        is_readable = is_record or code.is_user_class(cls)
        if code.is_user_class(cls):
            self.tripwire.attribute(value, "__class__")  # `%autoreload` replaces it.
        if not is_readable:
            depth += _LIBRARY_OBJECT_DEPTH
            # One that says what equals it, as NNX's mappings do, has no more to it.
            is_readable = cls.__eq__ is not object.__eq__ and cls.__hash__ is not None
        parts = {".__class__": self._stamp(cls, depth)}

        # A subclass of a built-in type has that type's content besides its attributes.
        base = next(c for c in cls.__mro__ if not _is_defined_in_python(c))
        if isinstance(value, dict):
            parts[""] = self._mapping(value, depth)
            if isinstance(value, collections.defaultdict):
                factory = self.tripwire.attribute(value, "default_factory")
                parts[".default_factory"] = self._stamp(factory, depth)
        elif isinstance(value, _BUFFERS):
            parts[""] = self._buffer(value, depth)
        elif base is contextvars.ContextVar:
            current = value.get(None)
            self.tripwire.probe(lambda: value.get(None) is current)
            parts[".get()"], is_readable = self._stamp(current, depth), False
        elif base in _PARTS:
            for name in _PARTS[base]:
                parts[f".{name}"] = self._stamp(getattr(value, name), depth)
        elif isinstance(value, (*_SEQUENCES, tuple, frozenset)):
            items = self._stamps(self.tripwire.items(value), depth)
            parts[""] = Composite(base, None, items)
        elif base in (int, float, str, bytes):
            parts[""] = self._stamp(value.__getnewargs__()[0], depth)
        elif base not in (object, types.SimpleNamespace):
            is_readable = False

        for name, attribute in self._attributes_of(value, cls):
            parts[f".{name}"] = self._stamp(attribute, depth)
        # An object with nothing in it is a sentinel, which means its identity.
        by_content = is_readable and (is_record or len(parts) > 1)
        self.has_opaque_state |= not is_readable
        head = None if by_content else self._identity(value)
        return Composite(head, tuple(parts), tuple(parts.values()))

    def _attributes_of(self, value: object, cls: type) -> list[tuple[str, object]]:
        found: list[tuple[str, object]] = []
        if cls.__dictoffset__ or isinstance(value, threading.local):
            # A built-in type, such as `TypeVar`, may have one that it does not show.
            state: Any = getattr(value, "__dict__", None)
            if nodes.is_module_type(cls):
                return sorted(state.items())
            if type(state) is dict:
                # This one notices a `__dict__` that was replaced as a whole.
                self.tripwire.attribute(value, "__dict__")
                found += zip(*self.tripwire.mapping(state), strict=True)
        for owner in filter(_is_defined_in_python, cls.__mro__):
            if "__slots__" in vars(owner):
                for name, member in vars(owner).items():
                    if type(member) is types.MemberDescriptorType:
                        found.append((name, self.tripwire.attribute(value, name)))
        return found

    def _class(self, cls: type) -> Stamp:
        if is_followed := self.search.follows_class(cls):
            self.search.add_class(cls)
        self.runs_user_code |= is_followed or not code.is_stock(cls.__module__)
        return self._identity(cls)

    def _function(self, function: types.FunctionType, depth: int) -> Stamp:
        self.runs_user_code |= not code.is_stock_namespace(function.__globals__)
        if not self.search.follows_function(function):
            return self._wrapper(function, depth)
        self.search.add_function(function)
        return self._identity(function)

    def _wrapper(self, wrapper: object, depth: int) -> Stamp:
        """A library's callable. What it wraps is followed, its own state is not."""
        if libraries.is_stock_function(wrapper):
            return self._identity(wrapper)
        held = libraries.held_by(wrapper, self.tripwire)
        return Composite(self._identity(wrapper), None, self._stamps(held, depth))


def _referent(proxy: Any) -> object:
    try:
        return proxy.__getattribute__.__self__
    except ReferenceError:
        return None
    except AttributeError:  # It stands for a class, whose methods are not bound.
        return proxy.__mro__[0]


@functools.lru_cache(maxsize=256)
def _advances_unseen(cls: type) -> bool:
    """Whether it is an iterator or a random generator whose state is kept in C."""
    if hasattr(cls, "__next__"):
        return not all(map(_is_defined_in_python, cls.__mro__[:-1]))
    return any(
        (code.package_of(x.__module__), x.__name__) in _RANDOM for x in cls.__mro__
    )


def _is_read_only(impl_type: type[EffectImpl]) -> bool:
    return impl_type.effect_protocol().__name__ == "SideInputEffect"


def _is_defined_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def holds_tracer(values: Sequence[object]) -> bool:
    return bool(Snapshot(values, (), {}, CLOSURES).tracer_origins)

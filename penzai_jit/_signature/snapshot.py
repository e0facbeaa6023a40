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
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np

from .._base.internals import RAW_VALUE
from .._tree import nodes, redirects, variables
from .._tree.flatten import JAX_ARRAYS
from .._tree.specs import (
    ALIAS,
    ATOM,
    GROUP,
    IDENTITY,
    SAME,
    Address,
    Identity,
    Location,
    Sealed,
    Source,
    Spec,
    atom,
    buffer_token,
    intern,
)
from . import code
from .search import Callbacks, CodeSearch
from .tripwire import Watch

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
_NAMES_AND_SIZES = frozenset({str, int})
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


@functools.lru_cache(maxsize=256)
def _axes_token(keys: tuple[Any, ...], values: tuple[Any, ...]) -> Spec:
    """A shortcut for dicts like `{"embedding": 64}`, of which a model has hundreds."""
    return (GROUP, dict, tuple(map(atom, keys)), tuple(map(atom, values)))


class Snapshot:
    """The content of some static objects, and of everything their code names.

    Args:
        statics: The objects. They become the entries 0, 1, ...
        classes: The types of the tree's nodes, whose methods may run.
        tree_variables: The variables that are traced, from id to index.
        callbacks: What to leave out, if the program has host callbacks.
        parent: A snapshot that this one continues. Its objects are not read again.
    """

    def __init__(
        self,
        statics: Sequence[Any],
        classes: Iterable[type],
        tree_variables: dict[int, int],
        callbacks: Callbacks | None,
        parent: "Snapshot | None" = None,
    ) -> None:
        self.callbacks = callbacks
        self.entries: dict[Source, Spec] = {}
        self.watch = Watch()
        self.objects: dict[Address, Any] = {}
        self.addresses: dict[int, Address] = {}
        self.by_identity: list[Any] = []
        self.by_equality: list[Any] = []
        self.hidden: list[tuple[Any, Source]] = []
        """Variables that only a global, a cell or a static object leads to."""
        self.effects: list[tuple[Any, Source]] = []
        """Changeable V1 effect implementations that are reached that way."""
        self.shared: dict[int, Any] = {}
        """Variables of the tree that are reached that way too, by index."""
        self.borrowed: dict[int, Location] = {}
        """Where the parent finds those of its objects that were met again, by id."""
        self.tracer_sources: list[Source] = []
        self.has_arrays = False
        self.has_opaque_state = False
        self.runs_user_code = False
        """Whether there is code besides that of the libraries that we know."""

        self._parent = parent
        self._tree_variables = tree_variables
        self._source: Source = ""
        self._count = 0
        self.search = CodeSearch(self.watch, callbacks.code if callbacks else ())

        for index, value in enumerate(statics):
            self._enter(index, value)
        for cls in classes:
            if code.is_user_class(cls):
                self._enter(f"class {cls.__qualname__}", cls)
            elif not code.is_stock(cls.__module__):
                self.runs_user_code = True
        for source, value in self.search.run():
            self._enter(source, value)
        self.key = intern(tuple(self.entries.items()))

    def locate(self, value: Any) -> Location | None:
        """Where this snapshot or one of its parents met `value`."""
        if address := self.addresses.get(id(value)):
            return 0, address
        found = self._parent and self._parent.locate(value)
        return (found[0] + 1, found[1]) if found else None

    def fetch(self, location: Location) -> Any:
        level, address = location
        if level and self._parent:
            return self._parent.fetch((level - 1, address))
        return self.objects[address]

    def _enter(self, source: Source, value: Any) -> None:
        while source in self.entries:
            source = f"{source}'"
        self._source, self._count = source, 0
        self.entries[source] = self._token(value, 0)

    def _token(self, value: Any, depth: int) -> Spec:
        if token := atom(value):
            return token
        cls = type(value)
        if cls is tuple and depth < MAX_DEPTH:
            return (GROUP, tuple, None, self._tokens(value, depth + 1))
        if cls is not dict and isinstance(value, variables.Variable):
            value = redirects.resolve(value)
            if (index := self._tree_variables.get(id(value))) is not None:
                self.shared[index] = value
                return (ALIAS, index)
        if location := self.locate(value):
            if location[0]:
                self.borrowed[id(value)] = (location[0] - 1, location[1])
            return (SAME, location)
        if depth >= MAX_DEPTH:
            return self._identity(value)
        if cls is not dict and (token := self._value_token(value, depth + 1)):
            return token

        address = self._source, self._count
        self._count += 1
        self.objects[address] = value
        self.addresses[id(value)] = address
        if self.callbacks is None:
            return self._object_token(value, depth + 1)
        if Identity(value) in self.callbacks.sinks:
            return self._identity(value)
        token = self._object_token(value, depth + 1)
        return (GROUP, self._identity(value), ("",), (token,))

    def _tokens(self, values: Iterable[Any], depth: int) -> Spec:
        return tuple([self._token(value, depth) for value in values])

    def _identity(self, value: Any) -> Spec:
        self.by_identity.append(value)
        return (IDENTITY, Identity(value))

    def _value_token(self, value: Any, depth: int) -> Spec | None:
        """The token of an immutable object, whose identity means nothing."""
        cls = type(value)
        if names := _PARTS.get(cls):
            parts = self._tokens([getattr(value, name) for name in names], depth)
            return (GROUP, cls, tuple(f".{name}" for name in names), parts)
        if cls is frozenset:
            return (GROUP, cls, None, self._tokens(value, depth))
        if cls is jax.tree_util.PyTreeDef:
            parts = (value.node_data(), *value.children())
            return (GROUP, cls, None, self._tokens(parts, depth))
        if cls is types.BuiltinMethodType and not isinstance(
            value.__self__, (types.ModuleType, type(None))
        ):
            owner = self._token(value.__self__, depth)
            return (GROUP, value.__qualname__, (".__self__",), (owner,))
        if isinstance(value, np.generic):
            return buffer_token(value)
        if (
            code.package_of(cls.__module__) in _VALUE_PACKAGES
            and cls.__eq__ is not object.__eq__
            and not isinstance(value, (type, *JAX_ARRAYS))
        ):
            with contextlib.suppress(TypeError):
                hash(value)
                self.by_equality.append(value)
                return (ATOM, cls, value)
        return None

    def _object_token(self, value: Any, depth: int) -> Spec:
        cls = type(value)
        if cls is dict or cls is types.MappingProxyType:
            return self._mapping(value, depth)
        if cls in _SEQUENCES:
            return (GROUP, cls, None, self._tokens(self.watch.items(value), depth))
        if isinstance(value, Sealed):
            self.runs_user_code = True
            return self._identity(value.__wrapped__)
        if cls is types.FunctionType:
            return self._function(value, depth)
        if cls is types.CodeType or cls is types.BuiltinFunctionType:
            return self._identity(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.ModuleType):
            if code.is_user_namespace(vars(value)):
                self.search.add_module(vars(value))
            return self._identity(value)
        if isinstance(value, JAX_ARRAYS):
            self.has_arrays = True
            if isinstance(value, jax.core.Tracer):
                self.tracer_sources.append(self._source)
            return self._identity(value)
        if isinstance(value, variables.Variable):
            return self._hidden_variable(value, depth)
        if cls is np.ndarray:
            return self._buffer(value, depth)
        if isinstance(value, (enum.Enum, logging.Logger)) or cls is object:
            self._token(cls, depth)
            return self._identity(value)
        if code.package_of(cls.__module__) in ("jax", "jaxlib") and callable(value):
            if not jax.tree_util.is_tree_node(cls):
                return self._wrapper(value, (), depth)
        return self._instance(value, depth)

    def _mapping(self, mapping: Any, depth: int) -> Spec:
        keys, values = self.watch.mapping(mapping)
        if len(keys) < 8 and _NAMES_AND_SIZES.issuperset(map(type, keys + values)):
            return _axes_token(keys, values)
        return (GROUP, dict, self._tokens(keys, depth), self._tokens(values, depth))

    def _buffer(self, value: Any, depth: int) -> Spec:
        self.has_arrays = True
        token = buffer_token(value)
        self.watch.probe(lambda: buffer_token(value) == token)
        if token[1].hasobject:
            return (GROUP, token[1:3], None, self._tokens(value.flat, depth))
        return token

    def _hidden_variable(self, var: Any, depth: int) -> Spec:
        self.hidden.append((var, self._source))
        if not variables.is_standard(var):
            return self._instance(var, depth)
        state = vars(var)
        self.watch.length(state)
        names = tuple(state)
        values = [self.watch.attribute(var, name) for name in names]
        steps = tuple(".value" if name == RAW_VALUE else f".{name}" for name in names)
        head = self._token(var.__class__, depth)
        return (GROUP, head, steps, self._tokens(values, depth))

    def _instance(self, value: Any, depth: int) -> Spec:
        cls = value.__class__ if isinstance(value, nodes.StandIn) else type(value)
        if nodes.is_effect_type(cls) and not _is_read_only(cls):
            self.effects.append((value, self._source))
        is_record = (
            dataclasses.is_dataclass(cls)
            or jax.tree_util.is_tree_node(cls)
            or cls.__name__ in ("SimpleNamespace", "Namespace")
        )
        is_ours = is_record
        if code.is_user_class(cls):
            is_ours = True
            self.watch.attribute(value, "__class__")  # `%autoreload` replaces it.
        if not is_ours:
            depth += _LIBRARY_OBJECT_DEPTH
        parts = {".__class__": self._token(cls, depth)}

        # A subclass of a built-in type has that type's content besides its attributes.
        base = next(c for c in cls.__mro__ if not _is_defined_in_python(c))
        if isinstance(value, dict):
            parts[""] = self._mapping(value, depth)
            if isinstance(value, collections.defaultdict):
                factory = self.watch.attribute(value, "default_factory")
                parts[".default_factory"] = self._token(factory, depth)
        elif isinstance(value, _BUFFERS):
            parts[""] = self._buffer(value, depth)
        elif base is contextvars.ContextVar:
            current = value.get(None)
            self.watch.probe(lambda: value.get(None) is current)
            parts[".get()"], is_ours = self._token(current, depth), False
        elif base in _PARTS:
            for name in _PARTS[base]:
                parts[f".{name}"] = self._token(getattr(value, name), depth)
        elif isinstance(value, (*_SEQUENCES, tuple, frozenset)):
            items = self._tokens(self.watch.items(value), depth)
            parts[""] = (GROUP, base, None, items)
        elif base in (int, float, str, bytes):
            parts[""] = self._token(value.__getnewargs__()[0], depth)
        elif base not in (object, types.SimpleNamespace):
            is_ours = False

        for name, attribute in self._attributes_of(value, cls):
            parts[f".{name}"] = self._token(attribute, depth)
        # An object with nothing in it is a sentinel, which means its identity.
        by_content = is_ours and (is_record or len(parts) > 1)
        self.has_opaque_state |= not is_ours
        head = None if by_content else self._identity(value)
        return (GROUP, head, tuple(parts), tuple(parts.values()))

    def _attributes_of(self, value: Any, cls: type) -> list[tuple[Any, Any]]:
        found: list[tuple[Any, Any]] = []
        if cls.__dictoffset__ or isinstance(value, threading.local):
            state = value.__dict__
            if nodes.is_module_type(cls):
                return sorted(state.items())
            if type(state) is dict:
                # Watching the attribute too notices a `__dict__` that was replaced.
                self.watch.attribute(value, "__dict__")
                found += zip(*self.watch.mapping(state), strict=True)
        for owner in filter(_is_defined_in_python, cls.__mro__):
            if "__slots__" in vars(owner):
                for name, member in vars(owner).items():
                    if type(member) is types.MemberDescriptorType:
                        found.append((name, self.watch.attribute(value, name)))
        return found

    def _class(self, cls: type) -> Spec:
        if code.is_user_class(cls):
            self.search.add(cls)
            self.runs_user_code = True
        elif not code.is_stock(cls.__module__):
            self.runs_user_code = True
        return self._identity(cls)

    def _function(self, function: Any, depth: int) -> Spec:
        if not code.is_user_namespace(function.__globals__):
            if not code.is_stock(function.__globals__.get("__name__")):
                self.runs_user_code = True
            return self._wrapper(function, code.cell_contents(function), depth)
        self.runs_user_code = True
        self.search.add(function)
        return self._identity(function)

    def _wrapper(self, wrapper: Any, contents: Sequence[Any], depth: int) -> Spec:
        """A library's callable. What it wraps is followed, its own state is not."""
        wrapped = [
            item
            for item in (*contents, *getattr(wrapper, "__dict__", {}).values())
            if (callable(item) and not isinstance(item, type))
            or isinstance(item, variables.Variable)
        ]
        return (GROUP, self._identity(wrapper), None, self._tokens(wrapped, depth))


def _is_read_only(impl_type: Any) -> bool:
    return impl_type.effect_protocol().__name__ == "SideInputEffect"


def _is_defined_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE

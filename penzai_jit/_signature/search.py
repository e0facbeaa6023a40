"""Follows awake code to the globals, cells and class attributes that it names."""

import collections
import contextlib
import importlib.util
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._tree.specs import atom
from . import code
from .focus import Focus, Home
from .tripwire import MISSING, Tripwire

Namespace = dict[str, Any]

_READS_ANY_ATTRIBUTE = frozenset(
    {"getattr", "vars", "globals", "attrgetter", "getmembers", "__dict__"}
)
_IMPORTS_BY_NAME = frozenset({"import_module", "__import__", "modules"})


class Finding(NamedTuple):
    origin: str  # Words for a place that code reads, such as "global RATE".
    value: object
    is_stock: bool = False  # Whether it is a member of a library that we know.


def home_of(namespace: Namespace) -> Home:
    name = str(namespace.get("__name__"))
    is_importable = getattr(sys.modules.get(name), "__dict__", None) is namespace
    return Home(name, is_importable, code.is_user_namespace(namespace))


class CodeSearch:
    """A work list of functions, classes and modules that grows as it is read.

    A function that is asleep is only noted, and read if it is woken later. The
    `tripwire` is told of every place that is read.
    """

    def __init__(self, tripwire: Tripwire, focus: Focus, is_first: bool) -> None:
        """Of the searches for one call, the first reads the awake code's globals."""
        self.asleep: dict[types.CodeType, list[types.FunctionType]] = {}
        self.unnamed: dict[types.CodeType, list[types.FunctionType]] = {}
        """Methods that are asleep, and that no awake code names."""
        self._tripwire, self._focus = tripwire, focus
        self._awake, self._attributes = focus.awake, focus.attributes
        self._pending = collections.deque[Iterator[Finding]]()
        self._modules: dict[int, Namespace] = {}
        self._unread: dict[type, dict[str, object]] = {}
        self._seen: set[tuple[int, str]] = set()
        self._seen_code: set[tuple[int, int]] = set()
        self._functions: list[types.FunctionType] = []
        for body, home in focus.homes if is_first else ():
            if home.is_importable and self.follows(home):
                module = sys.modules.get(home.module)
                self._pending.append(
                    self._globals(body, getattr(module, "__dict__", {}))
                )

    def follows(self, home: Home) -> bool:
        return home.is_users or code.package_of(home.module) in self._focus.packages

    def follows_class(self, cls: type) -> bool:
        package = code.package_of(cls.__module__)
        return package in self._focus.packages or code.is_user_class(cls)

    def follows_function(self, function: types.FunctionType) -> bool:
        package = code.package_of(function.__globals__.get("__name__"))
        is_packaged = package in self._focus.packages
        return is_packaged or code.is_user_namespace(function.__globals__)

    def wake(self, body: types.CodeType, namespace: Namespace) -> None:
        """Adds code to the focus. `run` then gives what is new."""
        names = code.names_in(body)
        self._awake |= {body}
        self._attributes = self._attributes.union(names.attributes, names.globals)
        if self._tripwire.minds_stores:
            self._attributes |= names.stores
        if self.follows(home_of(namespace)):
            self._pending.append(self._globals(body, namespace))
        for function in self.asleep.pop(body, []) + self.unnamed.pop(body, []):
            self._pending.append(self._awake_function(function))
        for function in self._functions if body.co_freevars else ():
            self._pending.append(self._cells(function))  # It may be nested in that.

    def add_function(self, function: types.FunctionType) -> None:
        self._pending.append(self._function(function))

    def add_class(self, cls: type) -> None:
        self._pending.append(self._class(cls))

    def add_module(self, namespace: Namespace) -> None:
        if id(namespace) not in self._modules:
            self._modules[id(namespace)] = namespace
            if code.is_user_namespace(namespace):
                self._tripwire.length(namespace)

    def run(self) -> Iterator[Finding]:
        """Names and values. The consumer adds whatever code it meets in the values."""
        while True:
            while self._pending:
                yield from self._pending.popleft()
            if not (found := self._attributes and list(self._named_members())):
                return
            yield from found

    def _class(self, cls: type) -> Iterator[Finding]:
        """Its members' names and simple values. The rest wait until they are named."""
        unread = self._unread[cls] = {}
        for name, value in self._tripwire.members(cls).items():
            if isinstance(value, types.FunctionType):
                is_needed = value.__code__ in self._awake or name == "__call__"
                if not is_needed and self.follows_function(value):
                    sleepers = self.asleep if name.startswith("__") else self.unnamed
                    sleepers.setdefault(value.__code__, []).append(value)
            else:  # Python itself calls a special method, and a base may read any name.
                is_needed = bool(atom(value)) or name.startswith("__")
                is_needed = is_needed or any(hasattr(x, name) for x in cls.__bases__)
            if is_needed:
                yield Finding(f"{cls.__qualname__}.{name}", value)
            else:
                unread[name] = value
        yield Finding(f"the members of {cls.__qualname__}", tuple(unread))
        for base in filter(self.follows_class, cls.__bases__):
            yield Finding(f"class {base.__qualname__}", base)

    def _function(self, function: types.FunctionType) -> Iterator[Finding]:
        for name, value in zip(*self._tripwire.mapping(vars(function)), strict=True):
            yield Finding(f"{function.__qualname__}.{name}", value)
        if function.__code__ in self._awake or self._focus.opens_closures:
            yield from self._awake_function(function)
        else:
            self.asleep.setdefault(function.__code__, []).append(function)

    def _awake_function(self, function: types.FunctionType) -> Iterator[Finding]:
        title = function.__qualname__
        body = self._tripwire.attribute(function, "__code__")
        yield Finding(f"code of {title}", body)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := self._tripwire.attribute(function, name):
                yield Finding(f"{title}.{name}", defaults)
        for part in filter(self._awake.__contains__, code.nested_in(body)):
            yield from self._globals(part, function.__globals__)
        if function.__closure__:
            self._functions.append(function)
            yield from self._cells(function)

    def _cells(self, function: types.FunctionType) -> Iterator[Finding]:
        named: set[str] = set()
        for part in code.nested_in(function.__code__):
            if part in self._awake or self._focus.opens_closures:
                names = code.names_in(part)
                named |= names.cells | (names.stores & self._attributes)
        for name, cell in code.closure_of(function):
            if name in named and self._is_new(function, name):
                origin = f"closure variable {name} of {function.__qualname__}"
                self._tripwire.origin = origin
                if (value := self._tripwire.cell(cell)) is not MISSING:
                    yield Finding(origin, value)

    def _is_new(self, owner: object, name: str) -> bool:
        count = len(self._seen)
        self._seen.add((id(owner), name))
        return len(self._seen) > count

    def _globals(self, body: types.CodeType, namespace: Namespace) -> Iterator[Finding]:
        if (id(body), id(namespace)) in self._seen_code:
            return
        self._seen_code.add((id(body), id(namespace)))
        names = code.names_in(body)
        if "globals" in names.globals:
            self.add_module(namespace)
        imports = list(names.imports)
        if not _IMPORTS_BY_NAME.isdisjoint([*names.globals, *names.attributes]):
            imports += sorted(names.attributes)
        for name in imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, namespace.get("__package__"))
            for candidate in (name, code.package_of(name)):
                if isinstance(module := sys.modules.get(candidate), types.ModuleType):
                    self.add_module(vars(module))
        stores = names.stores if self._tripwire.minds_stores else ()
        for name in (*names.globals, *stores):
            yield from self._global(namespace, name, "global ")

    def _global(self, namespace: Namespace, name: str, prefix: str) -> list[Finding]:
        if not self._is_new(namespace, name):
            return []
        self._tripwire.origin = prefix + name
        value = self._tripwire.binding(namespace, name)
        return [] if value is MISSING else [Finding(prefix + name, value)]

    def _named_members(self) -> Iterator[Finding]:
        """What an expression like `config.SCALE` or `self.TABLE` may refer to."""
        reads_any = not _READS_ANY_ATTRIBUTE.isdisjoint(self._attributes)
        for cls, unread in self._unread.items():
            for name in [x for x in unread if reads_any or x in self._attributes]:
                yield Finding(f"{cls.__qualname__}.{name}", unread.pop(name))
        for namespace in self._modules.values():
            names = namespace.keys() & self._attributes
            prefix, is_stock = "global ", code.is_stock_namespace(namespace)
            if not code.is_user_namespace(namespace):
                prefix = f"{namespace.get('__name__')}."
            elif self._tripwire.minds_stores:
                names |= self._attributes
            if reads_any and prefix == "global ":
                names.update(x for x in list(namespace) if not x.startswith("_"))
            for name in sorted(names):
                value = namespace.get(name)
                if not is_stock or callable(value) or type(value) is types.ModuleType:
                    for origin, value, _ in self._global(namespace, name, prefix):
                        yield Finding(origin, value, is_stock)

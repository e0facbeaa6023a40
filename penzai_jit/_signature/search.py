"""Follows traced code to the globals, cells and class attributes that it names."""

import collections
import contextlib
import importlib.util
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from .._tree.specs import atom
from . import code
from .bytecode import Uses, names_in, nested_in
from .guard import MISSING, Guard
from .traced_code import Home, TracedCode, uses_reflection

Namespace = dict[str, Any]

_IMPORTS_BY_NAME = frozenset({"import_module", "__import__", "modules"})


class Finding(NamedTuple):
    """A value that the code can reach."""

    origin: str  # Words for its place, such as "global RATE".
    value: object
    uses: Uses | None = None
    is_stock: bool = False  # Whether it is a member of a stock library's module.


def home_of(namespace: Namespace) -> Home:
    name = str(namespace.get("__name__"))
    is_importable = getattr(sys.modules.get(name), "__dict__", None) is namespace
    return Home(name, is_importable, code.is_user_namespace(namespace))


class CodeSearch:
    """A work list of functions, classes and modules, which grows as it is read.

    A snapshot takes the findings, and adds the code that it meets in their values. A
    function that has not run is only noted in `idle`, and is read if `include` names it
    later. Every place is read through the `guard`.
    """

    def __init__(self, guard: Guard, traced: TracedCode, is_first: bool) -> None:
        """Of the searches for one call, only the first reads the code's globals."""
        self.idle: dict[types.CodeType, list[types.FunctionType]] = {}
        self.idle_methods: dict[types.CodeType, list[types.FunctionType]] = {}
        """The methods that have not run, and that none of the code names either."""
        self._guard, self._traced = guard, traced
        self._ran, self._names = traced.code_objects, traced.uses.keys()
        self._reflects = traced.reflects
        self._pending = collections.deque[Iterator[Finding]]()
        self._modules: dict[int, tuple[Namespace, set[str] | None]] = {}
        self._unnamed: dict[type, dict[str, object]] = {}
        self._seen: set[tuple[int, object]] = set()
        self._closures: list[types.FunctionType] = []
        for body, home in traced.functions if is_first else ():
            if home.is_importable and (module := sys.modules.get(home.module)):
                self._pending.append(self._code(body, vars(module), home))

    def include(self, body: types.CodeType, namespace: Namespace) -> Home:
        """Adds code that is about to run. `run` then gives what is newly reachable."""
        home = home_of(namespace)
        self._ran |= {body}
        self._names = (dict.fromkeys(self._names) | {**names_in(body).uses}).keys()
        self._reflects |= self._traced.follows(home) and uses_reflection([body])
        self._pending.append(self._code(body, namespace, home))
        for function in self.idle.pop(body, []) + self.idle_methods.pop(body, []):
            self._pending.append(self._function_that_ran(function))
        # A nested function reads the cells of the function that it is nested in.
        self._pending += map(self._cells, self._closures if body.co_freevars else ())
        return home

    def add_function(self, function: types.FunctionType) -> None:
        self._pending.append(self._function(function))

    def add_class(self, cls: type) -> None:
        self._pending.append(self._class(cls))

    def add_module(self, namespace: Namespace, names: set[str] | None = None) -> None:
        """Reads the given attributes, or by default any that the code names."""
        if id(namespace) not in self._modules:
            self._modules[id(namespace)] = namespace, names
            if names is None and code.is_user_namespace(namespace):
                self._guard.length(namespace.keys())  # A new global may be a named one.
        elif (known := self._modules[id(namespace)][1]) is not None:
            del self._modules[id(namespace)]
            self.add_module(namespace, None if names is None else known | names)

    def run(self) -> Iterator[Finding]:
        while True:
            while self._pending:
                yield from self._pending.popleft()
            if not (found := self._names and list(self._named_members())):
                return
            yield from found

    def _is_new(self, owner: object, part: object) -> bool:
        count = len(self._seen)
        self._seen.add((id(owner), part))
        return len(self._seen) > count

    def _class(self, cls: type) -> Iterator[Finding]:
        """The members that are used without being named. Others wait in `_unnamed`."""
        unnamed = self._unnamed[cls] = {}
        self._guard.origin, implicit = f"class {cls.__qualname__}", []
        theirs = [x for x in cls.__mro__ if not self._traced.follows_class(x)]
        for name, value in self._guard.members(cls).items():
            # Python itself calls a special method, and a base reads what it defines.
            is_needed = name.startswith("__")
            is_needed |= any(hasattr(base, name) for base in theirs)
            if isinstance(value, types.FunctionType):
                implicit += [name] * is_needed
                idle = self.idle if name.startswith("__") else self.idle_methods
                is_needed = value.__code__ in self._ran or name == "__call__"
                if not is_needed and self._traced.follows_function(value):
                    idle.setdefault(value.__code__, []).append(value)
            if is_needed or (atom(value) and not self._traced.functions):
                yield self._member(cls, name, value, None)
            else:
                unnamed[name] = value
        yield Finding(f"the methods of {cls.__qualname__}", tuple(implicit))
        for base in filter(self._traced.follows_class, [*cls.__bases__, type(cls)]):
            yield Finding(f"class {base.__qualname__}", base)

    def _member(
        self, cls: type, name: str, value: object, uses: Uses | None
    ) -> Finding:
        self._guard.other_reads.append((id(cls), name))
        return Finding(f"{cls.__qualname__}.{name}", value, uses)

    def _function(self, function: types.FunctionType) -> Iterator[Finding]:
        self._guard.origin = f"the attributes of {function.__qualname__}"
        self._guard.items((state := vars(function)).keys())
        if not self._traced.functions:  # The code that is to run may add an attribute.
            self._guard.mapping(state)
        for name in list(state):
            yield from self._global(state, name, f"{function.__qualname__}.", True)
        if function.__code__ in self._ran or self._traced.opens_closures:
            yield from self._function_that_ran(function)
        else:
            self.idle.setdefault(function.__code__, []).append(function)

    def _function_that_ran(self, function: types.FunctionType) -> Iterator[Finding]:
        title = function.__qualname__
        body = self._guard.attribute(function, "__code__")
        yield Finding(f"code of {title}", body)
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := self._guard.attribute(function, name):
                yield Finding(f"{title}.{name}", defaults, self._traced.uses_of(None))
        for part in filter(self._ran.__contains__, nested_in(body)):
            yield from self._globals(part, function.__globals__)
        if function.__closure__:
            self._closures.append(function)
            yield from self._cells(function)

    def _cells(self, function: types.FunctionType) -> Iterator[Finding]:
        named: set[str] = set()
        for part in nested_in(function.__code__):
            if part in self._ran or self._traced.opens_closures:
                named |= names_in(part).cells
        for name, cell in code.closure_of(function):
            if name in named and self._is_new(function, name):
                uses = self._traced.uses_of(name)
                value = MISSING if code.is_empty(cell) else cell.cell_contents
                if not self._traced.can_skip(value, uses):
                    origin = f"closure variable {name} of {function.__qualname__}"
                    self._guard.origin = origin
                    if (value := self._guard.cell(cell)) is not MISSING:
                        yield Finding(origin, value, uses)

    def _code(
        self, body: types.CodeType, namespace: Namespace, home: Home
    ) -> Iterator[Finding]:
        if self._traced.follows(home):
            yield from self._globals(body, namespace)
            return
        # An installed library's globals are mostly its own bookkeeping, which changes
        # as it is used. So only what a user might set there is keyed.
        for name in names_in(body).globals:
            if not name.startswith("_"):
                found = self._global(namespace, name, f"{home.module}.")
                yield from (x for x in found if self._is_setting(x.value))

    def _is_setting(self, value: object) -> bool:
        if type(value) is types.FunctionType:
            return code.is_user_namespace(value.__globals__)
        items = list(value.values()) if type(value) is dict else [value]
        return bool(items) and all(map(atom, items))

    def _globals(self, body: types.CodeType, namespace: Namespace) -> Iterator[Finding]:
        if not self._is_new(namespace, id(body)):
            return
        names = names_in(body)
        if "globals" in names.globals:
            self.add_module(namespace)
        imports = list(names.imports)
        if not _IMPORTS_BY_NAME.isdisjoint(names.uses):
            imports += sorted(x for x in body.co_consts if type(x) is str)
        for name in imports:
            with contextlib.suppress(ImportError):
                name = importlib.util.resolve_name(name, namespace.get("__package__"))
            for candidate in (name, code.package_of(name)):
                if isinstance(module := sys.modules.get(candidate), types.ModuleType):
                    self.add_module(vars(module))
        for name in names.globals:
            yield from self._global(namespace, name, "global ")

    def _global(
        self, namespace: Namespace, name: str, prefix: str, is_field: bool = False
    ) -> list[Finding]:
        uses = self._traced.uses_of(name, is_field)
        if not self._is_new(namespace, (name, uses)):
            return []
        if self._traced.can_skip(namespace.get(name), uses):
            return []
        self._guard.origin = prefix + name
        value = self._guard.binding(namespace, name)
        return [] if value is MISSING else [Finding(prefix + name, value, uses)]

    def _named_members(self) -> Iterator[Finding]:
        """What an expression like `config.SCALE` or `self.TABLE` may refer to."""
        for cls, unnamed in self._unnamed.items():
            for name in [x for x in unnamed if self._reflects or x in self._names]:
                value, uses = unnamed.pop(name), self._traced.uses_of(name, True)
                if not self._traced.can_skip(value, uses):
                    yield self._member(cls, name, value, uses)
        for namespace, direct in self._modules.values():
            names: Collection[str] = direct or namespace.keys() & self._names
            is_stock = code.is_stock_namespace(namespace)
            is_users = code.is_user_namespace(namespace)
            prefix = "global " if is_users else f"{namespace.get('__name__')}."
            if is_open := is_users and direct is None and self._reflects:
                names = {*names, *(x for x in list(namespace) if x[:1] != "_")}
            if is_users and not self._traced.functions:  # The code may add one of them.
                names = {*names, *self._names}
            for name in sorted(names):
                value = namespace.get(name)
                # Flax keeps the variables of its running transformations in these.
                if prefix.startswith("flax.") and isinstance(value, threading.local):
                    continue
                if not is_stock or callable(value) or type(value) is types.ModuleType:
                    for found in self._global(namespace, name, prefix, is_open):
                        yield found._replace(is_stock=is_stock)

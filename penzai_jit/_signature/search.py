"""Follows traced code to the globals, cells and class attributes that it names."""

import collections
import contextlib
import importlib.util
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .._tree.specs import atom
from . import code, frameworks, reach
from .bytecode import Uses, names_in, nested_in
from .code import Namespace
from .guard import MISSING, Guard
from .traced_code import Home, TracedCode, uses_reflection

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

    def __init__(self, guard: Guard, traced: TracedCode, *, is_first: bool) -> None:
        """Of the searches for one call, only the first reads the code's globals."""
        self.idle: dict[types.CodeType, list[types.FunctionType]] = {}
        self.idle_methods: dict[types.CodeType, list[types.FunctionType]] = {}
        """The methods that have not run, and that none of the code names either."""
        self._guard = guard
        self._traced = traced
        self._ran = traced.code_objects
        self._names = traced.uses.keys()
        self._reflects = traced.reflects
        self._pending = collections.deque[Iterator[Finding]]()
        # By id: a module's globals, and which to read. None stands for any named one.
        self._modules: dict[int, tuple[Namespace, set[str] | None]] = {}
        self._unnamed: dict[type, dict[str, object]] = {}  # Members not yet read.
        self._seen: set[tuple[int, object]] = set()
        # The members of a library's module that have been read, by its globals' id.
        self._read_members = collections.defaultdict[int, set[str]](set)
        self._closures: list[types.FunctionType] = []
        if is_first:
            for body, home in traced.functions:
                module = sys.modules.get(home.module)
                if home.is_importable and module:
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
        if body.co_freevars:
            self._pending += map(self._cells, self._closures)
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
            return
        _, known_names = self._modules[id(namespace)]
        if known_names is not None:
            del self._modules[id(namespace)]
            self.add_module(namespace, None if names is None else known_names | names)

    def run(self) -> Iterator[Finding]:
        """Yields the findings, until reading them adds no more work."""
        while True:
            while self._pending:
                yield from self._pending.popleft()
            if not self._names:
                return
            members = [*self._named_class_members(), *self._named_module_members()]
            if not members:
                return
            yield from members

    def _is_new(self, owner: object, part: object) -> bool:
        """Whether this is the first time that it is asked about a part of `owner`."""
        count = len(self._seen)
        self._seen.add((id(owner), part))
        return len(self._seen) > count

    def _class(self, cls: type) -> Iterator[Finding]:
        """The members that are used without being named. Others wait in `_unnamed`."""
        unnamed = self._unnamed[cls] = {}
        self._guard.origin = f"class {cls.__qualname__}"
        implicit_methods = []
        library_bases = [
            base for base in cls.__mro__ if not self._traced.follows_class(base)
        ]
        for name, value in self._guard.members(cls).items():
            # Python itself calls a special method, and a base reads what it defines.
            is_needed = name.startswith("__")
            is_needed |= any(hasattr(base, name) for base in library_bases)
            if isinstance(value, types.FunctionType):
                if is_needed:
                    implicit_methods.append(name)
                idle = self.idle if name.startswith("__") else self.idle_methods
                is_needed = value.__code__ in self._ran or name == "__call__"
                if not is_needed and self._traced.follows_function(value):
                    idle.setdefault(value.__code__, []).append(value)
            if is_needed or (atom(value) and not self._traced.functions):
                yield self._member(cls, name, value, uses=None)
            else:
                unnamed[name] = value
        yield Finding(f"the methods of {cls.__qualname__}", tuple(implicit_methods))
        for base in filter(self._traced.follows_class, [*cls.__bases__, type(cls)]):
            yield Finding(f"class {base.__qualname__}", base)

    def _member(
        self, cls: type, name: str, value: object, uses: Uses | None
    ) -> Finding:
        self._guard.other_reads.append((id(cls), name))
        return Finding(f"{cls.__qualname__}.{name}", value, uses)

    def _function(self, function: types.FunctionType) -> Iterator[Finding]:
        self._guard.origin = f"the attributes of {function.__qualname__}"
        state = vars(function)
        self._guard.items(state.keys())
        if not self._traced.functions:  # The code that is to run may add an attribute.
            self._guard.mapping(state)
        for name in list(state):
            prefix = f"{function.__qualname__}."
            yield from self._global(state, name, prefix, is_field=True)
        if function.__code__ in self._ran or self._traced.opens_closures:
            yield from self._function_that_ran(function)
        else:
            self.idle.setdefault(function.__code__, []).append(function)

    def _function_that_ran(self, function: types.FunctionType) -> Iterator[Finding]:
        title = function.__qualname__
        body = self._guard.attribute(function, "__code__")
        assert isinstance(body, types.CodeType)
        yield Finding(f"code of {title}", body)
        for name in reach.DEFAULTS:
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
        for name, cell in reach.closure_of(function):
            if name not in named or not self._is_new(function, name):
                continue
            uses = self._traced.uses_of(name)
            if self._traced.can_skip(reach.value_in(cell, MISSING), uses):
                continue
            origin = f"closure variable {name} of {function.__qualname__}"
            self._guard.origin = origin
            value = self._guard.cell(cell)
            if value is not MISSING:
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
                for finding in self._global(namespace, name, f"{home.module}."):
                    if self._is_setting(finding.value):
                        yield finding

    def _is_setting(self, value: object) -> bool:
        if type(value) is types.FunctionType:
            return code.is_user_namespace(value.__globals__)
        if isinstance(value, type):  # The user may replace its methods.
            return frameworks.of_module(value.__module__) is not None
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
                module = sys.modules.get(candidate)
                if isinstance(module, types.ModuleType):
                    self.add_module(vars(module))
        for name in names.globals:
            yield from self._global(namespace, name, "global ")

    def _global(
        self, namespace: Namespace, name: str, prefix: str, *, is_field: bool = False
    ) -> list[Finding]:
        """The finding for one name, unless it is known, unread or has no value."""
        uses = self._traced.uses_of(name, is_field=is_field)
        if not self._is_new(namespace, (name, uses)):
            return []
        if self._traced.can_skip(namespace.get(name), uses):
            return []
        self._guard.origin = prefix + name
        value = self._guard.binding(namespace, name)
        return [] if value is MISSING else [Finding(prefix + name, value, uses)]

    def _named_class_members(self) -> Iterator[Finding]:
        """What an expression like `self.TABLE` may refer to."""
        for cls, unnamed in self._unnamed.items():
            names = [name for name in unnamed if self._reflects or name in self._names]
            for name in names:
                value = unnamed.pop(name)
                uses = self._traced.uses_of(name, is_field=True)
                if not self._traced.can_skip(value, uses):
                    yield self._member(cls, name, value, uses)

    def _named_module_members(self) -> Iterator[Finding]:
        """What an expression like `config.SCALE` may refer to."""
        for namespace, direct in self._modules.values():
            names: Collection[str] = direct or namespace.keys() & self._names
            read = self._read_members[id(namespace)]
            if read and read.issuperset(names):
                continue
            is_stock = code.is_stock_namespace(namespace)
            framework = frameworks.of_module(namespace.get("__name__"))
            is_users = code.is_user_namespace(namespace)
            prefix = "global " if is_users else f"{namespace.get('__name__')}."
            is_open = is_users and direct is None and self._reflects
            if is_open:  # The code may read any public global, without naming it.
                names = {*names, *(x for x in list(namespace) if x[:1] != "_")}
            if is_users and not self._traced.functions:  # The code may add one of them.
                names = {*names, *self._names}
            unread = sorted(set(names) - read)
            if not is_users:
                read.update(name for name in unread if name in namespace)
            for name in unread:
                value = namespace.get(name)
                # Flax keeps the variables of its running transformations in these.
                if prefix.startswith("flax.") and isinstance(value, threading.local):
                    continue
                is_code = callable(value) or type(value) is types.ModuleType
                if framework and framework.has_module(type(value).__module__):
                    is_code = isinstance(value, type)  # Flax's counter can be called.
                if is_code or not (is_stock or framework):
                    findings = self._global(namespace, name, prefix, is_field=is_open)
                    for finding in findings:
                        yield finding._replace(is_stock=is_stock)

"""Follows the user's code to the globals, cells and class attributes that it names."""

import collections
import dataclasses
import functools
import sys
import types
from collections.abc import Container, Iterator
from typing import Any

from . import code
from .stamps import Identity
from .tripwire import MISSING, Tripwire

Finding = tuple[str, object]
"""Words for a place that code reads, such as "global RATE", and its value."""

_READS_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "globals"})


@dataclasses.dataclass(frozen=True)
class Callbacks:
    """The host callbacks of a program.

    They run on every call, so what they read cannot go stale, and what they write must
    not cause a new trace. Their presence also makes every mutable object compare by
    identity as well as content: a callback writes to one list, not to its equals.
    """

    code: frozenset[types.CodeType]
    sinks: frozenset[Identity]
    """Containers that only the callbacks use. Their content is ignored."""


def _is_handwritten_method(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        # That is where `dataclasses` defines the methods it generates.
        return not value.__code__.co_qualname.startswith("__create_fn__")
    return callable(value) or isinstance(value, property)


class CodeSearch:
    """A work list of functions, classes and modules that grows as it is read.

    The search is static, so it includes branches and methods that never run. That
    costs a needless trace at worst, and it finds derivative rules, which run late.
    The `tripwire` is told of every place that is read. Code in `skip` is not searched.
    """

    def __init__(self, tripwire: Tripwire, skip: Container[types.CodeType]) -> None:
        self.attributes: set[str] = set()
        """Every attribute name that the searched code loads."""
        self.reads_exact_types = False
        self._tripwire, self._skip = tripwire, skip
        self._pending = collections.deque[types.FunctionType | type]()
        self._modules: dict[int, dict[str, Any]] = {}
        self._seen_globals: set[tuple[int, str]] = set()
        self._reads_any_attribute = False

    def add(self, function_or_class: types.FunctionType | type) -> None:
        self._pending.append(function_or_class)

    def add_module(self, namespace: dict[str, Any]) -> None:
        if id(namespace) not in self._modules:
            self._modules[id(namespace)] = namespace
            self._tripwire.length(namespace)

    def run(self) -> Iterator[Finding]:
        """Names and values. The consumer adds whatever code it meets in the values."""
        while self._pending or self._modules:
            while self._pending:
                item = self._pending.popleft()
                if isinstance(item, type):
                    yield from self._class(item)
                else:
                    yield from self._function(item)
            found = list(self._module_attributes())
            if not found:
                return
            yield from found

    def _class(self, cls: type) -> Iterator[Finding]:
        for name, value in zip(*self._tripwire.mapping(vars(cls)), strict=True):
            if name.startswith("__") and name.endswith("__"):
                if not _is_handwritten_method(value):
                    continue
            elif name == "_abc_impl" or type(value) is types.MemberDescriptorType:
                continue
            yield f"{cls.__qualname__}.{name}", value
        for base in filter(code.is_user_class, cls.__bases__):
            yield f"class {base.__qualname__}", base

    def _function(self, function: types.FunctionType) -> Iterator[Finding]:
        if function.__code__ in self._skip:
            return
        title = function.__qualname__
        body = self._tripwire.attribute(function, "__code__")
        yield f"code of {title}", body
        for name in ("__defaults__", "__kwdefaults__"):
            if defaults := self._tripwire.attribute(function, name):
                yield f"{title}.{name}", defaults
        for name, value in zip(*self._tripwire.mapping(vars(function)), strict=True):
            yield f"{title}.{name}", value

        namespace = function.__globals__
        cells: set[str] = set()
        for names in code.nested_loads(body, self._skip):
            cells |= names.cells
            self.attributes |= names.attributes
            self.reads_exact_types |= names.reads_exact_type
            if not _READS_ANY_ATTRIBUTE.isdisjoint(names.globals):
                self._reads_any_attribute = True
            if "globals" in names.globals:
                self.add_module(namespace)
            for name in names.imports:
                self._import(name, namespace.get("__package__"))
            for name in names.globals:
                yield from self._global(namespace, name)
        for name, cell in code.closure_of(function):
            if name in cells and code.is_empty(cell):
                self._tripwire.probe(functools.partial(code.is_empty, cell))
            elif name in cells:
                value = self._tripwire.attribute(cell, "cell_contents")
                yield f"closure variable {name} of {title}", value

    def _global(self, namespace: dict[str, Any], name: str) -> Iterator[Finding]:
        if (id(namespace), name) not in self._seen_globals:
            self._seen_globals.add((id(namespace), name))
            value = self._tripwire.binding(namespace, name)
            if value is not MISSING:
                yield f"global {name}", value

    def _import(self, name: str, package: str | None) -> None:
        for candidate in (name, code.package_of(name), package, f"{package}.{name}"):
            module = sys.modules.get(candidate or "")
            if module is not None and code.is_user_namespace(vars(module)):
                self.add_module(vars(module))

    def _module_attributes(self) -> Iterator[Finding]:
        """What an expression like `config.SCALE` may refer to."""
        for namespace in self._modules.values():
            for name in list(namespace):
                if name in self.attributes or (
                    self._reads_any_attribute and not name.startswith("_")
                ):
                    yield from self._global(namespace, name)

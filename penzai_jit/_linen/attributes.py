"""Looks at what a module's attributes hold, and at what its code may ask of it."""

import dataclasses
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax

from .._signature import code, reach
from .._signature.frameworks import is_linen_module
from .scopes import Module, Names

_PLAIN = (type(None), bool, int, str, bytes)
_SEQUENCES = (list, tuple, set, frozenset)
_POSITION = ("parent", "name")
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter"})
_OWN_PLACE = frozenset({"name", "path"}) | _REFLECTION
_SURROUNDINGS = frozenset({"parent", "scope"})


def options_of(module: Module) -> dict[str, object]:
    """A module's fields, apart from those that say where it is."""
    names = (field.name for field in dataclasses.fields(module) if field.init)
    return {name: getattr(module, name) for name in names if name not in _POSITION}


def are_same_modules(a: Module, b: Module) -> bool:
    """Whether two modules would compute alike under one name."""
    return type(a) is type(b) and _are_same(options_of(a), options_of(b), set())


def _are_same(a: Any, b: Any, assumed: set[tuple[int, int]]) -> bool:
    """Equality by content, for closures too, as a parent makes those anew each time."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, _PLAIN):
        return bool(a == b)
    if isinstance(a, float):
        return a.hex() == b.hex()
    if isinstance(a, types.FunctionType):
        if a.__code__ is not b.__code__ or a.__globals__ is not b.__globals__:
            return False
        if (id(a), id(b)) in assumed:  # A function may be in its own closure.
            return True
        assumed.add((id(a), id(b)))
    first = _content(a)
    second = _content(b)
    if first is None or second is None or len(first) != len(second):
        return False
    return all(_are_same(x, y, assumed) for x, y in zip(first, second, strict=True))


def _content(value: Any) -> list[object] | None:
    """All that there is to a value of a known kind, or None."""
    if type(value) is list or isinstance(value, tuple):
        return list(value)
    if type(value) in (dict, sys.modules["flax.core"].FrozenDict):
        return [*value.keys(), *value.values()]
    if is_linen_module(value):
        return [value.name, *options_of(value).values()]
    if isinstance(value, types.FunctionType):
        cells = [reach.value_in(cell, cell) for _, cell in reach.closure_of(value)]
        return [*cells, value.__defaults__, value.__kwdefaults__, vars(value)]
    if type(value) is functools.partial:
        return [value.func, value.args, value.keywords]
    if dataclasses.is_dataclass(type(value)) and hasattr(value, "__dict__"):
        return [vars(value)]
    return None


def _parts(value: Any) -> Iterable[object]:
    """What a value holds. No class or Python module holds a running model."""
    if isinstance(value, (*_PLAIN, float, type, types.ModuleType, jax.Array)):
        return ()
    if is_linen_module(value):
        return options_of(value).values()
    if isinstance(value, _SEQUENCES):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if type(value) in (types.FunctionType, types.MethodType, functools.partial):
        return reach.referents(value)
    if _is_library(type(value).__module__) and not dataclasses.is_dataclass(value):
        held = reach.references(value).attributes if callable(value) else {}
        is_namespace = isinstance(value, types.SimpleNamespace)
        return vars(value).values() if is_namespace else held.values()
    return reach.referents(value)


def _is_library(module_name: object) -> bool:
    return code.is_stock(module_name) or code.package_of(module_name) == "flax"


def _is_bound(value: Any) -> bool:
    """Whether it is a part of a running `apply`."""
    if is_linen_module(value):
        return value.scope is not None
    scope = sys.modules["flax.core.scope"]
    return isinstance(value, (scope.Scope, scope.Variable))


def holds_bound(values: object) -> bool:
    """Whether some arguments or results lead to a part of a running `apply`."""
    return any(map(_is_bound, reach.walk([values], _parts)))


def stands_alone(module: Module) -> bool:
    """Whether a bound module's fields hold no tracer, and no module but its own."""
    for value in reach.walk(options_of(module).values(), _parts):
        if isinstance(value, jax.core.Tracer):
            return False
        if _is_bound(value) and not _is_adopted(value, by=module):
            return False
    return True


def _is_adopted(value: Any, *, by: Module) -> bool:
    """Whether it is in the fields of its own parent, and so on up to `by`."""
    while value is not by:
        if not (is_linen_module(value) and is_linen_module(value.parent)):
            return False
        fields = jax.tree.leaves(options_of(value.parent), is_leaf=is_linen_module)
        if not any(field is value for field in fields):
            return False
        value = value.parent
    return True


@dataclasses.dataclass(frozen=True)
class Curiosity:
    """What a module's code may find out about its place in a model.

    Attributes:
        reads_name: Whether it may read a module's `name` or `path`.
        reads_parent: Whether it may read a module's `parent` or `scope`.
    """

    reads_name: bool = False
    reads_parent: bool = False

    def __or__(self, other: "Curiosity") -> "Curiosity":
        return Curiosity(
            reads_name=self.reads_name or other.reads_name,
            reads_parent=self.reads_parent or other.reads_parent,
        )

    @staticmethod
    def of(roots: Iterable[object]) -> "Curiosity":
        """Looks for those attributes' names in all the code that the roots lead to."""
        names: set[str] = set()
        for value in reach.walk(roots, _code_in):
            if _is_outside_libraries(value):
                names.update(reach.names_used_by(value))  # type: ignore[arg-type]
        return Curiosity(
            reads_name=not names.isdisjoint(_OWN_PLACE),
            reads_parent=not names.isdisjoint(_SURROUNDINGS),
        )


def _is_outside_libraries(value: object) -> bool:
    if not isinstance(value, types.FunctionType):
        return False
    is_generated = value.__code__.co_filename == "<string>"  # By `dataclasses`.
    return not (is_generated or _is_library(value.__globals__.get("__name__")))


def _code_in(value: Any) -> Iterator[object]:
    """The values by which some more code may be reached."""
    if isinstance(value, type):
        for base in value.__mro__:
            if not _is_library(base.__module__):
                yield from vars(base).values()
        return
    yield from _parts(value)
    yield type(value)
    is_of_flax = code.package_of(type(value).__module__) == "flax"
    if names := reach.PARTS.get(type(value)):
        yield from (getattr(value, name) for name in names)
    elif is_of_flax and not is_linen_module(value):
        yield getattr(value, "__dict__", None)  # Linen wraps each property.
    if _is_outside_libraries(value):
        yield from _globals_of(value)


def _globals_of(function: types.FunctionType) -> Iterator[object]:
    """A function's globals, and what it names in the Python modules among them."""
    names: Names = tuple(reach.names_used_by(function))

    def members(value: object) -> list[object]:
        if not isinstance(value, types.ModuleType) or _is_library(value.__name__):
            return []
        return [vars(value)[name] for name in names if name in vars(value)]

    return reach.walk(reach.named_globals(function).values(), members)

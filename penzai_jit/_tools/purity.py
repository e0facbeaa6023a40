"""Decides from its code alone whether a `measure` may be traced.

A plain function is called on real arrays, and may print, plot or fill a list. Tracing
it to find out would already have handed it tracers. So it is traced only if all that it
can reach is known to be harmless. Whatever is not recognised leaves it eager, which
costs time and never changes an answer.
"""

import builtins
import dis
import functools
import types
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np
from penzai import pz

from .._base.features import FeatureRole, has_role
from .._signature import code, reach
from .._signature.bytecode import Use, is_update, names_in, nested_in
from .._tree import nodes
from .._tree.specs import atom
from .._wrappers.access import backend_name
from .._wrappers.wrapper import BackendWrapper

_LIBRARIES = frozenset({"equinox", "jax", "jaxlib", "math", "optax", "penzai"})
_BUILTINS = """
    abs all any bool dict divmod enumerate float int isinstance len list map max min pow
    range reversed round slice sorted sum tuple zip Ellipsis AssertionError
"""
_HARMLESS = {id(getattr(builtins, name)) for name in _BUILTINS.split()}
_OF_NUMPY = frozenset(
    {"arange", "array", "asarray", "float32", "inf", "int32", "nan", "newaxis", "pi"}
)
_NUMPY_STEPS = frozenset(f".{name}" for name in _OF_NUMPY)
_VALUES = complex, range, slice, np.generic, np.dtype, jax.Array, jax.ShapeDtypeStruct
_ACTIONS = frozenset(
    {"clear_caches", "config", "debug", "delete", "dump", "load", "profiler", "save"}
    | {"savez", "set_value", "show", "tofile", "ts", "update"}
)
_MUTATORS = frozenset(
    {"append", "byteswap", "clear", "extend", "fill", "insert", "partition", "pop"}
    | {"popitem", "put", "remove", "resize", "reverse", "setdefault", "sort"}
)
_STATEMENTS = {
    "STORE_GLOBAL": "assigns to a global",
    "DELETE_GLOBAL": "assigns to a global",
    "STORE_ATTR": "sets an attribute",
    "DELETE_ATTR": "sets an attribute",
    "IMPORT_NAME": "imports a module",
    "PUSH_EXC_INFO": "has a `try` or a `with`",
}
_ITEM_WRITES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})


class _ImpureError(Exception):
    """Ends a check. Its message says what the function does."""


def why_not_traceable(
    function: object,
    argument: object,
    *,
    is_harmless: Callable[[object], bool] = lambda _: False,
) -> str | None:
    """What a function does that tracing would not repeat, or None if it is pure.

    `is_harmless` vouches for the values of a library that this file does not know.
    """
    check = _PurityCheck(is_harmless)
    try:
        check.visit(function, "its function")
        check.visit(argument, "the model's result")
    except _ImpureError as error:
        return str(error)
    return "may change a container" if check.writes and check.is_mutable else None


class _PurityCheck:
    """Goes through all that some values can reach, and raises at any that is impure."""

    def __init__(self, is_harmless: Callable[[object], bool]) -> None:
        self._is_harmless = is_harmless
        self.writes = False  # Whether some code may change a container or an array.
        self.is_mutable = False  # Whether it can reach one that it did not make.

    def visit(self, root: object, root_name: str) -> None:
        names = {id(root): root_name}  # What a message calls each value.

        def follow(value: object) -> Iterator[object]:
            for part, name in self._parts(value, names[id(value)]):
                names.setdefault(id(part), name)
                yield part

        for value in reach.walk([root], follow):
            self.is_mutable |= isinstance(value, (list, dict, np.ndarray))

    def _is_known_pure(self, value: object) -> bool:
        """Whether a value is harmless, whatever it holds."""
        if atom(value) or isinstance(value, _VALUES) or id(value) in _HARMLESS:
            return True
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return True
        if has_role(type(value), FeatureRole.PURE_METHODS):
            return True
        if type(value) is pz.Parameter or self._is_harmless(value):
            return True
        # Such a wrapper's body is traced in any case.
        return isinstance(value, BackendWrapper) and backend_name(value) == "jax"

    def _parts(self, value: object, name: str) -> Iterable[tuple[object, str]]:
        """The values to check next, each with its name for a message."""
        if self._is_known_pure(value):
            return ()
        if type(value) is types.FunctionType:
            if code.is_user_namespace(value.__globals__):
                return self._parts_of_function(value)
        return [(part, name) for part in _unnamed_parts(value, name)]

    def _parts_of_function(
        self, function: types.FunctionType
    ) -> Iterator[tuple[object, str]]:
        global_uses: dict[str, set[Use]] = {}
        for part in nested_in(function.__code__):
            self._check_code(part, function.__code__.co_freevars)
            names = names_in(part)
            for name in names.globals:
                global_uses.setdefault(name, set()).update(names.uses[name])
        for name, value in reach.named_globals(function).items():
            if name not in global_uses:  # It is only the name of an attribute.
                continue
            if not (value is np and _are_pure_uses_of_numpy(global_uses[name])):
                yield value, f"`{name}`"
        held = reach.references(function)
        for name, value in held.cells.items():
            yield value, f"`{name}`"
        for value in [*held.arguments(), *held.attributes.values()]:
            yield value, function.__name__

    def _check_code(self, part: types.CodeType, outer_cells: tuple[str, ...]) -> None:
        for name in part.co_names:
            if name in _ACTIONS or name.startswith("__"):
                raise _ImpureError(f"uses `{name}`")
            self.writes |= name in _MUTATORS
        for step in dis.get_instructions(part):
            if step.opname in _STATEMENTS:
                raise _ImpureError(_STATEMENTS[step.opname])
            sets_cell = step.opname in ("STORE_DEREF", "DELETE_DEREF")
            if sets_cell and step.argval in outer_cells:
                raise _ImpureError(f"assigns to `{step.argval}`")
            self.writes |= is_update(step) or step.opname in _ITEM_WRITES


def _unnamed_parts(value: object, name: str) -> list[object]:
    """What to check in a value that is not a function of the user's."""
    cls = type(value)
    if cls is functools.partial:
        held = reach.references(value)
        # Code that names an attribute like `__wrapped__` is refused in any case.
        attributes = [
            item for key, item in held.attributes.items() if not key.startswith("__")
        ]
        return [*held.callees, *held.arguments(), *attributes]
    if cls is types.MethodType:
        held = reach.references(value)
        (owner,) = held.owners
        if has_role(type(owner), FeatureRole.PURE_METHODS):
            return [owner]
        return [owner, *held.callees]
    parts = nodes.split(value)
    if parts and _has_no_code(cls):
        return [*parts.statics, *parts.children]
    if not parts and _is_from_library(value):
        # As from `jax.vmap(f)`, where `f` runs on each call.
        held = reach.references(value)
        inner = [*held.cells.values(), held.attributes.get("__wrapped__")]
        return [item for item in inner if callable(item) and type(item) is not type]
    raise _ImpureError(f"uses {name}, which holds or is a {cls.__name__}")


def _are_pure_uses_of_numpy(uses: set[Use]) -> bool:
    return all(use and use[0] in _NUMPY_STEPS for use in uses)


def _is_users_code(member: object) -> bool:
    """Whether a class's member is a property, or a method that the user has written."""
    if isinstance(member, (property, functools.cached_property)):
        return True
    if type(member) is not types.FunctionType:
        return False
    is_generated = member.__code__.co_filename.startswith("<string>")
    return not is_generated and code.is_user_namespace(member.__globals__)


def _has_no_code(cls: type) -> bool:
    """Whether a node's class is ours or a known library's, or holds only data."""
    for base in cls.__mro__:
        if code.is_user_class(base):
            if any(map(_is_users_code, vars(base).values())):
                return False
        elif not code.is_stock(base.__module__):
            return False
    return True


def _is_from_library(value: object) -> bool:
    """Whether it is a module, function or class of a library that only computes."""
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif isinstance(value, types.FunctionType):
        home = value.__globals__.get("__name__", "")
    elif isinstance(value, (type, types.BuiltinFunctionType)):
        home = value.__module__
    else:
        home = type(value).__module__ if callable(value) else ""
    is_action = getattr(value, "__name__", "").rpartition(".")[2] in _ACTIONS
    return code.package_of(home) in _LIBRARIES and not is_action

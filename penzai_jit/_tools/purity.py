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
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from penzai import pz

from .._base.features import FeatureRole, has_role
from .._signature import code
from .._signature.bytecode import names_in, nested_in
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
    **dict.fromkeys(["STORE_GLOBAL", "DELETE_GLOBAL"], "assigns to a global"),
    **dict.fromkeys(["STORE_ATTR", "DELETE_ATTR"], "sets an attribute"),
    "IMPORT_NAME": "imports a module",
    "PUSH_EXC_INFO": "has a `try` or a `with`",
}
_ITEM_WRITES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})


class _ImpureError(Exception):
    pass


def why_not_traceable(
    function: object,
    argument: object,
    is_harmless: Callable[[Any], bool] = lambda _: False,
) -> str | None:
    """What a function does that tracing would not repeat, or None if it is pure.

    `is_harmless` vouches for the values of a library that this file does not know.
    """
    search = _PurityCheck(is_harmless)
    try:
        search.visit(function, "its function")
        search.visit(argument, "the model's result")
    except _ImpureError as error:
        return str(error)
    return "may change a container" if search.writes and search.is_mutable else None


class _PurityCheck:
    def __init__(self, is_harmless: Callable[[Any], bool]) -> None:
        self._is_harmless = is_harmless
        self.writes = False  # Whether some code may change a container or an array.
        self.is_mutable = False  # Whether it can reach one that it did not make.
        self._seen: dict[int, object] = {}

    def visit(self, root: object, name: str) -> None:
        pending = [(root, name)]
        while pending:
            value, name = pending.pop()
            if not (atom(value) or id(value) in self._seen):
                self._seen[id(value)] = value
                pending += [(x, own or name) for x, own in self._parts(value, name)]

    def _parts(self, value: Any, name: str) -> Iterator[tuple[object, str]]:
        cls = type(value)
        self.is_mutable |= isinstance(value, (list, dict, np.ndarray))
        if cls is np.ndarray and not value.dtype.hasobject:
            return
        if isinstance(value, _VALUES) or id(value) in _HARMLESS:
            return
        if has_role(cls, FeatureRole.PURE_METHODS):
            return
        if cls is pz.Parameter or value is Ellipsis or self._is_harmless(value):
            return
        if isinstance(value, BackendWrapper) and backend_name(value) == "jax":
            return  # Its body is traced in any case.
        if cls is types.FunctionType and code.is_user_namespace(value.__globals__):
            yield from self._of_function(value)
        elif cls is functools.partial:
            given = value.func, *value.args, *value.keywords.values()
            yield from ((x, "") for x in given)
        elif cls is types.MethodType:
            yield value.__self__, ""
            if not has_role(type(value.__self__), FeatureRole.PURE_METHODS):
                yield value.__func__, ""
        elif (parts := nodes.split(value)) and _has_no_code(cls):
            yield from ((x, "") for x in (*parts.statics, *parts.children))
        elif not parts and _is_from_library(value):
            # As from `jax.vmap(f)`, where `f` runs on each call.
            cells = code.cell_contents(value) if cls is types.FunctionType else []
            held = [*cells, getattr(value, "__dict__", {}).get("__wrapped__")]
            yield from ((x, "") for x in held if callable(x) and type(x) is not type)
        else:
            raise _ImpureError(f"uses {name}, which holds or is a {cls.__name__}")

    def _of_function(
        self, function: types.FunctionType
    ) -> Iterator[tuple[object, str]]:
        outer = function.__code__.co_freevars
        for part in nested_in(function.__code__):
            self._check(part, outer)
            names = names_in(part)
            for name in names.globals:
                value = function.__globals__.get(name, getattr(builtins, name, None))
                read = {use[0] if use else "" for use in names.uses[name]}
                if not (value is np and read <= {f".{x}" for x in _OF_NUMPY}):
                    yield value, f"`{name}`"
        for name, cell in code.closure_of(function):
            if not code.is_empty(cell):
                yield cell.cell_contents, f"`{name}`"
        defaults = function.__defaults__ or (), (function.__kwdefaults__ or {}).values()
        for values in (*defaults, vars(function).values()):
            yield from ((x, function.__name__) for x in values)

    def _check(self, part: types.CodeType, outer: tuple[str, ...]) -> None:
        for name in part.co_names:
            if name in _ACTIONS or name.startswith("__"):
                raise _ImpureError(f"uses `{name}`")
            self.writes |= name in _MUTATORS
        for step in dis.get_instructions(part):
            if step.opname in _STATEMENTS:
                raise _ImpureError(_STATEMENTS[step.opname])
            if step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outer:
                raise _ImpureError(f"assigns to `{step.argval}`")
            is_update = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            self.writes |= is_update or step.opname in _ITEM_WRITES


def _has_no_code(cls: type) -> bool:
    """Whether a node's class is ours or a known library's, or holds only data."""
    for base in cls.__mro__:
        if code.is_user_class(base):
            for member in vars(base).values():
                is_function = type(member) is types.FunctionType
                if isinstance(member, (property, functools.cached_property)) or (
                    is_function
                    and member.__code__.co_filename[:8] != "<string>"
                    and code.is_user_namespace(member.__globals__)
                ):
                    return False
        elif not code.is_stock(base.__module__):
            return False
    return True


def _is_from_library(value: Any) -> bool:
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

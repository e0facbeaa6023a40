"""Makes a twin of a function that can be tried on made-up values, unnoticed.

Tracing needs the shapes of a result, and a hook must only ever see real values. The
twin has its own copies of the globals, cells and containers that the function names.
"""

import builtins
import collections
import copy
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._signature import code
from .._tree.specs import atom

_COMPUTING = {"numpy", "scipy", "sklearn", "math", "ml_dtypes", "operator", "_operator"}
# Names by which code reaches the world outside its own objects.
_OUTWARD_NAMES = """
    breakpoint open input exec eval globals __import__ save savez savez_compressed
    savetxt savemat tofile dump memmap random rvs
"""
_OUTWARD = frozenset(_OUTWARD_NAMES.split())
_CONTAINERS = (list, tuple, set, frozenset, collections.deque)
_IMMUTABLE = (complex, slice, np.generic, np.dtype, jax.Array)
_MAX_OBJECTS = 10_000


class _NoTwinError(Exception):
    pass


def twin_of(function: Callable[..., object]) -> Callable[..., object] | None:
    """None if the function names anything that we cannot copy or vouch for."""
    try:
        return _Twins().of(function)
    except (_NoTwinError, RecursionError, TypeError):  # The last is from `deepcopy`.
        return None


class _Twins:
    def __init__(self) -> None:
        self._made: dict[int, object] = {}

    def of(self, value: object) -> Any:
        if atom(value) or isinstance(value, _IMMUTABLE):
            return value
        if id(value) not in self._made:
            if len(self._made) > _MAX_OBJECTS:
                raise _NoTwinError
            self._made[id(value)] = self._make(value)
        return self._made[id(value)]

    def _make(self, value: Any) -> object:
        cls = type(value)
        if cls is np.ndarray:
            return value.copy()
        if cls in _CONTAINERS:
            return cls(map(self.of, value))
        if cls in (dict, collections.OrderedDict, collections.defaultdict):
            twin = value.copy()
            twin.update({key: self.of(item) for key, item in value.items()})
            return twin
        if cls is types.SimpleNamespace:
            return cls(**self.of(vars(value)))
        if cls is functools.partial:
            args, keywords = self.of(value.args), self.of(value.keywords)
            return cls(self.of(value.func), *args, **keywords)
        if value is print:
            return lambda *_, **__: None
        if cls is types.FunctionType and code.is_user_namespace(value.__globals__):
            return self._function(value)
        owner = getattr(value, "__self__", None)
        if code.is_bound_builtin(value):
            return getattr(self.of(owner), value.__name__)
        if cls is types.MethodType:
            return getattr(self.of(owner), _vouched(value.__func__).__name__)
        if code.package_of(cls.__module__) in ("scipy", "sklearn"):
            _vouched(cls)  # An object such as a fitted model, a spline or a tree.
            return copy.deepcopy(value)
        return _vouched(value)

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        namespace = {"__builtins__": vars(builtins) | {"print": self.of(print)}}
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        twin = types.FunctionType(function.__code__, namespace, closure=cells)
        self._made[id(function)] = twin
        for names in map(code.names_in, code.nested_in(function.__code__)):
            if not _OUTWARD.isdisjoint([*names.globals, *names.attributes]):
                raise _NoTwinError
            if not _COMPUTING.issuperset(map(code.package_of, names.imports)):
                raise _NoTwinError
            for name in set(names.globals).intersection(function.__globals__):
                namespace[name] = self.of(function.__globals__[name])
        for cell, (_, original) in zip(cells, code.closure_of(function), strict=True):
            if not code.is_empty(original):
                cell.cell_contents = self.of(original.cell_contents)
        twin.__defaults__ = self.of(function.__defaults__)
        twin.__kwdefaults__ = self.of(function.__kwdefaults__)
        return twin


def _vouched(value: object) -> Any:
    """A module, function or type that only computes."""
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, np.ufunc):
        return value
    elif callable(value):
        module = getattr(value, "__module__", None) or ""
    else:
        raise _NoTwinError
    words = [*module.split("."), getattr(value, "__name__", "")]
    if words[0] not in _COMPUTING | {"builtins"} or not _OUTWARD.isdisjoint(words):
        raise _NoTwinError
    return value

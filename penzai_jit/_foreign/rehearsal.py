"""Makes a twin of a function that can be tried on made-up values, unnoticed.

Tracing needs the shapes of a result, and a hook must only ever see real values. The
twin has its own copies of the globals, cells and containers that the function names.
"""

import builtins
import collections
import copy
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np

from .._base.bytecode import names_in, nested_in
from .._signature import code
from .._tree.specs import atom

_COMPUTING = {"numpy", "scipy", "sklearn", "math", "ml_dtypes", "operator", "_operator"}
_TORCH = {"torch", "einops"}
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


def twin_of(
    function: Callable[..., object], parts: Sequence[object] = ()
) -> Callable[..., object] | None:
    """None if the function names anything that we cannot copy or vouch for.

    A torch hook is given the `parts` of its module, which it may then name, and torch.
    The caller protects those, and torch's generators.
    """
    try:
        return _Twins(parts).of(function)
    except (_NoTwinError, RecursionError, TypeError):  # The last is from `deepcopy`.
        return None


class _Twins:
    def __init__(self, parts: Sequence[object]) -> None:
        self._made: dict[int, object] = {id(x): x for x in parts}
        self._packages = _COMPUTING | (_TORCH if parts else set())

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
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
            return cast(Any, value).detach().clone()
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
        if cls is types.MethodType and code.is_user_class(type(owner)):
            return cls(self.of(value.__func__), self.of(owner))
        if code.is_user_class(cls) and cls.__bases__ == (object,):
            return self._instance(value)
        if cls is types.MethodType:
            return getattr(self.of(owner), self._vouched(value.__func__).__name__)
        if code.package_of(cls.__module__) in ("scipy", "sklearn"):
            self._vouched(cls)  # An object such as a fitted model, a spline or a tree.
            return copy.deepcopy(value)
        return self._vouched(value)

    def _instance(self, value: object) -> object:
        members = {
            name: member
            for name, member in vars(type(value)).items()
            if name == "__call__" or not name.startswith("__")
        }
        cls = type(type(value).__name__, (), {})
        self._made[id(value)] = twin = cls()
        for name, member in members.items():
            setattr(cls, name, self.of(member))
        vars(twin).update({name: self.of(x) for name, x in vars(value).items()})
        return twin

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        namespace = {"__builtins__": vars(builtins) | {"print": self.of(print)}}
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        twin = types.FunctionType(function.__code__, namespace, closure=cells)
        self._made[id(function)] = twin
        for names in map(names_in, nested_in(function.__code__)):
            if not _OUTWARD.isdisjoint([*names.globals, *names.attributes]):
                raise _NoTwinError
            if not self._packages.issuperset(map(code.package_of, names.imports)):
                raise _NoTwinError
            for name in set(names.globals).intersection(function.__globals__):
                namespace[name] = self.of(function.__globals__[name])
        for cell, (_, original) in zip(cells, code.closure_of(function), strict=True):
            if not code.is_empty(original):
                cell.cell_contents = self.of(original.cell_contents)
        twin.__defaults__ = self.of(function.__defaults__)
        twin.__kwdefaults__ = self.of(function.__kwdefaults__)
        return twin

    def _vouched(self, value: object) -> Any:
        """A module, function or type that only computes."""
        if isinstance(value, types.ModuleType):
            module = value.__name__
        elif isinstance(value, np.ufunc):
            return value
        elif hasattr(value, "register_forward_hook") and not isinstance(value, type):
            raise _NoTwinError  # A torch module has state and hooks of its own.
        elif callable(value):
            module = getattr(value, "__module__", None) or ""
        else:
            raise _NoTwinError
        words = [*module.split("."), getattr(value, "__name__", "")]
        if words[0] not in self._packages | {"builtins"} or not _OUTWARD.isdisjoint(
            words
        ):
            raise _NoTwinError
        return value

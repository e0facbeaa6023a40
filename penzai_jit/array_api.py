"""Compiles an array-API function for whichever library its arguments belong to."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._base.aliases import Args, Kwargs
from ._base.errors import expect, require
from ._base.tracebacks import warn
from ._tree.places import Place
from ._wrappers.jitted import Jitted

__all__ = ["jit"]

T = TypeVar("T")
_Function = Callable[..., Any]

_NAMES = ("numpy", "jax", "torch", "cupy", "dask")


def jit(
    decorator: _Function | Mapping[str, _Function] | None = None,
    /,
    *,
    fail_on_error: bool = False,
    rerun_on_error: bool = False,
    decorator_args: Mapping[str, Sequence[object]] | None = None,
    decorator_kwargs: Mapping[str, Mapping[str, object]] | None = None,
) -> Any:
    """Decorates a function so that it is compiled for the library of its arguments.

    Use it as `@jit` or `@jit(...)`. By default JAX arrays get `jax.jit` and tensors get
    `torch.compile`. NumPy, CuPy and Dask get nothing, and any other namespace gets its
    own `jit` if it has one. A call without arrays runs the function as it is.

    Args:
        decorator: Other decorators, by library: "numpy", "jax", "torch", "cupy", "dask"
            or the name of another array-API module.
        fail_on_error: Whether a decorator that cannot be applied raises a
            `RuntimeError`. By default it warns, and the function runs as it is.
        rerun_on_error: Whether a compiled call that fails is run again as it is. If
            that succeeds there is one warning, and such calls are not compiled again.
        decorator_args: By library, what to pass to its decorator after the function.
        decorator_kwargs: By library, the keywords to pass to its decorator.

    Examples:
        >>> double = pj.array_api.jit(lambda a: a * 2)
        >>> assert double(jnp.ones(())) == double(np.ones(())) == 2
    """
    decorators = None if callable(decorator) else decorator
    options = _OptionsByLibrary(
        decorators=_by_library("decorator", decorators),
        args=_by_library("decorator_args", decorator_args),
        kwargs=_by_library("decorator_kwargs", decorator_kwargs),
    )

    def decorate(function: _Function) -> _Function:
        dispatch = _Dispatcher(
            function,
            options,
            fail_on_error=fail_on_error,
            rerun_on_error=rerun_on_error,
        )
        return functools.wraps(function)(lambda *args, **kwargs: dispatch(args, kwargs))

    return decorate(decorator) if callable(decorator) else decorate


def _by_library(what: str, mapping: Mapping[str, T] | None) -> dict[str, T]:
    expected = 'a dict from library to option, such as {"jax": ...}'
    expect(mapping is None or isinstance(mapping, Mapping), what, expected, mapping)
    for name in mapping or ():
        module = sys.modules.get(name)
        if name not in _NAMES and not hasattr(module, "__array_api_version__"):
            raise ValueError(
                f"{what} has the key {name!r}, which names no array library.\nUse one "
                f"of {', '.join(map(repr, _NAMES))}, or the name of an array-API "
                "module that has been imported."
            )
    return dict(mapping or {})


class _OptionsByLibrary(NamedTuple):
    """The decorators that the user has chosen and their arguments, by library."""

    decorators: dict[str, _Function]
    args: dict[str, Sequence[object]]
    kwargs: dict[str, Mapping[str, object]]


class _Dispatcher:
    """Calls a function as compiled for its arguments' library, on first use."""

    def __init__(
        self,
        function: _Function,
        options: _OptionsByLibrary,
        *,
        fail_on_error: bool,
        rerun_on_error: bool,
    ) -> None:
        self._function = function
        self._options = options
        self._fail_on_error = fail_on_error
        self._rerun_on_error = rerun_on_error
        self._title = getattr(function, "__qualname__", repr(function))
        self._compiled: dict[str, _Function] = {}
        self._lock = threading.RLock()

    def __call__(self, args: Args, kwargs: Kwargs) -> object:
        function = self._function
        namespace = _namespace_of((args, kwargs))
        if namespace is None:
            return function(*args, **kwargs)
        name = _name_of(namespace)
        with self._lock:
            if name not in self._compiled:
                self._compiled[name] = self._decorated(name, namespace)
        compiled = self._compiled[name]
        if compiled is function or not self._rerun_on_error:
            return compiled(*args, **kwargs)
        try:
            return compiled(*args, **kwargs)
        except Exception as error:
            reason = _first_line(error)
        result = function(*args, **kwargs)  # If this raises too, the error is real.
        self._compiled[name] = function
        _warn(f"{self._title} failed when compiled for {name} ({reason})")
        return result

    def _decorated(self, name: str, namespace: ModuleType) -> _Function:
        options = self._options
        decorator = options.decorators.get(name) or _default_decorator(name, namespace)
        args = options.args.get(name, ())
        kwargs = options.kwargs.get(name, {})
        try:
            if decorator is None:
                if args or kwargs:
                    raise TypeError("it has options, but no decorator to give them to")
                return self._function
            compiled = decorator(self._function, *args, **kwargs)
        except Exception as error:
            reason = _first_line(error)
            problem = f"{self._title} cannot be compiled for {name} ({reason})"
            if self._fail_on_error:
                raise RuntimeError(f"{problem}.") from error
            _warn(problem)
            return self._function
        if "numba" in sys.modules:
            _teach_numba()
        return compiled


def _warn(problem: str) -> None:
    warn(f"{problem}, so it runs uncompiled.", RuntimeWarning)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _namespace_of(tree: object) -> ModuleType | None:
    compat = require("array_api_compat", "array-api")
    leaves = [place.node for place in Place(tree).leaves()]
    arrays = [x for x in leaves if compat.is_array_api_obj(x)]
    if not arrays:
        return None
    # NumPy's scalars and arrays also serve as constants beside other libraries' arrays.
    others = [x for x in arrays if not isinstance(x, (np.ndarray, np.generic))]
    return compat.array_namespace(*(others or arrays))


def _name_of(namespace: ModuleType) -> str:
    name = namespace.__name__.removeprefix("array_api_compat.")
    package = name.partition(".")[0]
    return package if package in _NAMES else name


def _default_decorator(name: str, namespace: ModuleType) -> _Function | None:
    if name == "jax":
        return _jax_jit
    if name == "torch":
        return _torch_compile
    return None if name in _NAMES else getattr(namespace, "jit", None)


def _jax_jit(function: _Function, *args: object, **kwargs: object) -> _Function:
    """`jax.jit`. Without options it takes any argument, and keeps non-arrays static."""
    if args or kwargs:
        return sys.modules["jax"].jit(function, *args, **kwargs)
    return Jitted(function, regions=None)


def _torch_compile(function: _Function, *args: object, **kwargs: object) -> _Function:
    """`torch.compile`, without its warnings about the caches in `array_namespace`."""
    compiled = sys.modules["torch"].compile(function, *args, **kwargs)
    is_first = True

    def run(*args: object, **kwargs: object) -> object:
        nonlocal is_first
        if not is_first:
            return compiled(*args, **kwargs)
        is_first = False
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"Dynamo .*lru_cache.*'_helpers\.py")
            return compiled(*args, **kwargs)

    return run


@functools.cache
def _teach_numba() -> None:
    """Makes `array_namespace(...)` mean NumPy inside a function that numba compiles."""
    from numba.extending import overload

    @overload(sys.modules["array_api_compat"].array_namespace)
    def _array_namespace(*arrays: object) -> _Function:
        def numpy(*arrays: object) -> ModuleType:
            return np

        return numpy

"""Tells the user's code from libraries' code.

The standard library, JAX, NumPy, Penzai and Equinox are called *stock*. We know that
their code has no side effects that matter to a trace, so it is never watched.
"""

import functools
import os
import pathlib
import sys
import sysconfig
import types
from typing import Any

Namespace = dict[str, Any]
"""The globals of a module, or the `__dict__` of a function."""

# These are libraries even when installed from a checkout.
_KNOWN_LIBRARIES = frozenset(
    {"equinox", "jax", "jaxlib", "numpy", "penzai", "penzai_jit", "treescope"}
    | {"opt_einsum", "wadler_lindig"}  # Parts of `jnp.einsum` and of Equinox's `repr`.
)
# None of these computes from a label, a group's name or the order of named axes. So
# layers that run only stock code can share a trace even though those differ.
_STOCK = _KNOWN_LIBRARIES | sys.stdlib_module_names | {"ml_dtypes"}
_STDLIB = os.path.join(os.path.realpath(sysconfig.get_path("stdlib")), "")


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def is_user_namespace(namespace: Namespace) -> bool:
    """Whether these are the globals of a notebook, script or uninstalled module."""
    file = namespace.get("__file__")
    if file is None:  # A namespace package has folders in place of a file.
        file = next(iter(namespace.get("__path__", ())), None)
    return _is_user(namespace.get("__name__"), file)


def is_user_class(cls: type) -> bool:
    name = cls.__module__
    module = sys.modules.get(name) if isinstance(name, str) else None
    if name in ("abc", "types") and getattr(module, cls.__name__, None) is not cls:
        return True  # Classes made by calling a metaclass take its module's name.
    return _is_user(name, getattr(module, "__file__", None))


@functools.lru_cache(maxsize=4096)
def _is_user(name: object, file: str | None) -> bool:
    package = package_of(name)
    if package == "__main__":
        return True
    if package in _KNOWN_LIBRARIES:
        return False
    if file is None:
        is_generated = package.startswith("namedtuple_")
        return not (is_generated or package in sys.stdlib_module_names)
    folders = file.replace("\\", "/").split("/")
    if "site-packages" in folders or "dist-packages" in folders:
        return False
    return not (
        os.path.realpath(file).startswith(_STDLIB) or _is_installed(package, file)
    )


def _is_installed(package: str, file: str) -> bool:
    """Whether an installer has put it into another folder, as `pip --target` does."""
    path = pathlib.Path(file)
    tops = [x for x in (path, *path.parents) if x.name.partition(".")[0] == package]
    return any(top.name in _installed_in(top.parent) for top in tops)


@functools.lru_cache(maxsize=256)
def _installed_in(folder: pathlib.Path) -> frozenset[str]:
    """The files and folders here that a distribution beside them lists as its own."""
    infos = list(folder.glob("*.dist-info"))
    if not infos:
        return frozenset()
    from importlib.metadata import Distribution  # A slow import.

    listings = (Distribution.at(info).files or () for info in infos)
    return frozenset(file.parts[0] for files in listings for file in files)


def is_stock(module_name: object) -> bool:
    return package_of(module_name) in _STOCK


def is_stock_namespace(namespace: Namespace) -> bool:
    return is_stock(namespace.get("__name__")) and not is_user_namespace(namespace)


def is_bound_builtin(value: Any) -> bool:
    """Whether it is a method like `items.append`, and not a function like `len`."""
    if type(value) not in (types.BuiltinMethodType, types.MethodWrapperType):
        return False
    return not isinstance(value.__self__, (types.ModuleType, types.NoneType))

"""Tells the user's code from libraries', and reads what a piece of code names."""

import collections
import dis
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

# These are libraries even when installed from a checkout.
_KNOWN_LIBRARIES = frozenset(
    {"equinox", "jax", "jaxlib", "numpy", "penzai", "penzai_jit", "treescope"}
)
# None of these computes from a label, a group's name or the order of named axes.
_STOCK = _KNOWN_LIBRARIES | sys.stdlib_module_names | {"ml_dtypes"}
_STDLIB = os.path.join(os.path.realpath(sysconfig.get_path("stdlib")), "")


def package_of(module_name: object) -> str:
    return module_name.partition(".")[0] if isinstance(module_name, str) else ""


def is_user_namespace(namespace: dict[str, Any]) -> bool:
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
    installed = "site-packages" in folders or "dist-packages" in folders
    return not installed and not os.path.realpath(file).startswith(_STDLIB)


def is_stock(module_name: object) -> bool:
    return package_of(module_name) in _STOCK


def is_stock_namespace(namespace: dict[str, Any]) -> bool:
    return is_stock(namespace.get("__name__")) and not is_user_namespace(namespace)


class Names(NamedTuple):
    """What one code object names, apart from the code nested in it."""

    globals: tuple[str, ...]
    cells: frozenset[str]
    attributes: frozenset[str]
    """Attribute names, and strings that `getattr` might be given."""
    imports: tuple[str, ...]  # A relative one starts with dots.
    stores: frozenset[str]
    """The globals, cells and attributes that it sets or deletes, and "[]" for items."""


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    global_names: dict[str, None] = {}
    cells, imports, stores = set(), [], set()
    attributes = {const for const in code.co_consts if type(const) is str}
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    for position, instruction in enumerate(steps):
        op, name = instruction.opname, instruction.argval
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            global_names[name] = None
        elif op.startswith("LOAD") and op.endswith("DEREF"):
            cells.add(name)
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(name)
        elif op == "IMPORT_NAME":
            imports.append("." * steps[position - 2].argval + name)
            attributes.update(name.split("."))
        elif op.startswith(("STORE", "DELETE")) and "FAST" not in op:
            stores.add(name or "[]")
    loads = tuple(global_names), frozenset(cells), frozenset(attributes), tuple(imports)
    return Names(*loads, frozenset(stores))


def rebound_cells(code: types.CodeType) -> set[str]:
    """The variables that it shares with closures, and assigns twice or in a loop."""
    steps = list(dis.get_instructions(code))
    loops = [range(x.argval, x.offset) for x in steps if x.opname == "JUMP_BACKWARD"]
    counts = collections.Counter(code.co_varnames[: code.co_argcount])
    for step in steps:
        if step.opname == "STORE_DEREF":
            counts[step.argval] += 1 + any(step.offset in loop for loop in loops)
    return {name for name, count in counts.items() if count > 1}


def nested_in(code: types.CodeType) -> Iterator[types.CodeType]:
    """`code`, and that of the lambdas and functions defined inside it."""
    yield code
    for const in code.co_consts:
        if type(const) is types.CodeType:
            yield from nested_in(const)


def is_bound_builtin(value: object) -> bool:
    """Whether it is a method like `items.append`, and not a function like `len`."""
    if type(value) is not types.BuiltinMethodType:
        return False
    return not isinstance(value.__self__, (types.ModuleType, type(None)))


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def is_empty(cell: types.CellType) -> bool:
    try:
        _ = cell.cell_contents
    except ValueError:
        return True
    return False


def cell_contents(function: types.FunctionType) -> list[object]:
    return [x.cell_contents for x in function.__closure__ or () if not is_empty(x)]

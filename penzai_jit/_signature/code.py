"""Tells the user's code from libraries', and reads what a piece of code names."""

import dis
import functools
import itertools
import os
import sys
import sysconfig
import types
from collections.abc import Container, Iterator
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


class Loads(NamedTuple):
    """What one code object loads, apart from the code nested in it."""

    globals: tuple[str, ...]
    cells: frozenset[str]
    attributes: frozenset[str]
    """Attribute names, and strings that `getattr` might be given."""
    imports: tuple[str, ...]
    reads_exact_type: bool
    """Whether it calls `type` for more than the name."""


_TYPE_AS_TEXT = frozenset({"__name__", "__qualname__"})


@functools.lru_cache(maxsize=4096)
def loads_in(code: types.CodeType) -> Loads:
    global_names: dict[str, None] = {}
    cells, imports = set(), []
    attributes = {const for const in code.co_consts if type(const) is str}
    instructions = list(dis.get_instructions(code))
    reads_exact_type = False
    for position, instruction in enumerate(instructions):
        op, name = instruction.opname, instruction.argval
        if op in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            global_names[name] = None
            if name == "type" and not _becomes_text(instructions[position + 1 :]):
                reads_exact_type = True
        elif op.startswith("LOAD") and op.endswith("DEREF"):
            cells.add(name)
        elif op in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(name)
        elif op == "IMPORT_NAME":
            imports.append(name)
    found = tuple(global_names), frozenset(cells), frozenset(attributes), tuple(imports)
    return Loads(*found, reads_exact_type)


def _becomes_text(following: list[dis.Instruction]) -> bool:
    for call, after in itertools.pairwise(following):
        if call.opname == "CALL":
            return after.opname.startswith("FORMAT") or (
                after.opname == "LOAD_ATTR" and after.argval in _TYPE_AS_TEXT
            )
    return False


def nested_loads(
    code: types.CodeType, skip: Container[types.CodeType] = ()
) -> Iterator[Loads]:
    """The loads of `code` and of the lambdas and functions defined inside it."""
    yield loads_in(code)
    for const in code.co_consts:
        if type(const) is types.CodeType and const not in skip:
            yield from nested_loads(const, skip)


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

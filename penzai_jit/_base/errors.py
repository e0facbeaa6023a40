"""Errors that many places give in the same words."""

import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from .aliases import AxisNames

TURN_ON_X64 = 'jax.config.update("jax_enable_x64", True)'


def expect(
    ok: object,
    name: str,
    expected: str,
    value: object,
    fix: str = "",
    error: type[Exception] = TypeError,
) -> None:
    """Refuses the argument `name` unless it is `ok`."""
    if not ok:
        raise error(f"{name} must be {expected}, not {value!r}.\n{fix}".rstrip())


def expect_one_of(choices: Sequence[str], name: str, value: object) -> None:
    listed = ", ".join(f'"{choice}"' for choice in choices)
    ok = isinstance(value, str) and value in choices
    expect(ok, name, f"one of {listed}", value, error=ValueError)


def axis_names(names: Any, what: str) -> AxisNames:
    names = [names] if isinstance(names, str) else names
    ok = isinstance(names, (list, tuple)) and all(isinstance(x, str) for x in names)
    expected = 'distinct axis names, such as ("seq", "embedding")'
    expect(ok and len(set(names)) == len(names), what, expected, names)
    return tuple(names)


def require(module: str, *extras: str) -> ModuleType:
    """Imports an optional module, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        commands = " or ".join(f'`pip install "penzai-jit[{x}]"`' for x in extras)
        raise ImportError(
            f"This needs {module}, which could not be imported ({error}).\n"
            f"Install it with {commands}.",
            name=error.name,
        ) from error

"""Errors that many places give in the same words."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from .aliases import AxisNames

TURN_ON_X64 = 'jax.config.update("jax_enable_x64", True)'

_MAX_SHOWN_LENGTH = 160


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
        raise error(f"{_refusal(name, expected, value)}\n{fix}".rstrip())


def _refusal(name: str, expected: str, value: object) -> str:
    return f"{name} must be {expected}, not {brief(value)}."


def brief(value: object) -> str:
    """A value's `repr` if that is a short line, and otherwise what sort it is."""
    text = repr(value)
    if len(text) <= _MAX_SHOWN_LENGTH and "\n" not in text:
        return text
    if isinstance(value, (str, bytes)):
        return f"{text[:_MAX_SHOWN_LENGTH]}..."
    sort = _a_value_of(type(value))
    if isinstance(value, (list, tuple)) and value:
        return f"{sort} of {len(value)} that starts with {brief(value[0])}"
    shape = getattr(value, "shape", None)
    return f"{sort} of shape {shape}" if isinstance(shape, tuple) else sort


def _a_value_of(cls: type) -> str:
    article = "an" if cls.__name__[0] in "AEIOUaeio" else "a"
    return f"{article} {cls.__name__}"


def expect_one_of(choices: Sequence[str], name: str, value: object) -> None:
    listed = ", ".join(f'"{choice}"' for choice in choices)
    ok = isinstance(value, str) and value in choices
    expect(ok, name, f"one of {listed}", value, error=ValueError)


def axis_names(names: object, what: str) -> AxisNames:
    """Checks the argument `what`, which is one axis name or several."""
    if isinstance(names, str):
        return (names,)
    if not isinstance(names, (list, tuple)) or not _are_distinct_strings(names):
        expected = 'distinct axis names, such as ("seq", "embedding")'
        raise TypeError(_refusal(what, expected, names))
    return tuple(names)


def _are_distinct_strings(items: Sequence[object]) -> bool:
    are_strings = all(isinstance(item, str) for item in items)
    return are_strings and len(set(items)) == len(items)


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

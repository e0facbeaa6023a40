"""Says what a callable refers to, and walks from there to all that it can reach.

    def make(gain):
        def scale(x, shift=1.0):
            return x * gain * RATE + shift
        return scale

Here `scale` refers to `gain` by a closure cell, to 1.0 by a default, and to `RATE` as a
global. `references` lists the first two, and `named_globals` the last. A `partial` or a
method refers to the function that it calls, and to the values that it adds to the call.

A search hands `walk` its own policy: a function that says which of these to follow from
a value. A snapshot has to record each place on a guard before it reads the value there.
So it takes the places themselves, which are `closure_of`, `DEFAULTS` and `PARTS`.
"""

import builtins
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from . import code
from .bytecode import nested_in

DEFAULTS = ("__defaults__", "__kwdefaults__")
"""The attributes in which a function keeps its defaults."""

PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    functools.cached_property: ("func",),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}
"""Python's own wrappers of functions, with the attributes that hold their content."""

_NOTHING: Mapping[str, object] = types.MappingProxyType({})


class References(NamedTuple):
    """The values that one callable holds, by the way in which it holds them.

    Attributes:
        callees: What it hands a call to: the function of a method or a `partial`, and
            the `__call__` of an object whose class is the user's.
        owners: The object that it is bound to, if it is a method.
        args: The arguments that it supplies: a `partial`'s, or a function's defaults.
        kwargs: The keyword arguments that it supplies in the same way.
        cells: A function's closure variables, apart from those that have no value.
        attributes: Its `__dict__`, which has `__wrapped__` if a decorator has made it.
        fields: The values of a dataclass's fields, which may be kept in slots.
    """

    callees: Sequence[object] = ()
    owners: Sequence[object] = ()
    args: Sequence[object] = ()
    kwargs: Mapping[str, object] = _NOTHING
    cells: Mapping[str, object] = _NOTHING
    attributes: Mapping[str, object] = _NOTHING
    fields: Sequence[object] = ()

    def arguments(self) -> list[object]:
        """The values of `args` and of `kwargs`."""
        return [*self.args, *self.kwargs.values()]


def references(value: object) -> References:
    """What a callable refers to, apart from globals."""
    if isinstance(value, types.FunctionType):
        return References(
            args=value.__defaults__ or (),
            kwargs=value.__kwdefaults__ or _NOTHING,
            cells=_closure_values(value),
            attributes=vars(value),
        )
    if isinstance(value, types.MethodType):
        return References(callees=[value.__func__], owners=[value.__self__])
    if isinstance(value, types.BuiltinMethodType):
        # The `__self__` of a plain built-in function, such as `len`, is its module.
        is_bound = not isinstance(value.__self__, (types.ModuleType, types.NoneType))
        return References(owners=[value.__self__] if is_bound else [])
    if isinstance(value, functools.partial):
        return References(
            callees=[value.func, *_users_call_method(value)],
            args=value.args,
            kwargs=value.keywords,
            attributes=vars(value),
        )
    return References(
        callees=_users_call_method(value),
        attributes=getattr(value, "__dict__", _NOTHING),
        fields=_field_values(value),
    )


def _users_call_method(value: object) -> list[object]:
    """The `__call__` of a value's class, if it has one and the class is the user's."""
    if callable(value) and code.is_user_class(type(value)):
        return [type(value).__call__]
    return []


def _field_values(value: object) -> list[object]:
    cls = type(value)
    if not dataclasses.is_dataclass(cls):
        return []
    return [getattr(value, field.name, None) for field in dataclasses.fields(cls)]


def _closure_values(function: types.FunctionType) -> dict[str, object]:
    values = {}
    for name, cell in closure_of(function):
        try:
            values[name] = cell.cell_contents
        except ValueError:
            continue
    return values


def closure_of(function: types.FunctionType) -> Iterator[tuple[str, types.CellType]]:
    """The name and the cell of each of a function's closure variables."""
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


def is_empty(cell: types.CellType) -> bool:
    """Whether a closure variable has been deleted, or has yet to be assigned."""
    try:
        _ = cell.cell_contents
    except ValueError:
        return True
    return False


def value_in(cell: types.CellType, default: object) -> object:
    """A cell's value, or `default` if it is empty."""
    try:
        return cell.cell_contents
    except ValueError:
        return default


def captures_values(function: types.FunctionType) -> bool:
    """Whether a function has a closure or a default."""
    return bool(
        function.__closure__ or function.__defaults__ or function.__kwdefaults__
    )


def names_used_by(function: types.FunctionType) -> list[str]:
    """The names of globals and attributes in a function, nested code included."""
    return [name for part in nested_in(function.__code__) for name in part.co_names]


def named_globals(function: types.FunctionType) -> dict[str, object]:
    """The globals and builtins that a function may use, by name.

    An attribute's name counts too, as `module.RATE` may be a way to the same global.
    """
    values = {}
    for name in names_used_by(function):
        if name in function.__globals__:
            values[name] = function.__globals__[name]
        elif name in vars(builtins):
            values[name] = vars(builtins)[name]
    return values


def referents(value: object) -> list[object]:
    """All that any object holds, as the garbage collector sees it.

    There are two differences. A function does not lead to its globals, which would lead
    to the whole program. An object of the user's leads to its class's `__call__`.
    """
    if type(value) is not types.FunctionType:
        return gc.get_referents(value) + _users_call_method(value)
    held = references(value)
    return [*held.cells.values(), *held.arguments(), *held.attributes.values()]


def walk(
    roots: Iterable[object],
    follow: Callable[[object], Iterable[object]],
    *,
    max_depth: int | None = None,
) -> Iterator[object]:
    """Yields the roots and all that they lead to: each object once, the nearest first.

    Args:
        roots: Where to start. They have depth 0.
        follow: Gives the objects that one leads to, or none to stop there.
        max_depth: The depth of the last objects to yield, if there is a limit.
    """
    seen: dict[int, object] = {}  # The values keep their ids from being reused.
    level = list(roots)
    depth = 0
    while level:
        next_level: list[object] = []
        for value in level:
            if id(value) in seen:
                continue
            seen[id(value)] = value
            yield value
            if depth != max_depth:
                next_level += follow(value)
        level = next_level
        depth += 1

"""Finds the class that has taken another's place, as when a cell is run again.

A name is enough for a class at the top of a module. But a function makes a new class
of one name on each call, and those need not be versions of one another:

    def scaling(gain):
        class Scale(eqx.Module):
            def __call__(self, x):
                return x * gain
        return Scale

`scaling(3)` is not a newer `scaling(2)`. So such a class gives way only to one that was
made from equal values, which show in its closures, its attributes and its bases.
"""

import dataclasses
import inspect
import sys
import types
from collections.abc import Iterator

from .._edits.after import After, subclass_of
from .._signature import code, reach
from .._signature.bytecode import nested_in
from .._signature.guard import members_of
from .._signature.snapshot import Snapshot
from .._signature.traced_code import NO_CODE


class NoCounterpartError(Exception):
    """A class's function has been defined again, and has made no class like it."""


def latest(cls: type) -> type:
    """The newest version of a class, which may be the class itself."""
    if _is_extended(cls):
        return subclass_of(latest(cls.__bases__[1]))
    if not code.is_user_class(cls):
        return cls
    named = _look_up(cls.__module__, cls.__qualname__)
    if named is cls:
        return cls
    if isinstance(named, type) and _are_namesakes(named, cls):
        if _is_redefinition(cls, named):
            return named
    return _latest_from_function(cls)


def _latest_from_function(cls: type) -> type:
    """The newest version of a class that a function has made."""
    later = _later_namesakes(cls)
    alike = [other for other in later if _Comparison().are_alike(cls, other)]
    if not later or not _has_old_code(cls, newest=later[-1]):
        copies = [
            other
            for other in alike
            if _have_same_methods(other, cls) and _names_in(other) == _names_in(cls)
        ]
        return copies[-1] if copies else cls
    current = [other for other in alike if not _has_old_code(other, newest=later[-1])]
    if current and all(_have_same_methods(other, current[-1]) for other in current):
        return current[-1]
    raise NoCounterpartError


def _is_extended(cls: type) -> bool:
    """Whether it is the subclass that `pj.after` has made of another class."""
    return issubclass(cls, After) and not cls.__module__.startswith("penzai_jit")


def _look_up(module: str, qualified_name: str) -> object:
    value: object = sys.modules.get(module)
    for part in qualified_name.split("."):
        value = getattr(value, part, None)
    return value


def _are_namesakes(a: type, b: type) -> bool:
    have_one_name = (a.__module__, a.__qualname__) == (b.__module__, b.__qualname__)
    return have_one_name and not (_is_extended(a) or _is_extended(b))


def _users_subclasses(cls: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in filter(code.is_user_class, subclasses):
        yield subclass
        yield from _users_subclasses(subclass)


def _later_namesakes(cls: type) -> list[type]:
    """The newer classes of the same name. A base lists subclasses from the oldest."""
    base = next(x for x in cls.__mro__ if not code.is_user_class(x))
    relatives = dict.fromkeys(_users_subclasses(base))
    namesakes = [x for x in relatives if _are_namesakes(x, cls)]
    return namesakes[namesakes.index(cls) + 1 :] if cls in namesakes else []


def _function_of(member: object) -> object:
    """The function behind a property or a decorator, or else the member itself."""
    if isinstance(member, property):
        member = member.fget
    if callable(member) or isinstance(member, classmethod):
        return member if isinstance(member, type) else inspect.unwrap(member)  # type: ignore[arg-type]
    return member


def _methods_of(cls: type) -> list[types.FunctionType]:
    """The methods that the user has written, without those that `dataclass` adds."""
    functions = map(_function_of, members_of(cls).values())
    return [
        function
        for function in functions
        if type(function) is types.FunctionType
        and code.is_user_namespace(function.__globals__)
        and not function.__code__.co_qualname.startswith("__create_fn__")
    ]


def _codes_of(cls: type) -> set[int]:
    """The ids of its methods' code. Running a `class` statement again reuses that."""
    return {id(method.__code__) for method in _methods_of(cls)}


def _have_same_methods(a: type, b: type) -> bool:
    return _codes_of(a) == _codes_of(b)


def _is_redefinition(old: type, new: type) -> bool:
    """Whether two namesakes come from two runs of a cell, and not from one function."""
    is_named = any(x is _look_up(x.__module__, x.__qualname__) for x in (old, new))
    return is_named and not (_codes_of(old) and _have_same_methods(old, new))


def _has_old_code(cls: type, newest: type) -> bool:
    """Whether the function that made a class has been defined again since."""
    maker_name = cls.__qualname__.partition(".<locals>")[0]
    maker = _function_of(_look_up(cls.__module__, maker_name))
    current = _codes_of(newest)
    if type(maker) is types.FunctionType:
        current |= set(map(id, nested_in(maker.__code__)))
    prefix = f"{cls.__qualname__}."
    codes = [method.__code__ for method in _methods_of(cls)]
    written_inside = {id(x) for x in codes if x.co_qualname.startswith(prefix)}
    return bool(written_inside) and current.isdisjoint(written_inside)


def _names_in(cls: type) -> set[str]:
    return members_of(cls).keys() | vars(cls).get("__annotations__", {}).keys()


def _inputs_of_class(cls: type) -> dict[str, object]:
    """The values that a class may have got from the call that made it."""
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    field_names = {field.name for field in fields}
    methods = _methods_of(cls)
    inputs: dict[str, object] = {"bases": cls.__bases__}
    for name, member in members_of(cls).items():
        function = _function_of(member)
        is_method = any(function is method for method in methods)
        is_added = name.startswith(("__", "_pytree"))  # By Python or by NNX.
        if is_method or not (is_added or name in field_names):
            inputs[name] = function
    return inputs


def _inputs_of_function(function: types.FunctionType) -> dict[str, object]:
    """The values that a function may have got from the call that made it."""
    held = reach.references(function)
    inputs: dict[str, object] = {"defaults": (held.args, held.kwargs)}
    for name, value in held.cells.items():
        if name != "__class__":
            inputs[f"closure variable {name}"] = value
    return inputs


class _Comparison:
    """Compares what two classes were made from, apart from edits to their code."""

    def __init__(self) -> None:
        self._pairs: dict[tuple[int, int], object] = {}  # A class may refer to itself.

    def are_alike(self, old: object, new: object) -> bool:
        if old is new or (id(old), id(new)) in self._pairs:
            return True
        self._pairs[id(old), id(new)] = old, new
        if isinstance(old, type) and isinstance(new, type):
            if not _are_namesakes(old, new):
                return False
            if _is_redefinition(old, new):
                return True
            return self._inputs_agree(_inputs_of_class(old), _inputs_of_class(new))
        if type(old) is types.FunctionType and type(new) is types.FunctionType:
            if not _is_version_of(old, new):
                return False
            old_inputs = _inputs_of_function(old)
            return self._inputs_agree(old_inputs, _inputs_of_function(new))
        if type(old) in (tuple, list) and type(new) is type(old):
            assert isinstance(old, (tuple, list)) and isinstance(new, (tuple, list))
            return len(old) == len(new) and all(map(self.are_alike, old, new))
        # Equal keys are one object, for as long as either is alive.
        old_content = Snapshot([old], (), {}, NO_CODE)
        return old_content.key is Snapshot([new], (), {}, NO_CODE).key

    def _inputs_agree(self, old: dict[str, object], new: dict[str, object]) -> bool:
        """An edit may have added or removed inputs, so only those of both count."""
        names = old.keys() & new.keys()
        return all(self.are_alike(old[name], new[name]) for name in names)


def _is_version_of(old: types.FunctionType, new: types.FunctionType) -> bool:
    """Lambdas all have one name, so only their instructions tell them apart."""
    if (old.__module__, old.__qualname__) != (new.__module__, new.__qualname__):
        return False
    parts = ("co_code", "co_consts", "co_names") if old.__name__ == "<lambda>" else ()
    return all(getattr(old.__code__, x) == getattr(new.__code__, x) for x in parts)

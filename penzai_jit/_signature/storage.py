"""Says where Python keeps an object's state: in a dict, in slots, or in C."""

import gc
import threading
import types
from typing import Any

_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


def is_defined_in_python(cls: type) -> bool:
    return cls.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def built_in_base(cls: type) -> type:
    """The nearest of a class and its bases that is defined in C."""
    return next(base for base in cls.__mro__ if not is_defined_in_python(base))


def dict_of(value: object) -> object:
    """An object's `__dict__` or None. It does not ask a `__getattr__` to supply one."""
    if type(value).__dictoffset__ or isinstance(value, threading.local):
        return getattr(value, "__dict__", None)
    return None


def slots_of(cls: type) -> list[str]:
    """The names of the slots that a class and its bases have declared in Python."""
    return [
        name
        for base in cls.__mro__
        if is_defined_in_python(base) and "__slots__" in vars(base)
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    ]


def referent_of(proxy: Any) -> object:
    """The object behind a `weakref.proxy`, or None if it has died."""
    try:
        return proxy.__getattribute__.__self__
    except ReferenceError:
        return None
    except AttributeError:  # It stands for a class, whose methods are not bound.
        return proxy.__mro__[0]


def dict_behind(view: object) -> dict[object, object]:
    """The dict behind `d.values()`. Its `.mapping` is a proxy, which no write names."""
    return next(x for x in gc.get_referents(view) if isinstance(x, dict))

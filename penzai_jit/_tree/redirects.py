"""Makes a variable act as its traced copy.

A trace works on copies of the variables in its tree. Code that reaches a variable some
other way, through a global or a closure, holds the original. For the length of the
trace, and on the tracing thread alone, such an original acts as its copy.
"""

import functools
import threading
from collections.abc import Container, Sequence
from typing import TypeAlias

from .._base.internals import RAW_VALUE
from .._base.threads import PerThread
from .variables import Variable

Target: TypeAlias = "Variable | functools.partial[Variable]"
"""A variable's copy, or a function that returns it, and makes it on first use."""

_copies: PerThread[dict[int, Target]] = PerThread({})
"""What each original acts as on this thread, by the original's id."""
_users: dict[int, set["Redirects"]] = {}
"""The traces, on any thread, that have redirected each variable."""
_lock = threading.Lock()

# The subclass reports the original as its `__class__`, which hides the usual setter.
_set_class = vars(object)["__class__"].__set__


@functools.cache
def _redirected_class(cls: type) -> type:
    """A subclass whose variables keep their values in the copies that they act as."""
    raw_value = property(
        lambda var: vars(resolve(var))[RAW_VALUE],
        lambda var, value: vars(resolve(var)).update({RAW_VALUE: value}),
    )
    namespace = {
        "__slots__": (),
        "__module__": cls.__module__,
        "__class__": property(lambda _: cls),
        RAW_VALUE: raw_value,
    }
    return type(cls)(cls.__name__, (cls,), namespace)


def is_redirecting() -> bool:
    return bool(_copies.value)


def resolve(var: Variable, last: Container[int] = ()) -> Variable:
    """The variable that `var` acts as on this thread, going no further than `last`."""
    while id(var) not in last:
        copy = _copies.value.get(id(var))
        if copy is None:
            break
        var = copy() if type(copy) is functools.partial else copy
    return var


class Redirects:
    """Makes standard variables act as their copies on this thread, until `close`.

    Other threads go on seeing the originals' values, and may set them.
    """

    def __init__(self) -> None:
        self._outer = _copies.value
        self._variables: list[Variable] = []

    def add(self, pairs: Sequence[tuple[Variable, Target]]) -> None:
        """Redirects the first variable of each pair to the second."""
        self._variables += [var for var, _ in pairs]
        with _lock:
            for var, _ in pairs:
                _users.setdefault(id(var), set()).add(self)
                _set_class(var, _redirected_class(var.__class__))
        _copies.value = _copies.value | {id(var): copy for var, copy in pairs}

    def close(self) -> None:
        """Ends the redirects.

        It may be called again, or after an `add` that Ctrl-C has cut short.
        """
        _copies.value = self._outer
        with _lock:
            for var in self._variables:
                _users.get(id(var), set()).discard(self)
                if not _users.get(id(var)):
                    _set_class(var, var.__class__)
                    _users.pop(id(var), None)

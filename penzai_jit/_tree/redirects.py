"""Makes a variable act as its traced copy.

A trace works on copies of the variables in its tree. Code that reaches a variable some
other way, through a global or a closure, holds the original. For the length of the
trace, and on the tracing thread alone, such an original acts as its copy.
"""

import collections
import contextlib
import functools
import threading
from collections.abc import Container, Iterator, Sequence

from .._base.internals import RAW_VALUE
from .._base.threads import PerThread
from .variables import Variable

_copies: PerThread[dict[int, Variable]] = PerThread({})
_counts: collections.Counter[int] = collections.Counter()
"""How many traces, on any thread, have redirected each variable."""
_lock = threading.Lock()

# The subclass reports the original as its `__class__`, which hides the usual setter.
_set_class = vars(object)["__class__"].__set__


@functools.cache
def _redirected_class(cls: type) -> type:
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
    while id(var) not in last and (copy := _copies.value.get(id(var))) is not None:
        var = copy
    return var


@contextlib.contextmanager
def redirect(pairs: Sequence[tuple[Variable, Variable]]) -> Iterator[None]:
    """Makes each standard variable act as the copy that it is paired with.

    Other threads go on seeing the original's value, and may set it.
    """
    with _lock:
        for var, _ in pairs:
            _set_class(var, _redirected_class(var.__class__))
            _counts[id(var)] += 1
    try:
        with _copies.holding(_copies.value | {id(var): copy for var, copy in pairs}):
            yield
    finally:
        with _lock:
            for var, _ in pairs:
                _counts[id(var)] -= 1
                if not _counts[id(var)]:
                    del _counts[id(var)]
                    _set_class(var, var.__class__)

"""What a snapshot reads of libraries' classes and callables.

Their state is mostly bookkeeping that changes as they are used, so keying all of it
would trace on every call. A snapshot takes only what a user can put there.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from .._base.aliases import Args
from .._base.internals import memo_results
from .._base.sequences import are_identical
from .._tree import variables
from .._tree.specs import Atom
from . import code
from .guard import Guard, members_of
from .stamps import Composite, Stamp
from .traced_code import is_plain

METHODS = "the method "
"""The origin of the stamp of `Methods`. Each of its steps completes these words."""

# These modules' classes serve every layer, and none of their methods computes a result.
_BASE_MODULES = ("builtins", "abc", "typing", "penzai.core.struct", "equinox._module")
_FUNCTIONS = (types.FunctionType, type(jax.nn.silu))
_MAX_DEPTH = 4
_MAX_ITEMS = 256
_memo_counts = weakref.WeakKeyDictionary[object, tuple[int, int, int]]()


class Methods(NamedTuple):
    """The methods of some classes, in case the user replaces one."""

    stamp: Stamp
    replaced: tuple[tuple[str, object], ...]  # The names and values that are not stock.


@functools.lru_cache(maxsize=256)
def _method_reader(classes: tuple[type, ...]) -> tuple[Callable[[], Args], Args]:
    found = {
        (cls, name): f"{cls.__name__}.{name}"
        for cls in classes
        for base in cls.__mro__
        if not str(base.__module__).startswith(_BASE_MODULES)
        for name, value in members_of(base).items()
        if name == "__call__" or not name.startswith(("__", "treescope"))
        if isinstance(value, (types.FunctionType, property, staticmethod))
        or name == "__call__"
    }
    owners, names = [cls for cls, _ in found], [name for _, name in found]
    # A metaclass's own `__getattribute__` would take ten times as long.
    get: Any = type.__getattribute__
    return lambda: tuple(map(get, owners, names)), tuple(found.values())


@functools.lru_cache(maxsize=256)
def _methods(names: tuple[str, ...], values: Args) -> Methods:
    pairs = [pair for pair in zip(names, values, strict=True) if not is_stock(pair[1])]
    parts = tuple(Atom(type(value), value) for value in values)
    return Methods(Composite(None, names, parts), tuple(pairs))


@functools.lru_cache(maxsize=1024)
def base_of(cls: type) -> type | None:
    """The nearest of a class and its bases that is a library's, if it has methods."""
    base = next(base for base in cls.__mro__ if not code.is_user_class(base))
    return base if _method_reader((base,))[1] else None


def methods_of(classes: tuple[type, ...], guard: Guard) -> Methods:
    read, names = _method_reader(classes)
    values = read()
    guard.probe(read, lambda: read() == values)
    return _methods(names, values)


def is_stock(member: Any) -> bool:
    """Whether a class or callable is a stock library's own, and no replacement."""
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, types.FunctionType):
        is_own = code.is_stock_namespace(member.__globals__)
        return is_own and is_stock(vars(member).get("__wrapped__", len))
    if isinstance(member, (functools.partial, types.MethodType)):
        return False
    if isinstance(member, type):
        return code.is_stock(member.__module__)
    if hasattr(member, "__wrapped__"):
        return is_stock(member.__wrapped__)
    return code.is_stock(type(member).__module__) and not code.is_bound_builtin(member)


def is_stock_function(function: Any) -> bool:
    """Whether it is a stock module's own function, with nothing in it to change."""
    if type(function) not in _FUNCTIONS or not is_stock(function):
        return False
    module = sys.modules.get(getattr(function, "__module__", ""))
    return getattr(module, getattr(function, "__name__", ""), None) is function


class MemoState:
    """What a trace depends on in an `lru_cache`, whose entries come and go.

    Attributes:
        clears: How often it has been seen to be cleared, which resets its counts.
            Afterwards it may return other values than a trace has taken from it.
        results: Those that the user may change in place, such as a shared config.
    """

    def __init__(self, memo: Any) -> None:
        self._memo, (self._misses, self.clears) = memo, _counts_of(memo)
        self.results = _mutable_results(memo)

    def is_current(self) -> bool:
        misses, clears = _counts_of(self._memo)
        if misses != self._misses:
            if not are_identical(_mutable_results(self._memo), self.results):
                return False
            self._misses = misses
        return clears == self.clears


def _counts_of(memo: Any) -> tuple[int, int]:
    hits, misses, *_ = memo.cache_info()
    old_hits, old_misses, clears = _memo_counts.get(memo, (0, 0, 0))
    clears += hits < old_hits or misses < old_misses
    _memo_counts[memo] = hits, misses, clears
    return misses, clears


def _mutable_results(memo: Any) -> list[object]:
    results = memo_results(memo) if _is_users(memo) else []
    return [x for x in results if type(x) in (list, dict) or is_plain(type(x))]


def held_by(wrapper: Any, guard: Guard) -> Iterator[object]:
    """The callables, variables and user's objects inside a library's callable.

    The rest is the library's own bookkeeping, which changes as it is used.
    """
    cells = wrapper.__closure__ if type(wrapper) is types.FunctionType else None
    items = list(map(guard.cell, cells or ()))
    if type(state := getattr(wrapper, "__dict__", None)) is dict:
        items += guard.mapping(state)[1]
    for item in items:
        yield from _held_in(item, guard, 0, is_fixed=True)


def _held_in(item: Any, guard: Guard, depth: int, is_fixed: bool) -> Iterator[object]:
    cls = type(item)
    if isinstance(item, type):
        return
    if isinstance(item, types.ModuleType):
        if code.is_user_namespace(vars(item)):
            yield item
    elif variables.is_variable(item) or code.is_user_class(cls):
        yield item
    elif callable(item):
        # Outside a tuple, a library's own callable may be an entry of its cache.
        if is_fixed or _is_users(item):
            yield item
    elif depth < _MAX_DEPTH:
        is_container = cls is list or cls is dict
        parts = item if is_container or isinstance(item, tuple) else ()
        if not code.is_stock(cls.__module__):
            parts = parts or getattr(item, "__dict__", ())
        if len(parts) <= _MAX_ITEMS:
            is_fixed = is_fixed and isinstance(parts, tuple)
            values = list(parts.values() if isinstance(parts, dict) else parts)
            found = [y for x in values for y in _held_in(x, guard, depth + 1, is_fixed)]
            if found and not isinstance(parts, tuple):
                (guard.mapping if isinstance(parts, dict) else guard.items)(parts)
            yield from found


def _is_users(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__wrapped__", function)
    namespace = getattr(function, "__globals__", None)
    return isinstance(namespace, dict) and code.is_user_namespace(namespace)

"""What a snapshot reads of libraries' classes and callables.

Their state is mostly bookkeeping that changes as they are used, so keying all of it
would trace on every call. A snapshot takes only what a user can put there.
"""

import functools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import jax

from .._base.aliases import Args
from .._base.internals import memo_results
from .._base.sequences import are_identical
from .._tree import variables
from .._tree.specs import Atom
from . import code, reach
from .guard import Guard, members_of
from .stamps import Composite, Stamp
from .traced_code import is_plain

METHODS = "the method "
"""The origin of the stamp of `Methods`. Each of its steps completes these words."""

# These modules' classes serve every layer, and none of their methods computes a result.
_BASE_MODULES = ("builtins", "abc", "typing", "penzai.core.struct", "equinox._module")
_FUNCTIONS = (types.FunctionType, type(jax.nn.silu))
_METHOD_TYPES = (types.FunctionType, property, staticmethod)
_MAX_DEPTH = 4
_MAX_ITEMS = 256
# For each memo, the hits, misses and clears that it had when it was last looked at.
_memo_counts = weakref.WeakKeyDictionary[object, tuple[int, int, int]]()


class Memo(Protocol):
    """A function under `functools.lru_cache`."""

    __wrapped__: Callable[..., object]

    def cache_info(self) -> tuple[int, int, int | None, int]: ...


class Methods(NamedTuple):
    """The methods of some classes, in case the user replaces one."""

    stamp: Stamp
    replaced: tuple[tuple[str, object], ...]  # The names and values that are not stock.


class _MethodReader(NamedTuple):
    """Reads the methods that some classes have at present."""

    read: Callable[[], Args]
    names: tuple[str, ...]  # One for each method, such as "Linear.__call__".


@functools.lru_cache(maxsize=256)
def _method_reader(classes: tuple[type, ...]) -> _MethodReader:
    titles = {
        (cls, name): f"{cls.__name__}.{name}"
        for cls in classes
        for base in cls.__mro__
        if not str(base.__module__).startswith(_BASE_MODULES)
        for name, value in members_of(base).items()
        if name == "__call__" or not name.startswith(("__", "treescope"))
        if name == "__call__" or isinstance(value, _METHOD_TYPES)
    }
    owners = [cls for cls, _ in titles]
    names = [name for _, name in titles]
    # A metaclass's own `__getattribute__` would take ten times as long.
    get: Callable[..., object] = type.__getattribute__

    def read() -> Args:
        return tuple(map(get, owners, names))

    return _MethodReader(read, tuple(titles.values()))


@functools.lru_cache(maxsize=256)
def _methods(names: tuple[str, ...], values: Args) -> Methods:
    replaced = [
        (name, value)
        for name, value in zip(names, values, strict=True)
        if not is_stock(value)
    ]
    parts = tuple(Atom(type(value), value) for value in values)
    return Methods(Composite(None, names, parts), tuple(replaced))


@functools.lru_cache(maxsize=1024)
def _base_of(cls: type) -> type | None:
    """The nearest of a class and its bases that is a library's, if it has methods."""
    base = next(base for base in cls.__mro__ if not code.is_user_class(base))
    return base if _method_reader((base,)).names else None


def bases_of(classes: Iterable[type]) -> tuple[type, ...]:
    """The libraries' classes that give some classes their methods."""
    return tuple(filter(None, map(_base_of, classes)))


def methods_of(classes: tuple[type, ...], guard: Guard) -> Methods:
    """The present methods of some classes, which the guard will then check."""
    read, names = _method_reader(classes)
    values = read()
    guard.probe(read, lambda: read() == values)
    return _methods(names, values)


def is_stock(member: object) -> bool:
    """Whether a class or callable is a stock library's own, and no replacement."""
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, types.FunctionType):
        if not code.is_stock_namespace(member.__globals__):
            return False
        return "__wrapped__" not in vars(member) or is_stock(
            vars(member)["__wrapped__"]
        )
    if isinstance(member, (functools.partial, types.MethodType)):
        return False
    if isinstance(member, type):
        return code.is_stock(member.__module__)
    if hasattr(member, "__wrapped__"):
        return is_stock(member.__wrapped__)
    return code.is_stock(type(member).__module__) and not code.is_bound_builtin(member)


def is_stock_function(function: object) -> bool:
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
        results: The cached results that the user may change in place, such as a
            shared config.
    """

    def __init__(self, memo: Memo) -> None:
        self._memo = memo
        self._misses, self.clears = _counts_of(memo)
        self.results = _mutable_results(memo)

    def is_current(self) -> bool:
        misses, clears = _counts_of(self._memo)
        if misses != self._misses:
            if not are_identical(_mutable_results(self._memo), self.results):
                return False
            self._misses = misses
        return clears == self.clears


def _counts_of(memo: Memo) -> tuple[int, int]:
    """How many misses a memo has had, and how often it was seen to be cleared."""
    hits, misses, *_ = memo.cache_info()
    old_hits, old_misses, clears = _memo_counts.get(memo, (0, 0, 0))
    if hits < old_hits or misses < old_misses:
        clears += 1
    _memo_counts[memo] = hits, misses, clears
    return misses, clears


def _mutable_results(memo: Memo) -> list[object]:
    results = memo_results(memo) if _is_users(memo) else []
    return [x for x in results if type(x) in (list, dict) or is_plain(type(x))]


def held_by(wrapper: object, guard: Guard) -> Iterator[object]:
    """The callables, variables and user's objects inside a library's callable.

    The rest is the library's own bookkeeping, which changes as it is used.
    """
    items: list[object] = []
    if type(wrapper) is types.FunctionType:
        items += [guard.cell(cell) for _, cell in reach.closure_of(wrapper)]
    state = getattr(wrapper, "__dict__", None)
    if type(state) is dict:
        _, attributes = guard.mapping(state)
        items += attributes
    for item in items:
        yield from _held_in(item, guard, depth=0, is_fixed=True)


def _held_in(
    item: Any, guard: Guard, *, depth: int, is_fixed: bool
) -> Iterator[object]:
    """As `held_by`, for one value. It `is_fixed` if only tuples lead to it."""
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
        if len(parts) > _MAX_ITEMS:
            return
        is_fixed = is_fixed and isinstance(parts, tuple)
        held: list[object] = []
        for value in list(parts.values() if isinstance(parts, dict) else parts):
            held += _held_in(value, guard, depth=depth + 1, is_fixed=is_fixed)
        # A container that holds nothing of the user's is free to change.
        if held and isinstance(parts, dict):
            guard.mapping(parts)
        elif held and not isinstance(parts, tuple):
            guard.items(parts)
        yield from held


def _is_users(function: object) -> bool:
    """Whether it is the user's function, perhaps under `partial`s and one decorator."""
    while isinstance(function, functools.partial):
        function = function.func
    function = getattr(function, "__wrapped__", function)
    namespace = getattr(function, "__globals__", None)
    return isinstance(namespace, dict) and code.is_user_namespace(namespace)

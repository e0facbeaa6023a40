"""Reads, writes, copies and redirects Penzai variables."""

import collections
import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from penzai.core import variables as pz_variables

from .._base.internals import RAW_VALUE, raw_value
from .nodes import Kind

Variable = pz_variables.AbstractVariable
Update = tuple[int, Any]
"""A time, by which the updates of a call are put in order, and a value."""


@dataclasses.dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class VariableKind(Kind):
    """The kind of an object that a call may change: a variable or a V1 effect.

    Attributes:
        read: Gives its value, which is its one child.
        write: Applies an update to it.
        is_state: Whether `donate_state` may donate its value.
        updates: Gives the updates that a traced copy has collected. By default there
            is one, the copy's value, if that has changed.
        owner: Gives the object that holds its state, if several can share one.
    """

    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    is_state: bool
    updates: Callable[[Any], Sequence[Update]] | None = None
    owner: Callable[[Any], Any] | None = None


def is_standard(var: Any) -> bool:
    """Whether `var` keeps its value the way `Parameter` and `StateVariable` do."""
    return getattr(type(var), "value", None) is pz_variables.LabeledVariable.value


def split_variable(var: Any) -> tuple[VariableKind, Sequence[Any], Any]:
    """A variable's kind, static attributes and current value."""
    cls = var.__class__
    if not is_standard(var):
        return _protocol_kind(cls), (), var.freeze()
    state = vars(var)
    kind, names = _standard_kind(cls, *state)
    return kind, [state[name] for name in names], raw_value(var)


def kind_of(var: Any) -> VariableKind:
    return split_variable(var)[0]


def _set_raw_value(var: Any, value: Any) -> None:
    setattr(var, RAW_VALUE, value)


@functools.lru_cache(maxsize=256)
def _standard_kind(cls: type, *attributes: str) -> tuple[VariableKind, list[str]]:
    names = [name for name in attributes if name != RAW_VALUE]

    def join(meta: Sequence[Any], children: Sequence[Any]) -> Any:
        var: Any = object.__new__(cls)
        for name, value in zip(names, meta, strict=True):
            setattr(var, name, value)
        _set_raw_value(var, children[0])
        return var

    kind = VariableKind(
        cls,
        join,
        static_steps=tuple(f".{name}" for name in names),
        child_steps=(".value",),
        label_at=names.index("label"),
        read=raw_value,
        write=_set_raw_value,
        is_state=not issubclass(cls, pz_variables.Parameter),
    )
    return kind, names


@functools.lru_cache(maxsize=256)
def _protocol_kind(cls: type) -> VariableKind:
    return VariableKind(
        cls,
        lambda _, children: children[0].unfreeze_as_copy(),
        child_steps=(".freeze()",),
        read=lambda var: var.freeze(),
        write=lambda var, value: var.update(value),
        is_state=not issubclass(cls, pz_variables.Parameter),
    )


# A trace works on copies of the variables in its tree. Code that reaches a variable
# some other way, through a global or a closure, holds the original. For the length of
# the trace, and on the tracing thread alone, such an original acts as its copy.


class _Redirects(threading.local):
    def __init__(self) -> None:
        self.targets: dict[int, Any] = {}


_redirects = _Redirects()
_redirect_counts: collections.Counter[int] = collections.Counter()
_redirect_lock = threading.Lock()


# The subclass reports the original as its `__class__`, which hides the usual setter.
_set_class = vars(object)["__class__"].__set__


def _get_redirected(var: Any) -> Any:
    target = _redirects.targets.get(id(var))
    return vars(var)[RAW_VALUE] if target is None else raw_value(target)


def _set_redirected(var: Any, value: Any) -> None:
    target = _redirects.targets.get(id(var))
    if target is None:
        vars(var)[RAW_VALUE] = value
    else:
        _set_raw_value(target, value)


@functools.cache
def _redirected_class(cls: type) -> type:
    namespace = {
        "__slots__": (),
        "__module__": cls.__module__,
        "__class__": property(lambda _: cls),
        RAW_VALUE: property(_get_redirected, _set_redirected),
    }
    return type(cls)(cls.__name__, (cls,), namespace)


def is_redirecting() -> bool:
    return bool(_redirects.targets)


def resolve(var: Any) -> Any:
    """The variable that `var` acts as on this thread."""
    while (target := _redirects.targets.get(id(var))) is not None:
        var = target
    return var


@contextlib.contextmanager
def redirect(pairs: Sequence[tuple[Any, Any]]) -> Iterator[None]:
    """Makes each `(original, copy)` act as its copy on this thread.

    Other threads go on seeing the original's value, and may set it. Only
    standard variables can be redirected.
    """
    if not pairs:
        yield
        return
    outer = _redirects.targets
    with _redirect_lock:
        for var, _ in pairs:
            _set_class(var, _redirected_class(var.__class__))
            _redirect_counts[id(var)] += 1
    try:
        _redirects.targets = outer | {id(var): copy for var, copy in pairs}
        yield
    finally:
        _redirects.targets = outer
        with _redirect_lock:
            for var, _ in pairs:
                _redirect_counts[id(var)] -= 1
                if not _redirect_counts[id(var)]:
                    del _redirect_counts[id(var)]
                    _set_class(var, var.__class__)

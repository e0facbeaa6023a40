"""Finds the user's code behind the callbacks of a graph, and the lists that it fills.

A callback runs on every call, so a trace does not depend on what it reads. If the list
that it appends to were keyed by content, each call would cause the next to be traced.
"""

import collections
import functools
import types
from collections.abc import Sequence

from .._signature import code, reach
from .._signature.bytecode import STORE, Names, names_in, nested_in
from .._signature.stamps import Identity
from .._signature.traced_code import WRITING_METHODS

_CONTAINERS = (list, dict, set, collections.deque)
_MAX_WRAPPERS = 6
_WRITERS = frozenset({*WRITING_METHODS, "setdefault"})


def _callables_behind(item: object) -> list[object]:
    """The callables that a callback, or a wrapper around one, may hand its call to."""
    held = reach.references(item)
    if isinstance(item, types.FunctionType):
        is_users = code.is_user_namespace(item.__globals__)
        inner = [] if is_users else list(held.cells.values())
    elif held.callees:
        inner = list(held.callees)
    else:
        inner = [*held.fields, *held.attributes.values()]
    return list(filter(_is_code, inner))


def _is_code(item: object) -> bool:
    return callable(item) and not isinstance(item, type)


def _containers_among(values: Sequence[object]) -> list[object]:
    return [value for value in values if isinstance(value, _CONTAINERS)]


class HostCode:
    """The user's code behind the callbacks of a graph."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        self.code: set[types.CodeType] = set()
        self._is_empty = not callbacks
        self._sinks: list[object] = []  # As `log` in `callback(log.append, x)`.
        # The callbacks' closure values, defaults and `self`s.
        self._owners: list[object] = []
        roots = filter(_is_code, callbacks)
        for item in reach.walk(roots, _callables_behind, max_depth=_MAX_WRAPPERS):
            self._note(item)

    def _note(self, item: object) -> None:
        """Takes the user's code and data from one callable."""
        if isinstance(item, types.FunctionType):
            if code.is_user_namespace(item.__globals__):
                held = reach.references(item)
                self.code.add(item.__code__)
                self._owners += held.cells.values()
                self._owners += held.arguments()
        elif isinstance(item, types.BuiltinMethodType):
            self._sinks += _containers_among(reach.references(item).owners)
        elif isinstance(item, types.MethodType):
            self._owners += reach.references(item).owners
        elif isinstance(item, functools.partial):
            self._sinks += _containers_among(reach.references(item).arguments())
        elif code.is_user_class(type(item)):
            self._owners.append(item)

    def _names(self) -> list[Names]:
        return [names_in(part) for body in self.code for part in nested_in(body)]

    def _attribute_names(self) -> set[str]:
        return {name for names in self._names() for name in names.attributes}

    def _containers_called(self, names: set[str]) -> list[object]:
        """The containers that the owners have as attributes with these names."""
        states = [getattr(owner, "__dict__", {}) for owner in self._owners]
        values = [state.get(name) for state in states for name in names]
        return _containers_among(values)

    def _assigns_items(self) -> bool:
        """Whether the code has a statement like `table[key] = value`."""
        return any(
            use[1:] == STORE
            for names in self._names()
            for uses in names.uses.values()
            for use in uses
        )

    def sinks(self, traced: frozenset[str]) -> frozenset[Identity] | None:
        """The containers that only the callbacks use, or None if there are none.

        A container like `self.log` counts unless the `traced` code has its name too.
        """
        if self._is_empty:
            return None
        attributes = self._containers_called(self._attribute_names() - traced)
        return frozenset(map(Identity, self._sinks + attributes))

    def targets(self) -> list[object]:
        """The containers that the callbacks might write to."""
        names = self._attribute_names()
        if _WRITERS.isdisjoint(names) and not self._assigns_items():
            return self._sinks
        captured = _containers_among(self._owners)
        return self._sinks + captured + self._containers_called(names)

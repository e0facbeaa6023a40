"""Finds the user's code behind the callbacks of a graph, and the lists that it fills.

A callback runs on every call, so a trace does not depend on what it reads. If the list
that it appends to were keyed by content, each call would cause the next to be traced.
"""

import collections
import dataclasses
import functools
import types
from collections.abc import Sequence

from .._signature import code
from .._signature.bytecode import STORE, Names, names_in, nested_in
from .._signature.stamps import Identity
from .._signature.traced_code import WRITING_METHODS

_CONTAINERS = (list, dict, set, collections.deque)
_MAX_WRAPPERS = 6
_WRITERS = frozenset({*WRITING_METHODS, "setdefault"})


class HostCode:
    """The user's code behind the callbacks of a graph."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        self.code: set[types.CodeType] = set()
        self._is_empty = not callbacks
        self._sinks: list[object] = []  # As `log` in `callback(log.append, x)`.
        self._owners: list[object] = []  # The callbacks' closure values and `self`s.
        for callback in callbacks:
            self._unwrap(callback, 0)

    def _unwrap(self, item: object, depth: int) -> None:
        inner: Sequence[object] = ()
        if depth > _MAX_WRAPPERS or not callable(item) or isinstance(item, type):
            return
        if isinstance(item, types.FunctionType):
            if code.is_user_namespace(item.__globals__):
                self.code.add(item.__code__)
                self._owners += code.cell_contents(item)
            else:
                inner = code.cell_contents(item)
        elif isinstance(item, types.BuiltinMethodType):
            if isinstance(item.__self__, _CONTAINERS):
                self._sinks.append(item.__self__)
        elif isinstance(item, types.MethodType):
            self._owners.append(item.__self__)
            inner = [item.__func__]
        elif isinstance(item, functools.partial):
            bound = [*item.args, *item.keywords.values()]
            self._sinks += [value for value in bound if isinstance(value, _CONTAINERS)]
            inner = [item.func]
        elif code.is_user_class(type(item)):
            self._owners.append(item)
            inner = [type(item).__call__]
        elif dataclasses.is_dataclass(item):
            inner = [getattr(item, field.name) for field in dataclasses.fields(item)]
        else:
            inner = list(getattr(item, "__dict__", {}).values())
        for part in inner:
            self._unwrap(part, depth + 1)

    def _names(self) -> list[Names]:
        return [names_in(x) for body in self.code for x in nested_in(body)]

    def _attributes(self, names: frozenset[str]) -> list[object]:
        states = [getattr(owner, "__dict__", {}) for owner in self._owners]
        found = [state.get(name) for state in states for name in names]
        return [x for x in found if isinstance(x, _CONTAINERS)]

    def sinks(self, traced: frozenset[str]) -> frozenset[Identity] | None:
        """The containers that only the callbacks use, or None if there are none.

        A container like `self.log` counts unless the `traced` code has its name too.
        """
        if self._is_empty:
            return None
        names = frozenset[str]().union(*(x.attributes for x in self._names())) - traced
        return frozenset(map(Identity, self._sinks + self._attributes(names)))

    def targets(self) -> list[object]:
        """The containers that the callbacks might write to."""
        names = frozenset[str]().union(*(x.attributes for x in self._names()))
        uses = (use for x in self._names() for own in x.uses.values() for use in own)
        if _WRITERS.isdisjoint(names) and not any(x[1:] == STORE for x in uses):
            return self._sinks
        cells = [x for x in self._owners if isinstance(x, _CONTAINERS)]
        return self._sinks + cells + self._attributes(names)

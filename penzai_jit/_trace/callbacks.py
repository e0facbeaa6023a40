"""Finds a trace's host callbacks, and the containers that only they use."""

import collections
import dataclasses
import functools
import types
from collections.abc import Sequence

from .._signature import code
from .._signature.search import Callbacks
from .._signature.stamps import Identity

_CONTAINERS = (list, dict, set, collections.deque)
_MAX_WRAPPERS = 6


class HostCode:
    """The user's code behind the callbacks of a graph."""

    def __init__(self, callbacks: Sequence[object]) -> None:
        self._code: set[types.CodeType] = set()
        self._sinks: list[object] = []
        self._owners: list[object] = []
        for callback in callbacks:
            self._unwrap(callback, 0)

    def _unwrap(self, item: object, depth: int) -> None:
        inner: Sequence[object] = ()
        if depth > _MAX_WRAPPERS or not callable(item) or isinstance(item, type):
            return
        if isinstance(item, types.FunctionType):
            if code.is_user_namespace(item.__globals__):
                self._code.add(item.__code__)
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

    def callbacks(self, traced_attributes: set[str] | None = None) -> Callbacks:
        """What a snapshot should leave out.

        A container like `self.log` is a sink if all other code loads no attribute of
        that name. `traced_attributes` has the names that it loads, once they are known.
        """
        sinks = list(self._sinks)
        if traced_attributes is not None:
            names = {
                name
                for body in self._code
                for loaded in code.nested_loads(body)
                for name in loaded.attributes - traced_attributes
            }
            for owner in self._owners:
                found = map(getattr(owner, "__dict__", {}).get, names)
                sinks += [x for x in found if isinstance(x, _CONTAINERS)]
        return Callbacks(frozenset(self._code), frozenset(map(Identity, sinks)))

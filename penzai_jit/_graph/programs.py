"""The process-wide cache of programs, through which equal graphs share one.

A program is what a backend makes from a graph: an XLA executable, or an adapter's
generated function. It can be found for as long as a trace refers to it. The most
recently used programs are also held strongly. Otherwise, rerunning a notebook cell that
redefines a model's classes would drop its traces and compile everything again.
"""

import weakref
from collections.abc import Hashable
from typing import Any, TypeVar

from .._base.caches import BoundedCache, per_object
from .._base.context import is_debugging
from .fingerprint import fingerprint
from .graph import Graph

T = TypeVar("T")

# A graph with more bytes of constants is never held strongly. They may be weights that
# an inner `jit` closes over, which must be freed with their model.
_MAX_RECENT_BYTES = 1 << 16

recent = BoundedCache[Hashable, object](128)
_derived = BoundedCache[Hashable, dict[Hashable, Any]](128)
_alive = weakref.WeakValueDictionary[Hashable, object]()


def find(key: Hashable) -> Any:
    """Returns the program that is cached under `key`, or None."""
    return recent.get(key) or _alive.get(key)


def keep(key: Hashable, program: T, graph: Graph) -> T:
    """Caches `graph`'s program under `key` as the most recently used. Returns it."""
    _alive[key] = program
    if graph.traits.constant_bytes <= _MAX_RECENT_BYTES:
        recent.put(key, program)
    return program


@per_object
def derived_from(graph: Graph) -> dict[Hashable, Any]:
    """Returns the dict that caches a graph's derivatives and batched versions.

    Graphs with equal fingerprints share a dict, so that equal blocks are transformed
    once. A graph with custom rules or host calls gets its own: the fingerprint ignores
    how those are differentiated, so a shared entry could give a wrong gradient. So does
    a graph with large constants, which a shared entry would keep alive.
    """
    traits = graph.traits
    if is_debugging():  # The fingerprint also ignores which layer made an equation.
        return {}
    if graph.rules or traits.calls_host or traits.constant_bytes > _MAX_RECENT_BYTES:
        return {}
    key = fingerprint(graph)
    shared = _derived.get(key)
    return _derived.put(key, {}) if shared is None else shared


def count() -> int:
    return len(_alive)


def clear() -> None:
    _alive.clear()
    recent.clear()
    _derived.clear()

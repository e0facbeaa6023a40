"""The programs that every backend has made from graphs, by what they compute.

Traces keep their programs alive. The recent ones outlive them, so that a cell that is
run again, with new functions and classes, finds its programs.
"""

import weakref
from collections.abc import Hashable
from typing import Any, TypeVar

from .._base.caches import BoundedCache, per_object
from .fingerprint import fingerprint
from .graph import Graph

T = TypeVar("T")

_MAX_RECENT_BYTES = 1 << 16

recent = BoundedCache[Hashable, object](128)
_derived = BoundedCache[Hashable, dict[Hashable, Any]](128)
_alive = weakref.WeakValueDictionary[Hashable, object]()


def find(key: Hashable) -> Any:
    return recent.get(key) or _alive.get(key)


def keep(key: Hashable, program: T, graph: Graph) -> T:
    """Shares the program of a graph, or marks it as used."""
    _alive[key] = program
    # Weights that an inner `jit` closes over must be freed with their model.
    if graph.traits.constant_bytes <= _MAX_RECENT_BYTES:
        recent.put(key, program)
    return program


@per_object
def derived_from(graph: Graph) -> dict[Hashable, Any]:
    """Where to keep what a transformation makes from a graph.

    Equal graphs share that only if they have no rules, which a fingerprint leaves out.
    """
    traits = graph.traits
    if graph.rules or traits.calls_host or traits.constant_bytes > _MAX_RECENT_BYTES:
        return {}
    found = _derived.get(fingerprint(graph))
    return _derived.put(fingerprint(graph), {}) if found is None else found


def count() -> int:
    return len(_alive)


def clear() -> None:
    _alive.clear()
    recent.clear()
    _derived.clear()

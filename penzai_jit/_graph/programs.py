"""The programs that every backend has made from graphs, by what they compute.

Traces keep their programs alive. The recent ones outlive them, so that a cell that is
run again, with new functions and classes, finds its programs.
"""

import weakref
from collections.abc import Hashable
from typing import Any, TypeVar

from .._base.caches import BoundedCache

T = TypeVar("T")

recent = BoundedCache[Hashable, object](128)
_alive = weakref.WeakValueDictionary[Hashable, object]()


def find(key: Hashable) -> Any:
    return recent.get(key) or ((found := _alive.get(key)) and recent.put(key, found))


def keep(key: Hashable, program: T) -> T:
    _alive[key] = recent.put(key, program)
    return program


def count() -> int:
    return len(_alive)


def clear() -> None:
    _alive.clear()
    recent.clear()

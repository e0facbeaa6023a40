"""Stamps: hashable keys for the content of static objects.

A number's or string's stamp is its `Atom`. Stamps are named tuples, which hash and
compare in C. They need no tag to tell their classes apart, because the first fields of
different classes have types that are never equal.
"""

import hashlib
import threading
import weakref
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from .._base.aliases import Args, Axes
from .._tree.specs import Alias, Atom

T = TypeVar("T", bound=Hashable)

_MAX_VERBATIM_BYTES = 1 << 16

Origin = int | str
"""Where a value came from: the index of a static, or the name of a global or cell."""


class Location(NamedTuple):
    """Where a snapshot met an object. It finds the counterpart in an equal snapshot.

    It is also the stamp of an object that is met again, so sharing is part of the key.
    """

    origin: Origin
    serial: int  # How many objects were met before it under that origin.
    level: int = 0  # How many parents up the snapshot is that met it.


class Composite(NamedTuple):
    """An object with parts."""

    head: object  # Its type, or its identity if that matters too.
    steps: "tuple[str | Stamp, ...] | None"  # Each part's step or key. None if indexed.
    parts: "tuple[Stamp, ...]"


class Buffer(NamedTuple):
    """The stamp of a NumPy array or scalar."""

    content: bytes
    """The data, or its digest if there is much."""
    dtype: np.dtype
    shape: Axes

    @classmethod
    def of(cls, value: object) -> "Buffer":
        data = np.asarray(value)
        content = data.tobytes()
        if len(content) > _MAX_VERBATIM_BYTES:
            content = hashlib.sha256(content).digest()
        return cls(content, data.dtype, data.shape)


class Secret(NamedTuple):
    """A value that logs do not show, such as that of an environment variable."""

    digest: bytes


class Sealed:
    """Holds code that runs on the host on every call. No signature looks inside.

    Two are equal if they hold the same object, and a deep copy is the original.
    """

    def __init__(self, content: Any) -> None:
        self.__wrapped__ = content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sealed) and other.identity is self.identity

    def __hash__(self) -> int:
        return id(self.identity)

    @property
    def identity(self) -> object:
        return self.__wrapped__

    def __deepcopy__(self, memo: object) -> "Sealed":
        return self

    def __reduce__(self) -> tuple[type, Args]:
        return type(self), (self.__wrapped__,)


class Identity:
    """Compares an object by identity without keeping it alive, if its type allows."""

    __slots__ = ("_id", "_strong", "_weak", "type_name")

    def __init__(self, obj: object) -> None:
        self._id = id(obj)
        self.type_name = type(obj).__name__
        self._weak: weakref.ref[object] | None
        try:
            self._weak = weakref.ref(obj)
            self._strong: object = None
        except TypeError:
            self._weak = None
            self._strong = obj

    def get(self) -> object:
        return self._strong if self._weak is None else self._weak()

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        # An id may be reused once its object has died.
        return (
            type(other) is Identity
            and self._id == other._id
            and self.get() is other.get() is not None
        )


class Interned(Generic[T]):
    """A large key that hashes and compares by identity. `intern` makes them."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: T) -> None:
        self.value = value


Stamp = Atom | Alias | Location | Composite | Buffer | Secret | Identity | Interned
"""An `Interned` is the key of a closed block's own snapshot."""

_interned = weakref.WeakValueDictionary[Hashable, Interned]()
_intern_lock = threading.RLock()


def intern(value: T) -> Interned[T]:
    """The one `Interned` of all values that equal this one, while it is in use."""
    with _intern_lock:
        return _interned.setdefault(value, Interned(value))

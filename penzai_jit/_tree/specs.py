"""The hashable tokens that signatures are made of."""

import hashlib
import struct
import threading
import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np

# Tags of a tree's spec. A spec is both a cache key and the plan to rebuild the tree.
ARRAY = "array"  # (tag, aval)
NAMED = "named array"  # (tag, aval, ((axis, size), ...))
VIEW = "named view"  # (tag, aval, data shape, positional axes, ((axis, index), ...))
NODE = "node"  # (tag, kind, static specs, child specs)
VARIABLE = "variable"  # (tag, kind, static specs, (value spec,))
ALIAS = "alias"  # (tag, index of a variable that was met before)
STATIC = "static"  # (tag,): the next static object, whose content a snapshot keys
LABEL = "label"  # (tag,): the next label

# Tags of both specs and snapshots.
ATOM = "atom"  # (tag, type, value): `==` tells these apart once the type is equal
FLOAT = "float"  # (tag, bits): `==` would confuse 0.0 with -0.0 and never match NaN

# Tags of a snapshot.
GROUP = "group"  # (tag, head, steps or None, tokens)
SAME = "same"  # (tag, location of an object that was met before)
IDENTITY = "identity"  # (tag, Identity)
BUFFER = "buffer"  # (tag, dtype, shape, bytes or their digest)

Spec = tuple[Any, ...]

_MAX_VERBATIM_BYTES = 1 << 16

Source = int | str
"""Where a value came from: the index of a static, or the name of a global or cell."""
Address = tuple[Source, int]
Location = tuple[int, Address]
"""A parent's generation and an address in it. Finds the corresponding object in any
other snapshot that has the same key."""

_ATOM_TYPES = frozenset({type(None), bool, int, str, bytes})
_ONLY_STR = frozenset({str})
_DOUBLE = struct.Struct("d")


def atom(value: Any) -> Spec | None:
    """The token of a value that is immutable and simple, or None for any other."""
    cls = type(value)
    if cls in _ATOM_TYPES or (cls is tuple and _ONLY_STR.issuperset(map(type, value))):
        return (ATOM, cls, value)
    if cls is float:
        return (FLOAT, _DOUBLE.pack(value))
    return None


def float_value(token: Spec) -> float:
    return _DOUBLE.unpack(token[1])[0]


def buffer_token(value: Any) -> Spec:
    data = np.asarray(value)
    content = data.tobytes()
    if len(content) > _MAX_VERBATIM_BYTES:
        content = hashlib.sha256(content).digest()
    return (BUFFER, data.dtype, data.shape, content)


class Sealed:
    """Holds code that runs on the host on every call. No signature looks inside.

    Two are the same if they hold the same object. So is a copy.
    """

    def __init__(self, content: Any) -> None:
        self.__wrapped__ = content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sealed) and other.__wrapped__ is self.__wrapped__

    def __hash__(self) -> int:
        return id(self.__wrapped__)

    def __deepcopy__(self, memo: Any) -> "Sealed":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__,)


class Identity:
    """Compares an object by identity without keeping it alive, if its type allows."""

    __slots__ = ("_id", "_strong", "_weak", "type_name")

    def __init__(self, obj: Any) -> None:
        self._id = id(obj)
        self.type_name = type(obj).__name__
        self._weak: weakref.ref[Any] | None
        try:
            self._weak, self._strong = weakref.ref(obj), None
        except TypeError:
            self._weak, self._strong = None, obj

    def get(self) -> Any:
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


class Key:
    """A large token, interned so that it hashes and compares by identity."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: Any) -> None:
        self.value = value


_interned: "weakref.WeakValueDictionary[Hashable, Key]" = weakref.WeakValueDictionary()
_intern_lock = threading.RLock()


def intern(value: Hashable) -> Key:
    with _intern_lock:
        return _interned.setdefault(value, Key(value))

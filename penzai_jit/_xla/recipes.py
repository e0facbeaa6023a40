"""Recipes: short digests that say how an array came about.

Arrays with equal recipes are equal, bit for bit. An input's recipe stands for that very
array or, if it is small, for its content. An output's is made from the program and the
recipes of its inputs, so it is known before anything runs. None means unknown.
"""

import functools
import hashlib
import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from .._tree.flatten import is_key

Recipe = bytes | None

_MAX_HASHED_BYTES = 1 << 18
_WIDTH = 20

_serials = itertools.count()
_of_live_arrays: dict[int, tuple[weakref.ref[Any], bytes]] = {}


def unique() -> bytes:
    return next(_serials).to_bytes(_WIDTH)


@functools.lru_cache(maxsize=4096)
def tag_of(_: Hashable) -> bytes:
    """The same bytes for equal values, or at worst new ones."""
    return unique()


def digest(*parts: Any) -> bytes:
    """Only the last of the parts may vary in length."""
    found = hashlib.sha256()
    for part in parts:
        found.update(part)
    return found.digest()[:_WIDTH]


def of_outputs(key: Recipe, count: int) -> list[Recipe]:
    return [key and key[:-3] + index.to_bytes(3) for index in range(count)]


def is_known_by_identity(x: Any) -> bool:
    is_large = x.size * x.dtype.itemsize > _MAX_HASHED_BYTES
    return is_large and not isinstance(x, np.ndarray)


def of_input(x: Any) -> Recipe:
    known = _of_live_arrays.get(id(x))
    if known and id(known[0]()) == id(x):
        # A deleted array must reach its program, which raises the usual error.
        return None if x.is_deleted() else known[1]
    if isinstance(x, np.ndarray):  # Each call makes its own copy of one.
        return _of_content(x, x.dtype, None)
    # If one process skipped a program that spans several, the others would wait for it.
    if not isinstance(x, jax.Array) or x.is_deleted() or not x.is_fully_addressable:
        return None
    if is_known_by_identity(x):
        recipe = unique()
    else:
        data = jax.random.key_data(x) if is_key(x.dtype) else x
        recipe = _of_content(np.asarray(data), x.dtype, x.committed and x.sharding)
    forget = functools.partial(_of_live_arrays.pop, id(x))
    _of_live_arrays[id(x)] = weakref.ref(x, forget), recipe
    return recipe


def _of_content(data: np.ndarray, dtype: Hashable, placement: Hashable) -> bytes:
    return digest(tag_of((dtype, data.shape, placement or None)), data.tobytes())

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

import jax
import numpy as np

from .._tree.flatten import is_key

Recipe = bytes | None

_MAX_HASHED_BYTES = 1 << 18
_RECIPE_BYTES = 20
_INDEX_BYTES = 3  # The end of an output's recipe, which says which output it is.

_serials = itertools.count()
_of_live_arrays: dict[int, tuple[weakref.ref[jax.Array], bytes]] = {}


def unique() -> bytes:
    return next(_serials).to_bytes(_RECIPE_BYTES)


@functools.lru_cache(maxsize=4096)
def tag_of(_: Hashable) -> bytes:
    """The same bytes for equal values, or at worst new ones."""
    return unique()


def digest(*parts: bytes) -> bytes:
    """One recipe for several parts, of which only the last may vary in length."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(part)
    return hasher.digest()[:_RECIPE_BYTES]


def of_outputs(key: Recipe, count: int) -> list[Recipe]:
    """The recipes of the outputs of a run whose own recipe is `key`."""
    if key is None:
        return [None] * count
    prefix = key[:-_INDEX_BYTES]
    return [prefix + index.to_bytes(_INDEX_BYTES) for index in range(count)]


def is_known_by_identity(x: jax.Array | np.ndarray) -> bool:
    """Whether an input's recipe stands for that very array, and not its content."""
    is_large = x.size * x.dtype.itemsize > _MAX_HASHED_BYTES
    return is_large and not isinstance(x, np.ndarray)


def of_input(x: jax.Array) -> Recipe:
    """The recipe of one of a call's inputs, which may also be a NumPy array."""
    if known := _of_live_arrays.get(id(x)):
        weak_array, recipe = known
        if weak_array() is x:
            # A deleted array must reach its program, which raises the usual error.
            return None if x.is_deleted() else recipe
    if isinstance(x, np.ndarray):  # Each call makes its own copy of one.
        return _of_content(x, x.dtype, placement=None)
    # If one process skipped a program that spans several, the others would wait for it.
    if not isinstance(x, jax.Array) or x.is_deleted() or not x.is_fully_addressable:
        return None
    if is_known_by_identity(x):
        recipe = unique()
    else:
        data = jax.random.key_data(x) if is_key(x.dtype) else x
        placement = x.sharding if x.committed else None
        recipe = _of_content(np.asarray(data), x.dtype, placement=placement)
    forget = functools.partial(_of_live_arrays.pop, id(x))
    _of_live_arrays[id(x)] = weakref.ref(x, forget), recipe
    return recipe


def _of_content(data: np.ndarray, dtype: Hashable, placement: Hashable) -> bytes:
    return digest(tag_of((dtype, data.shape, placement)), data.tobytes())

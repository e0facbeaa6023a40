"""Moves the arrays of a tree from one library to another."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._base.context import is_x64_enabled
from .._base.errors import TURN_ON_X64, expect, expect_one_of, require
from .._base.exports import public
from .._base.internals import uncommitted
from .._tree.flatten import is_array, is_key, is_numpy
from .._tree.places import Place, naming_cycles
from . import libraries
from .containers import split_containers
from .libraries.base import Library, Stored, UnsupportedError, default_device

_NAMES = ("jax", *libraries.NAMES)
_Width = Callable[[np.dtype], int | None]
"""The number of bits that a dtype is to get, or None if it keeps its own."""
_Array = jax.Array | Stored
"""An array of any library, as the user sees it."""


def library_of(value: object) -> str | None:
    """The name of an array's library. An array exists only once that is imported."""
    if is_array(value):
        return "numpy" if is_numpy(value) else "jax"
    for name, cls in (("torch", "Tensor"), ("cupy", "ndarray")):
        if isinstance(value, getattr(sys.modules.get(name), cls, ())):
            return name
    return None


@public
@naming_cycles
def backend_of(tree: object) -> str:
    """Names the library of a tree's arrays: "jax", "torch", "numpy" or "cupy".

    NumPy arrays beside those of one other library do not count, as in the array API's
    usual practice for constants. Two other libraries, or no arrays, are a `ValueError`.

    Examples:
        >>> assert pj.backend_of(mlp) == "jax"
    """
    first_paths: dict[str | None, str] = {}
    for leaf in Place(tree, split=split_containers).leaves():
        first_paths.setdefault(library_of(leaf.node), leaf.path)
    names = [name for name in first_paths if name not in (None, "numpy")]
    if len(names) > 1:
        places = " and ".join(f"{name} at tree{first_paths[name]}" for name in names)
        raise ValueError(
            f"The tree mixes array libraries: {places}.\n"
            f'Move them to one, for instance with `pj.convert(tree, "{names[0]}")`.'
        )
    if not names and "numpy" not in first_paths:
        raise ValueError(
            "The tree holds no JAX, torch, NumPy or CuPy array, so it has no backend.\n"
            "Pass a tree with at least one."
        )
    return str(names[0]) if names else "numpy"


@public
@naming_cycles
def convert(tree: object, name: str, *, bits: int | None = None) -> Any:
    """Returns `tree` with its arrays in another library. `tree` is not changed.

    A converted array shares no memory with its source, and no autograd history. Arrays
    that need no change, and other leaves, are kept. A random key leaves JAX as its two
    uint32 words.

    Args:
        tree: Any pytree. It may also hold mappings, lists and tuples that JAX does not
            know, such as a tokenizer's result. A variable whose value changes is
            replaced by a new one.
        name: "jax", "torch", "numpy" or "cupy".
        bits: 32 or 64, the width of all floats and integers, and of each half of a
            complex number. By default widths stay, as far as JAX's 64-bit mode allows.

    Raises:
        OverflowError: If an integer does not fit.

    Examples:
        >>> pj.convert({"a": jnp.ones(2)}, "numpy", bits=64)
        {'a': array([1., 1.])}
    """
    check_target(name, bits)
    check_width(name, bits)
    return moved(tree, name, lambda _: bits, root="tree")


def check_target(name: str, bits: int | None) -> None:
    expect_one_of(_NAMES, "name", name)
    is_width = isinstance(bits, (int, np.integer)) and bits in (32, 64)
    expect(bits is None or is_width, "bits", "32, 64 or None", bits, error=ValueError)


def check_width(name: str, bits: int | None) -> None:
    if name == "jax" and bits == 64 and not is_x64_enabled():
        raise ValueError(
            "JAX cannot hold 64-bit arrays while 64-bit mode is off.\n"
            f"Turn it on with {TURN_ON_X64}, or pass bits=32."
        )


def moved(tree: object, name: str | None, bits_for: _Width, *, root: str) -> Any:
    """As `convert`, with a width for each dtype. Without a name, libraries stay."""

    def move(place: Place, x: _Array) -> object:
        source = library_of(x)
        if source is None:
            return x
        try:
            return _convert(x, source, name or source, bits_for, path=place.path)
        except UnsupportedError:
            raise TypeError(
                f"The {source} array at {place.path} has the dtype {x.dtype}, which "
                f"cannot be moved to {name or source}.\nCast it first, or pass `bits`."
            ) from None

    return Place(tree, root, split_containers).rebuild(move)


def dtype_of(x: _Array, source: str) -> np.dtype | None:
    return _library_for(x, source).dtype_of(x) if source == "torch" else x.dtype


def _with_bits(dtype: np.dtype, bits: int | None) -> np.dtype:
    if bits is None or dtype == np.bool_:
        return dtype
    if dtype.kind == "c":
        return np.dtype(f"complex{2 * bits}")
    is_unsigned = jax.dtypes.issubdtype(dtype, np.unsignedinteger)
    if jax.dtypes.issubdtype(dtype, np.integer):
        return np.dtype(f"{'uint' if is_unsigned else 'int'}{bits}")
    return np.dtype(f"float{bits}")


def _library_for(x: Any, source: str) -> Library:
    if source == "cupy":
        return libraries.get(source, x.device.id)
    return libraries.get(source, x.device if source == "torch" else None)


def _convert(
    x: _Array, source: str, name: str, bits_for: _Width, *, path: str
) -> _Array:
    """Moves one array from the library `source` to the library `name`."""
    is_random_key = source == "jax" and is_key(x.dtype)
    if is_random_key:
        if name == "jax":
            return x
        x = jax.random.key_data(x)
    dtype = dtype_of(x, source)
    if dtype is None:
        raise UnsupportedError
    bits = None if is_random_key else bits_for(dtype)
    wanted = _with_bits(dtype.newbyteorder("="), bits)
    if name == "jax":
        wanted = jax.dtypes.canonicalize_dtype(wanted)
    if source == name and dtype == wanted:
        return x
    narrows = wanted.kind in "iu" and wanted.itemsize < dtype.itemsize
    if source == name and name != "numpy" and not narrows:
        return _cast(x, name, wanted)

    gpu = _gpu_of(x, source)
    if gpu is not None and dtype == wanted and name != "numpy":
        on_gpu = _between_gpu_libraries(x, source, name, gpu)
        if on_gpu is not None:
            return on_gpu
    host = _on_host(x, source, dtype)
    with np.errstate(over="ignore"):
        copy = host.astype(wanted, order="C")
    if narrows and (copy != host).any():
        raise OverflowError(
            f"The {dtype} array at {path} holds {host[copy != host].flat[0]}, "
            f"which does not fit in {wanted}.\nKeep 64 bits (for JAX, turn on "
            "jax_enable_x64), or bring the values into range."
        )
    if name == "jax":
        return jax.device_put(copy)
    lib = _library_for(x, source) if source == name else _library_near(name, gpu)
    lib.dtype(wanted)  # Raises if the library lacks it.
    return lib.exposed(lib.from_numpy(copy), wanted)


def _cast(x: Any, name: str, dtype: np.dtype) -> _Array:
    """A cast within a library. The array stays in its graph, and on its device."""
    if name == "torch":
        return x.to(getattr(sys.modules["torch"], dtype.name))
    return x.astype(dtype)


def _on_host(x: _Array, source: str, dtype: np.dtype) -> np.ndarray:
    if source in ("jax", "numpy"):
        return np.asarray(x)
    return _library_for(x, source).to_numpy(x, dtype)


def _gpu_of(x: Any, source: str) -> int | None:
    if source == "jax" and not isinstance(x, jax.core.Tracer):
        device, *rest = x.devices()
        is_on_one_gpu = device.platform == "gpu" and not rest
        return device.local_hardware_id if is_on_one_gpu else None
    return _library_for(x, source).gpu if source in ("torch", "cupy") else None


def _library_near(name: str, gpu: int | None) -> Library:
    """Data stays on its GPU if the library can follow it there."""
    if name != "torch":
        return libraries.get(name, gpu)
    follows = gpu is not None and require(name, name).cuda.is_available()
    return libraries.get(name, f"cuda:{gpu}" if follows else "cpu")


def _between_gpu_libraries(
    x: _Array, source: str, name: str, gpu: int
) -> _Array | None:
    """A copy that never visits the host, or None if the target is not on that GPU."""
    if name == "jax":
        if jax.default_backend() != "gpu":
            return None
        lib = _library_for(x, source)
        result = lib.copy_for_jax(x)
        return uncommitted(result) if lib.shares([default_device()]) else result
    lib = _library_near(name, gpu)
    if lib.gpu != gpu:
        return None
    owner = lib if source == "jax" else _library_for(x, source)
    with owner.selected(), lib.selected():
        view = lib.xp.from_dlpack(x if source == "jax" else owner.for_dlpack(x))
        copy = lib.copy(view)
    lib.wait()
    return copy


def placed_like(tree: object, like: Any) -> object:
    """Moves a tree's arrays to the device of `like`, whose library they are in."""
    name = library_of(like)

    def place(_: Place, x: Any) -> object:
        if library_of(x) != name or isinstance(like, jax.core.Tracer):
            return x
        if name == "jax" and like.committed and len(like.devices()) == 1:
            return jax.device_put(x, *like.devices())
        if name == "cupy":
            with like.device:
                return sys.modules[name].asarray(x)
        return x.to(like.device) if name == "torch" else x

    return Place(tree, split=split_containers).rebuild(place)

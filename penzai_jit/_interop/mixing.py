"""Helps a function that is written for one library to serve the others."""

import functools
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Union

import jax
import jax.numpy as jnp
import numpy as np

from .._base.errors import expect
from .._base.exports import public
from .._tree.flatten import is_key
from .._tree.places import Place, naming_cycles
from .._tree.variables import split_with_values
from .convert import (
    backend_of,
    check_target,
    check_width,
    dtype_of,
    library_of,
    moved,
    placed_like,
)

if TYPE_CHECKING:
    import torch

_Function = Callable[..., Any]
_Dtype = Union[np.dtype, "torch.dtype"]


@public
def converting(
    name: str, *, bits: int | None = None, narrow: bool = False, back: bool = False
) -> Callable[[_Function], _Function]:
    """A decorator that gives a function its arrays in one library, as `convert` does.

    Args:
        name: "jax", "torch", "numpy" or "cupy".
        bits: 32 or 64, the width of the arguments. By default widths stay.
        narrow: Whether 64-bit results become 32-bit ones. Narrower ones stay.
        back: Whether results are moved to the library of the arguments, and to the
            device of the first of its arrays.

    Raises:
        OverflowError: From a call, if an integer does not fit.

    Examples:
        >>> @pj.converting("numpy", bits=64, narrow=True, back=True)
        ... def total(a):
        ...     return np.cumsum(a)
        >>> total(torch.ones(2))
        tensor([1., 2.])
    """
    check_target(name, bits)
    for option, value in (("narrow", narrow), ("back", back)):
        expect(isinstance(value, bool), option, "True or False", value)

    def result_bits(dtype: np.dtype) -> int | None:
        return 32 if narrow and _bits_of(dtype) > 32 else None

    def decorate(function: _Function) -> _Function:
        expect(callable(function), "function", "a function", function)

        @functools.wraps(function)
        def converted(*args: object, **kwargs: object) -> object:
            check_width(name, bits)
            arguments = args, kwargs
            home = None  # The library that the results go back to.
            if back and _dtypes_by_library(arguments):
                home = backend_of(arguments)
            result = function(
                *moved(args, name, lambda _: bits, root="args"),
                **moved(kwargs, name, lambda _: bits, root="kwargs"),
            )
            if narrow or home:
                result = moved(result, home, result_bits, root="result")
            if home:
                result = placed_like(result, _first_array(arguments, home))
            return result

        return converted

    return decorate


def _first_array(tree: object, name: str) -> object:
    leaves = (leaf.node for leaf in Place(tree, split=split_with_values).leaves())
    return next(x for x in leaves if library_of(x) == name)


def _bits_of(dtype: np.dtype) -> int:
    return 8 * dtype.itemsize // (2 if dtype.kind == "c" else 1)


def _dtypes_by_library(tree: object) -> dict[str, list[np.dtype]]:
    """The dtypes of a tree's arrays, apart from random keys, for each library in it."""
    by_library: dict[str, list[np.dtype]] = {}
    for leaf in Place(tree, split=split_with_values).leaves():
        if source := library_of(leaf.node):
            dtype = dtype_of(leaf.node, source)
            dtypes = by_library.setdefault(source, [])
            if dtype is not None and not is_key(dtype):
                dtypes.append(dtype)
    return by_library


def _widest_float(tree: object, name: str) -> np.dtype:
    """NumPy's arrays beside another library's count only if that has no floats."""
    by_library = _dtypes_by_library(tree)
    for dtypes in by_library[name], by_library.get("numpy", []):
        floats = [jnp.finfo(x).dtype for x in dtypes if jnp.issubdtype(x, jnp.inexact)]
        if floats:
            width = max(dtype.itemsize for dtype in floats)
            widest = {dtype for dtype in floats if dtype.itemsize == width}
            dtype = widest.pop() if len(widest) == 1 else np.dtype(np.float32)
            return jax.dtypes.canonicalize_dtype(dtype) if name == "jax" else dtype
    raise ValueError(
        "The tree holds no array of floats, so it has no float type.\n"
        "Pass a tree with at least one."
    )


def _in_library(dtype: np.dtype, name: str) -> _Dtype:
    return getattr(sys.modules["torch"], dtype.name) if name == "torch" else dtype


@public
@naming_cycles
def float_type(tree: object) -> _Dtype:
    """The widest float type of a tree's arrays, as a dtype of their library.

    A complex array counts as its real part. Two types of one width, such as float16 and
    bfloat16, give float32. A tree without floats is a `ValueError`.

    Examples:
        >>> pj.float_type({"a": torch.ones(2), "b": torch.arange(2)})
        torch.float32
    """
    name = backend_of(tree)
    return _in_library(_widest_float(tree, name), name)


@public
@naming_cycles
def int_type(tree: object) -> _Dtype:
    """The signed integer type that is as wide as a tree's `float_type`.

    Examples:
        >>> pj.int_type(np.ones(2))
        dtype('int64')
    """
    name = backend_of(tree)
    return _in_library(np.dtype(f"i{_widest_float(tree, name).itemsize}"), name)

"""Gives an export by torch 2.10 to 2.12 the sizes that later versions work out.

Whether `x[:, -3:]` has three entries depends on the size of `x`. torch 2.10 then gives
up, and treats the length as if it depended on the values of a tensor. And before 2.13,
pooling assumes for no reason that a size leaves the example's remainder.
"""

import contextlib
import operator
import sys
from collections.abc import Iterator
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..._base import internals

_Size: TypeAlias = int | torch.SymInt
_Key = TypeVar("_Key")
_Rule = TypeVar("_Rule")


@contextlib.contextmanager
def with_later_size_rules() -> Iterator[None]:
    if torch.__version__ >= "2.13":
        yield
        return
    namespace, division_name = internals.pooling_division()
    with (
        _replacing(internals.fake_rules(), torch.ops.aten.slice.Tensor, _fake_slice),
        _replacing(namespace, division_name, operator.floordiv),
    ):
        yield


@contextlib.contextmanager
def _replacing(table: dict[_Key, _Rule], key: _Key, rule: _Rule) -> Iterator[None]:
    original = table[key]
    table[key] = rule
    try:
        yield
    finally:
        table[key] = original


def _fake_slice(
    mode: object,
    operation: object,
    x: Tensor,
    dim: int = 0,
    start: _Size | None = None,
    end: _Size | None = None,
    step: _Size = 1,
) -> Tensor:
    shape = list(x.shape)
    strides = list(x.stride())
    first = _position(start, shape[dim], default=0)
    last = _position(end, shape[dim], default=shape[dim])
    offset = x.storage_offset() + first * strides[dim]
    shape[dim] = (_larger(last - first, 0) + step - 1) // step
    strides[dim] *= step
    return x.as_strided(shape, strides, offset)


def _position(index: _Size | None, size: _Size, default: _Size) -> _Size:
    """An end of a slice, from 0 to `size`."""
    if index is None:
        return default
    if statically_known_true(index == sys.maxsize):
        return size
    return _larger(index + size, 0) if index < 0 else _smaller(index, size)


def _larger(a: _Size, b: _Size) -> _Size:
    if statically_known_true(a >= b):
        return a
    return b if statically_known_true(a <= b) else torch.sym_max(a, b)


def _smaller(a: _Size, b: _Size) -> _Size:
    if statically_known_true(a <= b):
        return a
    return b if statically_known_true(a >= b) else torch.sym_min(a, b)

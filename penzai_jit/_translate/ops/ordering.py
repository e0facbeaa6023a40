"""Operations that pick entries by their rank along a dimension.

The whole gradient goes to the entry whose index is returned, even in a tie.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from .table import Array, along_one, is_float, rule, with_gradient

_Function = Callable[..., Array]
_Picked = tuple[Array, Array]  # Values, and their indices.


def _picked(x: Array, index: Array, dim: int, keepdim: bool) -> _Picked:
    value = jnp.take_along_axis(x, index, dim)
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


def _place(
    find: _Function, x: Array, dim: int | None = None, keepdim: bool = False
) -> Array:
    return find(x, dim, keepdims=keepdim)


def _extreme(find: _Function, x: Array, dim: int, keepdim: bool = False) -> _Picked:
    return _picked(x, find(x, dim, keepdims=True), dim, keepdim)


def _running_extreme(accumulate: _Function, x: Array, dim: int) -> _Picked:
    """Of equal entries the last is named, and a NaN beats any number."""
    axis = dim % x.ndim
    keys = lax.stop_gradient(x.astype(int) if x.dtype == bool else x)
    is_record = (keys == accumulate(keys, axis)) | jnp.isnan(keys)
    places = jnp.where(is_record, lax.broadcasted_iota(int, x.shape, axis), 0)
    return _picked(x, lax.cummax(places, axis), axis, keepdim=True)


for _name, _find in (("max", jnp.argmax), ("min", jnp.argmin)):
    along_one(f"arg{_name}")(functools.partial(_place, _find))
    along_one(f"{_name}.dim")(functools.partial(_extreme, _find))

along_one("cummax")(functools.partial(_running_extreme, lax.cummax))
along_one("cummin")(functools.partial(_running_extreme, lax.cummin))


@along_one("sort sort.stable")
def _sort(
    x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> _Picked:
    index = jnp.argsort(x, dim, stable=True, descending=descending)
    return _picked(x, index, dim, keepdim=True)


@along_one("topk")
def _topk(
    x: Array, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Array, ...]:
    if largest and is_float(x.dtype):
        keys = jnp.where(jnp.isnan(x), jnp.nan, x)  # A NaN is largest, of either sign.
        _, index = lax.top_k(jnp.moveaxis(keys, dim, -1), k)
        return _picked(x, jnp.moveaxis(index, -1, dim), dim, keepdim=True)
    in_order = _sort(x, dim, descending=largest)
    return tuple(lax.slice_in_dim(y, 0, k, axis=dim % x.ndim) for y in in_order)


@along_one("kthvalue")
def _kth_value(x: Array, k: int, dim: int = -1, keepdim: bool = False) -> _Picked:
    if not 1 <= k <= x.shape[dim]:
        raise IndexError(f"`kthvalue` got k={k} for {x.shape[dim]} entries.")
    order = jnp.argsort(x, dim, stable=True)
    return _picked(x, lax.index_in_dim(order, k - 1, dim % x.ndim), dim, keepdim)


def _median(skips_nan: bool, x: Array, dim: int, keepdim: bool = False) -> _Picked:
    """Of two middle entries it picks the lower. NaN is sorted last."""
    count = (~jnp.isnan(x)).sum(dim, keepdims=True)
    rank = jnp.maximum(count - 1, 0) // 2
    if not skips_nan:
        rank = jnp.where(count < x.shape[dim], count, rank)
    order = jnp.argsort(x, dim, stable=True)
    return _picked(x, jnp.take_along_axis(order, rank, dim), dim, keepdim)


def _median_of_all(skips_nan: bool, x: Array) -> Array:
    """This form returns no index, and equal entries share the gradient."""
    if not x.size:
        return jnp.full((), jnp.nan)
    value, _ = _median(skips_nan, lax.stop_gradient(x).ravel(), 0)
    if not is_float(x.dtype):
        return value
    is_median = (x == value) | (jnp.isnan(x) & jnp.isnan(value))
    return with_gradient(value, x.mean(where=is_median))


for _name, _skips_nan in (("median", False), ("nanmedian", True)):
    rule(_name)(functools.partial(_median_of_all, _skips_nan))
    along_one(f"{_name}.dim")(functools.partial(_median, _skips_nan))

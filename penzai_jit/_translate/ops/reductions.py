"""Operations along dimensions: sums, extremes, sorting and Fourier transforms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .table import Array, Dims, axes_of, cast, is_float, rule, wide, widened

_Function = Callable[..., Array]


def _reduced(
    function: _Function,
    x: Array,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: np.dtype,
) -> Array:
    return function(cast(x, widened(dtype)), axes_of(x, dim), keepdims=keepdim)


_REDUCTIONS: dict[str, _Function] = {
    "sum sum.dim_IntList": jnp.sum,
    "mean mean.dim": jnp.mean,
    "prod prod.dim_int": jnp.prod,
    "amax max": jnp.max,
    "amin min": jnp.min,
    "logsumexp": jax.nn.logsumexp,
}
for _names, _function in _REDUCTIONS.items():
    rule(_names, takes_dtype=True)(functools.partial(_reduced, _function))


@rule("any any.dim any.dims")
def _any(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.any(x, () if dim == [] else axes_of(x, dim), keepdims=keepdim)


@rule("var.correction")
def _var(
    x: Array, dim: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Array:
    x, axes = wide(x), axes_of(x, dim)
    offsets = x - x.mean(axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes)
    squares = (offsets * offsets.conj()).real.sum(axes, keepdims=keepdim)
    return squares / max(0, count - (1 if correction is None else correction))


@rule("var_mean.correction")
def _var_mean(x: Array, dim: Dims = None, **options: Any) -> tuple[Array, Array]:
    variance = _var(x, dim, **options)
    return variance, wide(x).mean(axes_of(x, dim)).reshape(variance.shape)


@rule("linalg_vector_norm")
def _norm(x: Array, order: Any = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    """Its derivative at 0 is 0, where that of a square root would be NaN."""
    x, axes = wide(x), axes_of(x, dim)
    sizes = jnp.where(x == 0, 0, abs(x))
    if order == 0:
        return (x != 0).sum(axes, keepdims=keepdim)
    if order == math.inf:
        return sizes.max(axes, keepdims=keepdim, initial=0)
    if order == -math.inf:
        return sizes.min(axes, keepdims=keepdim)
    total = (sizes**order).sum(axes, keepdims=keepdim)
    if order < 0:
        return total ** (1 / order)
    return jnp.where(total == 0, 0, jnp.where(total == 0, 1, total) ** (1 / order))


@rule("_cdist_forward")
def _cdist(a: Array, b: Array, order: float, compute_mode: int | None) -> Array:
    return _norm(a[..., :, None, :] - b[..., None, :, :], order, -1)


def _along_one(names: str, takes_dtype: bool = False) -> Callable[[Any], Any]:
    """For a rule of a tensor and one dimension, which a 0-d tensor also has."""

    def register(function: Any) -> Any:
        @rule(names, takes_dtype)
        def with_one_axis(x: Array, *args: Any, **kwargs: Any) -> Any:
            results = function(jnp.atleast_1d(x), *args, **kwargs)
            return results if x.ndim else jax.tree.map(lambda y: y.reshape(()), results)

        return function

    return register


@_along_one("cumsum", takes_dtype=True)
def _cumsum(x: Array, dim: int, *, dtype: np.dtype) -> Array:
    return jnp.cumsum(cast(x, widened(dtype)), dim)


@_along_one("cumprod", takes_dtype=True)
def _cumprod(x: Array, dim: int, *, dtype: np.dtype) -> Array:
    return jnp.cumprod(cast(x, widened(dtype)), dim)


@_along_one("_softmax")
def _softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(wide(x), dim)


@_along_one("_log_softmax")
def _log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(wide(x), dim)


def _place(find: _Function, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return find(x, dim, keepdims=keepdim)


def _extreme(
    find: _Function, x: Array, dim: int, keepdim: bool = False
) -> tuple[Array, Array]:
    """The whole gradient goes to the entry that is named, even in a tie."""
    index = find(x, dim, keepdims=True)
    value = jnp.take_along_axis(x, index, dim)
    return (value, index) if keepdim else (value.squeeze(dim), index.squeeze(dim))


for _name, _find in (("max", jnp.argmax), ("min", jnp.argmin)):
    _along_one(f"arg{_name}")(functools.partial(_place, _find))
    _along_one(f"{_name}.dim")(functools.partial(_extreme, _find))


@_along_one("sort sort.stable")
def _sort(
    x: Array, dim: int = -1, descending: bool = False, *, stable: bool | None = None
) -> tuple[Array, Array]:
    index = jnp.argsort(x, dim, stable=True, descending=descending)
    return jnp.take_along_axis(x, index, dim), index


@_along_one("topk")
def _topk(
    x: Array, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True
) -> tuple[Array, ...]:
    if largest and is_float(x.dtype):
        keys = jnp.where(jnp.isnan(x), jnp.nan, x)  # A NaN is largest, of either sign.
        index = jnp.moveaxis(lax.top_k(jnp.moveaxis(keys, dim, -1), k)[1], -1, dim)
        return jnp.take_along_axis(x, index, dim), index
    found = _sort(x, dim, largest)
    return tuple(lax.slice_in_dim(y, 0, k, axis=dim % x.ndim) for y in found)


# torch's codes for dividing by nothing, by the root of the size, and by the size.
_FORWARD_NORMS = "backward", "ortho", "forward"
_INVERSE_NORMS = _FORWARD_NORMS[::-1]


@rule("_fft_c2c")
def _fft(x: Array, dims: Sequence[int], norm: int, is_forward: bool) -> Array:
    for dim in dims:
        if is_forward:
            x = jnp.fft.fft(x, axis=dim, norm=_FORWARD_NORMS[norm])
        else:
            x = jnp.fft.ifft(x, axis=dim, norm=_INVERSE_NORMS[norm])
    return x


@rule("_fft_r2c")
def _real_fft(x: Array, dims: Sequence[int], norm: int, is_half: bool) -> Array:
    if is_half:
        x = jnp.fft.rfft(x, axis=dims[-1], norm=_FORWARD_NORMS[norm])
    return _fft(x, dims[:-1] if is_half else dims, norm, True)


@rule("_fft_c2r")
def _inverse_real_fft(x: Array, dims: Sequence[int], norm: int, size: int) -> Array:
    x = _fft(x, dims[:-1], norm, False)
    return jnp.fft.irfft(x, size, dims[-1], _INVERSE_NORMS[norm])

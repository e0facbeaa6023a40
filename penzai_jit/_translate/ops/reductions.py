"""Operations along dimensions: sums, moments, norms and Fourier transforms."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .exact import mean, quotient
from .products import matmul
from .table import Array, Dims, along_one, axes_of, cast, rule, wide, widened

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
    "mean mean.dim": mean,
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


def _root(x: Array, order: float = 2) -> Array:
    """A root whose derivative at 0 is 0, as that of torch's norms and `std` is."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0, jnp.sqrt(safe) if order == 2 else safe ** (1 / order))


@rule("var_mean.correction")
def _var_mean(
    x: Array,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Array, Array]:
    axes = axes_of(x, dim)
    estimate = mean(wide(x), axes, keepdims=True)
    offsets = wide(x) - estimate
    # Taking out the mean's rounding leaves a row of equal entries no variance at all.
    error = mean(offsets, axes, keepdims=True)
    offsets -= error
    squares = (offsets * offsets.conj()).real.sum(axes, keepdims=keepdim)
    count = math.prod(x.shape[axis] for axis in axes)
    freedom = max(0, count - (1 if correction is None else correction))
    center = jnp.where(jnp.isfinite(error), estimate + error, estimate)
    return quotient(squares, freedom), center.reshape(squares.shape)


@rule("std_mean.correction")
def _std_mean(
    x: Array,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Array, Array]:
    variance, center = _var_mean(x, dim, correction=correction, keepdim=keepdim)
    return _root(variance), center


rule("var.correction")(lambda *args, **options: _var_mean(*args, **options)[0])
rule("std.correction")(lambda *args, **options: _std_mean(*args, **options)[0])


@rule("linalg_vector_norm")
def _norm(x: Array, order: float = 2, dim: Dims = None, keepdim: bool = False) -> Array:
    """The norm's derivative at 0 is 0, where that of a square root would be NaN."""
    x = wide(x)
    axes = axes_of(x, dim)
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
    return _root(total, order)


@rule("_cdist_forward")
def _cdist(a: Array, b: Array, order: float, compute_mode: int | None) -> Array:
    return _norm(a[..., :, None, :] - b[..., None, :, :], order, dim=-1)


@rule("_euclidean_dist")
def _euclidean_distances(a: Array, b: Array) -> Array:
    """What `cdist` does for many points."""
    a_squares = jnp.square(wide(a)).sum(-1)[..., :, None]
    b_squares = jnp.square(wide(b)).sum(-1)[..., None, :]
    return _root(jnp.maximum(a_squares + b_squares - 2 * matmul(a, b.mT), 0))


@rule("binary_cross_entropy")
def _binary_cross_entropy(
    x: Array, target: Array, weight: Array | None = None, reduction: int = 1
) -> Array:
    """torch bounds the logarithms and their slopes, for predictions of 0 and 1."""
    x = wide(x)
    target = wide(target)
    fixed = lax.stop_gradient(x)
    log_yes = jnp.maximum(jnp.log(fixed), -100)
    log_no = jnp.maximum(jnp.log1p(-fixed), -100)
    losses = (target - 1) * log_no - target * log_yes
    slope = (x - target) / jnp.maximum(x * (1 - x), 1e-12)
    losses += _with_slope(x, slope)
    if weight is not None:
        losses *= wide(weight)
    reduce = (None, mean, jnp.sum)[reduction]
    return reduce(losses, range(losses.ndim)) if reduce else losses


@jax.custom_jvp
def _with_slope(x: Array, slope: Array) -> Array:
    """Zeros, whose derivative by `x` is `slope`."""
    return jnp.zeros_like(x)


_with_slope.defjvps(lambda tangent, _, x, slope: tangent * slope, None)


@along_one("cumsum", takes_dtype=True)
def _cumsum(x: Array, dim: int, *, dtype: np.dtype) -> Array:
    return jnp.cumsum(cast(x, widened(dtype)), dim)


@along_one("cumprod", takes_dtype=True)
def _cumprod(x: Array, dim: int, *, dtype: np.dtype) -> Array:
    return jnp.cumprod(cast(x, widened(dtype)), dim)


@along_one("logcumsumexp")
def _logcumsumexp(x: Array, dim: int) -> Array:
    return lax.cumlogsumexp(wide(x), dim % x.ndim)


@along_one("_safe_softmax", takes_dtype=True)
def _safe_softmax(x: Array, dim: int, *_: object, dtype: np.dtype) -> Array:
    """A row that is all masked gives zeros, and gets no gradient."""
    x = wide(cast(x, dtype))
    is_blind = (x == -jnp.inf).all(dim, keepdims=True)
    return jnp.where(is_blind, 0, jax.nn.softmax(jnp.where(is_blind, 0, x), dim))


@along_one("_softmax")
def _softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.softmax(wide(x), dim)


@along_one("_log_softmax")
def _log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    return jax.nn.log_softmax(wide(x), dim)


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
    return _fft(x, dims[:-1] if is_half else dims, norm, is_forward=True)


@rule("_fft_c2r")
def _inverse_real_fft(x: Array, dims: Sequence[int], norm: int, size: int) -> Array:
    x = _fft(x, dims[:-1], norm, is_forward=False)
    return jnp.fft.irfft(x, size, dims[-1], _INVERSE_NORMS[norm])

"""Layer, group and batch norm."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from . import exact
from .table import Array, rule, wide


def _moments(x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
    mean = exact.mean(x, axes, keepdims=True)  # Equal entries must leave no offsets.
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * wide(weight)
    return x if bias is None else x + wide(bias)


def _by_channel(x: Array, *vectors: Array | None) -> list[Array | None]:
    shape = (1, -1) + (1,) * (x.ndim - 2)
    return [v if v is None else wide(v).reshape(shape) for v in vectors]


@rule("layer_norm")
def _layer_norm(
    x: Array,
    shape: Sequence[int],
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Array:
    x = wide(x)
    mean, variance = _moments(x, range(-len(shape), 0))
    return _affine((x - mean) * lax.rsqrt(variance + eps), weight, bias)


@rule("group_norm")
def _group_norm(
    x: Array,
    count: int,
    weight: Array | None = None,
    bias: Array | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Array:
    groups = x.reshape(len(x), count, math.prod(x.shape[1:]) // count)
    normal = _layer_norm(groups, groups.shape[2:], eps=eps).reshape(x.shape)
    return _affine(normal, *_by_channel(x, weight, bias))


@rule("_native_batch_norm_legit_no_training")
def _batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    mean: Array,
    variance: Array,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    """The results after the first serve torch's backward pass alone."""
    normal = _normalized(x, weight, bias, mean=mean, variance=variance, eps=eps)
    return normal, mean[:0], mean[:0]


def _normalized(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    mean: Array,
    variance: Array,
    eps: float,
) -> Array:
    """Batch norm with these moments, which have an entry for each channel."""
    scale = lax.rsqrt(wide(variance) + eps)
    centered = _affine(wide(x), None, *_by_channel(x, -mean))
    normal = _affine(centered, *_by_channel(x, scale, None))
    return _affine(normal, *_by_channel(x, weight, bias))


def _batch_moments(x: Array) -> tuple[Array, Array]:
    mean, variance = _moments(wide(x), [0, *range(2, x.ndim)])
    return mean.ravel(), variance.ravel()


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_without_state(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    mean, variance = _batch_moments(x)
    normal = _normalized(x, weight, bias, mean=mean, variance=variance, eps=eps)
    return normal, mean, lax.rsqrt(variance + eps)


@rule("_native_batch_norm_legit_functional")
def _batch_norm_with_state(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    old_mean: Array,
    old_variance: Array,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    """The last two results are the new running mean and variance."""
    if not is_training:
        results = _batch_norm(
            x,
            weight,
            bias,
            mean=old_mean,
            variance=old_variance,
            momentum=momentum,
            eps=eps,
        )
        return *results, old_mean, old_variance
    mean, variance = _batch_moments(x)
    count = x.size // x.shape[1]
    unbiased_variance = variance * count / (count - 1)
    results = _batch_norm_without_state(
        x, weight, bias, is_training=True, momentum=momentum, eps=eps
    )
    new_mean = (1 - momentum) * wide(old_mean) + momentum * mean
    new_variance = (1 - momentum) * wide(old_variance) + momentum * unbiased_variance
    return *results, new_mean, new_variance

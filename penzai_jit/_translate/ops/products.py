"""Matrix products, attention and convolution. float32 stays float32 on any device."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax

from ..._graph.precision import full_precision
from .table import Array, Operand, cast, rule, wide, widened


@rule("matmul mm bmm")
def matmul(a: Array, b: Array) -> Array:
    """For 16-bit operands the result is float32."""
    with full_precision(a, b):
        dtype = widened(jnp.promote_types(a.dtype, b.dtype))
        return jnp.matmul(a, b, preferred_element_type=dtype)


@rule("linear")
def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    with full_precision(x, weight):
        dtype = widened(jnp.promote_types(x.dtype, weight.dtype))
        y = jnp.inner(x, weight, preferred_element_type=dtype)
    return y if bias is None else y + wide(bias)


@rule("bilinear")
def _bilinear(a: Array, b: Array, weight: Array, bias: Array | None = None) -> Array:
    with full_precision(a, b, weight):
        y = jnp.einsum("...i,oij,...j->...o", wide(a), wide(weight), wide(b))
    return y if bias is None else y + wide(bias)


@rule("addmm baddbmm")
def _addmm(
    x: Array, a: Array, b: Array, *, beta: Operand = 1, alpha: Operand = 1
) -> Array:
    y = matmul(a, b)
    y = y if alpha == 1 else y * cast(alpha, y.dtype)
    return y + cast(beta, y.dtype) * wide(x) if beta else y  # 0 ignores NaN too.


@rule("_grouped_mm transformers::grouped_mm_fallback")
def _grouped_product(rows: Array, weights: Array, ends: Array | None = None) -> Array:
    if ends is None or (rows.ndim, weights.ndim) != (2, 3):
        raise NotImplementedError("only rows in groups, with a matrix each, are known")
    with full_precision(rows, weights):
        sizes = jnp.diff(ends, prepend=0)
        dtype = widened(rows.dtype)
        return lax.ragged_dot(rows, weights, sizes, preferred_element_type=dtype)


@rule("scaled_dot_product_attention")
def _attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    if enable_gqa:
        heads = query.shape[-3]
        key = key.repeat(heads // key.shape[-3], -3)
        value = value.repeat(heads // value.shape[-3], -3)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with full_precision(query, key):
        scores = jnp.einsum("...qd,...kd->...qk", wide(query) * scale, wide(key))
    if is_causal:
        is_earlier = jnp.tri(query.shape[-2], key.shape[-2], dtype=bool)
        scores = jnp.where(is_earlier, scores, -jnp.inf)
    if mask is not None:
        scores += jnp.where(mask, 0, -jnp.inf) if mask.dtype == bool else wide(mask)
    # The softmax is written out. Dividing after the product is a third quicker, and a
    # query that may see no key must get zeros.
    top = lax.stop_gradient(scores.max(-1, keepdims=True, initial=-jnp.inf))
    is_blind = top == -jnp.inf
    weights = jnp.exp(scores - jnp.where(is_blind, 0, top))
    total = jnp.where(is_blind, 1, weights.sum(-1, keepdims=True))
    return matmul(weights, wide(value)) / total


@rule("convolution")
def _convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    extra: Sequence[int],
    groups: int,
) -> Array:
    count = weight.ndim - 2
    stride = _for_each_axis(stride, count)
    padding = _for_each_axis(padding, count)
    dilation = _for_each_axis(dilation, count)
    extra = _for_each_axis(extra, count)
    pads = [(width, width) for width in padding]
    spread = None
    if is_transposed:  # It is a plain one, by the flipped kernel, of a spread input.
        kernel = weight.shape[2:]
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, *weight.shape[2:]), range(2, 2 + count))
        pads = []
        for axis, size in enumerate(kernel):
            margin = (size - 1) * dilation[axis] - padding[axis]
            pads.append((margin, margin + extra[axis]))
        spread = stride
        stride = [1] * count
    with full_precision(x, weight):
        y = lax.conv_general_dilated(
            wide(x),
            wide(weight),
            window_strides=stride,
            padding=pads,
            lhs_dilation=spread,
            rhs_dilation=dilation,
            feature_group_count=groups,
        )
    return y if bias is None else y + wide(bias).reshape(1, -1, *[1] * count)


def _for_each_axis(option: Sequence[int], count: int) -> list[int]:
    """torch lets one value stand for all the axes."""
    return list(option) * (count // len(option))

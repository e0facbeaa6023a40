"""Pooling of images, over their last dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .exact import quotient
from .table import Array, cast, is_float, rule, wide

Sizes = Sequence[int]


class _Window(NamedTuple):
    """A pooling window along one dimension of `size` entries."""

    size: int
    width: int
    stride: int
    padding: int
    dilation: int
    rounds_up: bool

    def entries(self) -> np.ndarray:
        """For each output, the indices that it pools, with those in the padding."""
        room = self.size + 2 * self.padding - (self.width - 1) * self.dilation - 1
        rounded = math.ceil if self.rounds_up else math.floor
        count = rounded(room / self.stride) + 1
        starts = np.arange(count) * self.stride - self.padding
        starts = starts[starts < self.size]
        return starts[:, None] + np.arange(self.width) * self.dilation

    def real_entries(self) -> np.ndarray:
        """As `entries`, with a window's first real one for those in the padding."""
        entries = self.entries()
        is_real = (entries >= 0) & (entries < self.size)
        first = np.take_along_axis(entries, is_real.argmax(1)[:, None], 1)
        return np.where(is_real, entries, first)


def _windows(
    x: Array,
    count: int,
    *,
    width: Sizes,
    stride: Sizes,
    padding: Sizes | int,
    dilation: Sizes | int = 1,
    rounds_up: bool,
) -> list[_Window]:
    """A window for each of the last `count` dimensions. The stride defaults to `width`.

    In each option, one value can stand for all the dimensions.
    """
    widths = np.broadcast_to(width, count).tolist()
    strides = np.broadcast_to(stride or width, count).tolist()
    paddings = np.broadcast_to(padding, count).tolist()
    dilations = np.broadcast_to(dilation, count).tolist()
    return [
        _Window(
            size=size,
            width=widths[i],
            stride=strides[i],
            padding=paddings[i],
            dilation=dilations[i],
            rounds_up=rounds_up,
        )
        for i, size in enumerate(x.shape[-count:])
    ]


def _pooled(
    x: Array,
    windows: list[_Window],
    start: np.ndarray | float,
    combine: Callable[[Array, Array], Array],
) -> Array:
    lead = [1] * (x.ndim - len(windows))
    pads = [(w.padding, max(0, int(w.entries().max()) + 1 - w.size)) for w in windows]
    return lax.reduce_window(
        x,
        start,
        combine,
        window_dimensions=lead + [w.width for w in windows],
        window_strides=lead + [w.stride for w in windows],
        padding=[(0, 0)] * len(lead) + pads,
        window_dilation=lead + [w.dilation for w in windows],
    )


def _largest(x: Array, entries: Sequence[np.ndarray]) -> tuple[Array, Array]:
    """Each window's first maximum, and its flat index in the pooled dimensions.

    Along the pooled dimension `d`, window `i` has the indices `entries[d][i]`.
    """
    count = len(entries)
    # `places[i, j, a, b]` is the flat index of entry (a, b) of window (i, j).
    places = np.zeros((1,) * 2 * count, np.int32)
    for axis, indices in enumerate(entries):
        others = [i for i in range(2 * count) if i % count != axis]
        steps = np.expand_dims(indices, others).astype(np.int32)
        places = places * x.shape[axis - count] + steps
    places = places.reshape(*places.shape[:count], -1)
    flat = x.reshape(*x.shape[:-count], math.prod(x.shape[-count:]))
    values = flat[..., places]
    best = values.argmax(-1, keepdims=True)
    index = jnp.take_along_axis(jnp.broadcast_to(places, values.shape), best, -1)
    return jnp.take_along_axis(values, best, -1)[..., 0], index[..., 0]


def _max_pool(
    count: int,
    x: Array,
    width: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    rounds_up: bool = False,
) -> tuple[Array, Array]:
    windows = _windows(
        x,
        count,
        width=width,
        stride=stride,
        padding=padding,
        dilation=dilation,
        rounds_up=rounds_up,
    )
    values, index = _largest(x, [window.real_entries() for window in windows])
    if x.dtype.kind in "iu" or any(w.dilation > 1 for w in windows):
        return values, index
    return _pooled(x, windows, -np.inf, lax.max), index


def _average_pool(
    count: int,
    x: Array,
    width: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    rounds_up: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    windows = _windows(
        x, count, width=width, stride=stride, padding=padding, rounds_up=rounds_up
    )
    sizes = np.ones(())
    for window in windows:
        entries = window.entries()
        margin = window.padding if counts_padding else 0
        is_counted = (entries >= -margin) & (entries < window.size + margin)
        sizes = np.multiply.outer(sizes, is_counted.sum(1))
    total = _pooled(wide(x), windows, np.zeros((), wide(x).dtype), lax.add)
    if is_float(total.dtype):
        return quotient(total, divisor or sizes)
    counts = jnp.broadcast_to(cast(divisor or sizes, total.dtype), total.shape)
    return lax.div(total, counts)


def _adaptive_windows(old: int, new: int) -> tuple[np.ndarray, np.ndarray]:
    """The indices in each window, and their number. A short window repeats its last."""
    steps = np.arange(new)
    starts = steps * old // new
    ends = -(-(steps + 1) * old // new)
    entries = starts[:, None] + np.arange((ends - starts).max(initial=1))
    return np.minimum(entries, ends[:, None] - 1), ends - starts


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_max(x: Array, sizes: Sizes) -> tuple[Array, Array]:
    pairs = zip(x.shape[-len(sizes) :], sizes, strict=True)
    return _largest(x, [_adaptive_windows(old, new)[0] for old, new in pairs])


def _adaptive_average(x: Array, sizes: Sizes) -> Array:
    total = wide(x)
    counts = np.ones(())
    for axis, new in enumerate(sizes, x.ndim - len(sizes)):
        entries, lengths = _adaptive_windows(x.shape[axis], new)
        is_counted = np.arange(entries.shape[1]) < lengths[:, None]
        taken = jnp.moveaxis(total, axis, -1)[..., entries]
        total = jnp.moveaxis(jnp.where(is_counted, taken, 0).sum(-1), -1, axis)
        counts = np.multiply.outer(counts, lengths)
    return quotient(total, counts)


for _count in (2, 3):
    rule(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    rule(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    rule(f"_adaptive_avg_pool{_count}d")(_adaptive_average)

# torch would decompose these through `as_strided`, which depends on a layout in memory.
rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")(_adaptive_average)

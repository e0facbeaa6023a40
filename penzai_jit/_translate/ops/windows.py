"""Pooling and resizing of images, over their last dimensions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from .table import Array, cast, rule, wide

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
        count = (math.ceil if self.rounds_up else math.floor)(room / self.stride) + 1
        starts = np.arange(count) * self.stride - self.padding
        starts = starts[starts < self.size]
        return starts[:, None] + np.arange(self.width) * self.dilation


def _windows(
    x: Array, count: int, rounds_up: bool, *options: Sizes | int
) -> list[_Window]:
    columns = [np.broadcast_to(own, count).tolist() for own in options]
    rows = zip(x.shape[-count:], *columns, [rounds_up] * count, strict=True)
    return [_Window(*row) for row in rows]


def _pooled(x: Array, windows: list[_Window], start: Any, combine: Any) -> Array:
    lead = [1] * (x.ndim - len(windows))
    pads = [(w.padding, max(0, int(w.entries().max()) + 1 - w.size)) for w in windows]
    return lax.reduce_window(
        x,
        start,
        combine,
        lead + [w.width for w in windows],
        lead + [w.stride for w in windows],
        [(0, 0)] * len(lead) + pads,
        window_dilation=lead + [w.dilation for w in windows],
    )


def _max_pool(
    count: int,
    x: Array,
    width: Sizes,
    stride: Sizes = (),
    padding: Sizes | int = 0,
    dilation: Sizes | int = 1,
    rounds_up: bool = False,
) -> tuple[Array, Array]:
    windows = _windows(x, count, rounds_up, width, stride or width, padding, dilation)
    # `places[i, j, a, b]` is the flat index of entry (a, b) of window (i, j). One in
    # the padding is moved to the window's first real entry.
    places = np.zeros((1,) * 2 * count, np.int32)
    for axis, window in enumerate(windows):
        entries = window.entries()
        is_real = (entries >= 0) & (entries < window.size)
        first = np.take_along_axis(entries, is_real.argmax(1)[:, None], 1)
        others = [i for i in range(2 * count) if i % count != axis]
        own = np.expand_dims(np.where(is_real, entries, first), others)
        places = places * window.size + own.astype(np.int32)
    places = places.reshape(*places.shape[:count], -1)
    flat = x.reshape(*x.shape[:-count], math.prod(x.shape[-count:]))
    values = flat[..., places]
    best = values.argmax(-1, keepdims=True)
    index = jnp.take_along_axis(jnp.broadcast_to(places, values.shape), best, -1)
    if x.dtype.kind in "iu" or any(w.dilation > 1 for w in windows):
        return jnp.take_along_axis(values, best, -1)[..., 0], index[..., 0]
    return _pooled(x, windows, -np.inf, lax.max), index[..., 0]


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
    windows = _windows(x, count, rounds_up, width, stride or width, padding, 1)
    sizes = np.ones(())
    for window in windows:
        entries, margin = window.entries(), window.padding * counts_padding
        own = ((entries >= -margin) & (entries < window.size + margin)).sum(1)
        sizes = np.multiply.outer(sizes, own)
    total = _pooled(wide(x), windows, np.zeros((), wide(x).dtype), lax.add)
    return total / cast(divisor or sizes, total.dtype)


def _adaptive_average(x: Array, sizes: Sizes) -> Array:
    x = wide(x)
    for axis, new in enumerate(sizes, x.ndim - len(sizes)):
        old, steps = x.shape[axis], np.arange(new)
        starts, ends = steps * old // new, -(-(steps + 1) * old // new)
        entries = starts[:, None] + np.arange((ends - starts).max(initial=1))
        shares = (entries < ends[:, None]) / (ends - starts)[:, None]
        x = _mixed(x, axis, np.minimum(entries, ends[:, None] - 1), shares)
    return x


def _mixed(x: Array, axis: int, entries: np.ndarray, shares: np.ndarray) -> Array:
    """Output `i` along the axis is the sum of `shares[i] * x[entries[i]]`."""
    taken = jnp.moveaxis(x, axis, -1)[..., entries]
    return jnp.moveaxis((taken * cast(shares, x.dtype)).sum(-1), -1, axis)


def _new_sizes(
    x: Array, sizes: Sizes | None, scales: Sequence[float] | None
) -> list[tuple[int, int, np.float32]]:
    """Each resized axis, its new size, and the step in the input for each output."""
    count = len(sizes or scales or ())
    found = []
    for i, axis in enumerate(range(x.ndim - count, x.ndim)):
        old = x.shape[axis]
        if scales:
            found.append((axis, int(old * scales[i]), np.float32(1 / scales[i])))
        elif sizes:
            found.append((axis, sizes[i], np.float32(old) / np.float32(sizes[i])))
    return found


def _nearest(x: Array, sizes: Sizes | None, scales: Sequence[float] | None) -> Array:
    for axis, new, step in _new_sizes(x, sizes, scales):
        if new != x.shape[axis]:
            places = (np.arange(new, dtype=np.float32) * step).astype(int)
            places = np.arange(new) // 2 if new == 2 * x.shape[axis] else places
            x = x.take(np.minimum(places, x.shape[axis] - 1), axis)
    return x


def _interpolated(
    taps: int,
    x: Array,
    sizes: Sizes | None,
    aligns_corners: bool,
    scales: Sequence[float] | None,
) -> Array:
    """Linear with 2 taps, and with 4 cubic, by Keys's kernel for -0.75."""
    x = wide(x)
    for axis, new, step in _new_sizes(x, sizes, scales):
        old = x.shape[axis]
        if new == old and taps == 2:
            continue
        places = (np.arange(new) + 0.5) * step - 0.5
        places = np.linspace(0, old - 1, new) if aligns_corners else places
        entries = np.floor(places)[:, None] + np.arange(taps) - (taps // 2 - 1)
        d = abs(entries - places[:, None])
        near, far = (1.25 * d - 2.25) * d * d + 1, -0.75 * (((d - 5) * d + 8) * d - 4)
        shares = 1 - d if taps == 2 else np.where(d <= 1, near, far)
        x = _mixed(x, axis, entries.clip(0, old - 1).astype(int), shares)
    return x


for _count in (2, 3):
    rule(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count))
    rule(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    rule(f"_adaptive_avg_pool{_count}d")(_adaptive_average)

# torch would decompose these through `as_strided`, which depends on a layout in memory.
rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d")(_adaptive_average)
rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")(_nearest)
rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(
    functools.partial(_interpolated, 2)
)
rule("upsample_bicubic2d.vec")(functools.partial(_interpolated, 4))

"""Pooling of images, over their last dimensions."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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
        count = (math.ceil if self.rounds_up else math.floor)(room / self.stride) + 1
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
    windows = _windows(x, count, rounds_up, width, stride or width, padding, dilation)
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
    windows = _windows(x, count, rounds_up, width, stride or width, padding, 1)
    sizes = np.ones(())
    for window in windows:
        entries, margin = window.entries(), window.padding * counts_padding
        own = ((entries >= -margin) & (entries < window.size + margin)).sum(1)
        sizes = np.multiply.outer(sizes, own)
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

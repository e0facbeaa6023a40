"""Resizing and resampling of images, over their last dimensions."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from .table import Array, cast, is_float, rule, wide

Sizes = Sequence[int]
Scales = Sequence[float]
_Distances = TypeVar("_Distances", np.ndarray, Array)

# torch's codes for the modes of `grid_sample`.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _mixed(x: Array, axis: int, entries: np.ndarray, shares: np.ndarray) -> Array:
    """Output `i` along the axis is the sum of `shares[i] * x[entries[i]]`."""
    if not is_float(x.dtype):
        raise NotImplementedError("only floats are interpolated here")
    inside = entries.clip(0, x.shape[axis] - 1).astype(int)
    taken = jnp.moveaxis(x, axis, -1)[..., inside]
    return jnp.moveaxis((taken * cast(shares, x.dtype)).sum(-1), -1, axis)


def _shares(taps: int, distance: _Distances, slope: float = -0.75) -> _Distances:
    """A triangle for 2 taps. For 4 it is Keys's cubic, which has `slope` at 1."""
    if taps == 2:
        return 1 - distance
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return near * (distance <= 1) + far * (distance > 1)


def _new_sizes(
    x: Array, sizes: Sizes | None, scales: Scales | None
) -> list[tuple[int, int, np.float32]]:
    """Each resized axis, its new size, and the step in the input for each output."""
    count = len(sizes or scales or ())
    resized = []
    for i, axis in enumerate(range(x.ndim - count, x.ndim)):
        old = x.shape[axis]
        if scales:
            resized.append((axis, int(old * scales[i]), np.float32(1 / scales[i])))
        elif sizes:
            resized.append((axis, sizes[i], np.float32(old) / np.float32(sizes[i])))
    return resized


@rule("upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec")
def _nearest(x: Array, sizes: Sizes | None, scales: Scales | None) -> Array:
    for axis, new, step in _new_sizes(x, sizes, scales):
        if new != x.shape[axis]:
            if new == 2 * x.shape[axis]:
                places = np.arange(new) // 2
            else:
                places = (np.arange(new, dtype=np.float32) * step).astype(int)
            x = x.take(np.minimum(places, x.shape[axis] - 1), axis)
    return x


def _interpolated(
    taps: int,
    x: Array,
    sizes: Sizes | None,
    aligns_corners: bool,
    scales: Scales | None,
) -> Array:
    x = wide(x)
    for axis, new, step in _new_sizes(x, sizes, scales):
        old = x.shape[axis]
        if new == old and taps == 2:
            continue
        if aligns_corners:
            places = np.linspace(0, old - 1, new)
        else:
            places = (np.arange(new) + 0.5) * step - 0.5
        entries = np.floor(places)[:, None] + np.arange(taps) - (taps // 2 - 1)
        x = _mixed(x, axis, entries, _shares(taps, abs(entries - places[:, None])))
    return x


def _antialiased(
    taps: int,
    x: Array,
    sizes: Sizes | None,
    aligns_corners: bool,
    scales: Scales | None,
) -> Array:
    """When an axis shrinks, the kernel is stretched to cover what would be skipped."""
    x = wide(x)
    for axis, new, step in _new_sizes(x, sizes, scales):
        old = x.shape[axis]
        if new == old:
            continue
        if aligns_corners:
            step = np.float32((old - 1) / (new - 1) if new > 1 else 0)
        stretch = max(float(step), 1)
        reach = taps / 2 * stretch
        places = (np.arange(new)[:, None] + 0.5) * step - 0.5
        entries = np.floor(places - reach) + 1 + np.arange(math.ceil(2 * reach))
        distance = abs(entries - places) / stretch
        is_used = (distance < taps / 2) & (entries >= 0) & (entries < old)
        shares = _shares(taps, distance, slope=-0.5) * is_used
        x = _mixed(x, axis, entries, shares / shares.sum(1, keepdims=True))
    return x


rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec")(
    functools.partial(_interpolated, 2)
)
rule("upsample_bicubic2d.vec")(functools.partial(_interpolated, 4))
rule("_upsample_bilinear2d_aa.vec")(functools.partial(_antialiased, 2))
rule("_upsample_bicubic2d_aa.vec")(functools.partial(_antialiased, 4))


class _Axis(NamedTuple):
    """How `grid_sample` reads one dimension of an image."""

    size: int
    mode: int
    padding: int
    aligns_corners: bool

    def taps(self, coordinates: Array) -> tuple[Array, Array]:
        """The places to read for coordinates in [-1, 1], and their shares.

        Both have a new last axis. With `_ZEROS`, a place may be outside the image.
        """
        margin = 0 if self.aligns_corners else 0.5
        scale = (self.size - 1) / 2 + margin
        places = (coordinates[..., None] + 1) * scale - margin
        if self.mode == _NEAREST:
            return jnp.round(self._padded(places)), jnp.ones_like(places)
        if self.mode == _LINEAR:
            places = self._padded(places)
        count = 2 if self.mode == _LINEAR else 4
        steps = cast(np.arange(count) - (count // 2 - 1), places.dtype)
        below = jnp.floor(places)
        # Unlike `abs`, this has the slope from the right at a whole place.
        offsets = steps - (places - below)
        shares = _shares(count, jnp.where(steps > 0, offsets, -offsets))
        entries = below + steps
        return self._padded(entries) if self.mode == _CUBIC else entries, shares

    def _padded(self, places: Array) -> Array:
        if self.padding == _ZEROS:
            return places
        last = self.size - 1
        if self.padding == _REFLECTION and last:
            margin = 0 if self.aligns_corners else 0.5
            span = last + 2 * margin
            along = abs(places + margin) % (2 * span)
            places = jnp.where(along <= span, along, 2 * span - along) - margin
        return jnp.where(places >= last, last, jnp.where(places <= 0, 0, places))


@rule("grid_sampler")
def _grid_sample(
    x: Array, grid: Array, mode: int, padding: int, aligns_corners: bool
) -> Array:
    """`grid` lists its coordinates from the image's last dimension back."""
    batch, channels, *sizes = x.shape
    count = math.prod(grid.shape[1:-1])
    points = wide(grid).reshape(batch, count, len(sizes))
    # These get an axis for the taps along each dimension.
    index = jnp.zeros((batch, count), int)
    shares = jnp.ones((batch, count), points.dtype)
    is_inside = jnp.ones((batch, count), bool)
    for i, size in enumerate(sizes):
        coordinates = points[..., -1 - i].reshape(batch, count, *[1] * i)
        axis = _Axis(size, mode=mode, padding=padding, aligns_corners=aligns_corners)
        places, weights = axis.taps(coordinates)
        index = index[..., None] * size + places.astype(int).clip(0, size - 1)
        shares = shares[..., None] * weights
        is_inside = is_inside[..., None] & (places >= 0) & (places < size)
    flat = wide(x).reshape(batch, channels, math.prod(sizes))
    flat_index = lax.collapse(index, 1)[:, None]
    values = jnp.take_along_axis(flat, flat_index, -1, mode="clip")
    values = values.reshape(batch, channels, *index.shape[1:])
    terms = jnp.where(is_inside[:, None], values, 0) * shares[:, None]
    total = terms.sum(range(-len(sizes), 0))
    return total.reshape(batch, channels, *grid.shape[1:-1])

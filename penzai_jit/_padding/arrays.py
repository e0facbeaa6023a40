"""Pads and crops arrays, in NumPy where possible.

`jnp.pad` and slicing compile a small program for each new shape, which is the cost that
`Bucketed` is there to avoid.
"""

from collections.abc import Collection
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core as jex_core
from jax.interpreters import ad, batching, mlir
from penzai.core.named_axes import NamedArrayBase

from .._base.aliases import Arrays, Axes
from .._base.internals import transformations
from .._tree.flatten import is_key
from .._tree.named import data_axes, root_of, with_data

_DERIVATIVES = frozenset({"JVPTrace", "LinearizeTrace"})


class _Resizing(NamedTuple):
    """A linear map that changes the size of some dimensions at their ends.

    Attributes:
        axes: The dimensions.
        change: How many entries each gains, or loses if this is negative.
        is_edge: Whether new entries repeat the last, and are not zeros. Transposed,
            that adds the entries that are cut off to the last that stays.
    """

    axes: Axes
    change: int
    is_edge: bool

    def transposed(self) -> "_Resizing":
        return self._replace(change=-self.change)

    def shape_from(self, shape: Axes) -> Axes:
        sizes = enumerate(shape)
        return tuple(n + self.change if i in self.axes else n for i, n in sizes)

    def applied(self, library: ModuleType, x: Any) -> Any:
        """The result, by NumPy or by `jax.numpy`."""
        if self.change > 0:
            widths = [(0, self.change if i in self.axes else 0) for i in range(x.ndim)]
            return library.pad(x, widths, mode="edge" if self.is_edge else "constant")
        for axis in self.axes:
            before = (slice(None),) * axis
            if not self.is_edge:
                x = x[(*before, slice(self.change))]
                continue
            start = x[(*before, slice(self.change - 1))]
            end = x[(*before, slice(self.change - 1, None))]
            last = end.sum(axis, dtype=x.dtype, keepdims=True)
            x = library.concatenate([start, last], axis)
        return x


def is_on_one_device(data: Any) -> bool:
    """Whether NumPy can stand in for JAX on an array, and give one that is as good.

    NumPy cannot take a tracer, has no weak types, and cannot read the shards that other
    processes hold.
    """
    if isinstance(data, jax.core.Tracer) or data.weak_type:
        return False
    return len(data.devices()) == 1


def placed_like(array: np.ndarray, example: jax.Array) -> jax.Array:
    sharding = example.sharding if example.committed else None
    with jax.core.eval_context():
        return jax.device_put(array, sharding)


def is_only_differentiated() -> bool:
    """Whether operations run one by one: eagerly, or under `jax.grad` and the like."""
    return transformations() <= _DERIVATIVES


def _apply(data: Any, *, resizing: _Resizing) -> Any:
    """Resizes an array, and keeps its PRNG key type and its devices."""
    if is_key(data.dtype):
        changed = _apply(jax.random.key_data(data), resizing=resizing)
        return jax.random.wrap_key_data(changed, dtype=data.dtype)
    if isinstance(data, np.ndarray):
        return resizing.applied(np, data)
    if is_on_one_device(data):
        return placed_like(resizing.applied(np, np.asarray(data)), data)
    if isinstance(data, jax.core.Tracer) and is_only_differentiated():
        if jax.typeof(data).sharding.mesh.empty:
            return _resize_p.bind(data, resizing=resizing)
    return resizing.applied(jnp, data)


def _transpose(cotangent: Any, x: Any, *, resizing: _Resizing) -> list[object]:
    if type(cotangent) is ad.Zero:
        return [ad.Zero(x.aval)]
    return [_apply(cotangent, resizing=resizing.transposed())]


def _batch(
    operands: Arrays, axes: Axes, *, resizing: _Resizing
) -> tuple[jax.Array, int]:
    (x,) = operands
    (mapped,) = axes
    moved = tuple(axis + 1 if axis >= mapped else axis for axis in resizing.axes)
    return resizing._replace(axes=moved).applied(jnp, x), mapped


def _in_jax(x: jax.Array, *, resizing: _Resizing) -> jax.Array:
    return resizing.applied(jnp, x)


# Under `jax.grad` an array is a tracer. This primitive gets the value behind it, and
# the cotangent too, so that neither pass compiles anything for a new length.
_resize_p = jex_core.Primitive("penzai_jit_resize")
_resize_p.def_impl(_apply)
_resize_p.def_abstract_eval(
    lambda x, *, resizing: x.update(shape=resizing.shape_from(x.shape))
)
ad.deflinear2(_resize_p, _transpose)
batching.primitive_batchers[_resize_p] = _batch
mlir.register_lowering(_resize_p, mlir.lower_fun(_in_jax, multiple_results=False))


def resized(data: Any, axes: Axes, change: int, *, with_zeros: bool = False) -> Any:
    """Crops the end of some dimensions, or pads it with the last entry or zeros."""
    if not (axes and change):
        return data
    resizing = _Resizing(tuple(axes), change, is_edge=change > 0 and not with_zeros)
    if isinstance(data, jax.ShapeDtypeStruct):
        return data.update(shape=resizing.shape_from(data.shape))
    return _apply(data, resizing=resizing)


def resized_by_name(
    tree: object, names: Collection[str], change: int, *, with_zeros: bool = False
) -> Any:
    """As `resized`, for these axes of each named array in a tree."""

    if not change:
        return tree

    def resize(_: object, x: object) -> object:
        if not isinstance(x, NamedArrayBase):
            return x
        axes = tuple(axis for name, axis in data_axes(x).items() if name in names)
        if not axes:
            return x
        return with_data(x, resized(x.data_array, axes, change, with_zeros=with_zeros))

    return root_of(tree).rebuild(resize)

"""Reductions and cumulative operations."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ..._base.aliases import Arrays, Ints
from ..._interop.libraries.base import UnsupportedError
from ..table import Implementation, Op, Rewrite, View, formula, rule
from .common import category, elementwise, extreme, in_signed_order, ordered, others

_BINARY: dict[str, Callable[..., Array]] = {
    "sum": lax.add,
    "prod": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "logsumexp": jnp.logaddexp,
}


def fold(
    combine: Callable[..., Arrays], xs: Arrays, initial: Sequence[ArrayLike], axes: Ints
) -> Arrays:
    """Reduces neighbours pairwise, in order. `combine` is given matrices."""
    shape = xs[0].shape
    kept = others(len(shape), axes)
    out_shape = [shape[axis] for axis in kept]
    size = math.prod(out_shape)
    length = math.prod(shape[axis] for axis in axes)
    rows = [x.transpose(*axes, *kept).reshape(length, size) for x in xs]
    firsts = [lax.full((1, size), first) for first in initial]
    rows = [lax.concatenate(pair, 0) for pair in zip(firsts, rows, strict=True)]
    while len(rows[0]) > 1:
        count = len(rows[0])
        even = count - count % 2
        evens = [lax.slice_in_dim(x, 0, even, stride=2) for x in rows]
        odds = [lax.slice_in_dim(x, 1, even, stride=2) for x in rows]
        pairs = zip(combine(*evens, *odds), rows, strict=True)
        rows = [lax.concatenate([new, x[even:]], 0) for new, x in pairs]
    return [x.reshape(out_shape) for x in rows]


def _identity(name: str, dtype: np.dtype) -> np.ndarray:
    if name in ("max", "min"):
        return extreme(dtype, largest=name == "min")
    if name == "prod":
        return np.ones((), dtype)
    zero = np.zeros((), dtype)
    return ~zero if name == "and" else zero


@rule("reduce_max reduce_min", widen="if needed")
@rule("reduce_sum reduce_prod", widen="always")
@rule("reduce_and reduce_or reduce_xor")
def _reduce(op: Op) -> Implementation:
    name = op.name.removeprefix("reduce_")
    axes = tuple(map(int, op["axes"]))
    compares = name in ("max", "min")

    def folded(x: Array) -> Arrays:
        first = _identity(name, op.dtype)
        return fold(lambda a, b: [_BINARY[name](a, b)], [x], [first], axes)

    if op.ins[0].size == op.out.size:
        return View()
    if not op.ins[0].size or (compares and category(op.dtype) == "c"):
        return Rewrite(folded)
    if compares and op.lib.lacks(op.dtype):
        return Rewrite(lambda x: in_signed_order(op, x))
    if name in ("and", "or") and op.dtype == np.bool_:
        return op.lib.reducer("all" if name == "and" else "any", axes)
    if name in ("and", "or", "xor"):
        return Rewrite(folded)
    return op.lib.reducer(name, axes)


@rule("reduce")
def _reduce_by_jaxpr(op: Op) -> Implementation:
    combine = elementwise(op["jaxpr"], op["jaxpr"].consts, 2)
    count = len(op.outs)
    return Rewrite(lambda *xs: fold(combine, xs[:count], xs[count:], op["dimensions"]))


@rule("psum pmax pmin")
def _collective(op: Op) -> Implementation:
    """`vmap` turns its axis's name into a position."""
    axes = tuple(op["axes"])
    if not all(isinstance(axis, int) for axis in axes):
        raise UnsupportedError(f"over the mesh axes {axes}")
    reduce = getattr(lax, f"reduce_{op.name[1:]}")
    return Rewrite(lambda *operands: [reduce(x, axes) for x in operands])


# These primitives are Equinox's.
formula("unvmap_all", jnp.all)
formula("unvmap_any", jnp.any)
formula("unvmap_max", jnp.max)


@rule("argmax argmin", widen="if needed")
def _position(op: Op) -> Implementation:
    lib = op.lib
    (axis,) = op["axes"]
    if op.dtype == np.bool_ or lib.lacks(op.dtype):
        wanted = op.out.dtype
        return Rewrite(lambda x: op.bind(ordered(x)).astype(wanted))
    position_of = getattr(lib.xp, op.name)
    stored = lib.dtype(op.out.dtype)
    return lambda x: lib.cast(position_of(x, axis), stored)


@rule("cumsum cumprod cummax cummin cumlogsumexp", widen="always")
def _cumulative(op: Op) -> Implementation:
    name = op.name.removeprefix("cum")
    axis = op["axis"]

    def by_doubling(x: Array) -> Array:
        size = x.shape[axis]
        reach = 1
        while reach < size:
            done, rest = lax.split(x, [reach, size - reach], axis)
            earlier = lax.slice_in_dim(x, 0, size - reach, axis=axis)
            x = lax.concatenate([done, _BINARY[name](earlier, rest)], axis)
            reach *= 2
        return x

    if op["reverse"]:
        flip = functools.partial(lax.rev, dimensions=[axis])
        return Rewrite(lambda x: flip(op.bind(flip(x), reverse=False)))
    if name not in ("sum", "prod"):
        return Rewrite(by_doubling)
    accumulate = getattr(op.lib.xp, op.name)
    return lambda x: accumulate(x, axis, dtype=x.dtype)

"""Moving data by positions that are known ahead."""

import itertools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._graph.following import FOLLOWING
from ..._interop.libraries.base import Stored, plain_dtype
from ..table import Implementation, Op, View, formula, native, rewrite, rule

# Hints to JAX, XLA or Equinox, which leave their operands as they are.
formula(
    "penzai_jit_notify "
    "copy stop_gradient name device_put sharding_constraint reshard layout_constraint "
    "optimization_barrier random_clone nonbatchable nontraceable "
    "nondifferentiable_backward",
    lambda *operands: operands,
)
formula(FOLLOWING, lambda value, source: value)
rule("squeeze")(lambda op: View())
rule("reshape")(lambda op: View(op["dimensions"]))
rule("transpose")(lambda op: View(op["permutation"]))


def _along(axis: int, index: int | slice) -> tuple[int | slice, ...]:
    return (slice(None),) * axis + (index,)


@rule("broadcast_in_dim")
def _broadcast(op: Op) -> Implementation:
    shape = op.out.shape
    (operand,) = op.ins
    if operand.size == op.out.size:
        return View()
    sizes = dict(zip(op["broadcast_dimensions"], operand.shape, strict=True))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    broadcast_to = op.lib.xp.broadcast_to
    if operand.shape in ((), aligned):
        return lambda x: broadcast_to(x, shape)
    return lambda x: broadcast_to(x.reshape(aligned), shape)


@rewrite("iota")
def _iota(op: Op) -> Array:
    lib = op.lib
    size = op.out.shape[op["dimension"]]
    line = native(lambda: lib.arange(size), (size,), np.int64).astype(op.out.dtype)
    return lax.broadcast_in_dim(line, op.out.shape, (op["dimension"],))


rewrite("empty empty2")(lambda op: jnp.zeros(op.out.shape, plain_dtype(op.out.dtype)))


@rule("slice")
def _slice(op: Op) -> Implementation:
    if op.out.shape == op.ins[0].shape:
        return View()
    strides = op["strides"] or [1] * op.out.ndim
    bounds = zip(op["start_indices"], op["limit_indices"], strides, strict=True)
    index = tuple(slice(*map(int, bound)) for bound in bounds)
    return lambda x: x[index]


@rule("split")
def _split(op: Op) -> Implementation:
    ends = itertools.accumulate(map(int, op["sizes"]), initial=0)
    parts = [_along(op["axis"], slice(*pair)) for pair in itertools.pairwise(ends)]
    return lambda x: [x[part] for part in parts]


@rule("unstack")
def _unstack(op: Op) -> Implementation:
    parts = [_along(op["axis"], index) for index in range(len(op.outs))]
    return lambda x: [x[part] for part in parts]


@rule("concatenate stack")
def _join(op: Op) -> Implementation:
    join = getattr(op.lib.xp, op.name)
    axis = op.get("axis", op.get("dimension"))
    return lambda *parts: join(parts, axis)


@rule("tile")
def _tile(op: Op) -> Implementation:
    tile = op.lib.xp.tile
    repeats = tuple(map(int, op["reps"]))
    return View() if op.out.size == op.ins[0].size else lambda x: tile(x, repeats)


@rule("rev")
def _reverse(op: Op) -> Implementation:
    flip = op.lib.xp.flip
    axes = tuple(map(int, op["dimensions"]))
    return (lambda x: flip(x, axes)) if axes else View()


@rule("pad")
def _pad(op: Op) -> Implementation:
    lib = op.lib
    config = [tuple(map(int, entry)) for entry in op["padding_config"]]
    if not any(map(any, config)):
        return View()
    # Negative padding is a crop, which comes last.
    sizes = []
    inside = []
    kept = []
    for size, (low, high, gaps) in zip(op.ins[0].shape, config, strict=True):
        start = max(low, 0)
        spread = max(size * (gaps + 1) - gaps, 0)
        sizes.append(start + spread + max(high, 0))
        inside.append(slice(start, start + spread, gaps + 1))
        kept.append(slice(start - low, start + spread + high))
    shape = tuple(sizes)
    target = tuple(inside)
    crop = tuple(kept)

    def pad(x: Stored, value: Stored) -> Stored:
        result = lib.copy(lib.xp.broadcast_to(value, shape))
        result[target] = x
        return result[crop]

    return pad

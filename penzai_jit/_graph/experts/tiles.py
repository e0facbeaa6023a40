"""Computes a product with chosen experts, one tile of tokens at a time.

A *slot* is one choice of one token. A *tile* is a fixed number of slots that chose the
same expert, and so is one plain matrix product. An expert gets as many tiles as its
slots fill, and none if it has no slots.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .sides import Product, Side

_SIZE_STEP = 8  # Fewer rows take as long, since reading the matrix is the cost.
_LARGEST_TILE = 256
_CACHED_ENTRIES = 1 << 17  # Up to this size, a matrix stays in cache between tiles.
_ENTRIES_AT_ONCE = 1 << 21  # Of the matrices that a step of `in_fixed_steps` copies.


class _Tiles(NamedTuple):
    """As many tiles as any routing could need, of which the first `used` have slots."""

    experts: jax.Array  # [tile]
    slots: jax.Array  # [tile, row]. An empty row has a slot beyond the last.
    used: jax.Array


def _tile_size(*, slots: int, experts: int, tokens: int, entries: int) -> int:
    """A size at which, if the choices are even, nearly every expert needs one tile.

    With a matrix of few `entries`, a second tile costs less than those spare rows.
    """
    mean = slots / experts
    spare = 2 * math.sqrt(mean) if entries > _CACHED_ENTRIES else 0
    steps = math.ceil((mean + spare) / _SIZE_STEP)
    return min(steps * _SIZE_STEP, _LARGEST_TILE, tokens)


def _sorted_into_tiles(chosen: jax.Array, *, experts: int, size: int) -> _Tiles:
    """`chosen` has each slot's expert, or `experts` if it has none."""
    slot_count = len(chosen)
    order = jnp.argsort(chosen)
    loads = jnp.zeros(experts, np.int32).at[chosen].add(1, mode="drop")
    ends = jnp.cumsum(loads)
    tile_counts = (loads + size - 1) // size
    tile_ends = jnp.cumsum(tile_counts)

    # Only an expert's last tile can have empty rows.
    most_used = min(experts, slot_count)
    tiles = jnp.arange(most_used + (slot_count - most_used) // size)
    owners = (tiles[:, None] >= tile_ends[:-1]).sum(1)
    earlier_tiles = tiles - (tile_ends - tile_counts)[owners]
    starts = (ends - loads)[owners] + earlier_tiles * size
    places = starts[:, None] + jnp.arange(size)
    is_filled = places < ends[owners, None]
    slots = jnp.where(is_filled, order.at[places].get(mode="clip"), slot_count)
    return _Tiles(owners, slots, used=tile_ends[-1])


class _TiledProduct:
    """A product whose sides are flattened to one row for each token, slot or expert."""

    def __init__(
        self, chosen: jax.Array, operands: tuple[jax.Array, ...], product: Product
    ) -> None:
        experts, neurons, width = product.matrices
        stack = math.prod(chosen.shape[: product.stack_rank])
        self._product = product
        self._choices = chosen.shape[-1]
        self._result_shape = product.result_shape(chosen.shape)
        tokens = chosen.size // self._choices
        matrix = (width, neurons) if product.width_first else (neurons, width)
        self._shapes = {
            Side.EMBEDDINGS: (tokens, width),
            Side.NEURONS: (chosen.size, neurons),
            Side.MATRICES: (stack * experts, *matrix),
        }
        self._operands = {
            side: x.reshape(self._shapes[side])
            for side, x in zip(product.operands, operands, strict=True)
        }

        # The stack's experts are numbered in one row.
        chosen = chosen.reshape(stack, -1)
        is_expert = (chosen >= 0) & (chosen < experts)
        numbers = chosen + experts * jnp.arange(stack)[:, None]
        numbers = jnp.where(is_expert, numbers, stack * experts)
        size = _tile_size(
            slots=chosen.shape[1],
            experts=experts,
            tokens=tokens // stack,
            entries=neurons * width,
        )
        self.tiles = _sorted_into_tiles(
            numbers.ravel(), experts=stack * experts, size=size
        )

    def zeros(self) -> jax.Array:
        """The sum of no tiles."""
        dtype = jnp.promote_types(self._product.dtype, np.float32)
        shape = self._shapes[self._product.result]
        # Under `shard_map`, a loop's carry must vary among devices from the start.
        return lax.full_like(self.tiles.used, 0, dtype, shape)

    def finished(self, total: jax.Array) -> jax.Array:
        return total.astype(self._product.dtype).reshape(self._result_shape)

    def term(self, expert: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The rows of the result that a tile adds to, and what it adds."""
        rows = {
            Side.EMBEDDINGS: slots // self._choices,
            Side.NEURONS: slots,
            Side.MATRICES: expert,
        }
        result = self._product.result
        parts = {side: self._part(side, rows[side]) for side in self._product.operands}
        along = [Side.NEURONS, Side.EMBEDDINGS]  # The sides along a matrix's two axes.
        if self._product.width_first:
            along.reverse()
        if result is Side.MATRICES:
            values = self._dot(parts[along[0]], parts[along[1]], axes=(0, 0))
        elif result is along[1]:
            values = self._dot(parts[along[0]], parts[Side.MATRICES], axes=(1, 0))
        else:
            # A CPU would repack this matrix if it came second. Without the barrier, XLA
            # would put it there to save the transpose.
            columns = self._dot(parts[Side.MATRICES], parts[along[1]], axes=(1, 1))
            values = lax.optimization_barrier(columns).T
        return rows[result], values

    def _part(self, side: Side, rows: jax.Array) -> jax.Array:
        operand = self._operands[side]
        if side is not Side.MATRICES:
            # An empty row's result is dropped, unless it is summed into a matrix.
            if self._product.result is Side.MATRICES:
                return operand.at[rows].get(mode="fill", fill_value=0)
            return operand.at[rows].get(mode="clip")
        # A CPU slices 16 bits as float32. Without the barrier, XLA would widen all the
        # matrices ahead of the loop.
        operand, rows = lax.optimization_barrier((operand, rows))
        return lax.dynamic_index_in_dim(operand, rows, keepdims=False)

    def _dot(self, a: jax.Array, b: jax.Array, *, axes: tuple[int, int]) -> jax.Array:
        return jnp.tensordot(
            a,
            b,
            axes,
            precision=self._product.precision,
            preferred_element_type=jnp.result_type(a, b, np.float32),
        )


def in_used_tiles(
    chosen: jax.Array, *operands: jax.Array, product: Product
) -> jax.Array:
    """For XLA: a loop that ends with the last used tile, and adds in place."""
    if not all(x.size for x in (chosen, *operands)):
        return jnp.zeros(product.result_shape(chosen.shape), product.dtype)
    tiled = _TiledProduct(chosen, operands, product)
    tiles = tiled.tiles

    def add_tile(index: jax.Array, total: jax.Array) -> jax.Array:
        rows, values = tiled.term(tiles.experts[index], tiles.slots[index])
        return total.at[rows].add(values.astype(total.dtype), mode="drop")

    return tiled.finished(lax.fori_loop(0, tiles.used, add_tile, tiled.zeros()))


def in_fixed_steps(
    chosen: jax.Array, *operands: jax.Array, product: Product
) -> jax.Array:
    """For adapters, which cannot add in place, or export a loop of unknown length.

    It also runs the empty tiles, of which there are fewer than experts.
    """
    if not all(x.size for x in (chosen, *operands)):
        return jnp.zeros(product.result_shape(chosen.shape), product.dtype)
    tiled = _TiledProduct(chosen, operands, product)
    rows, values = lax.map(
        lambda tile: tiled.term(*tile),
        (tiled.tiles.experts, tiled.tiles.slots),
        batch_size=math.ceil(_ENTRIES_AT_ONCE / math.prod(product.matrices[1:])),
    )
    total = tiled.zeros()
    return tiled.finished(total.at[rows].add(values.astype(total.dtype), mode="drop"))

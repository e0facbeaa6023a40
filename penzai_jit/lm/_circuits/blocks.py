"""Runs one block with another input for each query, key, value and MLP.

The arrays here are plain ones in float32, with the axes of the stream after a first
one. A block's *sources* are along that axis as its heads and then its MLP. Its
*destinations* are the query heads, the key heads, the value heads and then the MLP.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._layers.jitted import Jitted
from ..._layers.positions import SideInputs
from .._products import full_precision
from .._sites.heads import HEADS, HeadAxes, for_each_head
from .._sites.layers import ResultSite, summed, through
from .._sites.norms import NORMS, FixedNorm, widened

Steps = list[Any]


class Context(NamedTuple):
    """What all the blocks of one run share."""

    axes: tuple[Hashable, ...]  # Those of the stream, in the order of the plain arrays.
    side_inputs: SideInputs

    def plain(self, x: NamedArray, *first: str) -> jax.Array:
        return widened(x).unwrap(*first, *self.axes)

    def shifted(self, stream: NamedArray, offset: jax.Array, *first: str) -> NamedArray:
        return (stream + pz.nx.wrap(offset, *first, *self.axes)).astype(stream.dtype)


class Patching(NamedTuple):
    """How one block's destinations are moved toward the other run."""

    offsets: jax.Array  # From the earlier blocks: one for each destination, or for all.
    shares: jax.Array  # Of each of its own heads' differences, for its MLP.
    other: jax.Array  # Its sources in the other run.


class BlockParts(NamedTuple):
    """A block, taken apart. Each list holds layers that run in turn."""

    reading: Steps  # From the stream to attention.
    attention: pz.nn.Attention
    mixing: Steps  # From the pattern and the values to the site "z".
    result: ResultSite
    writing: Steps  # From the sum of the heads to the site "attn_out".
    between: Steps  # On the stream, before the MLP.
    mlp: Steps
    is_parallel: bool
    heads: tuple[HeadAxes, HeadAxes]


def weighted(weights: jax.Array, sources: jax.Array) -> jax.Array:
    with full_precision(sources):
        return jnp.tensordot(weights.astype(sources.dtype), sources, 1)


def _projected(
    block: BlockParts, stream: NamedArray, offsets: jax.Array | None, context: Context
) -> list[NamedArray]:
    """The queries, keys and values."""
    own, side_inputs = block.attention, context.side_inputs
    layers = own.input_to_query, own.input_to_key, own.input_to_value
    if offsets is None or len(offsets) == 1:
        x = stream if offsets is None else context.shifted(stream, offsets[0])
        x = through(block.reading, x, side_inputs)
        return [layer(x, **side_inputs) for layer in layers]
    found, start = [], 0
    for layer, heads in zip(layers, (*block.heads, block.heads[1]), strict=True):
        x = context.shifted(stream, offsets[start : start + len(heads)], heads.axis)
        x = through(block.reading, heads.split(x), side_inputs)
        found.append(for_each_head(layer, heads.names)(x, **side_inputs))
        start += len(heads)
    return found


def _attended(
    block: BlockParts, stream: NamedArray, offsets: jax.Array | None, context: Context
) -> tuple[NamedArray, jax.Array]:
    """What attention adds to the stream, and each head's part in that."""
    side_inputs = context.side_inputs
    queries, keys, values = _projected(block, stream, offsets, context)
    pattern = block.attention.query_key_to_attn((queries, keys), **side_inputs)
    z = through(block.mixing, (pattern, values), side_inputs)
    results = block.result.each_head(z, side_inputs)
    total, parts = summed(results), widened(results)
    for layer in block.writing:
        if isinstance(layer, NORMS):
            parts = FixedNorm.of(layer, total).linear(parts)
        total = layer(total, **side_inputs)
    return total, context.plain(parts, HEADS)


def run_block(
    block: BlockParts, stream: NamedArray, patching: Patching | None, context: Context
) -> tuple[NamedArray, jax.Array]:
    """The new stream and the sources, or if patched, the other run's less these."""
    added, heads = _attended(block, stream, patching and patching.offsets, context)
    middle = through(block.between, stream + added, context.side_inputs)
    x = stream if block.is_parallel else middle
    if patching:
        heads, offset = patching.other[:-1] - heads, patching.offsets[-1]
        if not block.is_parallel:
            offset += weighted(patching.shares, heads)
        x = context.shifted(x, offset)
    added = through(block.mlp, x, context.side_inputs)
    mlp = (
        patching.other[-1] - context.plain(added) if patching else context.plain(added)
    )
    return (middle + added).order_as(*context.axes), jnp.concatenate([heads, mlp[None]])


compiled_block = Jitted(run_block)

"""Runs one block with another input for each query, key, value and MLP.

The plain arrays here are in float32, with the axes of the stream after a first one. A
block's *sources* are along that axis as its heads and then its MLP. Its *destinations*
are the query heads, the key heads, the value heads and then the MLP.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._edits.positions import SideInputs
from ..._graph.precision import full_precision
from .._model.delta_net import GatedDeltaNet
from .._sites.heads import HEADS, BlockHeads
from .._sites.layers import ResultSite, summed, through
from .._sites.norms import NORMS, FixedNorm, widened
from .._sites.placing import Steps


class RunContext(NamedTuple):
    """What all the blocks of one run share."""

    axes: tuple[Hashable, ...]  # Those of the stream, in the order of the plain arrays.
    side_inputs: SideInputs

    def plain(self, x: NamedArray, *first: str) -> jax.Array:
        """A plain array, with the axes `first` before those of the stream."""
        return widened(x).unwrap(*first, *self.axes)

    def shifted(self, stream: NamedArray, offset: jax.Array, *first: str) -> NamedArray:
        """The stream plus a plain array, in the stream's dtype."""
        return (stream + pz.nx.wrap(offset, *first, *self.axes)).astype(stream.dtype)


class BlockOutput(NamedTuple):
    """What a block has made."""

    stream: NamedArray
    heads: jax.Array
    all_heads: jax.Array  # Their sum, for which they need not be computed one by one.
    mlp: jax.Array

    def sources(self) -> jax.Array:
        return jnp.concatenate([self.heads, self.mlp[None]])


Projected = list[list[NamedArray]]
"""The results of a block's `projections`."""
MlpOffset = Callable[[jax.Array, jax.Array], jax.Array]
"""From a block's `heads` and `all_heads`, what to add to the input of its MLP."""


class BlockParts(NamedTuple):
    """A block, taken apart. Each list holds layers that run in turn."""

    reading: Steps  # From the stream to attention.
    attention: pz.nn.Attention | GatedDeltaNet
    mixing: Steps  # From an attention's pattern and values to its heads.
    gate: pz.nn.Layer | None  # What Qwen3.5 multiplies those by.
    gated: Steps  # From there to the site "z".
    result: ResultSite
    writing: Steps  # From the sum of the heads to the site "attn_out".
    between: Steps  # On the stream, before the MLP.
    mlp: Steps
    is_parallel: bool
    heads: BlockHeads

    def projections(self) -> list[list[pz.nn.Layer]]:
        """The layers that read through the query, the key and the value destinations.

        A gate belongs to the destination whose heads it has.
        """
        node = self.attention
        queries = [node.input_to_query]
        values = [node.input_to_value]
        if isinstance(node, GatedDeltaNet):
            values += [node.input_to_gate, node.input_to_decay, node.input_to_strength]
        elif self.gate is not None:
            queries.append(self.gate)
        return [queries, [node.input_to_key], values]

    def projected(self, x: NamedArray, context: RunContext) -> Projected:
        """The results of the projections, if all read the same stream."""
        x = through(self.reading, x, context.side_inputs)
        return [
            [layer(x, **context.side_inputs) for layer in layers]
            for layers in self.projections()
        ]

    def finished(
        self,
        stream: NamedArray,
        projected: Projected,
        context: RunContext,
        mlp_offset: MlpOffset | None = None,
    ) -> BlockOutput:
        """Runs the rest of the block, given its queries, keys and values."""
        added, heads, all_heads = self._attended(projected, context)
        middle = through(self.between, stream + added, context.side_inputs)
        x = stream if self.is_parallel else middle
        if mlp_offset:
            x = context.shifted(x, mlp_offset(heads, all_heads))
        added = through(self.mlp, x, context.side_inputs)
        stream = (middle + added).order_as(*context.axes)
        return BlockOutput(stream, heads, all_heads, context.plain(added))

    def _mixed(self, projected: Projected, side_inputs: SideInputs) -> NamedArray:
        """The site "z"."""
        (queries, *gates), (keys,), (values, *controls) = projected
        if isinstance(self.attention, GatedDeltaNet):
            gate, decay, strength = controls
            z = self.attention._mixed(
                query=queries,
                key=keys,
                value=values,
                gate=gate,
                decay=decay,
                strength=strength,
                side_inputs=side_inputs,
            )
        else:
            pattern = self.attention.query_key_to_attn((queries, keys), **side_inputs)
            z = through(self.mixing, (pattern, values), side_inputs)
        for gate in gates:
            z = z * gate
        return through(self.gated, z, side_inputs)

    def _attended(
        self, projected: Projected, context: RunContext
    ) -> tuple[NamedArray, jax.Array, jax.Array]:
        """What attention adds to the stream, each head's part in it, and their sum."""
        side_inputs = context.side_inputs
        z = self._mixed(projected, side_inputs)
        results = self.result.each_head(z, side_inputs)
        is_idle = self.result._is_idle()
        added = self.result(z, **side_inputs) if is_idle else summed(results)
        heads = widened(results)
        all_heads = widened(added)
        for layer in self.writing:
            if isinstance(layer, NORMS):
                fixed = FixedNorm.of(layer, added)
                heads = fixed.linear(heads)
                all_heads = fixed.linear(all_heads)
            added = layer(added, **side_inputs)
        return added, context.plain(heads, HEADS), context.plain(all_heads)


def weighted(weights: jax.Array, arrays: jax.Array) -> jax.Array:
    """The sums of some arrays along their first axis, with weights."""
    with full_precision(arrays):
        return jnp.tensordot(weights.astype(arrays.dtype), arrays, 1)

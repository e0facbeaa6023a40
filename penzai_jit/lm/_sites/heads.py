"""Converts between a model's own head axes and the single one that a site has.

With grouped queries a model has "head_groups" and "query_heads", in that order.
"""

import dataclasses
import math
from collections.abc import Collection
from typing import NamedTuple

from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerMetadata

from ..._base.exports import pickled
from ..._tree.places import Place
from .roles import DELTA_NET, matrices_in

HEADS = "heads"
KV_HEADS = "kv_heads"


@pickled
@dataclasses.dataclass(frozen=True)
class HeadAxes:
    """A site's one axis, and the names and sizes of the model's that make it up."""

    axis: str
    names: tuple[str, ...]
    sizes: tuple[int, ...]

    def __len__(self) -> int:
        return math.prod(self.sizes)

    def merged(self, x: NamedArray) -> NamedArray:
        if self.names == (self.axis,):
            return x
        return x.untag(*self.names).reshape(-1).tag(self.axis)

    def split(self, x: NamedArray) -> NamedArray:
        if self.names == (self.axis,):
            return x
        return x.untag(self.axis).reshape(self.sizes).tag(*self.names)


class BlockHeads(NamedTuple):
    """The heads of one block, which in some families differ from block to block.

    Attributes:
        written: Those that write to the stream, as in the sites "z" and "result".
        queries: In attention the same. A gated DeltaNet has as many as it has keys.
        keys: Those of the keys.
        values: In attention the same. A gated DeltaNet has as many as are written.
        size: The size of "projection" in the heads that are written.
    """

    written: HeadAxes
    queries: HeadAxes
    keys: HeadAxes
    values: HeadAxes
    size: int

    @staticmethod
    def of(block: object, metadata: TransformerMetadata) -> "BlockHeads":
        """Reads them from the weights of a block, or of an attention.

        The metadata has the usual ones, which stand in for weights that were replaced.
        """
        usual = {**metadata.common_head_axes, **metadata.query_only_head_axes}
        usual["projection"] = metadata.projection_dim
        is_delta_net = any(True for _ in matrices_in(block, DELTA_NET))
        role = "attention/value" if is_delta_net else "attention/query"
        shapes = (x.output_axes for x in matrices_in(block, role))
        shape = next((x for x in shapes if "projection" in x), usual)
        sizes = dict(usual if shape == usual else shape)
        size = sizes.pop("projection")
        unshared = {*metadata.query_only_head_axes, "query_heads", "value_heads"}
        shared = {name: n for name, n in sizes.items() if name not in unshared}
        written = HeadAxes(HEADS, tuple(sizes), tuple(sizes.values()))
        keys = HeadAxes(KV_HEADS, tuple(shared), tuple(shared.values()))
        if is_delta_net:
            return BlockHeads(written, keys, keys, values=written, size=size)
        return BlockHeads(written, written, keys, values=keys, size=size)

    @property
    def reading(self) -> tuple[HeadAxes, HeadAxes, HeadAxes]:
        """Those of the queries, the keys and the values."""
        return self.queries, self.keys, self.values


def for_each_head(layer: pz.nn.Layer, names: Collection[str]) -> pz.nn.Layer:
    """A copy whose linear layers keep these axes, from their input to their result.

    So an output projection no longer sums the heads, and a query projection takes
    another input for each head.
    """

    def keeping_axes(_: Place, node: pz.nn.Layer) -> object:
        if not issubclass(type(node), pz.nn.Linear):
            return node
        return dataclasses.replace(
            node,
            in_axis_names=tuple(x for x in node.in_axis_names if x not in names),
            out_axis_names=tuple(x for x in node.out_axis_names if x not in names),
        )

    return Place(layer).rebuild(keeping_axes)

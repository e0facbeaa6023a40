"""Converts between a model's own head axes and the single one that a site has.

With grouped queries a model has "head_groups" and "query_heads", in that order.
"""

import dataclasses
import math
from collections.abc import Collection

from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer.model_parts import TransformerMetadata

from ..._base.exports import pickled
from ..._tree.places import Place

HEADS = "heads"
KV_HEADS = "kv_heads"


@pickled
@dataclasses.dataclass(frozen=True)
class HeadAxes:
    """A site's one axis, and the names and sizes of the model's that make it up."""

    axis: str
    names: tuple[str, ...]
    sizes: tuple[int, ...]

    @staticmethod
    def of(metadata: TransformerMetadata) -> tuple["HeadAxes", "HeadAxes"]:
        """The head axes of the queries, and those of the keys and values."""
        keys = metadata.common_head_axes
        queries = {**keys, **metadata.query_only_head_axes}
        return (
            HeadAxes(HEADS, tuple(queries), tuple(queries.values())),
            HeadAxes(KV_HEADS, tuple(keys), tuple(keys.values())),
        )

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

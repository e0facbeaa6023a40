"""The few parts of a pretrained model that Penzai has no class for."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer import model_parts

from ..._base.exports import named_in
from ..._base.features import Feature, FeatureRole
from ..._base.fields import static_field
from ..._graph.region_calls import inlined_jit

public = named_in("penzai_jit.lm")


@public
@dataclasses.dataclass
class Metadata(model_parts.TransformerMetadata):
    """Penzai's metadata of a transformer, with some limits of its checkpoint.

    Attributes:
        max_positions: The most positions that it is made for.
        padding_ids: The tokens that a tokenizer of this model may pad with.
        config: The checkpoint's config, as JSON text. `save` needs it.
        generation_config: The same of its generation config, if it has one.

    Examples:
        >>> gpt2.metadata.max_positions
        1024
    """

    max_positions: int
    padding_ids: tuple[int, ...] = ()
    config: str | None = dataclasses.field(default=None, repr=False)
    generation_config: str | None = dataclasses.field(default=None, repr=False)


@public
@pz.pytree_dataclass
class AddPositionEmbedding(Feature, pz.nn.Layer):
    """Adds a learned vector for each token's position, as GPT-2 does.

    A sequence longer than the table is an error. A position beyond it gives NaN.

    Attributes:
        table: The vectors, along its `vocabulary_axis`.
        positions_input_name: The side input with the positions. Padding has -1.

    Examples:
        >>> pz.select(gpt2).at_instances_of(pj.lm.AddPositionEmbedding).count()
        1
    """

    _feature_roles = FeatureRole.PER_POSITION

    table: pz.nn.EmbeddingTable
    positions_input_name: str = static_field(default="token_positions")

    def __call__(self, x: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        vectors = self.table.embeddings.value
        axis = self.table.vocabulary_axis
        positions = side_inputs[self.positions_input_name]
        limit = vectors.named_shape[axis]
        length = positions.named_shape.get("seq", 0)
        if length > limit:
            raise ValueError(
                f"The input has {length} tokens, but the model has only {limit} "
                "positions. Shorten it."
            )
        return _plus_rows(x, vectors, positions, axis=axis)


# Without the jit, each edit would trace it anew.
@functools.partial(inlined_jit, static_argnames="axis")
def _plus_rows(
    x: NamedArray, vectors: NamedArray, positions: NamedArray, *, axis: str
) -> NamedArray:
    def row(table: jax.Array, position: jax.Array) -> jax.Array:
        return table.at[jnp.maximum(position, 0)].get(mode="fill")

    return x + pz.nx.nmap(row)(vectors.untag(axis), positions)

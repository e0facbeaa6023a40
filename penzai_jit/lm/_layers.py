"""The few parts of a pretrained model that Penzai has no class for."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.models.transformer import model_parts

from .._base.exports import named_in
from .._layers.positions import PerPosition

public = named_in("penzai_jit.lm")


def _static(default: object = dataclasses.MISSING) -> Any:
    return dataclasses.field(default=default, metadata={"pytree_node": False})


@public
@dataclasses.dataclass
class Metadata(model_parts.TransformerMetadata):
    """Penzai's metadata of a transformer, with some limits of its checkpoint.

    Attributes:
        max_positions: The most positions that it is made for.
        padding_ids: The tokens that a tokenizer of this model may pad with.

    Examples:
        >>> gpt2.metadata.max_positions
        1024
    """

    max_positions: int
    padding_ids: tuple[int, ...] = ()


@public
@pz.pytree_dataclass
class AddPositionEmbedding(PerPosition, pz.nn.Layer):
    """Adds a learned vector for each token's position, as GPT-2 does.

    A sequence longer than the table is an error. A position beyond it gives NaN.

    Attributes:
        table: The vectors, along its `vocabulary_axis`.
        positions_input_name: The side input with the positions. Padding has -1.

    Examples:
        >>> pz.select(gpt2).at_instances_of(pj.lm.AddPositionEmbedding).count()
        1
    """

    table: pz.nn.EmbeddingTable
    positions_input_name: str = _static("token_positions")

    def __call__(self, x: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        vectors, axis = self.table.embeddings.value, self.table.vocabulary_axis
        positions, limit = (
            side_inputs[self.positions_input_name],
            vectors.named_shape[axis],
        )
        if (length := positions.named_shape.get("seq", 0)) > limit:
            raise ValueError(
                f"The input has {length} tokens, but the model has only {limit} "
                "positions. Shorten it."
            )

        def row(table: jax.Array, position: jax.Array) -> jax.Array:
            return table.at[jnp.maximum(position, 0)].get(mode="fill")

        return x + pz.nx.nmap(row)(vectors.untag(axis), positions)


@public
@pz.pytree_dataclass
class ApplyScaledRoPE(PerPosition, pz.nn.Layer):
    """Rotary position embeddings with any frequencies, such as Llama 3's.

    Attributes:
        frequencies: Radians for each step in position. `n` of them turn the first `2n`
            entries of the axis, each with the one that is `n` further on.
        embedding_axis: The axis to turn.
        positions_input_name: The side input with the positions.

    Examples:
        >>> rope = pj.lm.ApplyScaledRoPE((1.0, 0.1), "features")
        >>> rope(x, token_positions=pz.nx.wrap(3)).named_shape
        {'features': 8}
    """

    frequencies: tuple[float, ...] = _static()
    embedding_axis: str = _static("projection")
    positions_input_name: str = _static("token_positions")

    def __call__(self, x: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        count, axis = len(self.frequencies), self.embedding_axis

        def turn(row: jax.Array, position: jax.Array) -> jax.Array:
            angles = position * jnp.array(self.frequencies, jnp.float32)
            sin, cos = jnp.sin(angles), jnp.cos(angles)
            a, b, rest = jnp.split(row, [count, 2 * count])
            turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest])
            return turned.astype(row.dtype)

        positions = side_inputs[self.positions_input_name]
        return pz.nx.nmap(turn)(x.untag(axis), positions).tag(axis)

"""Rotary position embeddings with other frequencies than Penzai's."""

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._base.features import Feature, FeatureRole
from ..._base.fields import static_field
from ..._edits.positions import POSITIONS, SEQ
from .layers import public

TEXT_LENGTHS = "text_lengths"
"""A side input for calls that get only a part of each text."""


@public
@pz.pytree_dataclass
class ApplyScaledRoPE(Feature, pz.nn.Layer):
    """Rotary position embeddings with any frequencies, such as Llama 3's or YaRN's.

    Attributes:
        frequencies: Radians for each step in position. `n` of them turn the first `2n`
            entries of the axis, each with the one that is `n` further on.
        embedding_axis: The axis to turn.
        positions_input_name: The side input with the positions.
        scale: A factor on the entries that are turned.

    Examples:
        >>> rope = pj.lm.ApplyScaledRoPE((1.0, 0.1), "features")
        >>> rope(x, token_positions=pz.nx.wrap(3)).named_shape
        {'features': 8}
    """

    _feature_roles = FeatureRole.PER_POSITION

    frequencies: tuple[float, ...] = static_field()
    embedding_axis: str = static_field(default="projection")
    positions_input_name: str = static_field(default=POSITIONS)
    scale: float = static_field(default=1.0)

    def __call__(self, x: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        frequencies = jnp.array(self.frequencies, jnp.float32)
        return self._turned(x, side_inputs[self.positions_input_name], frequencies)

    def _turned(
        self, x: NamedArray, positions: NamedArray, frequencies: NamedArray | jax.Array
    ) -> NamedArray:
        count = len(self.frequencies)
        axis = self.embedding_axis

        def turn(row: jax.Array, position: jax.Array, rates: jax.Array) -> jax.Array:
            sin = jnp.sin(position * rates)
            cos = jnp.cos(position * rates)
            if self.scale != 1:
                sin = sin * self.scale
                cos = cos * self.scale
            a, b, rest = jnp.split(row, [count, 2 * count])
            turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin, rest])
            return turned.astype(row.dtype)

        return pz.nx.nmap(turn)(x.untag(axis), positions, frequencies).tag(axis)


@public
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class ApplyDynamicRoPE(ApplyScaledRoPE):
    """RoPE that turns all of a text more slowly once it is longer than some limit.

    Each text in a batch goes by its own length.

    Attributes:
        limit: The most tokens for which `frequencies` hold.
        long_frequencies: Those past the limit, as in LongRoPE, or None.
        factor: Without those, how fast the wavelengths grow, as in dynamic NTK scaling.

    Examples:
        >>> rope = pj.lm.ApplyDynamicRoPE((1.0, 0.1), "features", limit=2, factor=4.0)
        >>> rope(x, token_positions=pz.nx.arange("seq", 3)).named_shape["seq"]
        3
    """

    limit: int = static_field(kw_only=True)
    long_frequencies: tuple[float, ...] | None = static_field(
        default=None, kw_only=True
    )
    factor: float = static_field(default=1.0, kw_only=True)

    def __call__(self, x: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        positions = side_inputs[self.positions_input_name]
        lengths = side_inputs.get(TEXT_LENGTHS)
        if lengths is None:
            axes = positions.named_shape.keys() & {SEQ}
            lengths = positions.untag(*axes).max() + 1
        return self._turned(x, positions, pz.nx.nmap(self._for_length)(lengths))

    def _for_length(self, length: jax.Array) -> jax.Array:
        short = jnp.array(self.frequencies, jnp.float32)
        if self.long_frequencies:
            long = jnp.array(self.long_frequencies, jnp.float32)
            return jnp.where(length > self.limit, long, short)
        excess = jnp.maximum(length - self.limit, 0).astype(jnp.float32) / self.limit
        powers = np.linspace(0, -1, len(short), dtype=np.float32)
        return short * (1 + self.factor * excess) ** powers

    def stage(self, lengths: np.ndarray) -> np.ndarray:
        """Numbers that are equal for two lengths if the frequencies are."""
        last_change = self.limit + 1 if self.long_frequencies else None
        return lengths.clip(self.limit, last_change)

"""A norm as an affine map, which it is while its divisor is held fixed."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._layers.known_layers import innermost_layers

NORMS = pz.nn.LayerNorm, pz.nn.RMSLayerNorm

_EMBEDDING = "embedding"


def widened(x: NamedArray) -> NamedArray:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _centred(x: NamedArray) -> NamedArray:
    return x - x.untag(_EMBEDDING).mean()


class FixedNorm(NamedTuple):
    """`gain * y + shift`, where `y` is the input, less its mean if `is_centred`."""

    gain: Any = 1.0
    shift: Any = 0.0
    is_centred: bool = False

    @staticmethod
    def of(norm: object, x: NamedArray) -> "FixedNorm":
        """The map that a norm applies to `x`, without any edits inside it."""
        gain, shift, is_centred = FixedNorm()
        for layer in (place.node for place in innermost_layers(norm)):
            if isinstance(layer, (pz.nn.Standardize, pz.nn.RMSStandardize)):
                is_centred = isinstance(layer, pz.nn.Standardize)
                y = _centred(widened(x)) if is_centred else widened(x)
                square = (y * y).untag(_EMBEDDING).mean()
                gain = pz.nx.nmap(jax.lax.rsqrt)(square + layer.epsilon)
            elif isinstance(layer, pz.nn.Linear) and not layer.in_axis_names:
                gain *= layer.weights.value
            elif isinstance(layer, pz.nn.AddBias):
                shift += layer.bias.value
        return FixedNorm(gain, shift, is_centred)

    def linear(self, part: NamedArray) -> NamedArray:
        """What one part of the input becomes. The shift belongs to no part."""
        return (_centred(part) if self.is_centred else part) * self.gain

    def transposed(self, direction: NamedArray) -> NamedArray:
        """The direction that reads from the input what this one reads after it."""
        scaled = direction * self.gain
        return _centred(scaled) if self.is_centred else scaled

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
    unit: Any = 0.0  # The input after the division, before any weights.

    @staticmethod
    def of(norm: object, x: NamedArray) -> "FixedNorm":
        """The map that a norm applies to `x`, without any edits inside it."""
        gain, shift, is_centred, unit = FixedNorm()
        for layer in (place.node for place in innermost_layers(norm)):
            if isinstance(layer, (pz.nn.Standardize, pz.nn.RMSStandardize)):
                is_centred = isinstance(layer, pz.nn.Standardize)
                y = _centred(widened(x)) if is_centred else widened(x)
                square = (y * y).untag(_EMBEDDING).mean()
                gain = pz.nx.nmap(jax.lax.rsqrt)(square + layer.epsilon)
                unit = y * gain
            elif isinstance(layer, pz.nn.Linear) and not layer.in_axis_names:
                gain *= layer.weights.value
            elif isinstance(layer, pz.nn.AddBias):
                shift += layer.bias.value
        return FixedNorm(gain, shift, is_centred, unit)

    def linear(self, part: NamedArray) -> NamedArray:
        """What one part of the input becomes. The shift belongs to no part."""
        return (_centred(part) if self.is_centred else part) * self.gain

    def transposed(self, direction: NamedArray) -> NamedArray:
        """The direction that reads from the input what this one reads after it."""
        scaled = direction * self.gain
        return _centred(scaled) if self.is_centred else scaled

    def pulled_back(self, slope: NamedArray) -> NamedArray:
        """As `transposed`, but for the true norm, whose divisor follows its input."""
        along = (slope * self.gain * self.unit).untag(_EMBEDDING).mean()
        return self.transposed(slope) - along * self.unit


def is_plain_norm(layer: object) -> bool:
    """Whether it is a norm without any edit inside."""
    if type(layer) not in NORMS:
        return False
    steps = [x.node for x in innermost_layers(layer)]
    first, *rest = (x for x in steps if type(x) is not pz.nn.CastToDType)
    kinds = zip(rest, (pz.nn.Linear, pz.nn.AddBias), strict=False)
    is_affine = len(rest) <= 2 and all(issubclass(type(x), cls) for x, cls in kinds)
    return is_affine and type(first) in (pz.nn.Standardize, pz.nn.RMSStandardize)

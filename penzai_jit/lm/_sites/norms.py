"""A norm as an affine map, which it is while its divisor is held fixed."""

from typing import NamedTuple

import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._padding.known_layers import innermost_layers
from ..._signature.code import is_user_class
from ..._tree.places import Place
from .._model.standardizers import STANDARDIZERS, axes_of, divided, divisor_of, is_held

NORMS = pz.nn.LayerNorm, pz.nn.RMSLayerNorm

_EMBEDDING = "embedding"
_AFFINE = pz.nn.AddBias, pz.nn.CastToDType, pz.nn.ConstantRescale, pz.nn.Identity
_UNKNOWN = """\
{title} does not have exactly one `Standardize` or `RMSStandardize` across the \
embedding. It has a {name} at {path}, whose divisor cannot be held fixed.
Leave the norm's own layer there, or replace it with a `pz.nn.Identity` or a \
`pz.nn.ConstantRescale`."""


def widened(x: NamedArray) -> NamedArray:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _centred(x: NamedArray) -> NamedArray:
    return x - x.untag(_EMBEDDING).mean()


class FixedNorm(NamedTuple):
    """`gain * y + shift`, where `y` is the input, less its mean if `is_centred`."""

    gain: NamedArray | float = 1.0
    shift: NamedArray | float = 0.0
    is_centred: bool = False
    # The input after the division and before any weights, or 0 if the divisor is held.
    unit: NamedArray | float = 0.0

    @staticmethod
    def of(
        norm: object, x: NamedArray, divisor: NamedArray | None = None
    ) -> "FixedNorm":
        """The map that a norm applies to `x`, without any edits inside it.

        The norm must have passed `is_plain_norm` or `check_can_be_fixed`. `divisor`
        replaces its own.
        """
        gain: NamedArray = 1.0
        shift: NamedArray = 0.0
        unit: NamedArray = 0.0
        is_centred = False
        layers = [place.node for place in innermost_layers(norm)]
        is_divided = any(map(_is_standardizer, layers))
        for layer in layers:
            if _is_standardizer(layer):
                is_centred = isinstance(layer, pz.nn.Standardize)
                if divisor is None:
                    divisor = divisor_of(layer, widened(x))
                gain = 1 / divisor
                if not is_held(layer):
                    unit = divided(layer, widened(x), divisor)
            elif _is_scale(layer):
                gain *= layer.weights.value
                shift *= layer.weights.value
            elif type(layer) is pz.nn.ConstantRescale and not is_divided:
                gain *= layer.by
                shift *= layer.by
            elif _is_shift(layer):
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


def _is_standardizer(layer: pz.nn.Layer) -> bool:
    """Whether it is Penzai's own division by the size of the embedding."""
    return type(layer) in STANDARDIZERS and axes_of(layer) == (_EMBEDDING,)


def _is_scale(layer: pz.nn.Layer) -> bool:
    """Whether it multiplies each entry by a weight."""
    is_linear = issubclass(type(layer), pz.nn.Linear) and not is_user_class(type(layer))
    return is_linear and not (layer.in_axis_names or layer.out_axis_names)


def _is_shift(layer: object) -> bool:
    return type(layer) is pz.nn.AddBias


def is_plain_norm(layer: object) -> bool:
    """Whether it is a norm without any edit inside."""
    if type(layer) not in NORMS:
        return False
    steps = [x.node for x in innermost_layers(layer)]
    steps = [x for x in steps if type(x) is not pz.nn.CastToDType]
    tests = _is_standardizer, _is_scale, _is_shift
    are_usual = all(test(x) for test, x in zip(tests, steps, strict=False))
    return are_usual and 1 <= len(steps) <= len(tests)


def check_can_be_fixed(norm: Place, title: str) -> None:
    """Refuses a norm in which an unknown layer may have taken over the division."""
    steps = list(innermost_layers(norm.node, norm.path))
    if sum(_is_standardizer(step.node) for step in steps) == 1:
        return
    for step in steps:
        is_affine = _is_scale(step.node) or type(step.node) in _AFFINE
        if not is_affine:
            name = type(step.node).__name__
            raise ValueError(_UNKNOWN.format(title=title, name=name, path=step.path))

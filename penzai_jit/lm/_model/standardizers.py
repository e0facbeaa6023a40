"""The division in a norm, taken apart so that its divisor can be edited or held."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._base.exports import pickled

Standardizer: TypeAlias = pz.nn.Standardize | pz.nn.RMSStandardize


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class HeldStandardize(pz.nn.Standardize):
    """A `pz.nn.Standardize` whose divisor is a constant for derivatives."""

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        return divided(self, x, divisor_of(self, x))


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class HeldRMSStandardize(pz.nn.RMSStandardize):
    """A `pz.nn.RMSStandardize` whose divisor is a constant for derivatives."""

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        return divided(self, x, divisor_of(self, x))


HELD_CLASSES: dict[type, type] = {
    pz.nn.Standardize: HeldStandardize,
    pz.nn.RMSStandardize: HeldRMSStandardize,
}
STANDARDIZERS = *HELD_CLASSES, *HELD_CLASSES.values()


def is_held(layer: Standardizer) -> bool:
    return type(layer) in HELD_CLASSES.values()


def axes_of(layer: Standardizer) -> tuple[str, ...]:
    return (layer.across,) if isinstance(layer.across, str) else tuple(layer.across)


def _dividend_of(layer: Standardizer, x: NamedArray) -> NamedArray:
    if isinstance(layer, pz.nn.Standardize):
        return x - x.untag(*axes_of(layer)).mean()
    return x


def divisor_of(layer: Standardizer, x: NamedArray) -> NamedArray:
    """What a layer divides an input by."""
    y = _dividend_of(layer, x)
    square = (y * y).untag(*axes_of(layer)).mean()
    divisor = pz.nx.nmap(jnp.sqrt)(square + layer.epsilon)
    return jax.lax.stop_gradient(divisor) if is_held(layer) else divisor


def divided(layer: Standardizer, x: NamedArray, divisor: NamedArray) -> NamedArray:
    """The layer's result if it had this divisor."""
    y = (_dividend_of(layer, x) / divisor).astype(x.dtype)
    return y.order_like(x) if y.named_shape.keys() == x.named_shape.keys() else y

"""The short convolution along the tokens that comes before a delta rule."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.nn.parameters import ParameterLike

from ..._base.exports import pickled
from ..._base.features import Feature, FeatureRole
from ..._edits.positions import SEQ, positions_along

TAPS = "taps"


@pickled
@pz.pytree_dataclass
class CausalConvolution(Feature, pz.nn.Layer):
    """Gives each channel a weighted sum of its values at a text's last few tokens.

    It skips padding, and takes zeros for what comes before the first token.

    Attributes:
        kernel: The weights, along the channels' axes and "taps". The last tap is for
            the token itself.
    """

    _feature_roles = FeatureRole.RECURRENT

    kernel: ParameterLike[NamedArray]

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        is_real = positions_along(SEQ, x, side_inputs) >= 0
        kernel = self.kernel.value.untag(TAPS)
        y = pz.nx.nmap(_convolved)(widened(x).untag(SEQ), kernel, is_real.untag(SEQ))
        return laid_out_like(y.tag(SEQ), x)


def widened(x: NamedArray) -> NamedArray:
    return x.astype(jnp.promote_types(x.dtype, np.float32))


def laid_out_like(y: NamedArray, x: NamedArray) -> NamedArray:
    """A result in its input's dtype, and in its order unless it has gained an axis."""
    y = y.astype(x.dtype)
    return y.order_like(x) if y.named_shape.keys() == x.named_shape.keys() else y


def weighted_sum(taps: Sequence[jax.Array], kernel: jax.Array) -> jax.Array:
    """One channel's result, given its input at each tap."""
    first, *rest = (x * weight for x, weight in zip(taps, kernel, strict=True))
    return sum(rest, first)


def _convolved(x: jax.Array, kernel: jax.Array, is_real: jax.Array) -> jax.Array:
    """The convolution of one channel of one row."""
    index = lax.iota(np.int32, len(x))
    last_real = lax.cummax(jnp.where(is_real, index, -1))
    taps = [x]
    for _ in range(len(kernel) - 1):
        index = _at(last_real, index - 1, fill=-1)
        taps.insert(0, _at(x, index, fill=0))
    return weighted_sum(taps, kernel)


def _at(x: jax.Array, indices: jax.Array, *, fill: int) -> jax.Array:
    """The entries at some indices, and `fill` for those that are negative."""
    return jnp.where(indices >= 0, jnp.take(x, indices, mode="clip"), fill)

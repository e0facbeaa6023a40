"""Attention that may go to no token at all."""

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.nn.parameters import ParameterLike

from ..._base.exports import pickled


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class SoftmaxWithSinks(pz.nn.Softmax):
    """A softmax with one more logit for each head, whose share is left out.

    So a query's pattern adds up to less than 1, and the sink has had the rest.

    Attributes:
        axes: The axis of the keys.
        sinks: The learned logits, along the axes of the heads.
    """

    sinks: ParameterLike[NamedArray]

    def __call__(self, scores: NamedArrayBase, /, **_: object) -> NamedArray:
        axes = (self.axes,) if isinstance(self.axes, str) else self.axes
        return pz.nx.nmap(_shares)(scores.untag(*axes), self.sinks.value).tag(*axes)


def _shares(scores: jax.Array, sink: jax.Array) -> jax.Array:
    """A long attention can be tiled in this form, but not with the sink as a key."""
    sink = sink.astype(scores.dtype)
    maximum = jax.lax.stop_gradient(jnp.maximum(scores.max(), sink))
    weights = jnp.exp(scores - maximum)
    return weights / (weights.sum() + jnp.exp(sink - maximum))

"""A layer at which derivatives stop."""

import jax
from penzai import pz
from penzai.core.named_axes import NamedArray

from .._base.exports import pickled
from .._base.features import Feature, FeatureRole


@pickled
@pz.pytree_dataclass
class Held(Feature, pz.nn.Layer):
    """Passes its input on, as a constant for derivatives."""

    _feature_roles = FeatureRole.PER_POSITION

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        return jax.lax.stop_gradient(x)

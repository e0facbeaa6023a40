"""The layers that run a model through a dictionary."""

import jax
from penzai import pz
from penzai.core.named_axes import NamedArray

from ..._base.exports import pickled
from ..._base.features import Feature, FeatureRole
from ..._edits.positions import SideInputs
from ..._tree.named import with_data
from .._sites.layers import Mark, through
from .._sites.norms import widened
from .._sites.roles import MlpStandIn
from .dictionary import Dictionary


@pickled
@pz.pytree_dataclass
class Spliced(Feature, pz.nn.Layer):
    """Passes its input through an autoencoder, among the edits of a site.

    Attributes:
        dictionary: The autoencoder.
        features: The site of its features.
        error: The site of what it misses of its input, or None if that is dropped.
    """

    _feature_roles = FeatureRole.GROUP

    dictionary: Dictionary
    features: Mark
    error: Mark | None

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        return self._predicted(x, x, side_inputs).astype(x.dtype)

    def _predicted(
        self, x: NamedArray, target: NamedArray, side_inputs: SideInputs
    ) -> NamedArray:
        """The decoded features of `x`, plus any error by which they miss `target`.

        That sum would differ from the target by rounding, and need two decodings. So
        its value is computed as the target plus what the edits have changed. Without
        edits the dictionary then runs only for derivatives and recorded values.
        """
        dictionary = self.dictionary
        features = dictionary.encode(x)
        edited = self.features(features, **side_inputs)
        decoded = dictionary.decode(edited, x).order_like(target)
        if self.error is None:
            return decoded
        value = widened(target)
        if edited is not features:
            value += dictionary._linear_part(edited - features, x)
        result = _with_derivatives_of(decoded, value=value)
        if self.error._is_idle():
            return result
        error = jax.lax.stop_gradient(target - dictionary.decode(features, x))
        return result + (self.error(error, **side_inputs) - error)


@pickled
@pz.pytree_dataclass(has_implicitly_inherited_fields=True)
class Transcoded(Spliced, MlpStandIn):
    """Runs a transcoder in the place of an MLP.

    Attributes:
        reading: The layers from its input to the transcoder's.
        mlp: The layers that it stands in for. Without an error term there are none.
    """

    reading: list[pz.nn.Layer]
    mlp: list[pz.nn.Layer]

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        read = through(self.reading, widened(x), side_inputs)
        target = through(self.mlp, x, side_inputs)
        return self._predicted(read, target, side_inputs).astype(target.dtype)


@pickled
@pz.pytree_dataclass
class Ungained(Feature, pz.nn.Layer):
    """Undoes the gain and the shift of a norm, whose parameters it shares."""

    _feature_roles = FeatureRole.PER_POSITION

    gain: pz.nn.ParameterLike[NamedArray]
    shift: pz.nn.ParameterLike[NamedArray] | None

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        unshifted = x if self.shift is None else x - self.shift.value
        return unshifted / self.gain.value


def _with_derivatives_of(source: NamedArray, *, value: NamedArray) -> NamedArray:
    """`value`, with the derivatives of `source` in place of its own."""
    constant = jax.lax.stop_gradient(value).order_like(source).astype(source.dtype)
    return with_data(source, _following(constant.data_array, source.data_array))


@jax.custom_jvp
def _following(value: jax.Array, source: jax.Array) -> jax.Array:
    return value


@_following.defjvp
def _following_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    _, source_change = tangents
    return _following(*primals), source_change

"""A sparse autoencoder or transcoder as a layer."""

import math
import uuid
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.nn.parameters import ParameterLike

from ..._base.aliases import AxisNames
from ..._base.errors import expect, expect_one_of
from ..._base.features import Feature, FeatureRole
from ..._base.fields import option
from ..._graph.precision import full_precision
from ..._graph.sparse_product import sparse_product
from .._model.layers import public
from .._model.tokens import is_integer
from .._sites.norms import widened
from . import sparsity

FEATURES = "features"
KINDS = "relu", "jump_relu", "top_k", "gated"

_ALL_HEADS = "all_heads"  # A file gives the size of `z`, but not the number of heads.
_SKIP_INPUT = "input"
_AXIS_BY_SITE = {"mlp_pre": "neurons", "mlp_post": "neurons", "z": _ALL_HEADS}
_FIRST_THRESHOLD = 0.01
_FIRST_DECODER_NORM = 0.1
_LAYER_NORM_EPSILON = 1e-5

Weight: TypeAlias = ParameterLike[NamedArray]


class _Normalized(NamedTuple):
    """What the encoder reads, and the scale and shift that lead back to the input."""

    value: NamedArray
    scale: NamedArray | None = None
    shift: NamedArray | None = None


@public
@pz.pytree_dataclass
class Dictionary(Feature, pz.nn.Layer):
    """A sparse autoencoder or a transcoder. Calling it encodes and then decodes.

    Make one with `Dictionary.new` or `load_dictionary`, and put it into a model with
    `splice`. It computes in float32, also on a 16-bit input.

    Its weights have the site's own axis, "embedding" or "neurons". At the site `z`
    they have one axis "all_heads" for "heads" and "projection".

    Attributes:
        encoder: The matrix from the input to "features".
        encoder_bias: What is added to its result.
        decoder: Each feature's direction, along "features" and the output's axis.
        decoder_bias: The output when no feature is active.
        threshold: In a JumpReLU encoder, the value that each feature has to pass.
        gate_bias: In a gated encoder, the bias that decides if a feature is active.
        log_gain: In a gated encoder, the logarithm of each active feature's gain.
        skip: A transcoder's matrix straight from its "input" to its output, or None.
        kind: "relu", "jump_relu", "top_k" or "gated".
        k: How many features a top-k encoder keeps at each position.
        subtracts_bias: Whether `decoder_bias` is taken from the input first.
        normalization: How each input is scaled first, and its output scaled back:
            None, "constant_norm_rescale" or "layer_norm", as in SAELens.
        site: The site that it reads, if that is known.
        block: That site's block, if it is known.
        is_transcoder: Whether it predicts `mlp_out` in place of its own input.
        centres: Whether it takes the input's mean away, as it was trained on
            TransformerLens's centred stream. An autoencoder gives the mean back.
        reads_before_gain: Whether it was trained on a norm's value before that norm's
            gain and shift. `splice` then hands it that value.
        model_name: The model that it was trained on, as its source names it.

    Examples:
        >>> key = jax.random.key(0)
        >>> dictionary = pj.lm.Dictionary.new(key, width=8, features=32)
        >>> dictionary.encode(pz.nx.ones({"embedding": 8})).named_shape
        {'features': 32}
        >>> dictionary.decoder.value[{"features": 7}].named_shape
        {'embedding': 8}
    """

    _feature_roles = FeatureRole.PER_POSITION

    encoder: Weight
    encoder_bias: Weight
    decoder: Weight
    decoder_bias: Weight
    threshold: Weight | None = None
    gate_bias: Weight | None = None
    log_gain: Weight | None = None
    skip: Weight | None = None
    kind: str = option("relu")
    k: int | None = option(None)
    subtracts_bias: bool = option(False)
    normalization: str | None = option(None)
    site: str | None = option(None)
    block: int | None = option(None)
    is_transcoder: bool = option(False)
    centres: bool = option(False)
    reads_before_gain: bool = option(False)
    model_name: str | None = option(None)

    @classmethod
    def new(
        cls,
        key: jax.Array,
        *,
        width: int,
        features: int,
        kind: str = "relu",
        k: int | None = None,
        transcoder: bool = False,
        skip: bool = False,
        site: str | None = None,
        block: int | None = None,
    ) -> "Dictionary":
        """Makes a dictionary to train.

        Its directions are random, with norm 0.1, and its encoder is their transpose.

        Args:
            key: A random key.
            width: The size of the input. At `z` that is of all the heads together.
            features: How many features it has.
            kind: "relu", "jump_relu", "top_k" or "gated".
            k: How many features "top_k" keeps at each position.
            transcoder: Whether it predicts an MLP's output from that MLP's input.
            skip: Whether a transcoder also has a matrix from input to output.
            site: The site that it is for. This names its weights' axis, which is
                "embedding" without it. A transcoder's site is "mlp_norm".
            block: The block that it is for.
        """
        fix = "Make one with `jax.random.key(0)`."
        expect(isinstance(key, jax.Array), "key", "a random key", key, fix)
        _check_sizes(width=width, features=features, kind=kind, k=k)
        _check_place(transcoder=transcoder, skip=skip, site=site, block=block)
        if transcoder and site is None:
            site = "mlp_norm"
        directions = jax.random.normal(key, (features, width), jnp.float32)
        norms = jnp.linalg.norm(directions, axis=1, keepdims=True)
        directions = directions * (_FIRST_DECODER_NORM / norms)
        arrays: dict[str, jax.Array | np.ndarray] = {
            "encoder": directions.T,
            "encoder_bias": np.zeros(features),
            "decoder": directions,
            "decoder_bias": np.zeros(width),
        }
        if kind == "jump_relu":
            arrays["threshold"] = np.full(features, _FIRST_THRESHOLD)
        if kind == "gated":
            arrays["gate_bias"] = np.zeros(features)
            arrays["log_gain"] = np.zeros(features)
        if skip:
            arrays["skip"] = np.zeros((width, width))
        return cls(
            **as_parameters(arrays, site=site),
            kind=kind,
            k=None if k is None else int(k),
            subtracts_bias=not transcoder,
            site=site,
            block=None if block is None else int(block),
            is_transcoder=transcoder,
        )

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        return self.decode(self.encode(x), x)

    def encode(self, x: NamedArray) -> NamedArray:
        """The features of `x`, along "features" in place of the site's own axes."""
        value = self._normalized(x).value
        if self.subtracts_bias:
            value = value - self.decoder_bias.value
        product = _product(value, self.encoder.value, self._axis())
        bias = self.encoder_bias.value
        if self.kind == "gated":
            assert self.log_gain is not None and self.gate_bias is not None
            sizes = product * pz.nx.nmap(jnp.exp)(self.log_gain.value) + bias
            return pz.nx.nmap(sparsity.gated)(product, self.gate_bias.value, sizes)
        values = product + bias
        if self.kind == "jump_relu":
            assert self.threshold is not None
            return pz.nx.nmap(sparsity.jump_relu)(values, self.threshold.value)
        if self.kind == "top_k":
            kept = pz.nx.nmap(sparsity.top_k)(values.untag(FEATURES), self.k)
            return kept.tag(FEATURES)
        expect_one_of(KINDS, "kind", self.kind)
        return pz.nx.nmap(sparsity.relu)(values)

    def decode(self, features: NamedArray, x: NamedArray | None = None) -> NamedArray:
        """The output for these features, with the site's own axes.

        Args:
            features: Values along "features".
            x: The input that was encoded. It is needed with a skip, centring or a
                normalization, and at `z`, where it gives the number of heads.
        """
        if x is None:
            self._check_needs_no_input()
        output = self._directions(features) + self.decoder_bias.value
        if x is None:
            return output
        normalized = self._normalized(x)
        if normalized.scale is not None:
            output = output * normalized.scale
        if normalized.shift is not None:
            output = output + normalized.shift
        if self.skip is not None:
            skipped = normalized.value.untag(self._axis()).tag(_SKIP_INPUT)
            output = output + _product(skipped, self.skip.value, _SKIP_INPUT)
        return self._with_site_axes(output, x)

    def _linear_part(self, feature_change: NamedArray, x: NamedArray) -> NamedArray:
        """How much `decode` changes when `feature_change` is added to its features."""
        change = self._directions(feature_change)
        scale = self._normalized(x).scale
        if scale is not None:
            change = change * scale
        return self._with_site_axes(change, x)

    def _axis(self) -> str:
        """The weights' name for the input's axis, which is also the output's."""
        (axis,) = self.decoder_bias.value.named_shape
        return axis

    def _site_axes(self) -> AxisNames:
        axis = self._axis()
        return ("heads", "projection") if axis == _ALL_HEADS else (axis,)

    def _width(self) -> int:
        return self.decoder_bias.value.named_shape[self._axis()]

    def _directions(self, features: NamedArray) -> NamedArray:
        """The sum of the decoder's directions, each times its feature."""
        _expect_named(features, "features")
        count = self.decoder.value.named_shape[FEATURES]
        if features.named_shape.get(FEATURES) != count:
            raise ValueError(
                f'This dictionary decodes {{"features": {count}}}, but got '
                f"{dict(features.named_shape)}.\nPass what its `encode` returns."
            )
        matrix = self.decoder.value.untag(FEATURES, self._axis())
        with full_precision(features, matrix):
            output = pz.nx.nmap(sparse_product)(features.untag(FEATURES), matrix)
        return output.tag(self._axis())

    def _flat(self, x: NamedArray) -> NamedArray:
        """The input in at least float32, along the weights' axis."""
        _expect_named(x, "x")
        axes = self._site_axes()
        size = math.prod(x.named_shape.get(axis, 0) for axis in axes)
        if size != self._width() or FEATURES in x.named_shape:
            raise ValueError(
                f"This dictionary reads {self._width()} values along "
                f"{' and '.join(map(repr, axes))}, but got {dict(x.named_shape)}.\n"
                "Use it on the model and site that it is for. `Dictionary.new` takes "
                "those as `width` and `site`."
            )
        x = widened(x)
        return x.untag(*axes).ravel().tag(_ALL_HEADS) if len(axes) > 1 else x

    def _with_site_axes(self, output: NamedArray, x: NamedArray) -> NamedArray:
        axes = self._site_axes()
        if len(axes) == 1:
            return output
        shape = [x.named_shape[axis] for axis in axes]
        return output.untag(_ALL_HEADS).reshape(shape).tag(*axes)

    def _normalized(self, x: NamedArray) -> _Normalized:
        value = self._flat(x)
        axis = self._axis()
        scale = None
        shift = None
        if self.centres or self.normalization == "layer_norm":
            mean = value.untag(axis).mean()
            value = value - mean
            shift = None if self.is_transcoder else mean
        if self.normalization == "layer_norm":
            scale = _root(_sum_of_squares(value, axis) / (self._width() - 1), at_zero=0)
            value = value / (scale + _LAYER_NORM_EPSILON)
        elif self.normalization == "constant_norm_rescale":
            scale = _root(_sum_of_squares(value, axis) / self._width(), at_zero=1)
            value = value / scale
        return _Normalized(value, scale=scale, shift=shift)

    def _check_needs_no_input(self) -> None:
        reasons = {
            "has a skip": self.skip is not None,
            "gives its input's mean back": self.centres and not self.is_transcoder,
            "scales its output as its input is scaled": self.normalization is not None,
            "takes the number of heads from its input": self._axis() == _ALL_HEADS,
        }
        for reason, applies in reasons.items():
            if applies:
                raise ValueError(
                    f"This dictionary {reason}, so decoding needs that input.\n"
                    "Call `dictionary.decode(features, x)`."
                )


def weight_axes(site: str | None) -> dict[str, AxisNames]:
    """The axes of each weight that a dictionary for this site can have."""
    axis = _AXIS_BY_SITE.get(site or "", "embedding")
    return {
        "encoder": (axis, FEATURES),
        "encoder_bias": (FEATURES,),
        "decoder": (FEATURES, axis),
        "decoder_bias": (axis,),
        "threshold": (FEATURES,),
        "gate_bias": (FEATURES,),
        "log_gain": (FEATURES,),
        "skip": (_SKIP_INPUT, axis),
    }


def as_parameters(
    arrays: Mapping[str, jax.Array | np.ndarray], *, site: str | None
) -> dict[str, pz.Parameter]:
    """Names a dictionary's arrays, and labels them apart from any other's."""
    axes = weight_axes(site)
    prefix = f"dictionary_{uuid.uuid4().hex[:12]}"
    parameters = {}
    for name, array in arrays.items():
        on_device = jax.device_put(array.astype(np.float32, copy=False))
        value = pz.nx.wrap(on_device, *axes[name])
        parameters[name] = pz.Parameter(value=value, label=f"{prefix}/{name}")
    return parameters


def _product(x: NamedArray, matrix: NamedArray, axis: str) -> NamedArray:
    with full_precision(x, matrix):
        return pz.nx.nmap(jnp.dot)(x.untag(axis), matrix.untag(axis))


def _sum_of_squares(x: NamedArray, axis: str) -> NamedArray:
    return (x * x).untag(axis).sum()


def _root(x: NamedArray, *, at_zero: float) -> NamedArray:
    """A square root whose gradient is finite on a row of zeros, such as padding."""
    where = pz.nx.nmap(jnp.where)
    return where(x == 0, at_zero, pz.nx.nmap(jnp.sqrt)(where(x == 0, 1, x)))


def _expect_named(value: object, name: str) -> None:
    is_named = isinstance(value, NamedArrayBase) and not value.positional_shape
    fix = 'Name its axes, as in `pz.nx.wrap(array, "seq", "embedding")`.'
    expect(is_named, name, "an array whose axes all have names", value, fix)


def _check_sizes(*, width: int, features: int, kind: str, k: int | None) -> None:
    for name, size in {"width": width, "features": features}.items():
        is_size = is_integer(size) and size > 0
        expect(is_size, name, "a positive integer", size, error=ValueError)
    expect_one_of(KINDS, "kind", kind)
    if kind == "top_k":
        is_count = k is not None and is_integer(k) and 0 < k <= features
        expect(is_count, "k", f"an integer from 1 to {features}", k, error=ValueError)
    elif k is not None:
        raise ValueError(f'k has no effect with kind="{kind}".\nPass kind="top_k".')


def _check_place(
    *, transcoder: bool, skip: bool, site: str | None, block: int | None
) -> None:
    expect(isinstance(transcoder, bool), "transcoder", "True or False", transcoder)
    expect(isinstance(skip, bool), "skip", "True or False", skip)
    expect(site is None or isinstance(site, str), "site", "a site's name or None", site)
    expect(block is None or is_integer(block), "block", "an integer or None", block)
    if skip and not transcoder:
        raise ValueError(
            "With a skip, an autoencoder would learn to copy its input.\n"
            "Pass transcoder=True, or leave `skip` out."
        )
    if transcoder and site not in (None, "mlp_norm"):
        raise ValueError(
            f'A transcoder reads the input of an MLP, and not "{site}".\n'
            "Leave `site` out."
        )

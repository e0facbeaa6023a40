"""An MLP that sends each token to a few of many experts."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.nn.parameters import ParameterLike

from ..._base.features import Feature, FeatureRole
from ..._base.fields import option, static_field
from ..._graph.experts.product import into_experts, out_of_experts
from ..._graph.precision import full_precision
from .activation_functions import Activation
from .layers import public

EXPERTS = "experts"


class _Weights(NamedTuple):
    """The experts' weights, with positional axes. That of the experts is first."""

    gate: jax.Array
    up: jax.Array
    down: jax.Array
    gate_bias: jax.Array | None
    up_bias: jax.Array | None
    down_bias: jax.Array | None
    scales: jax.Array | None


def _positional(
    weight: ParameterLike[NamedArray] | None, *axes: str
) -> NamedArray | None:
    return None if weight is None else weight.value.untag(*axes)


def _is_width_first(matrices: ParameterLike[NamedArray]) -> bool:
    places = matrices.value.as_namedarrayview().data_axis_for_name
    return places["embedding"] < places["neurons"]


def _as_stored(matrices: ParameterLike[NamedArray]) -> NamedArray:
    """Any other order of the axes would copy all the experts on each call."""
    if _is_width_first(matrices):
        return matrices.value.untag(EXPERTS, "embedding", "neurons")
    return matrices.value.untag(EXPERTS, "neurons", "embedding")


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _chosen_rows(x: jax.Array, chosen: jax.Array) -> jax.Array:
    """Zeros where no expert is chosen. A gradient is summed in at least float32."""
    rows = jnp.take(_widened(x), chosen, axis=0, mode="fill", fill_value=0)
    return rows.astype(x.dtype)


@public
@pz.pytree_dataclass
class MixtureOfExperts(Feature, pz.nn.Layer):
    """Gated MLPs, of which a router chooses a few for each token.

    Only the chosen experts run, in derivatives too, and no token is dropped. An expert
    whose logit is `-inf` never runs.

    Attributes:
        router: Gives logits along "experts". Edit them with a layer after its matrix.
        gate: The matrices before the activation, along "experts", "neurons" and
            "embedding".
        up: The matrices whose result is gated, along the same axes.
        down: The output matrices, along the same axes.
        activation: The function on the gate.
        count: How many experts each token gets.
        normalizes: Whether the chosen experts' shares are scaled to add up to 1.
        gate_bias: Added before the activation, along "experts" and "neurons".
        up_bias: Added to what is gated, along the same axes.
        down_bias: Added to each expert's output, along "experts" and "embedding".
        scales: Multiply the shares after any normalizing, along "experts".
        before: A layer for the experts' input. The router does not see its result.
        limit: If given, the gating is gpt-oss's. The gate is at most `limit`. What it
            gates is clipped to `limit` on both sides, and then has 1 added.
        alpha: The gate's function is `activation(alpha * x) / alpha`.

    Examples:
        >>> pz.select(gpt2).at_instances_of(pj.lm.MixtureOfExperts).count()
        0
    """

    _feature_roles = FeatureRole.GROUP

    router: pz.nn.Layer
    gate: ParameterLike[NamedArray]
    up: ParameterLike[NamedArray]
    down: ParameterLike[NamedArray]
    activation: Activation = static_field()
    count: int = static_field()
    normalizes: bool = static_field()
    _: dataclasses.KW_ONLY
    gate_bias: ParameterLike[NamedArray] | None = None
    up_bias: ParameterLike[NamedArray] | None = None
    down_bias: ParameterLike[NamedArray] | None = None
    scales: ParameterLike[NamedArray] | None = None
    before: pz.nn.Layer | None = None
    limit: float | None = option(None)
    alpha: float = option(1.0)

    def __setstate__(self, state: dict[str, object]) -> None:
        # A pickle from an older release lacks the optional fields.
        for field in dataclasses.fields(self):
            self.__dict__[field.name] = state.get(field.name, field.default)

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        logits = self.router(x, **side_inputs)
        if self.before is not None:
            x = self.before(x, **side_inputs)
        self._check_router(logits)
        weights = {
            "gate": _as_stored(self.gate),
            "up": _as_stored(self.up),
            "down": _as_stored(self.down),
            "gate_bias": _positional(self.gate_bias, EXPERTS, "neurons"),
            "up_bias": _positional(self.up_bias, EXPERTS, "neurons"),
            "down_bias": _positional(self.down_bias, EXPERTS, "embedding"),
            "scales": _positional(self.scales, EXPERTS),
        }
        run = pz.nx.nmap(self._on_one_token)
        with full_precision(x):
            y = run(x.untag("embedding"), logits.untag(EXPERTS), **weights)
        return y.tag("embedding")

    def _check_router(self, logits: NamedArray) -> None:
        """A choice beyond a weight's last expert would silently add nothing."""
        routed = logits.named_shape.get(EXPERTS)
        for name in _Weights._fields:
            weight = getattr(self, name)
            if weight is None:
                continue
            held = weight.value.named_shape.get(EXPERTS)
            if held != routed:
                raise ValueError(
                    "The router of a MixtureOfExperts gives logits of shape "
                    f"{dict(logits.named_shape)}, but its `{name}` has {held} "
                    "experts.\n"
                    f'Give both the same size along "{EXPERTS}". To take an expert '
                    "out, set its logit to -inf."
                )

    def _on_one_token(
        self, x: jax.Array, logits: jax.Array, **arrays: jax.Array
    ) -> jax.Array:
        weights = _Weights(**arrays)
        shares, chosen = self._choice(logits)
        if weights.scales is not None:
            shares = shares * _chosen_rows(weights.scales, chosen)
        gates = into_experts(
            x, weights.gate, chosen, width_first=_is_width_first(self.gate)
        )
        if weights.gate_bias is not None:
            gates = gates + _chosen_rows(weights.gate_bias, chosen)
        gated = into_experts(
            x, weights.up, chosen, width_first=_is_width_first(self.up)
        )
        if weights.up_bias is not None:
            gated = gated + _chosen_rows(weights.up_bias, chosen)
        neurons = self._neurons(gates, gated)
        neurons = (neurons * shares[:, None]).astype(neurons.dtype)
        y = out_of_experts(
            neurons, weights.down, chosen, width_first=_is_width_first(self.down)
        )
        if weights.down_bias is not None:
            biases = _chosen_rows(weights.down_bias, chosen)
            y = (y + (biases * shares[:, None]).sum(0)).astype(y.dtype)
        return y

    def _choice(self, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The chosen experts' shares, and their numbers.

        If too few logits are above `-inf`, the other numbers are beyond the last.
        """
        logits = _widened(logits)
        # The shares would not do for the choice, as small ones all round to 0.
        _, chosen = jax.lax.top_k(jax.lax.stop_gradient(logits), self.count)
        shares = _chosen_rows(jax.nn.softmax(logits), chosen)
        if self.normalizes:
            shares = shares / shares.sum()
        is_ruled_out = jnp.isneginf(_chosen_rows(logits, chosen)) & (shares == 0)
        return shares, jnp.where(is_ruled_out, len(logits), chosen)

    def _neurons(self, gates: jax.Array, gated: jax.Array) -> jax.Array:
        if self.limit is not None:
            gates = jnp.minimum(gates, self.limit)
            gated = jnp.clip(gated, -self.limit, self.limit) + 1
        if self.alpha == 1:
            return self.activation(gates) * gated
        activated = self.activation(self.alpha * _widened(gates)) / self.alpha
        return activated.astype(gates.dtype) * gated

"""An MLP that sends each token to a few of many experts."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.nn.parameters import ParameterLike

from ..._base.features import Feature, FeatureRole
from ..._base.fields import option, static_field
from ..._graph.precision import full_precision
from .activation_functions import Activation
from .layers import public

EXPERTS = "experts"
_AXES = EXPERTS, "neurons", "embedding"


@public
@pz.pytree_dataclass
class MixtureOfExperts(Feature, pz.nn.Layer):
    """Gated MLPs, of which a router chooses a few for each token.

    For a few tokens it reads only the chosen experts' weights. For more it runs every
    expert on every token, and keeps the chosen results.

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

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        logits = self.router(x, **side_inputs)
        tokens = math.prod(logits.named_shape.values()) // logits.named_shape[EXPERTS]
        is_few = 2 * tokens * self.count <= logits.named_shape[EXPERTS]
        weights = [w.value.untag(*_AXES) for w in (self.gate, self.up, self.down)]
        extras = [
            None if weight is None else weight.value.untag(EXPERTS, *axes)
            for weight, axes in [
                (self.gate_bias, ["neurons"]),
                (self.up_bias, ["neurons"]),
                (self.down_bias, ["embedding"]),
                (self.scales, []),
            ]
        ]
        if self.before is not None:
            x = self.before(x, **side_inputs)
        run = pz.nx.nmap(self._chosen_only if is_few else self._all_experts)
        with full_precision(x):
            y = run(x.untag("embedding"), logits.untag(EXPERTS), *weights, *extras)
        return y.tag("embedding")

    def _choice(
        self, logits: jax.Array, scales: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        """The chosen experts' shares, and their numbers."""
        wide = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        shares, chosen = jax.lax.top_k(jax.nn.softmax(wide), self.count)
        if self.normalizes:
            shares = shares / shares.sum()
        if scales is not None:
            shares = shares * scales[chosen]
        return shares, chosen

    def _chosen_only(
        self,
        x: jax.Array,
        logits: jax.Array,
        gate: jax.Array,
        up: jax.Array,
        down: jax.Array,
        gate_bias: jax.Array | None,
        up_bias: jax.Array | None,
        down_bias: jax.Array | None,
        scales: jax.Array | None,
    ) -> jax.Array:
        shares, chosen = self._choice(logits, scales)
        gates = gate[chosen] @ x
        gated = up[chosen] @ x
        if gate_bias is not None:
            gates = gates + gate_bias[chosen]
        if up_bias is not None:
            gated = gated + up_bias[chosen]
        neurons = self._neurons(gates, gated, shares)
        y = jnp.tensordot(neurons, down[chosen], axes=2)
        if down_bias is not None:
            y = y + (shares @ down_bias[chosen]).astype(y.dtype)
        return y

    def _all_experts(
        self,
        x: jax.Array,
        logits: jax.Array,
        gate: jax.Array,
        up: jax.Array,
        down: jax.Array,
        gate_bias: jax.Array | None,
        up_bias: jax.Array | None,
        down_bias: jax.Array | None,
        scales: jax.Array | None,
    ) -> jax.Array:
        """As `_chosen_only`, even if another expert overflows or has NaN weights.

        A share of 0 would not hide those, as 0 times inf is NaN. So each expert has
        products of its own, whose operands and results are masked.
        """
        shares, chosen = self._choice(logits, scales)
        is_choice = chosen[:, None] == jnp.arange(len(logits))
        is_chosen = is_choice.any(0)[:, None]
        all_shares = jnp.where(is_choice, shares[:, None], 0).sum(0)

        def product(formula: str, matrices: jax.Array, vectors: jax.Array) -> jax.Array:
            wide = jnp.result_type(matrices, vectors, jnp.float32)
            vectors = jnp.where(is_chosen, vectors, 0)
            results = jnp.einsum(
                formula, vectors, matrices, preferred_element_type=wide
            )
            return jnp.where(is_chosen, results, 0)

        gates = product("ed,end->en", gate, x).astype(jnp.result_type(gate, x))
        gated = product("ed,end->en", up, x).astype(jnp.result_type(up, x))
        if gate_bias is not None:
            gates = gates + jnp.where(is_chosen, gate_bias, 0)
        if up_bias is not None:
            gated = gated + jnp.where(is_chosen, up_bias, 0)
        neurons = self._neurons(gates, gated, all_shares)
        outputs = product("en,end->ed", down, neurons)
        if down_bias is not None:
            outputs = outputs + all_shares[:, None] * jnp.where(is_chosen, down_bias, 0)
        return outputs.sum(0).astype(jnp.result_type(down, neurons))

    def _neurons(
        self, gates: jax.Array, gated: jax.Array, shares: jax.Array
    ) -> jax.Array:
        """Each expert's neurons, scaled by its share."""
        if self.limit is not None:
            gates = jnp.minimum(gates, self.limit)
            gated = jnp.clip(gated, -self.limit, self.limit) + 1
        neurons = self.activation(self.alpha * gates) / self.alpha * gated
        return (neurons * shares[:, None]).astype(neurons.dtype)

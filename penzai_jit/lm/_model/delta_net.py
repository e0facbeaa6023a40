"""Gated DeltaNet, which stands in attention's place and has a state of a fixed size."""

import jax
import jax.numpy as jnp
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.nn.parameters import ParameterLike

from ..._base.exports import pickled
from ..._base.features import Feature, FeatureRole
from ..._edits.positions import CACHED_POSITIONS, SEQ, SideInputs, positions_along
from ..._graph.delta_rule.chunks import Tokens
from ..._graph.delta_rule.primitive import delta_rule
from .activation_functions import Activation
from .convolution import widened
from .layers import public

PROJECTION = "projection"
KEY_PROJECTION = "key_projection"
"""The axis of the state that keys and queries are multiplied along."""

RuleInputs = tuple[NamedArray, NamedArray, NamedArray, NamedArray, NamedArray]
"""The queries, keys, values, decays and strengths."""

_SILU = Activation("silu")
_EPSILON = 1e-6  # Added to the squared length of a query or key.
_NO_STATE = """\
A `GatedDeltaNet` is called with a key-value cache that does not keep its state, such \
as Penzai's `KVCachingTransformerLM`. It would forget the earlier tokens.
Use `pj.lm.generate` or `pj.lm.generate_steps`."""


@public
@pz.pytree_dataclass
class GatedDeltaNet(Feature, pz.nn.Layer):
    """Mixes tokens as Qwen3.5 does in most blocks, in time linear in their number.

    Each head has a matrix that maps keys to values. A token fades that matrix, moves
    the value for its key towards its own value, and then looks up its query. Tokens
    count in their order along "seq", and padding is skipped wherever it is.

    The result has the values' head axes and "projection". The output matrix is the
    next layer of the block.

    Attributes:
        input_to_query: A matrix, a convolution over the last few tokens and an
            activation.
        input_to_key: The same for the keys, which have the queries' axes.
        input_to_value: The same for the values, which may have one more head axis.
        input_to_gate: Gives the gate before its SiLU, along the values' axes.
        input_to_decay: Gives the logarithm of the share that each head keeps of its
            matrix.
        input_to_strength: Gives how far each head moves the value, from 0 to 1.
        rule: Takes a tuple of all those but the gate, and gives what the queries find.
        norm: Normalizes that, before it is multiplied by the gate.

    Examples:
        >>> pz.select(gpt2).at_instances_of(pj.lm.GatedDeltaNet).count()
        0
    """

    _feature_roles = FeatureRole.GROUP

    input_to_query: pz.nn.Layer
    input_to_key: pz.nn.Layer
    input_to_value: pz.nn.Layer
    input_to_gate: pz.nn.Layer
    input_to_decay: pz.nn.Layer
    input_to_strength: pz.nn.Layer
    rule: pz.nn.Layer
    norm: pz.nn.Layer

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        return self._mixed(
            query=self.input_to_query(x, **side_inputs),
            key=self.input_to_key(x, **side_inputs),
            value=self.input_to_value(x, **side_inputs),
            gate=self.input_to_gate(x, **side_inputs),
            decay=self.input_to_decay(x, **side_inputs),
            strength=self.input_to_strength(x, **side_inputs),
            side_inputs=side_inputs,
        )

    def _mixed(
        self,
        query: NamedArray,
        key: NamedArray,
        value: NamedArray,
        gate: NamedArray,
        decay: NamedArray,
        strength: NamedArray,
        side_inputs: SideInputs,
    ) -> NamedArray:
        """The layer's result, given those of its first six fields."""
        looked_up = self.rule((query, key, value, decay, strength), **side_inputs)
        normed = self.norm(looked_up, **side_inputs)
        gated = pz.nx.nmap(_SILU)(widened(gate)) * normed
        return gated.astype(normed.dtype)


@pickled
@pz.pytree_dataclass
class Decay(Feature, pz.nn.Layer):
    """Computes `-exp(log_rate) * softplus(x + bias)`, in at least float32."""

    _feature_roles = FeatureRole.PER_POSITION

    bias: ParameterLike[NamedArray]
    log_rate: ParameterLike[NamedArray]

    def __call__(self, x: NamedArray, /, **side_inputs: object) -> NamedArray:
        rate = pz.nx.nmap(jnp.exp)(widened(self.log_rate.value))
        return pz.nx.nmap(_softplus)(widened(x) + self.bias.value) * -rate


def _softplus(x: jax.Array) -> jax.Array:
    """JAX's has a custom derivative, which would keep its length under `Bucketed`."""
    is_positive = x > 0
    rest = jnp.log1p(jnp.exp(jnp.where(is_positive, -x, x)))
    return jnp.where(is_positive, x, 0) + rest


@pickled
@pz.pytree_dataclass
class DeltaRule(Feature, pz.nn.Layer):
    """Runs the gated delta rule on queries and keys that it scales to a fixed length.

    Its state and its result are at least float32.
    """

    _feature_roles = FeatureRole.RECURRENT

    def __call__(self, inputs: RuleInputs, /, **side_inputs: object) -> NamedArray:
        if CACHED_POSITIONS in side_inputs:
            raise ValueError(_NO_STATE)
        _, outputs = continued(None, inputs, side_inputs)
        return outputs


def continued(
    state: NamedArray | None, inputs: RuleInputs, side_inputs: SideInputs
) -> tuple[NamedArray, NamedArray]:
    """The rule's state after more tokens, and their outputs. None is an empty state."""
    query, key, value, decay, strength = map(widened, inputs)
    is_real = positions_along(SEQ, value, side_inputs) >= 0

    def masked(x: NamedArray, *axes: str) -> NamedArray:
        return pz.nx.nmap(jnp.where)(is_real, x, 0).untag(SEQ, *axes)

    tokens = Tokens(
        query=masked(query, PROJECTION),
        key=masked(key, PROJECTION),
        value=masked(value, PROJECTION),
        decay=masked(decay),
        strength=masked(strength),
    )
    if state is not None:
        state = state.untag(KEY_PROJECTION, PROJECTION)
    new_state, outputs = pz.nx.nmap(_one_head)(state, tokens)
    return new_state.tag(KEY_PROJECTION, PROJECTION), outputs.tag(SEQ, PROJECTION)


def _one_head(state: jax.Array | None, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
    dtype = jnp.result_type(*tokens)
    tokens = Tokens(*(x.astype(dtype) for x in tokens))
    key_size = tokens.key.shape[-1]
    if state is None:
        state = jnp.zeros((key_size, tokens.value.shape[-1]), dtype)
    query = _normalized(tokens.query) * key_size**-0.5
    key = _normalized(tokens.key)
    return delta_rule(state.astype(dtype), tokens._replace(query=query, key=key))


def _normalized(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, axis=-1, keepdims=True) + _EPSILON)

"""The forms of a DeltaNet's convolutions and rule that go on from an earlier call.

Each keeps a state for each row, in at least float32. Unlike a slot of keys and values,
a state cannot take the same token twice. So a row whose tokens start at position 0
starts afresh, and a row with only padding keeps what it has.
"""

import jax
import jax.numpy as jnp
from jax import lax
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.nn.parameters import ParameterLike

from ..._edits.positions import POSITIONS, SEQ, SideInputs
from ..._tree.places import Place
from .._checkpoints.weights import Sizes
from .._model.convolution import (
    TAPS,
    CausalConvolution,
    laid_out_like,
    weighted_sum,
    widened,
)
from .._model.delta_net import (
    KEY_PROJECTION,
    PROJECTION,
    GatedDeltaNet,
    RuleInputs,
    continued,
)
from .._user_layers.cache_checks import uncacheable


def with_state(
    place: Place, variable: pz.StateVariable[NamedArray | None]
) -> tuple[pz.nn.Layer, Sizes]:
    """A recurrent layer with its state in a variable, and the axes of a row's state."""
    layer = place.node
    if type(layer) is CausalConvolution:
        axes = dict(layer.kernel.value.named_shape)
        axes[TAPS] -= 1
        return _ConvolutionWithState(layer.kernel, variable), axes
    holders = [x.node for x in place.lineage() if type(x.node) is GatedDeltaNet]
    if len(holders) != 1:
        raise uncacheable(place.path, "is not the rule of one `GatedDeltaNet`")
    (holder,) = holders
    keys = _channels(holder.input_to_key, place)
    values = _channels(holder.input_to_value, place)
    axes = {**keys, **values, KEY_PROJECTION: keys[PROJECTION]}
    axes[PROJECTION] = axes.pop(PROJECTION)  # Last, as the rule has it.
    return _RuleWithState(variable), axes


def _channels(branch: pz.nn.Layer, rule: Place) -> Sizes:
    """The axes of one token's keys or values, which their convolution has too."""
    for place in Place(branch).walk():
        if type(place.node) is CausalConvolution:
            axes = place.node.kernel.value.named_shape
            return {name: size for name, size in axes.items() if name != TAPS}
    raise uncacheable(rule.path, "gets keys or values that have had no convolution")


def _at_start(state: NamedArray, side_inputs: SideInputs) -> NamedArray:
    """Each row's state before the tokens of this call."""
    is_new_text = side_inputs[POSITIONS][{SEQ: 0}] == 0
    return pz.nx.nmap(jnp.where)(is_new_text, 0, state)


@pz.pytree_dataclass
class _RuleWithState(pz.nn.Layer):
    state: pz.StateVariable[NamedArray]

    def __call__(self, inputs: RuleInputs, /, **side_inputs: NamedArray) -> NamedArray:
        old = self.state.value
        new, outputs = continued(_at_start(old, side_inputs), inputs, side_inputs)
        self.state.value = laid_out_like(new, old)
        return outputs


@pz.pytree_dataclass
class _ConvolutionWithState(pz.nn.Layer):
    """Its state is each row's last inputs, along "taps". Padding must come last."""

    kernel: ParameterLike[NamedArray]
    state: pz.StateVariable[NamedArray]

    def __call__(self, x: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        old = self.state.value
        new, y = pz.nx.nmap(_convolved)(
            _at_start(old, side_inputs).untag(TAPS),
            widened(x).untag(SEQ),
            kernel=self.kernel.value.untag(TAPS),
            count=(side_inputs[POSITIONS] >= 0).untag(SEQ).sum(),
        )
        self.state.value = laid_out_like(new.tag(TAPS), old)
        return laid_out_like(y.tag(SEQ), x)


def _convolved(
    earlier: jax.Array, x: jax.Array, *, kernel: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """One channel's last inputs after `count` more tokens, and its results."""
    joined = jnp.concatenate([earlier, x])
    taps = [joined[tap : tap + len(x)] for tap in range(len(kernel))]
    last = lax.dynamic_slice_in_dim(joined, count, len(earlier))
    return last, weighted_sum(taps, kernel)

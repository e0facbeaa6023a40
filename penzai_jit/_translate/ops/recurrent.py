"""torch's LSTM, GRU and RNN as scans. torch's own export unrolls them to one length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .products import linear
from .table import Array, rule, wide

_State = tuple[Array, ...]


def _step(kind: str, state: _State, from_input: Array, from_state: Array) -> _State:
    """The next state, from what the input and the state each add to the gates."""
    sigmoid = jax.nn.sigmoid
    gates = from_input + from_state
    if kind == "lstm":
        input_gate, forget_gate, candidate, output_gate = jnp.split(gates, 4, -1)
        remembered = sigmoid(forget_gate) * state[1]
        cell = remembered + sigmoid(input_gate) * jnp.tanh(candidate)
        return sigmoid(output_gate) * jnp.tanh(cell), cell
    if kind == "gru":
        reset_gate, update_gate, _ = jnp.split(sigmoid(gates), 3, -1)
        input_part = jnp.split(from_input, 3, -1)[2]
        state_part = jnp.split(from_state, 3, -1)[2]
        candidate = jnp.tanh(input_part + reset_gate * state_part)
        return (candidate + update_gate * (state[0] - candidate),)
    activation = jnp.tanh if kind == "rnn_tanh" else jax.nn.relu
    return (activation(gates),)


def _scan(
    kind: str, x: Array, state: _State, weights: Sequence[Array], *, is_reversed: bool
) -> tuple[_State, Array]:
    """Runs one layer in one direction.

    Among the weights two matrices come first, then any two biases, then any projection.
    """
    input_matrix, state_matrix = weights[:2]
    input_bias, state_bias = weights[2:4] if len(weights) > 3 else (None, None)
    has_projection = len(weights) % 2 == 1

    def step(state: _State, from_input: Array) -> tuple[_State, Array]:
        from_state = linear(state[0], state_matrix, state_bias)
        hidden, *rest = _step(kind, state, from_input, from_state)
        if has_projection:
            hidden = linear(hidden, weights[-1])
        return (hidden, *rest), hidden

    from_inputs = linear(x, input_matrix, input_bias)
    return lax.scan(step, state, from_inputs, reverse=is_reversed)


@rule("penzai_jit::recurrent")
def _recurrent(
    kind: str,
    x: Array,
    states: Sequence[Array],
    weights: Sequence[Array],
    directions: int,
    is_batch_first: bool,
) -> list[Array]:
    x = x.swapaxes(0, 1) if is_batch_first else x
    runs = len(states[0])  # One for each layer and direction.
    weights_per_run = len(weights) // runs
    finals = []
    for first in range(0, runs, directions):
        outputs = []
        for run in range(first, first + directions):
            start = tuple(wide(state[run]) for state in states)
            run_weights = weights[run * weights_per_run : (run + 1) * weights_per_run]
            final, output = _scan(kind, x, start, run_weights, is_reversed=run > first)
            finals.append(final)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    x = x.swapaxes(0, 1) if is_batch_first else x
    return [x, *map(jnp.stack, zip(*finals, strict=True))]

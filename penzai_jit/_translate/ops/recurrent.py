"""torch's LSTM, GRU and RNN as scans. torch's own export unrolls them to one length."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from .products import linear
from .table import Array, rule, wide

_State = tuple[Array, ...]


def _step(kind: str, state: _State, fed: Array, kept: Array) -> _State:
    """`fed` is what the input adds to the gates, and `kept` what the state adds."""
    sigmoid = jax.nn.sigmoid
    if kind == "lstm":
        enter, forget, new, leave = jnp.split(fed + kept, 4, -1)
        cell = sigmoid(forget) * state[1] + sigmoid(enter) * jnp.tanh(new)
        return sigmoid(leave) * jnp.tanh(cell), cell
    if kind == "gru":
        reset, stay, _ = jnp.split(sigmoid(fed + kept), 3, -1)
        new = jnp.tanh(jnp.split(fed, 3, -1)[2] + reset * jnp.split(kept, 3, -1)[2])
        return (new + stay * (state[0] - new),)
    return ((jnp.tanh if kind == "rnn_tanh" else jax.nn.relu)(fed + kept),)


def _scan(
    kind: str, x: Array, state: _State, weights: Sequence[Array], is_reversed: bool
) -> tuple[_State, Array]:
    """Two matrices come first, then any two biases, then any projection."""
    biases = weights[2:4] if len(weights) > 3 else (None, None)

    def step(state: _State, fed: Array) -> tuple[_State, Array]:
        hidden, *rest = _step(kind, state, fed, linear(state[0], weights[1], biases[1]))
        hidden = linear(hidden, weights[-1]) if len(weights) % 2 else hidden
        return (hidden, *rest), hidden

    return lax.scan(step, state, linear(x, weights[0], biases[0]), reverse=is_reversed)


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
    each, finals = len(weights) // runs, []
    for first in range(0, runs, directions):
        outputs = []
        for run in range(first, first + directions):
            start = tuple(wide(state[run]) for state in states)
            own = weights[run * each : (run + 1) * each]
            final, output = _scan(kind, x, start, own, run > first)
            finals.append(final)
            outputs.append(output)
        x = jnp.concatenate(outputs, -1)
    x = x.swapaxes(0, 1) if is_batch_first else x
    return [x, *map(jnp.stack, zip(*finals, strict=True))]

"""`lm.edge_attribution`.

An edge's score is its source's difference times the measure's derivative by its
destination's input. Differentiating `patch_edges` gives the same, but would run every
destination on its own and keep all their inputs. Here the mask is one number, so the
forward pass needs no split inputs, and the backward pass splits one block at a time.
"""

import copy
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.errors import expect
from ..._base.progress import progress
from ..._base.tracebacks import hiding_frames
from ..._layers.jitted import Jitted
from ..._layers.positions import PerPosition
from ..._tools.measures import Measure
from ..._tools.record.record import record_places
from ..._tree.places import Place
from .._layers import public
from .._products import full_precision
from .._sites.layers import through
from .._sites.layout import is_index
from .._tokens import Padded
from .._wrappers import opened, taking_padded, wrapped_like
from .blocks import BlockParts, Context, Patching, run_block
from .edges import along_edges, edges_of
from .parts import parts_of
from .runs import Run, check_pair, other_sources


@public
@hiding_frames
def edge_attribution(
    model: object,
    tokens: NamedArrayBase | Padded,
    other_tokens: NamedArrayBase | Padded,
    measure: Measure,
    *,
    steps: int = 1,
) -> NamedArray:
    """Estimates for every edge how much patching it would change a measure.

    The estimate is the measure's derivative by the mask of `patch_edges`, at a mask of
    zeros. Neither the model nor its variables change.

    Args:
        model: A transformer, which may be wrapped and edited.
        tokens: Ids along "seq", or a `Padded`.
        other_tokens: Texts of the same lengths, whose sources would be patched in.
        measure: A function from the logits to one real number.
        steps: With more than 1, the mean derivative at the masks `0, 1 / steps` and so
            on, below 1. The scores then add up ever more closely to the whole change.

    Returns:
        Scores along "source" and "destination", with 0 where there is no edge.

    Examples:
        >>> texts = map(tokenizer.encode, ["One, two, three,", "One, two, seven,"])
        >>> four = lambda logits: logits[{"seq": -1, "vocabulary": 1440}]
        >>> pj.lm.edge_attribution(gpt2, *texts, four).named_shape
        {'source': 79, 'destination': 223}
    """
    wrapper, transformer = opened(model)
    check_pair(tokens, other_tokens, transformer.metadata.vocab_size)
    expect(callable(measure), "measure", "a function", measure)
    expect(is_index(steps) and steps > 0, "steps", "at least 1", steps, "", ValueError)
    transformer = taking_padded(_with_own_state(transformer))
    parts = parts_of(transformer)
    others = wrapped_like(wrapper, other_sources)(transformer, other_tokens, tokens, {})

    def derivative(share: np.float32) -> list[jax.Array]:
        given = transformer, tokens, others, share
        kept, end = wrapped_like(wrapper, _forward)(*given)
        body = pz.nn.Sequential([first := _Given(end), *parts.ending])
        ending = wrapped_like(wrapper, dataclasses.replace(transformer, body=body))
        site = next(x for x in Place(ending).walk() if x.node is first)
        found = record_places(ending, [site], (tokens,), None, measure, False)
        return wrapped_like(wrapper, _backward)(*given, kept, *found.gradients or ())

    total = np.zeros((), np.float32)
    with progress("Attributing", int(steps), "step") as bar:
        for step in range(steps):
            total = total + np.concatenate(derivative(np.float32(step / steps)))
            bar.done += 1
    exists = np.asarray(edges_of(parts).exists.data_array)
    return along_edges(np.where(exists, total.T / int(steps), 0))


def _with_own_state(tree: object) -> Any:
    return Place(tree).rebuild(
        lambda _, x: copy.copy(x) if isinstance(x, pz.StateVariable) else x
    )


@pz.pytree_dataclass
class _Given(PerPosition, pz.nn.Layer):
    """Stands for all the layers before the final norm."""

    stream: NamedArray

    def __call__(self, _: object, /, **side_inputs: object) -> NamedArray:
        return self.stream


class _State(NamedTuple):
    """What one block hands to the next."""

    stream: NamedArray
    difference: jax.Array  # The sum of all the sources' differences so far.


class _Kept(NamedTuple):
    states: list[_State]  # Before each block.
    differences: list[jax.Array]  # The embedding's, and then each block's.


def _step(
    block: BlockParts,
    state: _State,
    shifts: jax.Array | float,
    other: jax.Array,
    share: jax.Array,
    context: Context,
) -> tuple[_State, jax.Array]:
    """One block, with every edge patched by `share` and `shifts` on its inputs."""
    offsets = share * state.difference[None] + shifts
    patching = Patching(offsets, jnp.full(len(other) - 1, share), other)
    stream, own = run_block(block, state.stream, patching, context)
    return _State(stream, state.difference + own.sum(0)), own


_compiled_step = Jitted(_step)


def _forward(
    transformer: object, tokens: object, others: list[jax.Array], share: jax.Array
) -> tuple[_Kept, NamedArray]:
    """What the backward pass needs, and the input of the final norm."""
    parts, stream, context, _ = Run.start(transformer, tokens, {})
    kept = _Kept([], [others[0] - context.plain(stream)])
    state = _State(stream, kept.differences[0][0])
    steps = zip(parts.blocks, parts.after_blocks, others[1:], strict=True)
    for block, after, other in steps:
        kept.states.append(state)
        state, own = _compiled_step(block, state, 0.0, other, share, context)
        state = state._replace(stream=through(after, state.stream, context.side_inputs))
        kept.differences.append(own)
    return kept, context.shifted(state.stream, share * state.difference)


@Jitted
def _step_back(
    block: BlockParts,
    state: _State,
    other: jax.Array,
    share: jax.Array,
    context: Context,
    slopes: _State,
) -> tuple[_State, jax.Array]:
    """The derivatives by a block's state, and by the input of each destination."""

    def step(state: _State, shifts: jax.Array) -> _State:
        return _step(_with_own_state(block), state, shifts, other, share, context)[0]

    queries, keys = map(len, block.heads)
    shifts = jnp.zeros((queries + 2 * keys + 1, *other.shape[1:]), other.dtype)
    return jax.vjp(step, state, shifts)[1](slopes)


@Jitted
def _scored(rows: jax.Array, slopes: jax.Array, differences: jax.Array) -> jax.Array:
    """Puts the scores of some sources in front of those of the later ones."""
    a, b = (x.reshape(len(x), -1) for x in (slopes, differences))
    with full_precision(a):
        return jnp.concatenate([a @ b.T, rows[:, : -len(b)]], axis=1)


def _backward(
    transformer: object,
    tokens: object,
    others: list[jax.Array],
    share: jax.Array,
    kept: _Kept,
    slope: NamedArray,
) -> list[jax.Array]:
    """The scores, in rows for each block's destinations and then for the logits."""
    parts, _, context, _ = Run.start(transformer, tokens, {})
    count = sum(map(len, others))

    def scores(slopes: jax.Array, differences: list[jax.Array]) -> jax.Array:
        rows = np.zeros((len(slopes), count), slopes.dtype)
        for own in reversed(differences):
            rows = _scored(rows, slopes, own)
        return rows  # type: ignore[return-value]

    # Between blocks only fixed vectors are added, which leave a derivative as it is.
    slopes = _State(slope.order_as(*context.axes), share * context.plain(slope))
    found = [scores(context.plain(slope)[None], kept.differences)]
    for index in reversed(range(len(parts.blocks))):
        given = parts.blocks[index], kept.states[index], others[index + 1]
        slopes, own = _step_back(*given, share, context, slopes)
        found.append(scores(own, kept.differences[: index + 2]))
    return found[::-1]

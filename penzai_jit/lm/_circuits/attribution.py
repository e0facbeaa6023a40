"""`lm.edge_attribution`.

An edge's score is its source's difference times the measure's derivative by its
destination's input. Differentiating `patch_edges` gives the same, but would run every
destination on its own and keep all their inputs. Here the mask is one number, so the
forward pass needs no split inputs, and the backward pass splits one block at a time.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase

from ..._base.context import is_transformed
from ..._base.errors import expect
from ..._base.features import Feature, FeatureRole
from ..._base.progress import progress
from ..._base.tracebacks import hiding_frames
from ..._edits.positions import SideInputs
from ..._graph.precision import full_precision
from ..._tools.measures import Measure
from ..._tools.record.record import record_places
from ..._tree.places import Place
from ..._wrappers.access import wrapped_like
from ..._wrappers.jitted import Jitted
from .._model.layers import public
from .._model.tokens import Padded
from .._model.wrappers import opened, taking_padded
from .._sites.heads import HeadAxes, for_each_head
from .._sites.layers import through
from .._sites.layout import is_index
from .._sites.norms import FixedNorm, is_plain_norm, widened
from .blocks import BlockOutput, BlockParts, Projected, RunContext, weighted
from .edges import along_edges, edges_of
from .parts import parts_of
from .runs import Opening, bucket_for, check_pair, other_sources

T = TypeVar("T")

_STREAM = "stream_before_final_norm"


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
    ok = is_index(steps) and steps > 0
    expect(ok, "steps", "at least 1", steps, error=ValueError)
    transformer = taking_padded(_with_own_state(transformer))
    parts = parts_of(transformer)
    bucket = bucket_for(model, tokens)
    wide = bucket.padded_tokens(tokens)
    other_wide = bucket.padded_tokens(other_tokens)
    others = wrapped_like(wrapper, other_sources)(transformer, other_wide, wide, {})

    def derivative(share: np.float32) -> list[list[jax.Array]]:
        forward = wrapped_like(wrapper, _forward)
        forward_pass, last_stream = forward(transformer, wide, share, others)
        start = _GivenStream()
        body = pz.nn.Sequential([start, *parts.ending])
        ending = wrapped_like(wrapper, dataclasses.replace(transformer, body=body))
        slope = _slope_at(
            start,
            bucket.around(ending),
            tokens,
            stream=bucket.cropped(last_stream),
            measure=measure,
        )
        slope = bucket.padded(slope, with_zeros=True)
        backward = wrapped_like(wrapper, _backward)
        return backward(transformer, wide, share, forward_pass, slope)

    exists = np.asarray(edges_of(parts).exists.data_array)
    library = jnp if is_transformed() else np  # NumPy compiles nothing.
    total = library.zeros(exists.shape, np.float32)
    with progress("Attributing", int(steps), "step") as bar:
        for step in range(steps):
            columns = []
            for score_groups in derivative(np.float32(step / steps)):
                scores = library.concatenate(score_groups)
                later_sources = len(exists) - len(scores)
                columns.append(library.pad(scores, [(0, later_sources), (0, 0)]))
            total += library.concatenate(columns, axis=1)
            bar.done += 1
    return along_edges(library.where(exists, total / int(steps), 0))


def _slope_at(
    layer: pz.nn.Layer,
    model: pz.nn.Layer,
    tokens: object,
    *,
    stream: NamedArray,
    measure: Measure,
) -> NamedArray:
    """The measure's derivative by the stream, which `layer` gives to the model."""
    place = next(x for x in Place(model).walk() if x.node is layer)
    recording = record_places(
        model,
        [place],
        args=(tokens,),
        kwargs={_STREAM: stream},
        measure=measure,
        result=False,
    )
    assert recording.gradients
    return recording.gradients[0]


def _with_own_state(tree: T) -> T:
    """A copy whose state variables can be written without changing the original's."""
    return Place(tree).rebuild(
        lambda _, x: copy.copy(x) if isinstance(x, pz.StateVariable) else x
    )


@pz.pytree_dataclass
class _GivenStream(Feature, pz.nn.Layer):
    """Stands for all the layers before the final norm.

    Their result is a side input, because `Bucketed` pads only a call's arguments.
    """

    _feature_roles = FeatureRole.PER_POSITION

    def __call__(self, _: object, /, **side_inputs: NamedArray) -> NamedArray:
        return side_inputs[_STREAM]


class _Carried(NamedTuple):
    """What one block hands to the next."""

    stream: NamedArray
    difference: jax.Array  # The sum of all the sources' differences so far.


class _Saved(NamedTuple):
    """What the backward pass needs of one block."""

    state: _Carried
    projected: Projected
    other_heads: jax.Array  # Their sum in the other run.


class _ForwardPass(NamedTuple):
    """What the backward pass needs of the whole forward pass."""

    blocks: list[_Saved]
    differences: list[jax.Array]  # Of all the sources, a few blocks to an array.


def _rest_of_block(
    block: BlockParts,
    saved: _Saved,
    mlp_shift: jax.Array | float,
    share: jax.Array,
    context: RunContext,
) -> tuple[_Carried, BlockOutput]:
    """Patches every edge by `share`. The new state lacks the other run's MLP."""
    (stream, difference), projected, other_heads = saved

    def mlp_offset(_: jax.Array, all_heads: jax.Array) -> jax.Array:
        from_heads = 0 if block.is_parallel else other_heads - all_heads
        return share * (difference + from_heads) + mlp_shift

    written = block.finished(stream, projected, context, mlp_offset)
    difference += other_heads - written.all_heads - written.mlp
    return _Carried(written.stream, difference), written


@Jitted
def _step(
    block: BlockParts,
    state: _Carried,
    other: jax.Array,
    share: jax.Array,
    context: RunContext,
) -> tuple[_Carried, _Saved, jax.Array]:
    """One block forward: the new state, what to save, and its sources' differences."""
    x = context.shifted(state.stream, share * state.difference)
    saved = _Saved(state, block.projected(x, context), _total(other[:-1]))
    (stream, difference), written = _rest_of_block(block, saved, 0.0, share, context)
    return _Carried(stream, difference + other[-1]), saved, other - written.sources()


def _total(arrays: jax.Array) -> jax.Array:
    """On a CPU, JAX 0.10 takes many times as long for a sum along the first axis."""
    return weighted(jnp.ones(len(arrays)), arrays)


_joined = Jitted(jnp.concatenate)


def _forward(
    transformer: object, tokens: object, share: jax.Array, others: list[jax.Array]
) -> tuple[_ForwardPass, NamedArray]:
    """What the backward pass needs, and the input of the final norm."""
    parts, stream, context, _ = Opening.of(transformer, tokens, {})
    blocks = []
    differences = [others[0] - context.plain(stream)]
    state = _Carried(stream, differences[0][0])
    steps = zip(parts.blocks, parts.after_blocks, others[1:], strict=True)
    for block, after, other in steps:
        state, saved, block_differences = _step(block, state, other, share, context)
        state = state._replace(stream=through(after, state.stream, context.side_inputs))
        blocks.append(saved)
        differences.append(block_differences)
    end = context.shifted(state.stream, share * state.difference)
    # Larger arrays make quicker products, but score more pairs that have no edge.
    size = math.ceil(len(differences) / 4)
    groups = (differences[i : i + size] for i in range(0, len(differences), size))
    return _ForwardPass(blocks, list(map(_joined, groups))), end


def _pulled_back(
    layer: pz.nn.Layer, x: NamedArray, slope: NamedArray, side_inputs: SideInputs
) -> NamedArray:
    """The derivative by a layer's input, given that by its result."""
    if is_plain_norm(layer):  # JAX's own derivative is several times slower.
        return FixedNorm.of(layer, x).pulled_back(widened(slope))

    def call(x: NamedArray) -> NamedArray:
        return layer(x, **side_inputs).order_like(slope).astype(slope.dtype)

    _, pull_back = jax.vjp(call, x)
    return pull_back(slope)[0]


def _attention_slopes(
    block: BlockParts, x: NamedArray, slopes: Projected, context: RunContext
) -> Iterator[jax.Array]:
    """The derivatives by the inputs of the query, key and value heads."""
    side_inputs = context.side_inputs
    inputs = [x]
    for layer in block.reading:
        inputs.append(layer(inputs[-1], **side_inputs))

    def through_one(last: pz.nn.Layer, slope: NamedArray, heads: HeadAxes) -> jax.Array:
        layers = [*block.reading, for_each_head(last, heads.names)]
        sizes = dict(zip(heads.names, heads.sizes, strict=True))
        for layer, layer_input in reversed([*zip(layers, inputs, strict=True)]):
            if not is_plain_norm(layer):
                layer_input = layer_input.broadcast_to((), sizes)
                layer_input = layer_input.order_as(*sizes, *context.axes)
            slope = _pulled_back(layer, layer_input, slope, side_inputs)
        return context.plain(heads.merged(slope), heads.axis)

    destinations = zip(block.projections(), slopes, block.heads.reading, strict=True)
    for projections, their_slopes, heads in destinations:
        pairs = zip(projections, their_slopes, strict=True)
        first, *others = (through_one(*pair, heads) for pair in pairs)
        yield sum(others, first)


@Jitted
def _step_back(
    block: BlockParts,
    saved: _Saved,
    share: jax.Array,
    context: RunContext,
    slopes: _Carried,
) -> tuple[_Carried, jax.Array]:
    """The derivatives by a block's state, and by the input of each destination."""

    def rest(saved: _Saved, mlp_shift: jax.Array) -> _Carried:
        private = _with_own_state(block)
        state, _ = _rest_of_block(private, saved, mlp_shift, share, context)
        return state

    stream, difference = saved.state
    _, pull_back = jax.vjp(rest, saved, jnp.zeros_like(difference))
    by_saved, by_mlp = pull_back(slopes)
    x = context.shifted(stream, share * difference)
    by_heads = _attention_slopes(_with_own_state(block), x, by_saved.projected, context)
    by_input = jnp.concatenate([*by_heads, by_mlp[None]])
    by_all_heads = weighted(jnp.ones(len(by_input)).at[-1].set(0), by_input)
    by_stream = context.shifted(by_saved.state.stream, by_all_heads).order_like(stream)
    by_difference = by_saved.state.difference + share * by_all_heads
    return _Carried(by_stream, by_difference), by_input


@Jitted
def _scored(differences: jax.Array, slopes: jax.Array) -> jax.Array:
    """The dot product of each source's difference with each destination's slope."""
    differences = differences.reshape(len(differences), -1)
    slopes = slopes.reshape(len(slopes), -1)
    with full_precision(differences):
        return differences @ slopes.T


def _backward(
    transformer: object,
    tokens: object,
    share: jax.Array,
    forward_pass: _ForwardPass,
    slope: NamedArray,
) -> list[list[jax.Array]]:
    """For each block and then the logits, the scores of the sources up to there."""
    parts, _, context, _ = Opening.of(transformer, tokens, {})
    groups = forward_pass.differences
    group_starts = np.cumsum([0, *map(len, groups[:-1])])

    def scores(by_input: jax.Array, block_count: int) -> list[jax.Array]:
        earlier = parts.blocks[:block_count]
        source_count = 1 + sum(len(block.heads.written) + 1 for block in earlier)
        group_count = sum(group_starts < source_count)
        return [_scored(group, by_input) for group in groups[:group_count]]

    last_first = [scores(context.plain(slope)[None], len(parts.blocks))]
    # Between blocks only fixed vectors are added, which leave a derivative as it is.
    slopes = _Carried(slope.order_as(*context.axes), share * context.plain(slope))
    for index in reversed(range(len(parts.blocks))):
        block = parts.blocks[index]
        saved = forward_pass.blocks[index]
        slopes, by_input = _step_back(block, saved, share, context, slopes)
        last_first.append(scores(by_input, index + 1))
    return last_first[::-1]

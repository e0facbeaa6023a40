"""Gives a transformer a key-value cache, in which a token's slot is its position.

So an edit that counts along "kv_seq" finds the same keys as in a plain call, in every
row of a batch. A cache gives the answers of plain calls only if no layer looks at later
tokens, or at several of the new ones together. Alarms check the first as the model
runs, and `_user_layers/cache_checks.py` the second before it does.

A recurrent layer has no slots, but a state: see `recurrent.py`.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from penzai import pz
from penzai.core.named_axes import NamedArray, NamedArrayBase
from penzai.models.transformer.model_parts import TransformerLM, TransformerMetadata
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads

from ..._base.caches import per_object
from ..._base.features import Feature, FeatureRole, has_role
from ..._base.fields import static_field
from ..._base.sequences import are_identical
from ..._edits.positions import CACHED_POSITIONS, KV_SEQ, POSITIONS, SEQ
from ..._padding.arrays import resized_by_name
from ..._padding.known_layers import MASKS
from ..._signature.snapshot import BlockKind, ClosedBlock
from ..._signature.stamps import Interned
from ..._tree.named import data_axes, root_of, with_data
from ..._tree.places import Place
from ..._wrappers.jitted import Jitted
from .._model.output_head import log_probs_of, split_at_head
from .._sites.heads import BlockHeads
from .._user_layers.cache_checks import (
    StepGuard,
    StepTypes,
    UncacheableError,
    uncacheable,
)
from .._user_layers.finding import may_unmask, replaced_at, unknown_layers
from . import recurrent
from .sampling import NextToken

Alarm: TypeAlias = pz.StateVariable[jax.Array]
"""Becomes true if the values of a call show that the cache gave another answer."""

Contents: TypeAlias = list[object]
"""What each of a model's caches holds, as trees of named arrays along the rows."""


class FeedResult(NamedTuple):
    """What one call of a `Feed` returns."""

    next_token: NextToken | None = None  # After one token of each row.
    log_probs: NamedArray | None = None  # Those of the targets, if there are some.
    input_types: tuple[StepTypes | None, ...] = ()  # For each of the user's layers.


@pz.pytree_dataclass
class Feed(Feature, pz.nn.Layer):
    """Adds tokens to the cache. After the prompt, it says what may come next.

    Given `targets`, it returns their log-probabilities and not the logits.

    Attributes:
        noted_types: The variables of the `StepGuard`s in the body.
    """

    _feature_roles = FeatureRole.CALLS_BODY

    body: pz.nn.Layer
    noted_types: tuple[pz.StateVariable[StepTypes | None], ...]
    rows: tuple[str, ...] = static_field()
    vocabulary: int = static_field()

    def __call__(
        self,
        tokens: NamedArray,
        positions: NamedArray,
        /,
        is_prompt: bool,
        cache_size: int,
        targets: NamedArray | None = None,
        **side_inputs: object,
    ) -> FeedResult:
        # A slot that is not yet filled is later than every query, and so is masked.
        side_inputs |= {
            POSITIONS: positions,
            CACHED_POSITIONS: pz.nx.arange(SEQ, cache_size),
            "cache_end_index": 0 if is_prompt else positions[{SEQ: 0}],
        }
        body = self.body
        head = None
        if targets is not None:
            count = math.prod(tokens.named_shape.values())
            body, head = split_at_head(body, token_count=count, size=self.vocabulary)
        result = body(tokens, **side_inputs)
        input_types = tuple(map(StepGuard.take_types, self.noted_types))
        if is_prompt:
            return FeedResult()
        if targets is not None:
            log_probs = log_probs_of(
                targets, positions >= 0, head=head, x=result, side_inputs=side_inputs
            )
            return FeedResult(log_probs=log_probs)
        rows = result.unwrap(*self.rows, SEQ, "vocabulary")
        next_token = NextToken.of(rows.reshape(-1, rows.shape[-1]))
        return FeedResult(next_token=next_token, input_types=input_types)

    def with_layers(self, replace: Callable[[StepGuard], object]) -> "Feed":
        """A copy with the same cache, and `replace(guard)` in each `StepGuard`."""

        def rebuild(_: Place, node: object) -> object:
            if type(node) is not StepGuard:
                return node
            return dataclasses.replace(node, layer=replace(node))

        return dataclasses.replace(self, body=Place(self.body).rebuild(rebuild))


class _Cache(NamedTuple):
    """One attention's keys and values, and their axes apart from rows and "seq"."""

    variable: pz.StateVariable[tuple[NamedArray, NamedArray] | None]
    axes: dict[str, int]


class _State(NamedTuple):
    """One recurrent layer's state, and its axes apart from the rows."""

    variable: pz.StateVariable[NamedArray | None]
    axes: dict[str, int]


class CachedModel(NamedTuple):
    """A model with a cache, which has no slots until `start` is called.

    Attributes:
        alarms: What to check after each call.
        user_layers: The layers that we do not know, in the model without a cache.
    """

    feed: Feed
    alarms: list[Alarm]
    user_layers: list[Place]
    caches: list[_Cache]
    states: list[_State]
    dtype: DTypeLike

    def start(self, rows: Mapping[str, int], size: int) -> None:
        """Gives each row along these axes so many empty slots."""
        for alarm in self.alarms:
            alarm.value = jax.device_put(np.False_)
        for variable, other_axes in self.caches:
            axes = collections.OrderedDict({**rows, **other_axes, SEQ: size})
            # `jnp.zeros` would compile for each shape.
            zeros = np.zeros([*axes.values()], self.dtype)
            keys, values = jax.device_put((zeros, zeros), may_alias=False)
            variable.value = NamedArray(axes, keys), NamedArray(axes, values)
        for state, other_axes in self.states:
            axes = collections.OrderedDict({**rows, **other_axes})
            zeros = np.zeros([*axes.values()], self._state_dtype())
            state.value = NamedArray(axes, jax.device_put(zeros, may_alias=False))

    def _state_dtype(self) -> np.dtype:
        return jnp.promote_types(self.dtype, np.float32)

    def state_bytes(self) -> int:
        """The size of one row's recurrent states."""
        count = sum(math.prod(axes.values()) for _, axes in self.states)
        return count * self._state_dtype().itemsize

    def grow(self, added: int) -> None:
        for variable, _ in self.caches:
            variable.value = resized_by_name(
                variable.value, [SEQ], added, with_zeros=True
            )

    def _variables(self) -> list[pz.StateVariable[object]]:
        return [variable for variable, _ in (*self.caches, *self.states)]

    def contents(self) -> Contents:
        return [variable.value for variable in self._variables()]

    def branch(self, contents: Contents, sources: NamedArray) -> None:
        """Fills the cache with copies of the rows of `contents` at some indices."""
        self.release()  # The old copies go before the new are made.
        for variable, value in zip(self._variables(), contents, strict=True):
            variable.value = _rows_of(value, sources)

    def release(self) -> None:
        """Frees the keys, values and states."""
        for variable in self._variables():
            variable.value = None


@Jitted
def _rows_of(tree: object, sources: NamedArray) -> object:
    (axis,) = sources.named_shape

    def take(_: Place, x: object) -> object:
        if not isinstance(x, NamedArrayBase):
            return x
        dimension = data_axes(x)[axis]
        data = jnp.take(x.data_array, sources.data_array, dimension, mode="clip")
        return with_data(x, data)

    return root_of(tree).rebuild(take)


@per_object
def _verdicts(_: Interned[BlockKind]) -> dict[str, bool]:
    """What `_is_plain` has said of one kind of block."""
    return {}


def _is_plain(closed: ClosedBlock) -> bool:
    """Whether a block needs neither a guard nor an alarm, as all of its kind."""
    verdicts = _verdicts(closed.kind)
    if not verdicts:
        block = closed.span.block
        _, alarms = _with_alarms(block)
        verdicts["plain"] = not (alarms or any(unknown_layers(Place(block))))
    return verdicts["plain"]


def _with_layers_at(body: pz.nn.Layer, layers: Mapping[int, object]) -> pz.nn.Layer:
    if not layers:
        return body
    return pz.nn.Sequential([layers.get(i, x) for i, x in enumerate(body.sublayers)])


def with_cache(
    transformer: TransformerLM, rows: tuple[str, ...], closed: Sequence[ClosedBlock]
) -> CachedModel:
    """The model with a cache for rows along these axes.

    `closed` are the closed blocks of its body. Only one of each kind is searched.
    """
    plain = {x.span.position: x.span.block for x in closed if _is_plain(x)}
    body = _with_layers_at(transformer.body, dict.fromkeys(plain, pz.nn.Identity()))
    root = Place(body, ".body")
    user_layers = [
        place
        for place in unknown_layers(root)
        if type(place.node) is not KnockOutAttentionHeads
    ]
    body, noted_types = _with_step_guards(body, user_layers)
    body, alarms = _with_alarms(body)
    body = _with_layers_at(body, plain)
    metadata = transformer.metadata
    caches: list[_Cache] = []
    states: list[_State] = []
    cached = _caching(Place(body, ".body"), metadata, caches, states)
    feed = Feed(cached, tuple(noted_types), rows=rows, vocabulary=metadata.vocab_size)
    return CachedModel(
        feed=feed,
        alarms=alarms,
        user_layers=user_layers,
        caches=caches,
        states=states,
        dtype=metadata.activation_dtype,
    )


def _with_step_guards(
    body: pz.nn.Layer, user_layers: list[Place]
) -> tuple[pz.nn.Layer, list[pz.StateVariable[StepTypes | None]]]:
    """A copy with a `StepGuard` around each of these layers, and their variables."""
    noted_types = []
    for place in user_layers:
        if any(issubclass(type(x.node), pz.nn.Attention) for x in place.walk()):
            why = "is or holds an attention that we do not know"
            raise uncacheable(place.path, why)
        if any(_is_recurrent(x.node) for x in place.walk()):
            raise uncacheable(
                place.path, "is or holds a recurrence that we do not know"
            )
        metadata = _in_stacks(place, pz.nn.LayerStackVarBehavior.PER_LAYER)
        types = pz.StateVariable(None, label=f"types{place.path}", metadata=metadata)
        noted_types.append(types)
        body = replaced_at(body, place, StepGuard(place.node, types, place.path))
    return body, noted_types


def _with_alarms(body: pz.nn.Layer) -> tuple[pz.nn.Layer, list[Alarm]]:
    """A copy with an alarm in each attention that an edit may have let look ahead."""
    alarms: list[Alarm] = []

    def watch(place: Place, node: pz.nn.Layer) -> object:
        if type(node) is not pz.nn.Attention or not may_unmask(place.node):
            return node
        alarm = pz.StateVariable(
            jax.device_put(np.False_),
            label=f"The attention at {place.path} gives weight to later tokens",
            metadata=_in_stacks(place, pz.nn.LayerStackVarBehavior.SHARED),
        )
        alarms.append(alarm)
        layers = pz.nn.Sequential([node.query_key_to_attn, _CausalityCheck(alarm)])
        return dataclasses.replace(node, query_key_to_attn=layers)

    return Place(body, ".body").rebuild(watch), alarms


def _stacks_around(place: Place) -> dict[str, int]:
    """The axis and size of each `LayerStack` that holds a place."""
    nodes = (x.node for x in place.lineage())
    stacks = (x for x in nodes if isinstance(x, pz.nn.LayerStack))
    return {x.stack_axis: x.stack_axis_size for x in stacks}


def _in_stacks(
    place: Place, behavior: pz.nn.LayerStackVarBehavior
) -> dict[str, object]:
    """The metadata of a new variable at a place."""
    behaviors = dict.fromkeys(_stacks_around(place), behavior)
    return {"layerstack_axes": behaviors} if behaviors else {}


def _caching(
    place: Place,
    metadata: TransformerMetadata,
    caches: list[_Cache],
    states: list[_State],
) -> pz.nn.Layer:
    """A copy in which each attention has a cache, which is also added to `caches`.

    Penzai's `from_uncached` does the same, but is slower and compiles for its zeros.
    Each recurrent layer gets a state, which is added to `states`.
    """
    node = place.node
    if _is_recurrent(node):
        return _with_state(place, states)
    if not issubclass(type(node), pz.nn.Attention):
        if place.parts is None:
            return node
        children = [_caching(x, metadata, caches, states) for x in place.children()]
        is_same = are_identical(children, place.parts.children)
        return node if is_same else place.parts.join(children)
    cache = pz.StateVariable(
        None,
        label=f"cache{place.path}",
        metadata=_in_stacks(place, pz.nn.LayerStackVarBehavior.PER_LAYER),
    )
    heads = BlockHeads.of(node, metadata)
    shape = dict(zip(heads.keys.names, heads.keys.sizes, strict=True))
    shape["projection"] = heads.size
    caches.append(_Cache(cache, {**shape, **_stacks_around(place)}))
    attention = place.rebuild(_masking_the_cache)
    return pz.nn.KVCachingAttention(
        input_to_query=attention.input_to_query,
        input_to_key=attention.input_to_key,
        input_to_value=attention.input_to_value,
        query_key_to_attn=attention.query_key_to_attn,
        attn_value_to_output=attention.attn_value_to_output,
        sequence_axis=SEQ,
        kv_cache_end_index_key="cache_end_index",
        kv_cache=cache,
    )


def _is_recurrent(node: object) -> bool:
    return has_role(type(node), FeatureRole.RECURRENT)


def _with_state(place: Place, states: list[_State]) -> pz.nn.Layer:
    variable = pz.StateVariable(
        None,
        label=f"state{place.path}",
        metadata=_in_stacks(place, pz.nn.LayerStackVarBehavior.PER_LAYER),
    )
    layer, axes = recurrent.with_state(place, variable)
    states.append(_State(variable, {**axes, **_stacks_around(place)}))
    return layer


def _masking_the_cache(place: Place, node: pz.nn.Layer) -> object:
    if not issubclass(type(node), MASKS):
        return node
    if node.kv_positions_input_name != POSITIONS:
        raise UncacheableError(f"The mask at {place.path} has positions of its own")
    return dataclasses.replace(node, kv_positions_input_name=CACHED_POSITIONS)


def check(alarms: list[Alarm]) -> None:
    for alarm in alarms:
        if alarm.value:
            raise UncacheableError(alarm.label)


@pz.pytree_dataclass
class _CausalityCheck(pz.nn.Layer):
    """Sets off an alarm if a pattern gives weight to a key after its query."""

    alarm: Alarm

    def __call__(self, pattern: NamedArray, /, **side_inputs: NamedArray) -> NamedArray:
        queries = side_inputs[POSITIONS]
        keys = pz.nx.arange(KV_SEQ, pattern.named_shape[KV_SEQ])
        looks_ahead = (queries >= 0) & (keys > queries) & (abs(pattern) > 0)
        self.alarm.value |= jnp.any(looks_ahead.data_array)
        return pattern

"""Gives a transformer a key-value cache, in which a token's slot is its position.

So an edit that counts along "kv_seq" finds the same keys as in a plain call, in every
row of a batch. A cache gives the answers of plain calls only if no layer looks at later
tokens, or at several of the new ones together, and guards check that.
"""

import collections
import dataclasses
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from penzai import pz
from penzai.core.named_axes import NamedArray
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads

from .._base.context import is_transformed
from .._base.sequences import are_identical
from .._graph.padding.labels import Role
from .._layers.known_layers import MASKS
from .._layers.positions import CACHED_POSITIONS, KV_SEQ, POSITIONS, SEQ, SideInputs
from .._trace.scope import Transparent
from .._tree.places import Place
from . import _edits
from ._probes import try_probe
from ._sampling import NextToken

_SMALLEST_CACHE = 128
_PLAIN_LENGTHS = 7, 12

Alarm: TypeAlias = pz.StateVariable[jax.Array]
"""Becomes true if the values of a call show that the cache gave another answer."""


class UncacheableError(Exception):
    """A layer needs plain calls on the whole text. The message says which, and why."""


def _static() -> Any:
    return dataclasses.field(metadata={"pytree_node": False})


@pz.pytree_dataclass
class Feed(pz.nn.Layer):
    """Adds tokens to the cache. After the prompt, it says what may come next."""

    body: pz.nn.Layer
    size: int = _static()
    rows: tuple[str, ...] = _static()

    def __call__(
        self,
        tokens: NamedArray,
        positions: NamedArray,
        /,
        is_prompt: bool,
        **side_inputs: object,
    ) -> NextToken | None:
        # A slot that is not yet filled is later than every query, and so is masked.
        side_inputs |= {
            POSITIONS: positions,
            CACHED_POSITIONS: pz.nx.arange(SEQ, self.size),
            "cache_end_index": 0 if is_prompt else positions[{SEQ: 0}],
        }
        logits = self.body(tokens, **side_inputs)
        if is_prompt:
            return None
        rows = logits.unwrap(*self.rows, SEQ, "vocabulary")
        return NextToken.of(rows.reshape(-1, rows.shape[-1]))


def with_cache(
    transformer: Any, axes: dict[str, int], length: int
) -> tuple[Feed, list[Alarm]]:
    """The model with room for `length` tokens, and alarms to check after each call."""
    alarms: list[Alarm] = []

    def alarm(why: str) -> Alarm:
        layers = (place.node for place in Place(transformer.body).walk())
        stacks = (x.stack_axis for x in layers if isinstance(x, pz.nn.LayerStack))
        shared = dict.fromkeys(stacks, pz.nn.LayerStackVarBehavior.SHARED)
        off, metadata = jax.device_put(np.False_), {"layerstack_axes": shared}
        alarms.append(pz.StateVariable(off, label=why, metadata=metadata))
        return alarms[-1]

    def guard(layer: object, path: str) -> object:
        if type(layer) is KnockOutAttentionHeads:
            return layer
        if _edits.sees_positions(layer):
            why = (
                f'The layer at {path} changes its input in code that sees all of "seq"'
            )
            return _HookGuard(layer, alarm(why))
        return _StepGuard(layer, path)

    def watch(place: Place, node: Any) -> object:
        if type(node) is not pz.nn.Attention or not _edits.may_unmask(place.node):
            return node
        why = f"The attention at {place.path} gives weight to later tokens"
        layers = pz.nn.Sequential([node.query_key_to_attn, _CausalityCheck(alarm(why))])
        return dataclasses.replace(node, query_key_to_attn=layers)

    body = Place(_edits.with_guards(transformer.body, guard), ".body").rebuild(watch)
    size = max(_SMALLEST_CACHE, 1 << (length - 1).bit_length())
    metadata = transformer.metadata
    shape = {**axes, **metadata.common_head_axes, "projection": metadata.projection_dim}
    cached = _caching(Place(body, ".body"), shape, size, metadata.activation_dtype)
    return Feed(cached, size, tuple(axes)), alarms


def _caching(place: Place, shape: dict[str, int], size: int, dtype: Any) -> Any:
    """As Penzai's `from_uncached`, which is slower and compiles to make its zeros."""
    node = place.node
    if not issubclass(type(node), pz.nn.Attention):
        if place.parts is None:
            return node
        children = [_caching(x, shape, size, dtype) for x in place.children()]
        is_same = are_identical(children, place.parts.children)
        return node if is_same else place.parts.join(children)
    above = (x.node for x in place.lineage() if isinstance(x.node, pz.nn.LayerStack))
    stacks = {x.stack_axis: x.stack_axis_size for x in above}
    axes = collections.OrderedDict({**shape, **stacks, SEQ: size})
    zeros = np.zeros([*axes.values()], dtype)
    empty = tuple(
        NamedArray(axes, jax.device_put(zeros, may_alias=False)) for _ in "kv"
    )
    each = dict.fromkeys(stacks, pz.nn.LayerStackVarBehavior.PER_LAYER)
    metadata = {"layerstack_axes": each} if stacks else {}
    cache = pz.StateVariable(empty, label=f"cache{place.path}", metadata=metadata)
    node = place.rebuild(_masking_the_cache)
    layers = (getattr(node, x.name) for x in dataclasses.fields(pz.nn.Attention))
    return pz.nn.KVCachingAttention(*layers, SEQ, "cache_end_index", cache)


def _masking_the_cache(place: Place, node: Any) -> object:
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
    alarm: Alarm

    def __call__(self, pattern: NamedArray, /, **side_inputs: Any) -> NamedArray:
        queries = side_inputs[POSITIONS]
        keys = pz.nx.arange(KV_SEQ, pattern.named_shape[KV_SEQ])
        looks_ahead = (queries >= 0) & (keys > queries) & (abs(pattern) > 0)
        self.alarm.value |= jnp.any(looks_ahead.data_array)
        return pattern


@pz.pytree_dataclass
class _HookGuard(Transparent, pz.nn.Layer):
    """For a torch or NumPy layer. Only a call shows whether it is more than a hook."""

    layer: Any
    alarm: Alarm

    def __call__(self, x: object, /, **side_inputs: Any) -> Any:
        result = self.layer(x, **side_inputs)
        self.alarm.value |= _edits.differs(result, x)
        return result


@pz.pytree_dataclass
class _StepGuard(Transparent, pz.nn.Layer):
    """Checks that a layer does to one new token what it would do to a whole text."""

    layer: Any
    path: str = _static()

    def __call__(self, x: object, /, **side_inputs: Any) -> Any:
        is_foreign = _edits.sees_positions(self.layer) is not None
        if is_transformed() and not is_foreign:
            self._check(x, side_inputs)
        result = self.layer(x, **side_inputs)
        # A hook that keeps what it sees must not be given tracers in an eager call.
        if not (is_transformed() or is_foreign or result is x):
            self._check(x, side_inputs)
        return _edits.without_padding(result, x, side_inputs)

    def _check(self, x: object, side_inputs: SideInputs) -> None:
        lengths = *_PLAIN_LENGTHS, None
        probes = [try_probe(self.layer, x, side_inputs, n) for n in lengths]
        plain, *others = probes
        if not (plain and all(x and plain.has_steps_of(x) for x in others)):
            why = "depends on the length of the text"
        elif plain.role_of(plain.queries) or plain.held_along(plain.queries):
            why = 'counts or mixes the entries along "seq"'
        elif plain.queries & plain.keys or plain.role_of(plain.keys) & ~Role.INDEXED:
            why = 'mixes the entries along "kv_seq"'
        else:
            return
        raise UncacheableError(f"The layer at {self.path} {why}")

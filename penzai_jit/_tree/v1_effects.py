"""Carries Penzai's four built-in V1 effects. Imported when the first one is met."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from penzai.deprecated.v1.data_effects import (
    effect_base,
    local_state,
    random,
    side_input,
    side_output,
)

from .._base.aliases import Arrays
from .._base.internals import stream_of
from .variables import EffectImpl, Update, VariableKind

# Orders the outputs of all side-output implementations, which may share one list.
_clock = itertools.count(1)


@dataclasses.dataclass(eq=False)
class _TracedStream:
    """A random stream inside a trace. Its position is a sum of arrays, plus `drawn`.

    Penzai's own implementation holds it, as `call_and_extract_submodel` expects.
    """

    base_key: jax.Array
    offsets: Arrays
    drawn: int = 0

    @property
    def next_offset(self) -> jax.Array:
        parts = [jnp.reshape(part, ()).astype(np.uint32) for part in self.offsets]
        return sum(parts[1:], start=parts[0]) + np.uint32(self.drawn)

    def next_key(self) -> jax.Array:
        offset = self.next_offset
        # Counting in Python leaves no tracer here if the caller is inside a `scan`.
        self.drawn += 1
        return jax.random.fold_in(self.base_key, offset)


@dataclasses.dataclass(eq=False)
class _TracedOutputs(effect_base.EffectRuntimeImpl):
    """Keeps side outputs for the handler's own implementation, which labels them."""

    handler: str
    told: list[Update] = dataclasses.field(default_factory=list)

    def tell(self, value: object, /) -> None:
        self.told.append(Update(value, next(_clock)))

    def handler_id(self) -> str:
        return self.handler

    @classmethod
    def effect_protocol(cls) -> type:
        return side_output.SideOutputEffect


def _as_input(offset: jax.Array | int) -> jax.Array:
    # An outer trace would write a scalar into its program, but takes a vector as input.
    if isinstance(offset, jax.Array):
        return offset
    with jax.core.eval_context():
        return jax.device_put(np.array([offset], np.uint32))


def _read_keys(impl: EffectImpl) -> Arrays:
    stream = stream_of(impl)
    if isinstance(stream, _TracedStream):
        return stream.base_key, *stream.offsets, _as_input(stream.drawn)
    return stream.base_key, _as_input(stream.next_offset)


def _traced_keys(state: Arrays, handler: str) -> EffectImpl:
    stream = _TracedStream(base_key=state[0], offsets=state[1:])
    return random.RandomEffectImpl(stream, handler)


def _keys_drawn(impl: EffectImpl) -> list[Update]:
    count = stream_of(impl).drawn
    return [Update(count)] if count else []


def _advance(impl: EffectImpl, count: int) -> None:
    stream = stream_of(impl)
    if isinstance(stream, _TracedStream):
        stream.drawn += count
        return
    if stream.state != "active":
        stream.next_key()  # Raises Penzai's own error.
    stream.next_offset = stream.next_offset + count


def _kind(
    cls: type,
    *,
    make: Callable[[Any, str], EffectImpl],
    read: Callable[[EffectImpl], object],
    write: Callable[[EffectImpl, Any], object],
    updates: Callable[[EffectImpl], Sequence[Update]] | None = None,
    owner: Callable[[EffectImpl], object] | None = None,
) -> VariableKind:
    """The kind of an effect, whose traced copy is `make(state, handler_id)`."""

    def join(statics: Sequence[str], children: Sequence[object]) -> EffectImpl:
        return make(children[0], statics[0])

    return VariableKind(
        cls,
        join,
        static_steps=(".handler_id()",),
        child_steps=("<state>",),
        label_at=0,
        is_effect=True,
        # V1 state belongs to the caller, or is the model's initial state: never donate.
        is_state=False,
        read=read,
        write=write,
        updates=updates,
        owner=owner,
    )


_RANDOM = _kind(
    random.RandomEffectImpl,
    make=_traced_keys,
    read=_read_keys,
    updates=_keys_drawn,
    write=_advance,
    owner=stream_of,
)
_SIDE_OUTPUT = _kind(
    side_output.SideOutputEffectImpl,
    make=lambda _, handler: _TracedOutputs(handler),
    read=lambda _: None,
    updates=lambda impl: impl.told,
    write=lambda impl, value: impl.tell(value),
)

KINDS: dict[type, VariableKind] = {
    random.RandomEffectImpl: _RANDOM,
    side_output.SideOutputEffectImpl: _SIDE_OUTPUT,
    _TracedOutputs: _SIDE_OUTPUT,
    side_input.SideInputEffectImpl: _kind(
        side_input.SideInputEffectImpl,
        make=side_input.SideInputEffectImpl,
        read=lambda impl: impl.ask(),
        updates=lambda _: [],
        write=lambda *_: None,
    ),
    local_state.LocalStateEffectImpl: _kind(
        local_state.LocalStateEffectImpl,
        make=local_state.LocalStateEffectImpl,
        read=lambda impl: impl.get(),
        write=lambda impl, value: impl.set(value),
    ),
}

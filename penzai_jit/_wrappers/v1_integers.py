"""Traces the Python integers in a V1 argument whose values no code needs.

Penzai's own wrapper traces every number, so V1 code passes a counter as a plain `int`.
As a static, it would cost a trace at each step of a loop. But a layer may need an
integer's value, so only those are traced that can be followed to their readers:

    argument --> Penzai's handlers --> a side input --> `KVCachingAttention`

That layer gives it to `dynamic_update_slice`, which treats both forms alike.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from penzai.deprecated.v1 import pz

from .._signature import code, libraries
from .._signature.guard import Guard
from .._tree import nodes
from .._tree.places import Place, Route, until
from .access import is_plain_wrapper

# A model of this module can exist only if someone has imported it.
_SAMPLING = "penzai.deprecated.v1.example_models.gemma.sampling_mode"
_INDEX_FOR_SAMPLERS_BODY = (0, 1)
_INDEX_FIELD = ".kv_cache_end_index"
_INDICES = range(2**30)  # Adding a length to one of these does not overflow.

_PASS_FIRST_ENTRY = (
    pz.de.WithFunctionalLocalState,
    pz.de.WithRandomKeyFromArg,
    pz.de.WithSideInputsFromInputTuple,
)
_PASS_ARGUMENT = (
    pz.de.CollectingSideOutputs,
    pz.de.WithConstantSideInputs,
    pz.de.WithFrozenRandomState,
    pz.de.WithStatefulRandomKey,
)


class TracedArgument(NamedTuple):
    """An argument with arrays for some integers.

    Attributes:
        argument: What to call the body with.
        restore: Turns that call's result into the result for the original argument.
    """

    argument: object
    restore: Callable[[Any], object] | None = None


class TraceableIntegers:
    """Knows which integers in the argument of one body may be traced."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self._guard = Guard()
        self._stock_classes: dict[type, bool] = {}
        while self._is_stock(body) and is_plain_wrapper(body):
            body = body.body
        self._sampling: Any = sys.modules.get(_SAMPLING)
        sampler_type = getattr(self._sampling, "GemmaKVCachingTransformer", None)
        self._is_sampler = type(body) is sampler_type and self._is_stock(body)
        self._handlers = body.body if self._is_sampler else body
        self._routes: list[Route] | None = None

    def is_for(self, body: object) -> bool:
        """Whether this is its body, and nothing has been edited in place since."""
        return body is self._body and self._guard.is_intact()

    def trace(self, argument: Any) -> TracedArgument:
        if self._is_sampler:
            return self._trace_for_sampler(argument)
        if _holds_index(argument):  # Looking through the body takes longer.
            for route in self._index_routes():
                argument = _with_array_at(argument, route)
        return TracedArgument(argument)

    def _trace_for_sampler(self, inputs: Any) -> TracedArgument:
        """Penzai's sampler passes its index on, and returns it plus the length."""
        if type(inputs) is not self._sampling.GemmaKVCachingInputs:
            return TracedArgument(inputs)
        state = inputs.sampling_state
        if (
            type(state) is not self._sampling.GemmaKVCachingState
            or not _is_index(state.cache_end_index)
            or _INDEX_FOR_SAMPLERS_BODY not in self._index_routes()
        ):
            return TracedArgument(inputs)
        index = np.int32(state.cache_end_index)
        traced_state = dataclasses.replace(state, cache_end_index=index)
        return TracedArgument(
            argument=dataclasses.replace(inputs, sampling_state=traced_state),
            restore=functools.partial(_with_python_index, inputs),
        )

    def _index_routes(self) -> list[Route]:
        """Where the handlers' argument, of nested tuples, has nothing but an index."""
        if self._routes is None:
            self._routes = list(self._routes_into(self._handlers))
        return self._routes

    def _routes_into(self, layer: Any) -> Iterator[Route]:
        cls = type(layer)
        if not self._is_stock(layer):
            return
        if cls is pz.de.WithSideInputsFromInputTuple:
            for position, tag in enumerate(layer.side_input_tags, start=1):
                if self._is_only_an_index(layer, tag):
                    yield (position,)
        if cls in _PASS_FIRST_ENTRY:
            yield from ((0, *route) for route in self._routes_into(layer.body))
        elif cls in _PASS_ARGUMENT or is_plain_wrapper(layer):
            yield from self._routes_into(layer.body)

    def _is_only_an_index(self, handler: Any, tag: object) -> bool:
        """Whether a side input is used, and only as the end index of caches."""
        is_used = False
        for place in Place(handler.body, split=until(pz.nx.is_namedarray)).walk():
            node = place.node
            if not self._watch(place):
                return False
            if not issubclass(type(node), pz.de.HandledSideInputRef):
                continue
            if node.handler_id == handler.handler_id and node.tag == tag:
                if not self._is_index_field(place):
                    return False
                is_used = True
        return is_used

    def _is_index_field(self, reference: Place) -> bool:
        """Whether Penzai's attention holds it, with no user's layer around that."""
        holders = [place.node for place in reference.lineage()[:-1]]
        return (
            reference.step == _INDEX_FIELD
            and isinstance(holders[-1], pz.nn.KVCachingAttention)
            and all(map(self._is_stock, holders))
            and not any(map(inspect.ismethod, holders))  # Its function may be a user's.
        )

    def _watch(self, place: Place) -> bool:
        """Guards a node that could gain a reader, or returns False if it cannot."""
        if place.parts is None or not place.parts.kind.mutable:
            return True
        if place.parts.kind is nodes.LIST:
            self._guard.items(place.node)
        elif place.parts.kind.keyed:
            self._guard.mapping(place.node)
        else:
            return False
        return True

    def _is_stock(self, node: object) -> bool:
        """Whether a node's class is a library's, with none of its methods replaced."""
        cls = type(node)
        if not code.is_stock(cls.__module__):
            return False
        if cls not in self._stock_classes:
            methods = libraries.methods_of(libraries.bases_of([cls]), self._guard)
            self._stock_classes[cls] = not methods.replaced
        return self._stock_classes[cls]


def _is_index(value: object) -> bool:
    return type(value) is int and value in _INDICES


def _holds_index(value: object) -> bool:
    return any(map(_holds_index, value)) if type(value) is tuple else _is_index(value)


def _with_array_at(value: Any, route: Route) -> object:
    """Nested tuples, with an array in place of the index at the end of a route."""
    if not route:
        return np.int32(value) if _is_index(value) else value
    position = route[0]
    if type(value) is not tuple or position >= len(value):
        return value  # The handler will refuse it.
    entry = _with_array_at(value[position], route[1:])
    return (*value[:position], entry, *value[position + 1 :])


def _with_python_index(inputs: Any, result: Any) -> object:
    """A sampler's result, with the integer that it gives when it is not wrapped."""
    logits, state = result
    index = inputs.sampling_state.cache_end_index + inputs.tokens.named_shape["seq"]
    return logits, dataclasses.replace(state, cache_end_index=index)

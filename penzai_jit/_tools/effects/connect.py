"""Connects V1 effect requests to the handlers around them."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..._base.exports import public
from ..._tree import nodes
from ..._tree.places import Place, naming_cycles
from .survey import handler_of, is_handler, is_reference


@public
@naming_cycles
def connect_effects(tree: object, /) -> Any:
    """Returns a copy of a V1 model whose effects fit the handlers that it now has.

    Each request goes to the nearest handler around it that can take it, across any
    wrappers. Each reference whose handler is missing is a request again first. What
    cannot be connected stays in `effect_report`.

    Examples:
        >>> edited = pz.select(handled).at(lambda m: m.body.body).set(dropout)
        >>> assert pj.effect_report(edited)[0].status == "unhandled"
        >>> assert pj.effect_report(pj.connect_effects(edited))[0].status == "crossing"
    """
    from . import built_in

    defaults: dict[tuple[int, ...], dict[str, tuple[object]]] = {}

    def connected(place: Place) -> object:
        node = place.node
        if is_reference(node) and not handler_of(place):
            node = built_in.request_for(node) or node
        if isinstance(node, nodes.v1_class("EffectRequest")):
            for handler in _handlers_above(place):
                reference = built_in.reference_for(node, place, handler)
                if not reference:
                    continue
                initial = built_in.initial_state(node)
                if initial is not None:
                    defaults.setdefault(handler.route, {})[reference.name] = initial
                return reference
            return node
        if place.parts is None:
            return node
        children = list(map(connected, place.children()))
        if any(a is not b for a, b in zip(children, place.parts.children, strict=True)):
            node = place.parts.join(children)
        states = defaults.get(place.route) if is_handler(node) else None
        return built_in.with_initial_states(node, states) if states else node

    return connected(Place(tree))


def _handlers_above(place: Place) -> Iterator[Place]:
    for above, below in reversed(list(itertools.pairwise(place.lineage()))):
        if is_handler(above.node) and below.step == ".body":
            yield above

"""Selects V1 effect handlers by where they stand relative to wrappers."""

import typing
from collections.abc import Collection
from typing import Any

from penzai import pz

from ..._base.errors import expect
from ..._base.exports import public
from .survey import KeyPath, survey, v1


def _protocol(effect: Any) -> type | None:
    effect = typing.get_origin(effect) or effect
    is_protocol = isinstance(effect, type) and not issubclass(effect, v1())
    ok, fix = effect is None or is_protocol, "Pass a class such as pz.de.RandomEffect."
    expect(ok, "effect", "an effect's protocol or None", effect, fix)
    return effect


def _select(tree: Any, keypaths: Collection[KeyPath]) -> pz.Selection[Any]:
    return pz.select(tree).at_subtrees_where(
        lambda keypath, _: keypath in keypaths, with_keypath=True
    )


@public
def handlers_around(tree: Any, *, effect: type | None = None) -> pz.Selection[Any]:
    """Selects the handlers whose effects cross a `Jitted`.

    A selection cannot hold one node inside another, so of nested handlers it holds the
    outermost. Filter by effect, or call this again on a handler's body, for the others.

    Args:
        tree: The model.
        effect: A protocol such as `pz.de.RandomEffect`, to select only its handlers.
    """
    effect, reference, found = _protocol(effect), v1().reference, set()
    for place in survey(tree):
        if isinstance(place.node, reference):
            handler = place.handlers.get(place.node.handler_id)
            if handler and place.wrappers_below(handler):
                if effect is None or place.node.effect_protocol() is effect:
                    found.add(handler.keypath)
    return _select(tree, found)


@public
def handlers_inside(tree: Any, *, effect: type | None = None) -> pz.Selection[Any]:
    """Selects the handlers within a `Jitted`. Otherwise as `handlers_around`."""
    effect, handler, found = _protocol(effect), v1().handler, set()
    for place in survey(tree):
        if isinstance(place.node, handler) and place.wrappers:
            handled = place.node.effect_protocol()
            handled = handled if isinstance(handled, Collection) else [handled]
            if effect is None or effect in handled:
                found.add(place.keypath)
    return _select(tree, found)

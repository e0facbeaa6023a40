"""Selects V1 effect handlers by where they stand relative to wrappers."""

import typing
from collections.abc import Collection
from typing import Any

import jax
from penzai import pz

from ..._base.errors import expect
from ..._base.exports import public
from ..._tree import nodes
from ..._tree.places import naming_cycles
from .survey import handler_of, is_handler, is_reference, survey, wrappers_above


def _protocol(effect: type | None) -> type | None:
    effect = typing.get_origin(effect) or effect
    names = "EffectRequest", "HandledEffectRef", "EffectRuntimeImpl", "EffectHandler"
    bases = tuple(map(nodes.v1_class, names))
    is_protocol = isinstance(effect, type) and not issubclass(effect, bases)
    is_valid = effect is None or is_protocol
    fix = "Pass a class such as pz.de.RandomEffect."
    expect(is_valid, "effect", "an effect's protocol or None", effect, fix=fix)
    return effect


def _select(tree: object, paths: Collection[str]) -> pz.Selection[Any]:
    paths = {x.replace(".after_node", "") for x in paths}  # A key path hides this step.
    return pz.select(tree).at_subtrees_where(
        lambda keypath, _: jax.tree_util.keystr(keypath) in paths, with_keypath=True
    )


@public
@naming_cycles
def handlers_around(tree: object, *, effect: type | None = None) -> pz.Selection[Any]:
    """Selects the handlers whose effects cross a `Jitted`.

    A selection cannot hold one node inside another, so of nested handlers it holds the
    outermost. Filter by effect, or call this again on a handler's body, for the others.

    Args:
        tree: The model.
        effect: A protocol such as `pz.de.RandomEffect`, to select only its handlers.

    Examples:
        >>> assert pj.handlers_around(handled).get() == handled
    """
    effect = _protocol(effect)
    paths = set()
    for place in survey(tree):
        if is_reference(place.node) and (handler := handler_of(place)):
            if effect is None or place.node.effect_protocol() is effect:
                if wrappers_above(place, handler):
                    paths.add(handler.path)
    return _select(tree, paths)


@public
@naming_cycles
def handlers_inside(tree: object, *, effect: type | None = None) -> pz.Selection[Any]:
    """Selects the handlers within a `Jitted`. Otherwise as `handlers_around`.

    Examples:
        >>> assert pj.handlers_inside(pj.v1.Jitted(handled)).get() == handled
    """
    effect = _protocol(effect)
    paths = set()
    for place in survey(tree):
        if is_handler(place.node) and wrappers_above(place):
            handled = place.node.effect_protocol()
            handled = handled if isinstance(handled, Collection) else [handled]
            if effect is None or effect in handled:
                paths.add(place.path)
    return _select(tree, paths)

"""Selects V1 effect handlers by where they stand relative to wrappers."""

import typing
from collections.abc import Collection
from typing import Any, NamedTuple

from penzai import pz

from .._capture import nodes
from .._wrapper import Wrapper
from .survey import V1, KeyPath, survey, v1


def _protocol(effect: Any) -> type | None:
    effect = typing.get_origin(effect) or effect
    classes = tuple(cls for cls in v1() if cls)
    if effect is not None and (
        not isinstance(effect, type) or issubclass(effect, classes)
    ):
        raise TypeError(
            f"effect must be an effect's protocol or None, not {effect!r}.\n"
            "Pass a class such as pz.de.RandomEffect."
        )
    return effect


def _select(tree: Any, keypaths: Collection[KeyPath]) -> pz.Selection[Any]:
    return pz.select(tree).at_subtrees_where(
        lambda keypath, _: keypath in keypaths, with_keypath=True
    )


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


class _Moved(NamedTuple):
    tree: Any
    open_ids: frozenset[str] = frozenset()
    """The handlers above `tree` that something in it refers to."""
    travelling: tuple[Any, ...] = ()
    """The wrappers that were taken out of `tree` and have yet to be put back."""


def enclose_handlers(tree: Any) -> Any:
    """Moves each `Jitted` outward until no effect crosses it, keeping the answers.

    Wrappers that arrive at one handler merge, and keep the options of the first. `tree`
    is not changed.
    """
    return _enclose(tree, frozenset(), v1()).tree


def _enclose(node: Any, outer_ids: frozenset[str], classes: V1) -> _Moved:
    if isinstance(node, classes.reference):
        return _Moved(node, outer_ids & {node.handler_id})
    parts = nodes.split(node)
    if parts is None:
        return _Moved(node)
    kind, meta, children = parts
    own = {node.handler_id} if isinstance(node, classes.handler) else set()
    steps = nodes.child_steps(kind, meta, len(children))
    moved, open_ids = [], frozenset[str]()
    for step, child in zip(steps, children, strict=True):
        handled = own if step == ".body" else set()
        moved.append(_enclose(child, outer_ids | handled, classes))
        open_ids |= moved[-1].open_ids - handled
    travelling = tuple(wrapper for part in moved for wrapper in part.travelling)
    new = [part.tree for part in moved]

    if isinstance(node, Wrapper):
        if open_ids:
            return _Moved(new[0], open_ids, (node, *travelling))
        if isinstance(new[0], Wrapper) and not isinstance(node.body, Wrapper):
            new = [new[0].body]  # One arrived at the handler that this one holds.
    if any(a is not b for a, b in zip(new, children, strict=True)):
        node = kind.join(meta, new)
    if travelling and not open_ids:
        from ..v1 import Jitted

        cls: Any = Jitted if travelling[0]._backend == "jax" else type(travelling[0])
        return _Moved(cls(**vars(travelling[0]) | {"body": node}))
    return _Moved(node, open_ids, travelling)

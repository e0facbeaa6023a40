"""Relates each use of an effect to its handler and to the wrappers around it."""

import itertools
from collections.abc import Iterator

from ..._tree import nodes
from ..._tree.places import Place
from ..._wrappers.wrapper import BackendWrapper


def survey(tree: object) -> Iterator[Place]:
    """Every place that a `pz.select` can reach, with the path that it would give."""
    return Place(tree, split=nodes.split_as_jax_does).walk()


def is_reference(node: object) -> bool:
    return isinstance(node, nodes.v1_class("HandledEffectRef"))


def is_handler(node: object) -> bool:
    return isinstance(node, nodes.v1_class("EffectHandler"))


def handler_of(reference: Place) -> Place | None:
    """The innermost handler with the reference's id that has it in its body."""
    for above, below in reversed(list(itertools.pairwise(reference.lineage()))):
        if is_handler(above.node) and below.step == ".body":
            if above.node.handler_id == reference.node.handler_id:
                return above
    return None


def wrappers_above(place: Place, handler: Place | None = None) -> tuple[str, ...]:
    """The paths of the wrappers between a handler, or else the root, and a place."""
    between = place.lineage()[len(handler.route) if handler else 0 : -1]
    return tuple(
        above.path for above in between if isinstance(above.node, BackendWrapper)
    )

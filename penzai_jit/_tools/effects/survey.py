"""Walks a tree and relates each use of an effect to its handler and to wrappers."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from penzai.core import tree_util

from ..._layers.wrapper import Wrapper
from ..._tree.nodes import v1_effect_base

KeyPath = tuple[Any, ...]


class V1(NamedTuple):
    """Classes for `isinstance`. Until V1 is imported no tree can hold any."""

    request: Any = ()
    reference: Any = ()
    implementation: Any = ()
    handler: Any = ()


def v1() -> V1:
    base = v1_effect_base()
    if base is None:
        return V1()
    return V1(
        base.EffectRequest,
        base.HandledEffectRef,
        base.EffectRuntimeImpl,
        base.EffectHandler,
    )


@dataclasses.dataclass(frozen=True)
class Place:
    """A node and what surrounds it.

    Attributes:
        wrappers: The paths of the wrappers around it, outermost first.
        handlers: The handlers around it, by id.
    """

    node: Any
    keypath: KeyPath
    wrappers: tuple[str, ...]
    handlers: dict[str, "Place"]

    @property
    def path(self) -> str:
        return jax.tree_util.keystr(self.keypath)

    def wrappers_below(self, handler: "Place | None") -> tuple[str, ...]:
        """The wrappers between a handler, or else the root, and this node."""
        return self.wrappers[len(handler.wrappers) if handler else 0 :]


def survey(tree: Any) -> Iterator[Place]:
    """Every node and leaf, parents first."""
    handler_type = v1().handler
    pending = [Place(tree, (), (), {})]
    while pending:
        place = pending.pop()
        yield place
        node = place.node
        level = tree_util.tree_flatten_exactly_one_level(node)
        wrappers = place.wrappers + ((place.path,) if isinstance(node, Wrapper) else ())
        for key, child in reversed(level[0] if level else []):
            handlers = place.handlers
            if isinstance(node, handler_type) and str(key) == ".body":
                handlers = handlers | {node.handler_id: place}
            pending.append(Place(child, (*place.keypath, key), wrappers, handlers))

"""The one walker of trees: each node with its path, its parent and its children."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar, cast

from .._base.sequences import are_identical
from . import nodes
from .nodes import Parts
from .variables import is_variable

P = ParamSpec("P")
T = TypeVar("T")

Split = Callable[[Any], Parts | None]
"""Takes a node apart, or gives None for one that the walk should treat as a leaf."""
Route = tuple[int, ...]
"""The position of the child to take at each level."""


class Place:
    """A node of a tree. `Place(tree)` is the root, from which the others are reached.

    Its `path` is as a user would type it, such as `.layers[0]`. A leaf has no `parts`.
    """

    __slots__ = ("_position", "_split", "node", "parent", "parts", "path")

    def __init__(
        self,
        node: Any,
        path: str = "",
        split: Split = nodes.split,
        parent: "Place | None" = None,
        position: int = 0,
    ) -> None:
        self.node = node
        self.path = path
        self.parts = split(node)
        self.parent = parent
        self._position = position
        self._split = split

    @property
    def step(self) -> str:
        """The last step of the path."""
        return self.path[len(self.parent.path) :] if self.parent else ""

    @property
    def route(self) -> Route:
        return tuple(place._position for place in self.lineage()[1:])

    def lineage(self) -> list["Place"]:
        """The places from the root down to this one."""
        return [*self.parent.lineage(), self] if self.parent else [self]

    def children(self) -> list["Place"]:
        if self.parts is None:
            return []
        pairs = zip(self.parts.children, self.parts.steps(), strict=True)
        return [
            Place(child, self.path + step, self._split, self, position)
            for position, (child, step) in enumerate(pairs)
        ]

    def walk(self) -> Iterator["Place"]:
        """This place and all below it, parents first."""
        yield self
        for child in self.children():
            yield from child.walk()

    def leaves(self) -> list["Place"]:
        return [place for place in self.walk() if place.parts is None]

    def rebuild(
        self, replace: Callable[["Place", Any], object], fresh: bool = False
    ) -> Any:
        """A tree with `replace(place, node)` for each node, the innermost first.

        What did not change is kept, and a node that several places share is replaced
        once. With `fresh`, all nodes are made anew and only variables stay shared.
        """
        # By the id of each old node: that node, which keeps the id in use, and the new.
        done: dict[int, tuple[object, object]] = {}

        def visit(place: Place) -> object:
            old = place.node
            if id(old) in done and (not fresh or is_variable(old)):
                _, new = done[id(old)]
                return new
            new = old
            if parts := place.parts:
                children = list(map(visit, place.children()))
                if fresh or not are_identical(children, parts.children):
                    new = parts.join(children)
            new = replace(place, new)
            done[id(old)] = (old, new)
            return new

        result = visit(self)
        done.clear()  # `visit` is in a reference cycle, which would pin the arrays.
        return result

    def root_with(self, node: object) -> Any:
        """A tree with `node` here. Only the nodes above this place are new."""
        if self.parent is None or self.parent.parts is None:
            return node
        children = list(self.parent.parts.children)
        children[self._position] = node
        return self.parent.root_with(self.parent.parts.join(children))


def until(is_leaf: Callable[[Any], bool], split: Split = nodes.split) -> Split:
    """Makes a walk stop at some nodes."""
    return lambda node: None if is_leaf(node) else split(node)


def follow(tree: object, route: Route) -> Any:
    """The node at the end of a route."""
    for position in route:
        tree = cast(Parts, nodes.split(tree)).children[position]
    return tree


class NotATreeError(ValueError):
    """A tree contains itself, or is nested too deeply to walk."""


def too_deep(roots: Iterable[Place]) -> NotATreeError:
    """The error for trees whose walk has met Python's recursion limit."""
    # Each place comes with those above it and itself, by the ids of their nodes.
    pending = [(root, {id(root.node): root}) for root in roots]
    deepest = ""
    while pending:
        place, above = pending.pop()
        deepest = max(deepest, place.path, key=len)
        for child in place.children():
            first = above.get(id(child.node))
            if first and child.parts:
                return NotATreeError(
                    f"{first.path} contains itself, at {child.path}, so it is not a "
                    "tree.\nRemove that reference, or keep it in a static field."
                )
            pending.append((child, above | {id(child.node): child}))
    return NotATreeError(
        f"{deepest[:60]}... is nested more deeply than Python's recursion limit allows."
        "\nFlatten it, or call `sys.setrecursionlimit`."
    )


def naming_cycles(function: Callable[P, T]) -> Callable[P, T]:
    """Gives `too_deep`'s error for a function that walks its arguments."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except RecursionError:
            arguments = inspect.signature(function).bind(*args, **kwargs).arguments
            roots = (Place(tree, name) for name, tree in arguments.items())
            raise too_deep(roots) from None

    return checked

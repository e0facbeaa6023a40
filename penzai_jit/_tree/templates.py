"""Trees with numbered gaps where their arrays were."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from .._base.exports import pickled
from .places import Place
from .variables import split_with_values


@pickled
@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for one of a list of arrays."""

    index: int


def take_leaves(
    root: Place, is_taken: Callable[[Any], bool]
) -> tuple[Any, list[Place]]:
    """A copy of a tree with a `Slot` for each chosen leaf, and where those were."""
    taken: list[Place] = []

    def replace(place: Place, node: object) -> object:
        if place.parts or not is_taken(node):
            return node
        taken.append(place)
        return Slot(len(taken) - 1)

    return root.rebuild(replace, fresh=True), taken


def filled(template: object, arrays: Sequence[object]) -> Any:
    """A tree with its slots filled. Variables that hold a slot are made anew."""

    def fill(_: Place, node: object) -> object:
        return arrays[node.index] if type(node) is Slot else node

    return Place(template, split=split_with_values).rebuild(fill)

"""Notes which part of a flattened body belongs to each block of its chain.

A *chain* is a list of layers that stock code calls one after another, and does nothing
else with. A transformer's is `model.body.sublayers`.
"""

import collections
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from penzai import pz

from .._base.features import FeatureRole, has_role
from .._tree.flatten import Flattener, Mode
from .._tree.specs import Spec, Specs
from . import code

_TRANSFORMER = ("penzai.models.transformer.model_parts", "TransformerLM")
_MAX_PARENTS = 4  # This also ends the search in a body that contains itself.


class Span(NamedTuple):
    """A block of a chain, and the positions of its parts in the flattener's lists."""

    block: object
    position: int  # In the chain.
    spec: Spec
    arrays: range
    statics: range
    labels: range
    variables: range
    objects: range


@dataclasses.dataclass(slots=True)
class Chain:
    """A body's chain.

    Attributes:
        parents: The layers from the body down to the `Sequential` that has the list.
        spans: One for each layer whose class repeats and whose variables are its own.
    """

    parents: list[Any]
    spans: list[Span]

    @property
    def layers(self) -> list[object]:
        return self.parents[-1].sublayers

    @staticmethod
    def of(body: Any) -> "Chain | None":
        parents = [body]
        while _calls_body(type(parents[-1])) and len(parents) < _MAX_PARENTS:
            parents.append(parents[-1].body)
        last = parents[-1]
        if type(last) is pz.nn.Sequential and type(last.sublayers) in (list, tuple):
            return Chain(parents, spans=[])
        return None


def _calls_body(cls: type) -> bool:
    if has_role(cls, FeatureRole.CALLS_BODY):
        return code.is_stock(cls.__module__)  # A subclass may do anything.
    return (cls.__module__, cls.__name__) == _TRANSFORMER  # It is slow to import.


def positions_outside(spans: Iterable[range], count: int) -> list[int]:
    """The positions below `count` that are in none of some ascending ranges."""
    positions: list[int] = []
    start = 0
    for span in spans:
        positions += range(start, span.start)
        start = span.stop
    positions += range(start, count)
    return positions


class BodyFlattener(Flattener):
    """Flattens a wrapper's body, and notes the spans of its chain."""

    def __init__(self, mode: Mode, body: object) -> None:
        super().__init__(mode=mode)
        self.chain = Chain.of(body)

    def many_children(self, node: object, children: Sequence[object]) -> Specs:
        chain = self.chain
        if chain is None or node is not chain.layers:
            return super().many_children(node, children)
        class_counts = collections.Counter(map(type, children))
        lists = (self.arrays, self.statics, self.labels, self.variables, self.objects)
        child_specs: list[Spec] = []
        for position, child in enumerate(children):
            starts = list(map(len, lists))
            alias_count = len(self.aliases)
            self.add_to_chain(child, child_specs)
            if class_counts[type(child)] > 1 and len(self.aliases) == alias_count:
                ranges = map(range, starts, map(len, lists))
                chain.spans.append(Span(child, position, child_specs[-1], *ranges))
        return tuple(child_specs)

    def add_to_chain(self, child: object, child_specs: list[Spec]) -> None:
        self.add_sibling(child, child_specs)

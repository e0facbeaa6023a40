"""Notes which part of a flattened body belongs to each block of its chain.

A *chain* is a list or dict of layers that only stock code is handed, to call them. A
transformer's is `model.body.sublayers`, and a translated model's is its `ModuleList`.
"""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from penzai import pz

from .._base.features import FeatureRole, has_role, is_feature
from .._tree.flatten import Flattener, Mode
from .._tree.nodes import Parts
from .._tree.places import Place
from .._tree.specs import Spec, Specs
from . import code

_TRANSFORMER = ("penzai.models.transformer.model_parts", "TransformerLM")
_MAX_BODIES = 3  # This also ends the search in a body that contains itself.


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
        place: Where its list or dict of layers is in the body.
        spans: One for each layer whose class repeats and whose variables are its own.
    """

    place: Place
    spans: list[Span]

    @property
    def parts(self) -> Parts:
        assert self.place.parts is not None
        return self.place.parts

    def parents(self) -> list[object]:
        """The nodes from the body down to the list or dict."""
        return [place.node for place in self.place.lineage()]

    def rest_of_body(self, without: Container[int]) -> list[object]:
        """All that the parents hold, but for the chain's layers at some positions."""
        layers = enumerate(self.parts.children)
        rest = [layer for position, layer in layers if position not in without]
        for parent, child in itertools.pairwise(self.place.lineage()):
            rest += [x.node for x in parent.children() if x.step != child.step]
        return rest

    @staticmethod
    def of(body: object) -> "Chain | None":
        steps = _steps_to_chain(body)
        if steps is None:
            return None
        place = Place(body)
        for step in steps:
            (place,) = [child for child in place.children() if child.step == step]
        return Chain(place, spans=[])


def _steps_to_chain(node: Any) -> list[str] | None:
    steps: list[str] = []
    while _calls_body(type(node)) and len(steps) < _MAX_BODIES:
        steps.append(".body")
        node = node.body
    if type(node) is pz.nn.Sequential and type(node.sublayers) in (list, tuple):
        return [*steps, ".sublayers"]
    return node._steps_to_chain() if is_feature(node) and not steps else None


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
        if chain is None or node is not chain.place.node:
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

    def has_spans(self) -> bool:
        """A chain that stands in two places has none, as they might be of either."""
        if self.chain is None or not self.chain.spans:
            return False
        if self.chain.place.step == ".sublayers":  # Its parents hold no other layer.
            return True
        return operator.countOf(map(id, self.objects), id(self.chain.place.node)) == 1

    def add_to_chain(self, child: object, child_specs: list[Spec]) -> None:
        self.add_sibling(child, child_specs)

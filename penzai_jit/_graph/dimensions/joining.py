"""Finds which dimensions of a graph's arrays are one and the same.

A size does not tell: 12 tokens look like 12 heads. So dimensions are joined only where
an equation relates them. A group of joined dimensions is padded as a whole.
"""

import collections
from collections.abc import Hashable, Iterable, Sequence

from ..._base.aliases import Axes, Eqn, Operand
from ..._base.caches import per_object
from ..._base.internals import scan_counts
from ..graph import Graph, shape_of
from ..scalars import open_graphs
from .labels import RULES, Label, Labels, Role, opaque

Group = Hashable
Groups = frozenset[Group]

STEPS = "steps"
"""The label of the dimension that a scan runs along."""


class Dimensions:
    """The groups of one graph's dimensions, and what the graph does along each."""

    def __init__(self, graph: Graph) -> None:
        self._parents: dict[Hashable, Hashable] = {}
        self.labels = list(map(_labels_of, graph.eqns))  # One for each equation.
        for index, (eqn, labels) in enumerate(
            zip(graph.eqns, self.labels, strict=True)
        ):
            arrays = *eqn.invars, *eqn.outvars
            for array, own in zip(
                arrays, (*labels.operands, *labels.results), strict=True
            ):
                for axis, label in enumerate(own):
                    if label is not None:
                        self._join((id(array), axis), ("label", index, label))
            for first, second in labels.ties:
                self._join(("label", index, first), ("label", index, second))
        self.roles = collections.defaultdict[Group, Role](lambda: Role.NONE)
        for index, labels in enumerate(self.labels):
            for label, role in labels.roles.items():
                self.roles[self.of_label(index, label)] |= role

    def _find(self, key: Hashable) -> Group:
        path = []
        while (parent := self._parents.get(key)) is not None:
            path.append(key)
            key = parent
        self._parents.update(dict.fromkeys(path, key))
        return key

    def _join(self, first: Hashable, second: Hashable) -> None:
        if (old := self._find(first)) != (new := self._find(second)):
            self._parents[new] = old

    def of(self, array: Operand) -> list[Group]:
        """The group of each of an array's dimensions."""
        return [self._find((id(array), i)) for i in range(len(shape_of(array)))]

    def of_label(self, index: int, label: Label) -> Group:
        """The group of a label of the equation at `index`."""
        return self._find(("label", index, label))

    def of_axes(self, arrays: Iterable[Operand], axes: Iterable[Axes]) -> Groups:
        """The groups of some dimensions of each array."""
        pairs = zip(arrays, axes, strict=True)
        return frozenset(self._find((id(x), i)) for x, own in pairs for i in own)

    def axes_in(self, groups: Groups, arrays: Iterable[Operand]) -> list[Axes]:
        """For each array, its dimensions that are in these groups."""
        return [
            tuple(i for i, group in enumerate(self.of(x)) if group in groups)
            for x in arrays
        ]

    def role_of(self, groups: Iterable[Group]) -> Role:
        role = Role.NONE
        for group in groups:
            role |= self.roles.get(group, Role.NONE)
        return role


dimensions_of = per_object(Dimensions)


def body_of(eqn: Eqn) -> Graph | None:
    """The graph that a call or a scan runs, if it can be padded like its parent."""
    bodies = open_graphs(eqn)
    return bodies[0] if bodies and eqn.primitive.name not in ("cond", "while") else None


def _labels_of(eqn: Eqn) -> Labels:
    if (body := body_of(eqn)) is None:
        labels = RULES.get(eqn.primitive.name, opaque)(eqn)
        # Moving entries needs a last one to repeat, which an empty array lacks.
        if any(0 in shape_of(x) for x in (*eqn.invars, *eqn.outvars)):
            return labels._replace(roles=dict.fromkeys(labels.roles, Role.RIGID))
        return labels
    inner = dimensions_of(body)
    operands, results = [*map(inner.of, body.invars)], [*map(inner.of, body.outvars)]
    groups = {group for own in (*operands, *results) for group in own}
    roles = {x: inner.roles[x] for x in groups if x in inner.roles}
    if eqn.primitive.name != "scan":
        return Labels(operands, results, roles)
    fixed, carried = scan_counts(eqn)
    pairs = zip(operands[fixed : fixed + carried], results, strict=False)
    ties = [tie for old, new in pairs for tie in zip(old, new, strict=True)]
    return Labels(
        _stacked(operands, fixed + carried),
        _stacked(results, carried),
        roles | {STEPS: Role.RIGID},
        ties,
    )


def _stacked(arrays: Sequence[list[Group]], start: int) -> list[list[Label]]:
    return [*arrays[:start], *([STEPS, *own] for own in arrays[start:])]

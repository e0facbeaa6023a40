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
from .labels import Label, Labels, Role, labels_of

Group = Hashable
"""Stands for all the dimensions that have been joined with one another."""
Groups = frozenset[Group]

STEPS = "steps"
"""The label of the dimension that a scan runs along."""


class Dimensions:
    """The groups of one graph's dimensions, and what the graph does along each.

    Attributes:
        labels: The labels of each equation.
        roles: What the equations do along each group.
    """

    def __init__(self, graph: Graph) -> None:
        # A union-find forest. Its keys are `(index of the equation, label)`, and
        # `("unlabelled", id(array), axis)` for a dimension that is first met with None.
        self._parents: dict[Hashable, Hashable] = {}
        # For the id of each array, the first equation that has it, and its labels
        # there. Most arrays are weights that are used once, and so cost no join.
        self._first_uses: dict[int, tuple[int, Sequence[Label]]] = {}
        self.labels = list(map(_labels_through_calls, graph.eqns))
        for index, eqn in enumerate(graph.eqns):
            labels = self.labels[index]
            arrays = (*eqn.invars, *eqn.outvars)
            array_labels = (*labels.operands, *labels.results)
            for array, axis_labels in zip(arrays, array_labels, strict=True):
                if id(array) not in self._first_uses:
                    self._first_uses[id(array)] = index, axis_labels
                    continue
                for axis, label in enumerate(axis_labels):
                    if label is not None:
                        self._join(self._key(array, axis), (index, label))
            for first, second in labels.ties:
                self._join((index, first), (index, second))
        self.roles = collections.defaultdict[Group, Role](lambda: Role.NONE)
        for index, labels in enumerate(self.labels):
            for label, role in labels.roles.items():
                self.roles[self.of_label(index, label)] |= role

    def _key(self, array: Operand, axis: int) -> Hashable:
        index, labels = self._first_uses.get(id(array), (0, ()))
        label = labels[axis] if labels else None
        return ("unlabelled", id(array), axis) if label is None else (index, label)

    def _find(self, key: Hashable) -> Group:
        path = []
        while (parent := self._parents.get(key)) is not None:
            path.append(key)
            key = parent
        if len(path) > 1:
            self._parents.update(dict.fromkeys(path, key))
        return key

    def _join(self, first: Hashable, second: Hashable) -> None:
        first_root = self._find(first)
        second_root = self._find(second)
        if first_root != second_root:
            self._parents[second_root] = first_root

    def of(self, array: Operand) -> list[Group]:
        """The group of each of an array's dimensions."""
        return [self._find(self._key(array, i)) for i in range(len(shape_of(array)))]

    def of_label(self, index: int, label: Label) -> Group:
        """The group of a label of the equation at `index`."""
        return self._find((index, label))

    def of_axes(self, arrays: Iterable[Operand], axes: Iterable[Axes]) -> Groups:
        """The groups of some dimensions of each array. An axis may be negative."""
        return frozenset(
            self.of(array)[axis]
            for array, array_axes in zip(arrays, axes, strict=True)
            for axis in array_axes
        )

    def axes_in(self, groups: Groups, array: Operand) -> Axes:
        """An array's dimensions that are in these groups."""
        return tuple([i for i, group in enumerate(self.of(array)) if group in groups])

    def roles_in(self, groups: Groups, index: int) -> dict[Label, Role]:
        """What the equation at `index` does along its labels in these groups."""
        roles = self.labels[index].roles.items()
        return {x: role for x, role in roles if self.of_label(index, x) in groups}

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


def _labels_through_calls(eqn: Eqn) -> Labels:
    """An equation's labels. A call or a scan has its body's groups as labels."""
    body = body_of(eqn)
    if body is None:
        labels = labels_of(eqn)
        # Moving entries needs a last one to repeat, which an empty array lacks.
        if any(0 in shape_of(x) for x in (*eqn.invars, *eqn.outvars)):
            return labels._replace(roles=dict.fromkeys(labels.roles, Role.RIGID))
        return labels
    labels = _labels_of_body(body)
    return _of_scan(eqn, labels) if eqn.primitive.name == "scan" else labels


@per_object
def _labels_of_body(body: Graph) -> Labels:
    inner = dimensions_of(body)
    operands = list(map(inner.of, body.invars))
    results = list(map(inner.of, body.outvars))
    groups = {group for array_groups in operands + results for group in array_groups}
    roles = {group: inner.roles[group] for group in groups if group in inner.roles}
    return Labels(operands, results, roles)


def _of_scan(eqn: Eqn, body: Labels) -> Labels:
    """A scan's labels, from those of one step. A carry leaves as it came in."""
    fixed, carried = scan_counts(eqn)
    carries = zip(body.operands[fixed : fixed + carried], body.results, strict=False)
    return Labels(
        operands=_stacked(body.operands, start=fixed + carried),
        results=_stacked(body.results, start=carried),
        roles=body.roles | {STEPS: Role.RIGID},
        ties=[tie for old, new in carries for tie in zip(old, new, strict=True)],
    )


def _stacked(arrays: Sequence[Sequence[Label]], *, start: int) -> list[Sequence[Label]]:
    """Gives the arrays from `start` on a first dimension, along the scan's steps."""
    return [*arrays[:start], *([STEPS, *labels] for labels in arrays[start:])]

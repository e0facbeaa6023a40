"""The capture of a wrapper's body, kept between calls and checked on each."""

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import jax
from penzai import pz

from . import nodes
from .flatten import Flattener, from_numpy
from .internals import RAW_VALUE, aval_of, raw_value
from .keys import ARRAY, NAMED, Spec, atom, intern
from .snapshot import Callbacks, Snapshot
from .variables import is_redirecting, is_standard, kind_of
from .watch import Watch

_named_data = operator.attrgetter(f"{RAW_VALUE}.data_array")
_axes_of = operator.attrgetter("named_axes")
_ONLY_NAMED = frozenset({pz.nx.NamedArray})


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """Like `itemgetter(*indices)`, but it gives a tuple for any number of indices."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    if indices:
        (index,) = indices
        return lambda items: (items[index],)
    return lambda _: ()


def _same(new: Any, old: Any) -> bool:
    """Identity, except for the containers that a flatten function makes afresh."""
    if new is old:
        return True
    if type(new) is not type(old):
        return False
    if type(new) is dict:
        return _same(tuple(new.items()), tuple(old.items()))
    if type(new) in (tuple, list):
        return len(new) == len(old) and all(map(_same, new, old))
    token = atom(new)
    return token is not None and token == atom(old)


class _Column:
    """Holders of one array each, and where those arrays go among the body's."""

    def __init__(self) -> None:
        self.holders: list[Any] = []
        self.positions: list[int] = []
        self.avals: list[Any] = []

    def add(self, holder: Any, position: int, aval: Any) -> None:
        self.holders.append(holder)
        self.positions.append(position)
        self.avals.append(aval)


class _TreeValue:
    """A variable whose value is not one array, so it is flattened on every call."""

    def __init__(self, var: Any, spec: Spec, flat: Flattener) -> None:
        self._var, self._read, self._spec = var, kind_of(var).read, spec
        self._statics, self._labels = flat.statics, flat.labels

    def arrays(self) -> list[Any] | None:
        flat = Flattener()
        unchanged = (
            flat.value(self._var, self._read(self._var)) == self._spec
            and flat.labels == self._labels
            and _same(flat.statics, self._statics)
        )
        return flat.arrays if unchanged else None


class _Recorder(Flattener):
    """Flattens a body and notes each place where it could change."""

    def __init__(self, abstract: bool) -> None:
        super().__init__(abstract=abstract)
        self.watch = Watch()
        self.bare, self.named, self.host = _Column(), _Column(), _Column()
        self.axis_names: list[tuple[str, ...]] = []
        self.trees: list[_TreeValue] = []
        self.tree_positions: list[int] = []

    def node(self, node: Any, parts: nodes.Parts) -> Spec:
        kind, meta, children = parts
        if kind is nodes.LIST:
            children = self.watch.items(node)
        elif kind.keyed:
            keys, children = self.watch.mapping(node)
            is_default = kind is nodes.DEFAULT_DICT
            factory = (
                [self.watch.attribute(node, "default_factory")] if is_default else []
            )
            meta = (*factory, *keys)
        elif kind.mutable:
            self.watch.probe(lambda: _same(nodes.split(node), parts))
        return super().node(node, (kind, meta, children))

    def numpy(self, value: Any) -> Spec:
        spec = super().numpy(value)
        self.host.add(value, len(self.arrays) - 1, spec[1])
        return spec

    def named_array(self, array: Any) -> Spec | None:
        spec = super().named_array(array)
        if spec:
            is_view = spec[0] is not NAMED
            self.watch.mapping(
                array.data_axis_for_name if is_view else array.named_axes
            )
        return spec

    def variable(self, var: Any) -> Spec:
        if is_standard(var):
            state = vars(var)
            self.watch.length(state)
            for name in state:
                if name != RAW_VALUE:
                    self.watch.binding(state, name)
        return super().variable(var)

    def value(self, var: Any, value: Any) -> Spec:
        # The value itself is not kept: it would pin weights that have been replaced.
        flat = Flattener(abstract=self._abstract)
        spec = flat.value(var, value)
        position = len(self.arrays)
        if is_standard(var) and spec[0] is ARRAY:
            self.bare.add(var, position, spec[1])
        elif is_standard(var) and spec[0] is NAMED:
            self.named.add(var, position, spec[1])
            self.axis_names.append(tuple(value.named_axes))
        else:
            self.trees.append(_TreeValue(var, spec, flat))
            self.tree_positions += range(position, position + len(flat.arrays))
        self.arrays += flat.arrays
        self.statics += flat.statics
        self.labels += flat.labels
        self.kinds.update(flat.kinds)
        return spec


class Body:
    """What a wrapper remembers about its body. It holds no variable's value.

    Attributes:
        key: The body's spec and that of its `regions` option, interned.
        labels: The labels in the body, interned.
        label_pattern: Only which of the labels are equal, interned.
    """

    def __init__(self, tree: Any, regions: Any, flat: _Recorder) -> None:
        self.tree = tree
        self.regions = regions
        self.spec = flat.tree(tree)
        self.tree_statics = flat.statics.copy()
        self.key = intern((self.spec, flat.static(regions)))
        self.statics = flat.statics
        self.variables = flat.variables
        self.variable_indices = flat.indices
        self.classes = [kind.cls for kind in flat.kinds]
        self.label_list = flat.labels
        self.label_numbers: dict[Any, int] = {}
        numbers = self.label_numbers
        pattern = [numbers.setdefault(label, len(numbers)) for label in flat.labels]
        self.labels = intern(("labels", *flat.labels))
        self.label_pattern = intern(("pattern", *pattern))
        self.snapshot: Snapshot | None = None
        self._last_arguments: tuple[list[Any], Snapshot | None] = ([], None)

        self._watch = flat.watch
        self._bare, self._named, self._host = flat.bare, flat.named, flat.host
        self._axis_names = flat.axis_names
        self._trees = flat.trees
        read = [
            *flat.bare.positions,
            *flat.named.positions,
            *flat.host.positions,
            *flat.tree_positions,
        ]
        fixed = sorted(set(range(len(flat.arrays))).difference(read))
        self._fixed = [flat.arrays[position] for position in fixed]
        pool = fixed + read
        self._in_order = picker(sorted(range(len(pool)), key=pool.__getitem__))
        self.holds_tracers = any(isinstance(x, jax.core.Tracer) for x in self._fixed)

    @classmethod
    def capture(
        cls, tree: Any, regions: Any, abstract: bool = False
    ) -> tuple["Body", tuple[Any, ...]]:
        """A new capture of `tree`, and its arrays."""
        flat = _Recorder(abstract)
        return cls(tree, regions, flat), tuple(flat.arrays)

    def arrays(self) -> tuple[Any, ...] | None:
        """The body's current arrays, or None if one has another type than before.

        They are the right ones only if `is_current`.
        """
        pool = self._fixed.copy()
        try:
            if self._bare.holders:
                arrays = list(map(raw_value, self._bare.holders))
                if list(map(aval_of, arrays)) != self._bare.avals:
                    return None
                pool += arrays
            if self._named.holders:
                arrays = list(map(_named_data, self._named.holders))
                if list(map(aval_of, arrays)) != self._named.avals:
                    return None
                pool += arrays
        except AttributeError:  # A variable now holds something else than an array.
            return None
        if self._host.holders:
            arrays = list(map(from_numpy, self._host.holders))
            if list(map(jax.typeof, arrays)) != self._host.avals:
                return None
            pool += arrays
        if self._trees:
            found = [tree.arrays() for tree in self._trees]
            if any(arrays is None for arrays in found):
                return None
            pool += chain.from_iterable(filter(None, found))
        return self._in_order(pool)

    def is_current(self) -> bool:
        """Whether the body still has the structure that was captured."""
        if self._named.holders:
            values = list(map(raw_value, self._named.holders))
            if (
                not _ONLY_NAMED.issuperset(map(type, values))
                or list(map(tuple, map(_axes_of, values))) != self._axis_names
            ):
                return False
        return self._watch.holds()

    def current_snapshot(self, callbacks: Callbacks | None) -> Snapshot:
        """A snapshot of the body's statics and of what its code names, as of now."""
        kept = self.snapshot
        if kept and kept.callbacks == callbacks and kept.watch.holds():
            return kept
        snapshot = Snapshot(
            self.statics, self.classes, self.variable_indices, callbacks
        )
        transient = snapshot.tracer_sources or is_redirecting()
        self.snapshot = None if transient else snapshot
        return snapshot

    def argument_snapshot(
        self, flat: Flattener, variable_indices: dict[int, int], parent: Snapshot
    ) -> Snapshot:
        """A snapshot of the arguments' statics. A loop tends to pass the same ones."""
        inputs = [parent, *flat.kinds, *flat.statics]
        kept_inputs, kept = self._last_arguments
        if (
            kept
            and len(inputs) == len(kept_inputs)
            and all(map(operator.is_, inputs, kept_inputs))
            and kept.watch.holds()
        ):
            return kept
        classes = [kind.cls for kind in flat.kinds]
        snapshot = Snapshot(
            flat.statics, classes, variable_indices, parent.callbacks, parent
        )
        # Arrays and variables are not kept: the caller may be about to drop them.
        reusable = parent is self.snapshot and not (
            snapshot.has_arrays or snapshot.hidden or snapshot.shared
        )
        self._last_arguments = (inputs, snapshot) if reusable else ([], None)
        return snapshot

"""The capture of a wrapper's body, kept between calls and checked on each."""

from typing import Any

import jax

from .._base.internals import RAW_VALUE
from .._base.sequences import are_identical, picker
from .._tree import nodes
from .._tree.flatten import BadLeafError, Flattener, Mode
from .._tree.nodes import Parts
from .._tree.redirects import is_redirecting
from .._tree.specs import NAMED, Spec, intern
from .._tree.variables import is_standard
from . import code
from .readers import NumpyLeaves, Source, same, source_for
from .search import Callbacks
from .snapshot import Snapshot
from .tripwire import Watch


def _nested_variable_error(path: str) -> Exception:
    return TypeError(
        f"The variable at {path} holds another variable or an effect in its value.\n"
        "Make each of them a field of a layer."
    )


class _Recorder(Flattener):
    """Flattens a body and notes each place where it could change."""

    def __init__(self, mode: Mode) -> None:
        super().__init__(mode=mode)
        self.watch = Watch()
        self.sources: dict[type[Source], Source] = {}

    def node(self, node: Any, parts: nodes.Parts) -> Spec:
        kind, meta, children = parts
        if code.is_user_class(kind.cls):  # `%autoreload` gives it a new class.
            self.watch.attribute(node, "__class__")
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
            self.watch.probe(lambda: same(nodes.split(node), parts))
        return super().node(node, Parts(kind, meta, children))

    def numpy(self, value: Any) -> Spec:
        flat = Flattener()
        return self._take(NumpyLeaves, value, flat.numpy(value), flat)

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
        flat = Flattener(mode=self.mode)
        spec = flat.value(var, value)
        if flat.variables:
            raise BadLeafError(var, _nested_variable_error)
        return self._take(source_for(var, spec), var, spec, flat)

    def _take(
        self, sort: type[Source], holder: Any, spec: Spec, flat: Flattener
    ) -> Spec:
        if sort not in self.sources:
            self.sources[sort] = sort()
        self.sources[sort].add(holder, spec, flat, len(self.arrays))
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
        is_transient: Whether it serves one call only, as a region's does, and any that
            holds tracers or V1 effects.
    """

    def __init__(self, tree: Any, regions: Any, flat: Flattener) -> None:
        self.tree = tree
        self.regions = regions
        self.spec = flat.tree(tree)
        self.tree_statics = flat.statics.copy()
        self.key = intern((self.spec, flat.static(regions)))
        self.statics = flat.statics
        self.variables = flat.variables
        self.effects = flat.effects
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

        self.is_transient = True
        if isinstance(flat, _Recorder):
            self._prepare_for_reuse(flat)

    def _prepare_for_reuse(self, flat: _Recorder) -> None:
        self._watch = flat.watch
        self._sources = list(flat.sources.values())
        read = [position for source in self._sources for position in source.positions]
        fixed = sorted(set(range(len(flat.arrays))).difference(read))
        self._fixed = [flat.arrays[position] for position in fixed]
        pool = fixed + read
        self._in_order = picker(sorted(range(len(pool)), key=pool.__getitem__))
        self.is_transient = bool(self.effects) or any(
            isinstance(x, jax.core.Tracer) for x in self._fixed
        )

    @classmethod
    def capture(
        cls, tree: Any, regions: Any, mode: Mode
    ) -> tuple["Body", tuple[Any, ...]]:
        """A new capture of `tree`, and its arrays."""
        flat = Flattener(mode=mode) if mode is Mode.REGION else _Recorder(mode)
        return cls(tree, regions, flat), tuple(flat.arrays)

    def arrays(self) -> tuple[Any, ...] | None:
        """The body's current arrays, or None if one has another type than before.

        They are the right ones only if `is_current`.
        """
        pool = self._fixed.copy()
        for source in self._sources:
            try:
                arrays = source.read()
            except AttributeError:  # A variable now holds something else than an array.
                return None
            if arrays is None:
                return None
            pool += arrays
        return self._in_order(pool)

    def is_current(self) -> bool:
        """Whether the body still has the structure that was captured."""
        for source in self._sources:
            if not source.is_current():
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
        if kept and are_identical(inputs, kept_inputs) and kept.watch.holds():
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

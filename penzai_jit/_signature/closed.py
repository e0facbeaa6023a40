"""Finds a body's closed blocks, and keeps what is known of each with that object.

A block of a chain is *closed* if it has only stock code and variables. No code of the
user's is ever handed such a block, so its statics can be keyed on their own, and a
trace need not build it. Whether a block is closed depends on its content alone.

An edit that copies only its own path leaves the other blocks the same objects. So a
closed block that is met a second time is recorded, and from then on only checked.
"""

import dataclasses
import functools
import itertools

from penzai import pz

from .._base.caches import ByIdentity, per_object
from .._base.sequences import equal_ones
from .._tree.build import repeats_in
from .._tree.flatten import BadLeafError, Mode
from .._tree.redirects import is_redirecting
from .._tree.specs import NodeSpec, Spec
from .._tree.variables import Variable, VariableKind
from . import code, libraries
from .guard import Guard
from .recorder import Checker, Recorder, nested_variable_error
from .snapshot import BlockKind, ClosedBlock, Snapshot
from .spans import BodyFlattener, Chain, Span
from .stamps import Interned, intern
from .stock import block_snapshot
from .traced_code import NO_CODE


class _Recorded:
    """A block that has been flattened. It does not keep that block alive.

    Attributes:
        classes: The class of each of its objects, which a guard does not check.
        closed: The snapshot and the kind that go with these statics and labels.
    """

    def __init__(self, block: object) -> None:
        flat = Recorder(Mode.CALL, body=None)
        self.spec = intern(flat.tree(block))  # Equal specs compare by identity.
        self.checker = Checker(flat)
        self.statics = flat.statics
        self.labels = flat.labels
        self.variables = flat.variables
        self.variable_ids = list(flat.indices)
        self.parts = flat.objects[:-1]  # The last is the block.
        self.classes = self.classes_in(block)
        self.kinds = flat.kinds
        self.is_usable = not (flat.aliases or self.checker.is_transient)
        self.closed: tuple[Snapshot, Interned[BlockKind]] | None = None

    def classes_in(self, block: object) -> list[type]:
        return [type(block), *map(type, self.parts), *map(type, self.variables)]


@dataclasses.dataclass(slots=True)
class _Sighting:
    """Says that a live block was closed when it was last met."""

    recorded: _Recorded | None = None


_sightings = ByIdentity[_Sighting]()


def forget_blocks() -> None:
    _sightings.clear()


class QuickFlattener(BodyFlattener):
    """Flattens a body for one call, and takes over the blocks that were recorded.

    Attributes:
        recorded: The blocks that it took over, by their positions in the chain.
    """

    def __init__(self, mode: Mode, body: object) -> None:
        super().__init__(mode, body)
        self.recorded: dict[int, _Recorded] = {}
        self._may_take_over = mode is Mode.CALL and not is_redirecting()

    def value(self, var: Variable, value: object) -> Spec:
        count = len(self.variables)
        spec = super().value(var, value)
        if len(self.variables) > count:
            raise BadLeafError(var, nested_variable_error)
        return spec

    def add_to_chain(self, child: object, child_specs: list[Spec]) -> None:
        sighting = _sightings.get(child) if self._may_take_over else None
        if sighting:
            recorded = sighting.recorded or _Recorded(child)
            if self._take_over(child, recorded):
                sighting.recorded = recorded
                self.recorded[len(child_specs)] = recorded
                child_specs.append(recorded.spec.value)
                return
            _sightings.take(child)
        self.add_sibling(child, child_specs)

    def _take_over(self, block: object, recorded: _Recorded) -> bool:
        """Collects a block's parts from its record, if that is still right."""
        checker = recorded.checker
        is_current = (
            recorded.classes_in(block) == recorded.classes and checker.is_current()
        )
        arrays = checker.arrays() if recorded.is_usable and is_current else None
        if arrays is None or not self.indices.keys().isdisjoint(recorded.variable_ids):
            return False
        numbers = itertools.count(len(self.variables))
        self.indices.update(zip(recorded.variable_ids, numbers, strict=False))
        self.arrays += arrays
        self.statics += recorded.statics
        self.labels += recorded.labels
        self.variables += recorded.variables
        self.objects += recorded.parts
        self.objects.append(block)
        self.kinds.update(recorded.kinds)
        return True


class BlockFinder:
    """Tells which blocks of a flattened body are closed."""

    def __init__(self, chain: Chain, flat: BodyFlattener) -> None:
        self.chain = chain
        self._statics = flat.statics
        self._labels = flat.labels
        self._objects = flat.objects
        self._library_classes = libraries.bases_of(kind.cls for kind in flat.kinds)
        self._recorded = flat.recorded if isinstance(flat, QuickFlattener) else {}
        self._shared_specs: dict[int, Interned[Spec]] = {}  # By the id of each spec.

    def closed_blocks(self) -> list[ClosedBlock]:
        """The blocks that are closed now. Their statics may have changed in place."""
        # With a replaced method, any layer may be running the user's code.
        if libraries.methods_of(self._library_classes, Guard()).replaced:
            return []
        return list(filter(None, map(self._closed, self.chain.spans)))

    def _closed(self, span: Span) -> ClosedBlock | None:
        recorded = self._recorded.get(span.position)
        if recorded and recorded.closed:
            snapshot, kind = recorded.closed
            if snapshot.guard.is_intact():
                return ClosedBlock(span, snapshot, kind)
        closed = self._examined(span)
        if closed is None:
            _sightings.take(span.block)
            return None
        if _sightings.get(span.block) is None:
            _sightings.put(span.block, _Sighting())
        if recorded:
            recorded.closed = (closed.snapshot, closed.kind)
        return closed

    def _examined(self, span: Span) -> ClosedBlock | None:
        spec = self._shared_specs.get(id(span.spec))
        if spec is None:
            spec = self._shared_specs[id(span.spec)] = intern(span.spec)
        if not (span.arrays and _is_stock_layer(spec)):
            return None
        statics = self._statics[span.statics.start : span.statics.stop]
        make = functools.partial(Snapshot, statics, (), {}, NO_CODE)
        snapshot = block_snapshot(statics, make)
        if snapshot.runs_user_code or snapshot.has_data:
            return None
        if snapshot.has_opaque_state or snapshot.effects or snapshot.memos:
            return None
        labels = self._labels[span.labels.start : span.labels.stop]
        objects = self._objects[span.objects.start : span.objects.stop]
        repeats = repeats_in(objects, earlier={}, start=0)
        kind = intern(BlockKind(spec, snapshot.key, equal_ones(labels), repeats))
        return ClosedBlock(span, snapshot, kind)


@per_object
def _is_stock_layer(spec: Interned[Spec]) -> bool:
    """Whether it is a Penzai struct of stock classes, with no effect."""
    root = spec.value
    is_struct = type(root) is NodeSpec and issubclass(root.kind.cls, pz.Struct)
    return is_struct and _is_stock(root)


def _is_stock(spec: Spec) -> bool:
    if type(spec) is not NodeSpec:
        return True
    kind = spec.kind
    is_usual = kind.cls in (pz.Parameter, pz.StateVariable)
    if kind.is_effect or (isinstance(kind, VariableKind) and not is_usual):
        return False
    if code.is_user_class(kind.cls) or not code.is_stock(kind.cls.__module__):
        return False
    return all(map(_is_stock, spec.children))

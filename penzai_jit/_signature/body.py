"""A wrapper's body, taken apart once and then only checked on each call.

Flattening a model takes longer than running a small one. So from its second call on, a
wrapper keeps the `Body`, with a `Checker` of it.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from types import FunctionType
from typing import NamedTuple

from .._base.aliases import Arrays, OwnRegions, Regions
from .._base.features import FeatureRole, has_role
from .._base.sequences import equal_ones
from .._tree import paths
from .._tree.build import Repeats, numbered, repeats_in
from .._tree.flatten import Flattener, Mode, Numbers, RegionFlattener
from .._tree.patterns import Pattern
from .._tree.redirects import is_redirecting
from .._tree.specs import STATIC, NodeSpec, Spec, Specs
from . import reach
from .bytecode import Uses
from .closed import BlockFinder, QuickFlattener
from .exposure import readable_labels
from .recorder import Checker, Recorder
from .snapshot import Snapshot
from .spans import BodyFlattener
from .stamps import Interned, intern
from .stock import region_snapshot
from .traced_code import NO_CODE, TracedCode

_MAX_SNAPSHOTS = 8


class BodySpecs(NamedTuple):
    """The specs of a wrapper's body and of its `regions` option."""

    tree: Spec
    regions: Spec

    def roots(self, path: str) -> paths.Roots:
        return [(path, self.tree), ("regions", self.regions)]


_ArgumentSnapshot = tuple[Snapshot, Specs, list[object]]
"""A snapshot of arguments, their specs, and the other objects that it was made from."""


class Body:
    """A body's spec, statics and variables. It holds no variable's value."""

    def __init__(
        self,
        tree: object,
        regions: Regions | OwnRegions,
        flat: Flattener,
        likely: Pattern | None,
    ) -> None:
        self.tree = tree
        self.regions = regions
        self._is_region = flat.mode is Mode.REGION
        self.spec = flat.expecting(likely, tree)
        self.tree_statics = flat.statics.copy()
        self.key = intern(BodySpecs(self.spec, flat.static(regions)))
        self.statics = flat.statics
        self.effects = flat.effects
        self.variables = flat.variables
        self.variable_indices = flat.indices
        self.classes = [kind.cls for kind in flat.kinds]
        self.is_translated = any(
            has_role(x, FeatureRole.TRANSLATED) for x in self.classes
        )
        self.label_list = flat.labels
        pattern = equal_ones(flat.labels)
        self.label_numbers = dict(zip(flat.labels, pattern, strict=True))
        self.labels = intern(("labels", *flat.labels))
        self.label_pattern = intern(("pattern", *pattern))  # Which labels are equal.
        self.objects = flat.objects
        self.traced: TracedCode | None = None  # The code of its last trace.
        self.snapshots: dict[TracedCode, Snapshot] = {}
        self._last_arguments: dict[TracedCode, _ArgumentSnapshot] = {}
        self.aliases = flat.aliases
        self.blocks: BlockFinder | None = None
        if isinstance(flat, BodyFlattener) and flat.chain and flat.has_spans():
            self.blocks = BlockFinder(flat.chain, flat)
        # It serves one call only if it is a region's, or holds tracers or V1 effects.
        self.is_transient = True
        if isinstance(flat, Recorder):
            self.checker = Checker(flat)
            self.is_transient = self.checker.is_transient

    @functools.cached_property
    def numbers(self) -> Numbers:
        return numbered(self.objects)

    @functools.cached_property
    def repeats(self) -> Interned[Repeats]:
        return intern(repeats_in(self.objects, {}, 0))

    @functools.cached_property
    def readable_labels(self) -> Hashable:
        """A key of the labels that the user's layers and functions in it can reach."""
        if not self._is_region:  # A wrapper's trace serves no other labels anyway.
            return self.labels
        readable = itertools.compress(self.label_list, readable_labels(self.key))
        return self.label_pattern, *readable

    @functools.cached_property
    def outline(self) -> Hashable:
        return intern((self.key, outline_of(self.statics)))

    def adopt_snapshots(self, other: "Body") -> None:
        """Shares the snapshots of an equal block, if it has the very same statics."""
        if _are_same(self.statics, other.statics):
            self.snapshots = {
                traced: kept
                for traced, kept in other.snapshots.items()
                if not (kept.hidden or kept.names_variables)
            }

    def current_snapshot(self, traced: TracedCode) -> Snapshot:
        """A snapshot of the body's statics and of what its code names, as of now."""
        kept = self.snapshots.get(traced)
        if kept and kept.guard.is_intact():
            return kept
        new = self.new_snapshot(traced, self.variable_indices)
        self._last_arguments.pop(traced, None)
        if kept or len(self.snapshots) >= _MAX_SNAPSHOTS:
            # The other snapshots may be keeping replaced objects alive.
            self.snapshots = {}
            self._last_arguments = {}
        if self.is_transient or not (new.tracer_origins or is_redirecting()):
            self.snapshots[traced] = new
        return new

    def new_snapshot(self, traced: TracedCode, indices: Numbers) -> Snapshot:
        make = functools.partial(self._snapshot, traced, indices)
        if self._is_region and traced is NO_CODE:
            return region_snapshot(self.key, self.statics, make)
        return make()

    def _snapshot(self, traced: TracedCode, indices: Numbers) -> Snapshot:
        return Snapshot(
            self.statics,
            self.classes,
            indices,
            traced,
            uses=_uses_of_statics(self.key.value, traced),
            closed=self.blocks.closed_blocks() if self.blocks else (),
        )

    def argument_snapshot(
        self, flat: Flattener, specs: Specs, indices: Numbers, parent: Snapshot
    ) -> Snapshot:
        """A snapshot of the arguments' statics. A loop tends to pass the same ones."""
        traced = parent.traced
        inputs = [parent, *flat.kinds, *flat.statics]
        if last := self._last_arguments.get(traced):
            kept, kept_specs, kept_inputs = last
            if _are_same(inputs, kept_inputs) and kept.guard.is_intact():
                if not traced.functions or specs == kept_specs:  # They name the fields.
                    return kept
        classes = [kind.cls for kind in flat.kinds]
        uses = _uses_of_statics(specs, traced)
        new = Snapshot(flat.statics, classes, indices, traced, parent, uses=uses)
        self._last_arguments.pop(traced, None)
        # Arrays and variables are not kept: the caller may be about to drop them.
        is_light = not (new.has_data or _may_have_unread_data(new))
        if is_light and parent is self.snapshots.get(traced):
            self._last_arguments[traced] = new, specs, inputs
        return new


def _may_have_unread_data(snapshot: Snapshot) -> bool:
    """Whether a function that has not run holds values, which were not looked at."""
    idle = snapshot.search.idle.values()
    return any(reach.captures_values(x) for functions in idle for x in functions)


def _are_same(news: Sequence[object], olds: Sequence[object]) -> bool:
    """Identity, except for the tuples that a flatten function makes on every call."""
    return len(news) == len(olds) and all(
        new is old or (type(new) is type(old) is tuple and _are_same(new, old))
        for new, old in zip(news, olds, strict=True)
    )


def _uses_of_statics(specs: Specs, traced: TracedCode) -> list[Uses | None]:
    """What the code does with each static in some trees, going by its field's name."""
    if not traced.functions:
        return []
    known: dict[int, list[Uses | None]] = {}  # Equal blocks share a spec.

    @functools.cache
    def of_field(cls: type, step: str, *, is_static: bool) -> Uses | None:
        if cls.__module__ in ("builtins", "collections"):
            return traced.uses_of(None)
        name = step.removeprefix(".")
        library_bases = [base for base in cls.__mro__ if not traced.follows_class(base)]
        is_librarys = cls in library_bases or any(
            name in getattr(base, "__annotations__", ()) for base in library_bases
        )
        if is_librarys or not name.isidentifier():
            return None  # A library reads it, and we do not see how.
        # `jax.tree.leaves` reaches a field that is not static, without naming it.
        uses = traced.uses_of(name, is_field=True)
        return uses if uses or is_static else traced.uses_of(None)

    def below(spec: Spec) -> list[Uses | None]:
        if spec is STATIC:
            return [traced.uses_of(None)]
        if type(spec) is not NodeSpec:
            return []
        if id(spec) in known:
            return known[id(spec)]
        cls = spec.kind.cls
        uses = []
        for step, static in paths.statics_of(spec):
            if static is STATIC:
                uses.append(of_field(cls, step, is_static=True))
        steps = spec.kind.child_steps or [""] * len(spec.children)
        for step, child in zip(steps, spec.children, strict=True):
            if child is STATIC:
                uses.append(of_field(cls, step, is_static=False))
            else:
                uses += below(child)
        known[id(spec)] = uses
        return uses

    return [uses for spec in specs for uses in below(spec)]


def outline_of(statics: Sequence[object]) -> tuple[object, ...]:
    """Enough about some statics to tell, as a rule, whose code will run."""
    return tuple([x.__code__ if type(x) is FunctionType else type(x) for x in statics])


def capture_body(
    tree: object,
    regions: Regions | OwnRegions,
    mode: Mode,
    *,
    is_kept: bool = False,
    likely: Pattern | None = None,
) -> tuple[Body, Arrays]:
    """A new capture of `tree`, and its arrays. It takes longer if it `is_kept`."""
    if mode is Mode.REGION:
        flat: Flattener = RegionFlattener()
    elif is_kept:
        flat = Recorder(mode, tree)
    else:
        flat = QuickFlattener(mode, tree)
    return Body(tree, regions, flat, likely), tuple(flat.arrays)

"""Keys static objects, globals and closure cells by their content.

JAX keys a trace by the identity or hash of such objects, and so misses a change in
place. A snapshot gives each a stamp instead: a hashable copy of its content.
"""

import types
from collections.abc import Sequence
from typing import NamedTuple

import jax

from .._tree.build import Repeats
from .._tree.flatten import Numbers
from .._tree.specs import Spec, atom
from . import code, environment, frameworks, libraries, stamps
from .bytecode import Uses, nested_in
from .guard import Guard
from .readers import same
from .spans import Span, positions_outside
from .stamper import Stamper
from .stamps import Identity, Location, Origin, Stamp
from .traced_code import ALL_CLOSURES, Functions, Home, TracedCode

Overlap = tuple[tuple[int, Location], ...]
"""The positions of a call's objects that code can also reach, and by which way."""
SnapshotKey = stamps.Interned[tuple[tuple[Origin, Stamp], ...]]
"""The origin and the stamp of each entry of a snapshot."""


class Snapshot(Stamper):
    """The content of some static objects, and of all that the traced code names.

    `key` is equal for equal content, and `guard` says whether the key still holds.

    Args:
        statics: The objects. They become the entries 0, 1, ...
        classes: The types of the tree's nodes, whose methods may run.
        tree_variables: The variables that are traced, from id to index.
        traced: The code whose reads count.
        parent: A snapshot that this one continues. Its objects are not read again.
        log: What to record the reads on, for a snapshot that is not to be a key.
        uses: What the code does with each static. By default it reads all of each.
        closed: The closed blocks among the statics. Each has a snapshot already, and
            becomes one entry.
    """

    def __init__(
        self,
        statics: Sequence[object],
        classes: Sequence[type],
        tree_variables: Numbers,
        traced: TracedCode,
        parent: "Snapshot | None" = None,
        *,
        log: Guard | None = None,
        uses: Sequence[Uses | None] = (),
        closed: Sequence["ClosedBlock"] = (),
    ) -> None:
        super().__init__(tree_variables, traced, parent, log or Guard())
        self.body_overlap: Overlap | None = None  # `Call.sharing` caches it here.
        self.closed = closed
        self._has_replaced_methods = False
        spans = [block.span.statics for block in closed]
        for index in positions_outside(spans, len(statics)):
            value = statics[index]
            use = uses[index] if uses else None
            location = self.locations.get(id(value))
            if location and callable(value) and id(value) not in self._partial:
                self.entries[index] = location  # Every block has the same functions.
            elif use is not None or not self._enter_axes(index, value):
                self.enter(index, value, use)
        if log is None:  # A change that the code makes there is found by its own route.
            self._enter_blocks(closed)
        self._enter_classes(classes)
        if parent is None:
            self.entries.update(environment.stamps_of(traced.environment, self.guard))
            # Before a trace, it is not known which libraries' code will run.
            for framework in frameworks.loaded() if log else traced.frameworks:
                self._enter_settings(framework)
        self.catch_up()
        if log is None:
            self.key = stamps.intern(tuple(self.entries.items()))

    def _enter_blocks(self, closed: Sequence["ClosedBlock"]) -> None:
        for block in closed:
            if block.span.statics:
                self.entries[block.span.statics.start] = block.snapshot.key
                self.guard.include(block.snapshot.guard)

    def _enter_settings(self, framework: frameworks.Framework) -> None:
        settings = framework.settings()
        self.enter(f"{framework.title}'s interceptors and modes", settings)
        self.guard.probe(framework, lambda: same(framework.settings(), settings))

    def _enter_classes(self, classes: Sequence[type]) -> None:
        """Enters the user's classes, and the methods that come from libraries' ones."""
        for cls in classes:
            if self.traced.follows_class(cls):
                self.enter(f"class {cls.__qualname__}", cls)
            elif not code.is_stock(cls.__module__):
                self.runs_user_code = True
        if library_bases := libraries.bases_of(classes):
            methods = libraries.methods_of(library_bases, self.guard)
            self.entries[libraries.METHODS] = methods.stamp
            self._has_replaced_methods = bool(methods.replaced)
            for origin, value in methods.replaced:
                self.enter(origin, value)

    @property
    def reaches_nodes(self) -> bool:
        """Whether the user's code can get at nodes that it is not handed."""
        return self.names_variables or self._has_replaced_methods

    def catch_up(self) -> None:
        """Enters what the search has left to find."""
        for origin, value, uses, is_stock in self.search.run():
            if is_stock and callable(value) and libraries.is_stock(value):
                self.entries[origin] = Identity(value)
            else:
                self.enter(origin, value, uses)

    def include_reachable(self, unnamed_methods: bool) -> Functions:
        """Assumes that every function in reach will run, and returns them all."""
        search = self.search
        included: dict[tuple[types.CodeType, Home], None] = {}
        while search.idle or (unnamed_methods and search.idle_methods):
            idle = search.idle | (search.idle_methods if unnamed_methods else {})
            for function, *_ in idle.values():
                for part in nested_in(function.__code__):
                    home = search.include(part, function.__globals__)
                    included[part, home] = None
            self.catch_up()
        return included


class BlockKind(NamedTuple):
    """What closed blocks have in common if they differ only in arrays and labels."""

    spec: stamps.Interned[Spec]
    statics: SnapshotKey
    equal_labels: tuple[int, ...]  # A number for each label, the same for equal ones.
    repeats: Repeats  # Which of its own nodes and arrays are one object.


class ClosedBlock(NamedTuple):
    """A block of stock code and variables, whose parents are stock layers too.

    Attributes:
        span: Its share of the flattened body.
        snapshot: A snapshot of its statics alone.
        kind: One object for all the blocks of its kind.
    """

    span: Span
    snapshot: Snapshot
    kind: stamps.Interned[BlockKind]


def tracers_in(values: Sequence[object]) -> list[jax.core.Tracer]:
    """The tracers that some values hold, in containers, attributes and closures."""
    snapshot = Snapshot(values, (), {}, ALL_CLOSURES)
    return [x for x in snapshot.by_identity if isinstance(x, jax.core.Tracer)]


def holds_tracer(values: Sequence[object]) -> bool:
    return not all(map(atom, values)) and bool(tracers_in(values))


def reachable_code(functions: Sequence[object], packages: frozenset[str]) -> Functions:
    """The user's code among some functions, and all of it that they might call."""
    snapshot = Snapshot(functions, (), {}, TracedCode({}, packages))
    return snapshot.include_reachable(unnamed_methods=False)

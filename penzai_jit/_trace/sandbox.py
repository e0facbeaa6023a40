"""A private copy of a call, which can be run without touching the user's variables."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
from penzai import pz

from .._base.aliases import Arrays
from .._base.context import is_transformed
from .._base.sequences import are_identical
from .._signature.call import Call
from .._signature.snapshot import ClosedBlock, Snapshot, holds_tracer
from .._signature.spans import positions_outside
from .._signature.stamps import Origin
from .._tree import patches, variables
from .._tree.build import Builder, SharingBuilder, block_makers, maker_of
from .._tree.flatten import Flattener, Mode, Numbers
from .._tree.places import Place
from .._tree.redirects import Redirects, Target
from .._tree.specs import Spec
from .._tree.variables import Variable
from .isolation import with_private_modules
from .restoring import on_exit, restoring
from .stand_ins import PendingWrite, StandIn, Unbuilt, spec_with_stand_ins

T = TypeVar("T")


def _flattened(value: object) -> tuple[Spec, Flattener]:
    flat = Flattener()
    return flat.tree(value), flat


class _Tracked:
    """A variable and what it held when the run began, to tell if it was written."""

    __slots__ = ("_flat", "_value", "kind", "var")

    def __init__(self, var: Variable, kind: variables.VariableKind) -> None:
        self.var = var
        self.kind = kind
        self._value = None if kind.updates else kind.read(var)
        # A container could change in place, so it is flattened now. An array cannot.
        is_array = isinstance(self._value, (pz.nx.NamedArray, jax.core.Tracer))
        self._flat = None if is_array else _flattened(self._value)

    def first_arrays(self) -> Arrays:
        """The arrays of its value when the run began."""
        _, flat = self._flat or _flattened(self._value)
        return flat.arrays

    def first(self) -> object:
        """Its value when the run began."""
        if self._flat is None:
            return self._value
        spec, flat = self._flat
        return maker_of(spec)(Builder(flat.arrays, flat.statics, flat.labels))

    def was_written(self) -> bool:
        value = self.kind.read(self.var)
        if self._flat is None and value is self._value:
            return False
        spec, flat = self._flat or _flattened(self._value)
        new_spec, new = _flattened(value)
        return (
            new_spec != spec
            or new.labels != flat.labels
            or not are_identical(new.arrays + new.statics, flat.arrays + flat.statics)
        )

    def updates(self) -> Sequence[variables.Update]:
        kind = self.kind
        var = self.var
        if kind.updates:
            return kind.updates(var)
        return [variables.Update(kind.read(var))] if self.was_written() else []


class _BodyBuilder(SharingBuilder):
    """Builds a body with stand-ins, and leaves the numbers of their parts unused."""

    stand_ins: Iterator[StandIn]

    def next_stand_in(self) -> StandIn:
        stand_in = next(self.stand_ins)
        span = stand_in.block.span
        self.variables += [None] * len(span.variables)
        self.objects += [None] * len(span.objects)
        return stand_in


def _without(items: Sequence[T], spans: Iterable[range]) -> list[T]:
    return [items[position] for position in positions_outside(spans, len(items))]


class Sandbox:
    """The body and arguments of `call`, rebuilt around `arrays` and new variables.

    The objects at the `pinned` positions are not rebuilt. A variable is *hidden* if the
    code reaches it only by a global or a closure, and not through the call's trees.

    The `unbuilt` blocks get stand-ins, and have None in `arrays`. If one has to be
    built after all, `fetch` is asked for the arrays at its positions.

    Attributes:
        body: The copy of the body.
        args: The copies of the positional arguments.
        kwargs: The copies of the keyword arguments.
        objects: The counterpart of each of the call's objects.
        values: By number, the copy of each variable, with its first value.
        watch: Watches the copies of the call's objects, and then of its variables.
        hidden: What the run uses for each hidden variable and its origin, by its id.
        hidden_writes: The hidden variables that the run has written.
    """

    def __init__(
        self,
        call: Call,
        arrays: Arrays,
        pinned: Collection[int] = (),
        *,
        unbuilt: Sequence[Unbuilt] = (),
        fetch: Callable[[range], Arrays] | None = None,
    ) -> None:
        self._call = call
        self._fetch = fetch
        self._stand_ins = [
            StandIn(
                block, path, meets_user_code=call.runs_user_code(), build=self._build
            )
            for block, path in unbuilt
        ]
        spans = [block.span for block, _ in unbuilt]
        body = call.body
        sharing = call.sharing()
        originals = call.objects()
        statics = body.tree_statics + call.flat.statics
        if sharing and call.flat.mode is not Mode.REGION:
            statics = with_private_modules(statics)
        labels = body.label_list + call.flat.labels
        if spans:
            arrays = _without(arrays, (span.arrays for span in spans))
            statics = _without(statics, (span.statics for span in spans))
            labels = _without(labels, (span.labels for span in spans))
        builder = _BodyBuilder(arrays, statics, labels)
        builder.stand_ins = iter(self._stand_ins)
        repeats = sharing.in_body.value + sharing.in_arguments if sharing else ()
        builder.share(repeats, earlier=(), fixed={i: originals[i] for i in pinned})
        self.body = maker_of(spec_with_stand_ins(call, unbuilt), block_makers())(
            builder
        )
        arguments = tuple(maker_of(spec)(builder) for spec in call.arguments.specs)
        self.args = arguments[: len(call.args)]
        self.kwargs = dict(zip(call.kwargs, arguments[len(call.args) :], strict=True))
        self.objects = builder.objects
        self.values: dict[int, _Tracked] = {}
        self._track(builder, first=0)

        watched: list[object] = []
        if sharing:  # Stock code changes nothing in place.
            watched = self._objects_to_watch(originals, pinned) + builder.variables
        self.watch = patches.Watch(watched)
        self.hidden: dict[int, tuple[_Tracked, Origin]] = {}
        self.hidden_writes: list[tuple[Variable, Origin]] = []
        self._originals: dict[int, Variable] = {}  # The hidden variables, by id.
        self._redirects = Redirects()

    def let_go(self) -> None:
        """Breaks the cycle through the stand-ins, which would keep the call alive."""
        for stand_in in self._stand_ins:
            vars(stand_in).clear()

    def _track(self, builder: SharingBuilder, *, first: int) -> None:
        """Adds a builder's variables to `values`, numbered from `first`."""
        numbered = enumerate(builder.variables, first)
        built = [(number, var) for number, var in numbered if var is not None]
        for (number, var), kind in zip(built, builder.kinds, strict=True):
            self.values[number] = _Tracked(var, kind)

    def _build(
        self, block: ClosedBlock, writes: Sequence[PendingWrite]
    ) -> tuple[object, Arrays]:
        """A closed block's copy, and its arrays. None of the user's code gets it."""
        assert self._fetch is not None
        body = self._call.body
        span = block.span
        arrays = self._fetch(span.arrays)
        builder = SharingBuilder(
            arrays,
            statics=body.statics[span.statics.start : span.statics.stop],
            labels=body.label_list[span.labels.start : span.labels.stop],
        )
        builder.share((), earlier=(), fixed={})
        copy = maker_of(span.spec, block_makers())(builder)
        self._track(builder, first=span.variables.start)
        for write in writes:
            write.kind.write(self.values[write.number].var, write.value)
        return copy, arrays

    def pending_writes(self, inputs: Sequence[object]) -> list[PendingWrite]:
        """The run's writes in order. `inputs` are what it had for the call's arrays."""
        writes = [write for stand_in in self._stand_ins for write in stand_in.writes]
        positions = {id(x): i for i, x in enumerate(inputs) if x is not None}
        for number, tracked in self.values.items():
            for value, time in tracked.updates():
                olds = [] if tracked.kind.is_effect else tracked.first_arrays()
                old_inputs = [positions[id(x)] for x in olds if id(x) in positions]
                writes.append(
                    PendingWrite(number, tracked.kind, value, old_inputs, time)
                )
        return sorted(writes, key=lambda write: (write.time, write.number))

    def _built_variable(self, stand_in: StandIn, number: int) -> Variable:
        stand_in.opened()
        return self.values[number].var

    def _redirect_targets(self) -> list[tuple[Variable, Target]]:
        """Each standard variable of the call, with its copy."""
        targets: dict[int, Target] = {
            number: functools.partial(self._built_variable, stand_in, number)
            for stand_in in self._stand_ins
            for number in stand_in.block.span.variables
        }
        targets |= {number: tracked.var for number, tracked in self.values.items()}
        return [
            (var, targets[number])
            for number, var in enumerate(self._call.variables())
            if variables.is_standard(var)
        ]

    def _objects_to_watch(
        self, originals: Sequence[object], pinned: Collection[int]
    ) -> list[object]:
        """The copies of the call's objects, with None for each that needs no watch."""
        # A variable's value is written back whole, but a side input's never is.
        effect_values = [
            tracked.kind.read(tracked.var)
            for tracked in self.values.values()
            if tracked.kind.updates
        ]
        in_effects = {id(place.node) for place in Place(effect_values).walk()}
        watched = [
            copy if original is not None or id(copy) in in_effects else None
            for copy, original in zip(self.objects, originals, strict=True)
        ]
        for position in pinned:
            watched[position] = None
        return watched

    def protect(self, snapshot: Snapshot) -> None:
        """Makes the hidden variables that a snapshot has found keep their values."""
        for var, origin in snapshot.hidden:
            if id(var) in self.hidden:
                continue
            used = _Tracked(var, variables.kind_of(var))
            if variables.is_standard(var):
                copy = variables.split_variable(var).join([used.first()])
                used = _Tracked(copy, used.kind)
                self._redirects.add([(var, copy)])
            self._originals[id(var)] = var
            self.hidden[id(var)] = (used, origin)

    def isolated(self, function: Callable[[], T]) -> T:
        """Calls `function` while each variable acts as its copy.

        Code that reaches a variable through a global or a closure holds the original.
        """
        call = self._call
        numbers: Numbers = {}
        if call.runs_user_code() or any(x.names_variables for x in call.snapshots()):
            numbers = {id(var): number for number, var in enumerate(call.variables())}

        def run() -> T:
            on_exit(self._find_hidden_writes, numbers)
            on_exit(self._redirects.close)
            self._redirects.add(self._redirect_targets() if numbers else [])
            return function()

        return restoring(run)

    def _find_hidden_writes(self, numbers: Numbers) -> None:
        """Fills `hidden_writes`, and undoes the writes that reached an original."""
        for key, (used, origin) in self.hidden.items():
            var = self._originals[key]
            is_written = used.was_written()
            if is_written and used.var is var:  # This kind cannot act as a copy.
                # During a trace, a real value may be another thread's, and stays.
                is_written = holds_tracer([used.kind.read(var)]) or not is_transformed()
                if is_written:
                    used.kind.write(var, used.first())
            copy = self.values.get(numbers.get(key, -1))
            if is_written or (copy and copy.was_written()):
                self.hidden_writes.append((var, origin))

    def run(self) -> object:
        """Runs the copy eagerly."""

        def run() -> object:
            for snapshot in self._call.snapshots():
                self.protect(snapshot)
            return self.body(*self.args, **self.kwargs)

        return self.isolated(run)

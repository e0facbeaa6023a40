"""What a trace returned and wrote, and how to make it again from new arrays."""

import copy
import functools
import operator
import types
from collections.abc import Container, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .._base.aliases import Arrays
from .._signature.call import Call
from .._signature.snapshot import Snapshot
from .._signature.spans import Span
from .._signature.stamps import Location, Origin
from .._signature.traced_code import ALL_CLOSURES
from .._tree import paths
from .._tree.build import (
    Builder,
    Maker,
    Repeats,
    SharingBuilder,
    array_of,
    maker_of,
    numbered,
    repeats_in,
)
from .._tree.flatten import Flattener, Mode, RegionFlattener
from .._tree.nodes import new
from .._tree.patches import IN_PLACE, Changes
from .._tree.specs import STATIC, ArraySpec, Spec
from .._tree.variables import Variable, VariableKind
from .sandbox import Sandbox
from .stand_ins import PendingWrite

_UNREACHABLE = """\
The layer at {} changes {} in place, and Jitted cannot carry that change out of the \
compiled program. Nothing has been changed.
Return the new value, or keep it in a variable."""

_shape_and_dtype = operator.attrgetter("shape", "dtype")

_ContainerSlot = tuple[Any, Hashable]
"""A container of the user's, and a key at which a trace has left a tracer in it."""


class Write(NamedTuple):
    """A change that is due to a variable, an effect or, `IN_PLACE`, to a node."""

    kind: VariableKind
    var: Variable
    value: object


class _Written(NamedTuple):
    """One write that a trace makes: where it goes, and the spec of the new value."""

    number: int  # A variable's, or for a node `~position` among the call's objects.
    kind: VariableKind
    spec: Spec


class EscapedTracerError(TypeError):
    """A result holds a traced array where we cannot put the real one back."""


class _Reference:
    """Stands for a static of the call. A later call gets its own, equal one back."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def __call__(self) -> None:
        """Lets this take a function's place in a copy of a `functools.partial`."""


class _ResultFlattener(Flattener):
    """Leaves as a static a variable that is reached only by a global or closure."""

    hidden: Container[int]  # The ids of those variables.
    matches = False

    def variable(self, var: Variable) -> Spec:
        return self.static(var) if id(var) in self.hidden else super().variable(var)


class _RegionResultFlattener(_ResultFlattener, RegionFlattener):
    """Flattens a region's result, in which a node with nothing traced is a static."""


def _returnable(call: Call) -> Sequence[object]:
    """The objects that a result may hold as they are. Others come back as copies.

    A NumPy input must come back as a JAX array, and so must a list that holds one.
    """
    flat = call.flat
    if flat.mode is Mode.REGION:
        return call.objects()
    is_exact = flat.mode is Mode.CALL and not flat.has_copies
    return flat.objects if is_exact else [None] * len(flat.objects)


def _changes_in_place(call: Call, sandbox: Sandbox, path: str) -> dict[int, Changes]:
    """What the run did to the sandbox's nodes and variables, by `_Written.number`."""
    by_number = {}
    objects = call.objects()
    for position, changes in sandbox.watch.changes().items():
        if changes and position >= len(objects):  # The variables follow the objects.
            by_number[position - len(objects)] = changes
            continue
        original = objects[position]
        if original is None:
            name = type(sandbox.objects[position]).__name__
            what = f"a {name} in a V1 effect's value"
            raise TypeError(_UNREACHABLE.format(path, what))
        if changes is None:
            what = call.describe_object(original, path)
            raise TypeError(_UNREACHABLE.format(path, what))
        by_number[~position] = changes
    return by_number


def _result_flattener(
    call: Call, sandbox: Sandbox, copies: Container[int]
) -> _ResultFlattener:
    """A flattener that knows the call's variables, and the ids of its `copies`."""
    known = {id(tracked.var): index for index, tracked in sandbox.values.items()}
    known |= {id(var): index for index, var in enumerate(call.variables())}
    first = len(call.variables())
    flat: _ResultFlattener
    if call.flat.mode is Mode.REGION:
        flat = _RegionResultFlattener(known, first, copied=lambda: copies)
    else:
        flat = _ResultFlattener(known, first)
    flat.hidden = sandbox.hidden
    return flat


class Results:
    """The layout of a trace's outputs, by which each call makes its result and writes.

    The outputs are the arrays of the writes, then those that are stored in the user's
    containers, and then those of the result. `flatten` and `detach` record the layout
    while tracing. `build` and `deliver` use it on every call.

    Attributes:
        spec: The spec of the result.
        writes: The writes to variables and effects in order, and then those in place.
        labels: The labels in the result and the writes.
        written_count: How many outputs come before the result's.
        edited: The positions of the call's nodes that are changed in place.
        donations: From each input of old state to the output that could replace it.
        replaced: The inputs of all the variables that are written.
        state_outputs: The outputs for state variables.
    """

    def __init__(self) -> None:
        self.spec: Spec = STATIC
        self.writes: list[_Written] = []
        self.labels: list[Hashable] = []
        self.written_count = 0
        self.edited: list[int] = []
        self.donations: dict[int, int] = {}
        self.replaced: set[int] = set()
        self.state_outputs: list[int] = []
        self._old_inputs: list[Sequence[int]] = []  # For each write to a variable.
        self._slots: Sequence[_ContainerSlot] = ()
        self._has_aliases = False  # Whether the result holds a variable of the call.
        self._slot_specs: list[Spec] = []
        self._repeats: Repeats = ()  # Which objects must come back as one.
        self._statics: list[object] = []
        self._references: list[_Reference] = []
        # What a copy of the statics shares with them. None if no copy is needed.
        self._uncopied: list[object] | None = None

    def flatten(
        self,
        call: Call,
        sandbox: Sandbox,
        *,
        inputs: Sequence[object],
        result: object,
        slots: Sequence[_ContainerSlot],
        path: str,
    ) -> Arrays:
        """Records the layout at the end of a trace, and returns the trace's outputs.

        Args:
            call: The call that was traced.
            sandbox: The copy of it that ran.
            inputs: The tracers that stood for the call's arrays.
            result: What the body returned.
            slots: Where it has left tracers in the user's containers.
            path: The body's path, for errors.
        """
        is_region = call.flat.mode is Mode.REGION
        changes = _changes_in_place(call, sandbox, path)
        self.edited = [~number for number in changes if number < 0]
        self._slots = slots

        # The copies that, if the result holds them, come back as their originals.
        start = 0 if is_region or self.edited else len(call.body.objects)
        pairs = zip(sandbox.objects[start:], call.objects()[start:], strict=True)
        copies = [None if original is None else copy for copy, original in pairs]
        numbers = numbered(copies)

        flat = _result_flattener(call, sandbox, numbers)
        for write in sandbox.pending_writes(inputs):
            self._add_write(flat, call, write)
        for number, change in changes.items():
            self.writes.append(_Written(number, IN_PLACE, flat.tree(change)))
        self._slot_specs = [flat.tree(owner[key]) for owner, key in slots]
        self.written_count = len(flat.arrays)
        self.spec = flat.tree(result)
        self._statics = flat.statics
        self.labels = flat.labels
        self._has_aliases = bool(flat.aliases)
        self._repeats = repeats_in(flat.objects, numbers, len(copies))
        return flat.arrays

    def _add_write(self, flat: Flattener, call: Call, write: PendingWrite) -> None:
        """Records a write to a variable or an effect, and what it could donate."""
        number, kind, value, old_inputs, _ = write
        start = len(flat.arrays)
        spec = flat.value(call.variable(number), value)
        self.writes.append(_Written(number, kind, spec))
        self._old_inputs.append(old_inputs)
        if kind.is_effect or call.flat.mode is Mode.REGION:  # These are never donated.
            return
        self.replaced.update(old_inputs)
        if not kind.is_state:
            return
        outputs = list(range(start, len(flat.arrays)))
        self.state_outputs += outputs
        # Each old array is paired with the first free output of its type.
        for position in old_inputs:
            old = call.arrays[position]
            if not _is_worth_donating(old):
                continue
            for output in outputs:
                if _shape_and_dtype(flat.arrays[output]) == _shape_and_dtype(old):
                    outputs.remove(output)
                    self.donations[position] = output
                    break

    def detach(self, call: Call, path: str) -> None:
        """Lets go of the call's own objects, once its last snapshot has been taken.

        A static that came in with the call is returned as the next call's counterpart.
        A mutable one that the trace made is copied each time, as callers may edit it.
        """
        if not self._statics:
            return
        snapshot = Snapshot(self._statics, (), {}, ALL_CLOSURES, call.last_snapshot)
        for origin in snapshot.tracer_origins:
            if isinstance(origin, int) or origin.startswith("closure"):
                raise self._escaped_tracer(origin, path)
        fetch = call.last_snapshot.fetch
        shared_types = (type, types.ModuleType)
        references = {
            key: _Reference(location)
            for key, location in snapshot.in_parent.items()
            if not isinstance(fetch(location), shared_types)
        }
        self._references = list(references.values())
        uncopied = {
            id(item): item for item in snapshot.by_identity + snapshot.by_equality
        }
        if references or any(id(x) not in uncopied for x in snapshot.objects.values()):
            self._uncopied = list(uncopied.values())
            self._statics = copy.deepcopy(self._statics, uncopied | references)

    def _escaped_tracer(self, origin: Origin, path: str) -> EscapedTracerError:
        what = origin
        if isinstance(origin, int):
            specs = [x.spec for x in self.writes] + self._slot_specs
            roots = [("a value that it stored", spec) for spec in specs]
            place = paths.static_paths([*roots, ("result", self.spec)])[origin]
            what = f"{place}, a {type(self._statics[origin]).__name__},"
        return EscapedTracerError(
            f"The layer at {path} returned an array where JAX cannot find it: {what} "
            "is not a pytree.\nReturn arrays in a tuple, a dict or a pytree dataclass "
            "(`@pz.pytree_dataclass`, `eqx.Module`)."
        )

    def build(
        self, call: Call, outputs: Iterable[object], *, will_write: bool = False
    ) -> tuple[Any, list[Write]]:
        """Returns a call's result, and the writes that are due.

        Only if the caller `will_write` may the result hold nodes that the trace edits.
        """
        statics = self._statics
        if self._uncopied is not None:
            memo = {id(item): item for item in self._uncopied}
            for reference in self._references:
                memo[id(reference)] = call.last_snapshot.fetch(reference.location)
            statics = copy.deepcopy(statics, memo)
        if self._repeats:
            objects = call.objects() if self.edited else _returnable(call)
            if self.edited and not will_write:  # The originals will lack the changes.
                objects = [None] * len(objects)
            sharing = SharingBuilder(outputs, statics, self.labels, call.variables())
            builder: Builder = sharing.share(self._repeats, earlier=objects, fixed={})
        else:
            builder = Builder(outputs, statics, self.labels, call.variables())
        make_result, write_makers = self._makers
        nodes = call.objects() if self.edited else ()
        variables = builder.variables
        writes = [
            new(Write, (kind, variables[i] if i >= 0 else nodes[~i], make(builder)))
            for i, kind, make in write_makers
        ]
        for (owner, key), spec in zip(self._slots, self._slot_specs, strict=True):
            owner[key] = maker_of(spec)(builder)
        return make_result(builder), writes

    @functools.cached_property
    def _makers(self) -> tuple[Maker, list[tuple[int, VariableKind, Maker]]]:
        """The maker of the result, and the writes with makers in place of specs."""
        writes = [(number, kind, maker_of(spec)) for number, kind, spec in self.writes]
        return maker_of(self.spec), writes

    @property
    def fills_containers(self) -> bool:
        """Whether `build` itself stores values in containers of the user's."""
        return bool(self._slots)

    def has_layout_of(self, other: "Results") -> bool:
        return (
            self.spec == other.spec
            and self.writes == other.writes
            and self._repeats == other._repeats
        )

    @functools.cached_property
    def is_one_array(self) -> bool:
        """Whether a call returns one plain or named array, and writes nothing."""
        return type(self.spec) is ArraySpec and not (
            self.writes or self._repeats or self._slots
        )

    @property
    def needs_no_call(self) -> bool:
        """Whether the outputs alone give the result and all the writes."""
        needs_objects = self._repeats or self._slots or self._has_aliases
        has_only_variables = all(write.kind is not IN_PLACE for write in self.writes)
        return has_only_variables and not (
            needs_objects or self._statics or self.labels
        )

    def of_block(
        self, span: Span, outputs: Arrays
    ) -> tuple[object, list[PendingWrite]]:
        """An equal block's result and writes, if this region `needs_no_call`."""
        builder = Builder(outputs)
        make_result, write_makers = self._makers
        writes = [
            PendingWrite(
                span.variables[number],
                kind,
                make(builder),
                old_inputs=[span.arrays[position] for position in olds],
            )
            for (number, kind, make), olds in zip(
                write_makers, self._old_inputs, strict=True
            )
        ]
        return make_result(builder), writes

    def deliver(self, call: Call, outputs: Sequence[object]) -> object:
        """Writes the variables and returns the result."""
        if self.is_one_array:  # The usual case needs no builder.
            return array_of(self.spec, outputs[0])  # type: ignore[arg-type]
        result, writes = self.build(call, outputs, will_write=True)
        if writes:
            write_all(writes)
        return result


def write_all(writes: list[Write]) -> None:
    """Makes all the writes even if it is interrupted, or none if one is refused."""
    olds = [None if kind.updates else kind.read(var) for kind, var, _ in writes]
    done = 0
    interrupt = None
    while done < len(writes):
        try:
            for kind, var, value in writes[done:]:
                kind.write(var, value)
                done += 1
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and interrupt is None:
                interrupt = error  # The old state may have been donated, so go on.
                continue
            for (kind, var, _), old in zip(writes[:done], olds, strict=False):
                if not kind.updates:
                    kind.write(var, old)
            raise
    if interrupt:
        raise interrupt


def _is_worth_donating(array: jax.Array) -> bool:
    # Donating a counter saves nothing, and would break Penzai's sampler, which keeps
    # the first index of its cache.
    return bool(array.shape) or not jax.dtypes.issubdtype(array.dtype, np.integer)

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

_UNREACHABLE = """\
The layer at {} changes {} in place, and Jitted cannot carry that change out of the \
compiled program. Nothing has been changed.
Return the new value, or keep it in a variable."""

_size_of = operator.attrgetter("shape", "dtype")


class Write(NamedTuple):
    """A change that is due to a variable, an effect or, `IN_PLACE`, to a node."""

    kind: VariableKind
    var: Variable
    value: object


class _Written(NamedTuple):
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

    hidden: Container[int]
    matches = False

    def variable(self, var: Variable) -> Spec:
        return self.static(var) if id(var) in self.hidden else super().variable(var)


class _RegionResultFlattener(_ResultFlattener, RegionFlattener):
    pass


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
    found, objects = {}, call.objects()
    for position, changes in sandbox.watch.changes().items():
        if changes and position >= len(objects):
            found[position - len(objects)] = changes
        elif (original := objects[position]) is None:
            what = (
                f"a {type(sandbox.objects[position]).__name__} in a V1 effect's value"
            )
            raise TypeError(_UNREACHABLE.format(path, what))
        elif changes is None:
            what = call.describe_object(original, path)
            raise TypeError(_UNREACHABLE.format(path, what))
        else:
            found[~position] = changes
    return found


class Results:
    """The layout of a trace's outputs: first what it wrote, then the result."""

    def __init__(self) -> None:
        self.writes: list[_Written] = []
        self.donations: dict[int, int] = {}  # From an input of old state to its output.
        self.replaced: set[int] = set()  # The inputs of all variables that it writes.
        self.state_outputs: list[int] = []  # The outputs for state variables.
        self.written_count = 0  # How many outputs come before the result's.
        self.edited: list[int] = []  # The positions of the nodes changed in place.
        self._slots: Sequence[tuple[Any, Any]] = ()
        self._slot_specs: list[Spec] = []
        self.labels: list[Hashable] = []
        self.spec: Spec = STATIC
        self._repeats: Repeats = ()  # Which objects must come back as one.
        self._statics: list[object] = []
        self._references: list[_Reference] = []
        self._uncopied: list[object] | None = None

    def flatten(
        self,
        call: Call,
        sandbox: Sandbox,
        inputs: Sequence[object],
        result: object,
        slots: Sequence[tuple[Any, Any]],
        path: str,
    ) -> Arrays:
        """Records the layout at the end of a trace, and returns the trace's outputs.

        `slots` are containers of the user's, with keys at which they now hold tracers.
        """
        known = {id(value.var): index for index, value in enumerate(sandbox.values)}
        known |= {id(var): index for index, var in enumerate(call.variables())}
        is_region = call.flat.mode is Mode.REGION
        changes = _changes_in_place(call, sandbox, path)
        self.edited, self._slots = [~number for number in changes if number < 0], slots
        start = 0 if is_region or self.edited else len(call.body.objects)
        pairs = zip(sandbox.objects[start:], call.objects()[start:], strict=True)
        given = [None if original is None else copy for copy, original in pairs]
        numbers = numbered(given)
        flat = _ResultFlattener(known, len(sandbox.values))
        if is_region:
            flat = _RegionResultFlattener(known, len(sandbox.values), lambda: numbers)
        flat.hidden = sandbox.hidden
        positions = {id(array): position for position, array in enumerate(inputs)}
        updates = [
            (update.time, index, update.value)
            for index, value in enumerate(sandbox.values)
            for update in value.updates()
        ]
        for _, index, update in sorted(updates, key=lambda item: item[0]):
            value, start = sandbox.values[index], len(flat.arrays)
            spec = flat.value(value.var, update)
            self.writes.append(_Written(index, value.kind, spec))
            if value.kind.is_effect or is_region:  # These are never donated.
                continue
            olds = value.first_arrays()
            self.replaced.update(positions[id(old)] for old in olds)
            if value.kind.is_state:
                outputs = list(range(start, len(flat.arrays)))
                self.state_outputs += outputs
                for old in filter(_is_worth_donating, olds):
                    like = _size_of(old)
                    fits = (i for i in outputs if _size_of(flat.arrays[i]) == like)
                    if (output := next(fits, None)) is not None:
                        outputs.remove(output)
                        self.donations[positions[id(old)]] = output
        for number, change in changes.items():
            self.writes.append(_Written(number, IN_PLACE, flat.tree(change)))
        self._slot_specs = [flat.tree(owner[key]) for owner, key in slots]
        self.written_count = len(flat.arrays)
        self.spec = flat.tree(result)
        self._statics, self.labels = flat.statics, flat.labels
        self._repeats = repeats_in(flat.objects, numbers, len(given))
        return flat.arrays

    def detach(self, call: Call, path: str) -> None:
        """Lets go of the call's own objects, once its last snapshot has been taken.

        A static that came in with the call is returned as the next call's counterpart.
        A mutable one that the trace made is copied each time, as callers may edit it.
        """
        if not self._statics:
            return
        made = Snapshot(self._statics, (), {}, ALL_CLOSURES, call.last_snapshot)
        for origin in made.tracer_origins:
            if isinstance(origin, int) or origin.startswith("closure"):
                raise self._escaped_tracer(origin, path)
        fetch, shared = call.last_snapshot.fetch, (type, types.ModuleType)
        references = {
            key: _Reference(location)
            for key, location in made.in_parent.items()
            if not isinstance(fetch(location), shared)
        }
        self._references = list(references.values())
        uncopied = {id(item): item for item in made.by_identity + made.by_equality}
        if references or any(id(x) not in uncopied for x in made.objects.values()):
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
        self, call: Call, outputs: Iterable[object], will_write: bool = False
    ) -> tuple[Any, list[Write]]:
        """The result, and the writes that are due."""
        statics = self._statics
        if self._uncopied is not None:
            memo = {id(item): item for item in self._uncopied}
            for reference in self._references:
                memo[id(reference)] = call.last_snapshot.fetch(reference.location)
            statics = copy.deepcopy(statics, memo)
        leaves = outputs, statics, self.labels, call.variables()
        builder = Builder(*leaves)
        if self._repeats:
            objects = call.objects() if self.edited else _returnable(call)
            if self.edited and not will_write:  # The originals will lack the changes.
                objects = [None] * len(objects)
            builder = SharingBuilder(*leaves).share(self._repeats, objects, {})
        result, values = self._makers
        nodes, own = call.objects() if self.edited else (), builder.variables
        writes = [
            new(Write, (kind, own[i] if i >= 0 else nodes[~i], make(builder)))
            for i, kind, make in values
        ]
        for (owner, key), spec in zip(self._slots, self._slot_specs, strict=True):
            owner[key] = maker_of(spec)(builder)
        return result(builder), writes

    @functools.cached_property
    def _makers(self) -> tuple[Maker, list[tuple[int, VariableKind, Maker]]]:
        values = [(i, kind, maker_of(spec)) for i, kind, spec in self.writes]
        return maker_of(self.spec), values

    @property
    def fills_containers(self) -> bool:
        """Whether `build` itself stores values in containers of the user's."""
        return bool(self._slots)

    def has_layout_of(self, other: "Results") -> bool:
        own = self.spec, self.writes, self._repeats
        return own == (other.spec, other.writes, other._repeats)

    @functools.cached_property
    def is_one_array(self) -> bool:
        return type(self.spec) is ArraySpec and not (
            self.writes or self._repeats or self._slots
        )

    def deliver(self, call: Call, outputs: Sequence[object]) -> object:
        """Writes the variables and returns the result."""
        if self.is_one_array:  # The usual case needs no builder.
            return array_of(self.spec, outputs[0])  # type: ignore[arg-type]
        result, writes = self.build(call, outputs, True)
        if writes:
            write_all(writes)
        return result


def write_all(writes: list[Write]) -> None:
    """Makes all the writes even if it is interrupted, or none if one is refused."""
    olds = [None if kind.updates else kind.read(var) for kind, var, _ in writes]
    done, interrupt = 0, None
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

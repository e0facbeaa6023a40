"""A private copy of a call, which can be run without touching the user's variables."""

import collections
import contextlib
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import jax
from penzai import pz

from .._base.aliases import Arrays
from .._base.sequences import are_identical
from .._signature import code
from .._signature.call import Call
from .._signature.ledger import Ledger, Reading
from .._signature.snapshot import Snapshot, holds_tracer
from .._signature.stamps import Origin
from .._tree import nodes, redirects, variables
from .._tree.build import Builder, Maker, SharingBuilder, maker_of
from .._tree.flatten import Flattener, is_array
from .._tree.specs import Spec
from .._tree.variables import Variable, is_variable


def _flattened(value: object) -> tuple[Spec, Flattener]:
    flat = Flattener()
    return flat.tree(value), flat


class _Tracked:
    """What a variable held when the run began."""

    __slots__ = ("_flat", "_value", "kind", "var")

    def __init__(self, var: Variable, kind: variables.VariableKind) -> None:
        self.var, self.kind = var, kind
        self._value = None if kind.updates else kind.read(var)
        # An array cannot change in place, and most are never looked at again.
        is_array = isinstance(self._value, (pz.nx.NamedArray, jax.core.Tracer))
        self._flat = None if is_array else _flattened(self._value)

    def first_arrays(self) -> Arrays:
        return (self._flat or _flattened(self._value))[1].arrays

    def first(self) -> object:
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
        kind, var = self.kind, self.var
        if kind.updates:
            return kind.updates(var)
        return [variables.Update(kind.read(var))] if self.was_written() else []


class _SandboxBuilder(SharingBuilder):
    """Also enters the nodes that code could edit in a ledger, outside variables."""

    def __init__(self, *leaves: Iterable[object]) -> None:
        super().__init__(*leaves)
        self.ledger = Ledger()
        self.copies: dict[int, int] = {}  # From the id of each such node to its place.
        self._in_variable = False

    def variable(self, kind: variables.VariableKind, make: Maker) -> Variable:
        # A side input's value is the handler's own object, and never written back.
        outer, self._in_variable = self._in_variable, kind.updates is None
        var = super().variable(kind, make)
        self._in_variable = outer
        return var

    def listed(self, made: Any, kind: nodes.Kind | None) -> object:
        place, node = len(self.objects), cast(Any, super().listed(made, kind))
        if (
            not kind
            or self._in_variable
            or place in self._fixed
            or id(node) in self.copies
        ):
            return node
        self.ledger.origin = place
        if kind is nodes.LIST:
            self.ledger.items(node)
        elif kind.keyed:
            self.ledger.mapping(node)
        # Equinox empties a `State` that has been used, only to catch a second use.
        elif hasattr(node, "__dict__") and not code.is_stock(kind.cls.__module__):
            self.ledger.mapping(vars(node))
        else:
            return node
        self.copies[id(node)] = place
        return node


class Aftermath(NamedTuple):
    """What is kept of a sandbox, whose tracers must not outlive their trace."""

    copies: dict[int, int]  # From the id of each editable copy to its place.
    edited: list[int]  # The places of those that were edited.
    lost: list[int]  # The ones among them that the result does not hold.
    is_stale: bool  # Whether another thread has set a hidden variable meanwhile.


class Sandbox:
    """The body and arguments of `call`, rebuilt around `arrays` and new variables.

    The objects at the `pinned` places are not rebuilt.
    """

    def __init__(
        self, call: Call, arrays: Arrays, pinned: Collection[int] = ()
    ) -> None:
        body, flat, sharing = call.body, call.flat, call.sharing()
        leaves = arrays, body.tree_statics + flat.statics, body.label_list + flat.labels
        self._call, originals = call, call.objects()
        self._builder = builder = (_SandboxBuilder if sharing else SharingBuilder)(
            *leaves
        )
        repeats = sharing.in_body.value + sharing.in_arguments if sharing else ()
        builder.share(repeats, (), {place: originals[place] for place in pinned})
        self.body = maker_of(body.spec)(builder)
        arguments = tuple(maker_of(spec)(builder) for spec in call.arguments.specs)
        self.args = arguments[: len(call.args)]
        self.kwargs = dict(zip(call.kwargs, arguments[len(call.args) :], strict=True))
        self.objects = builder.objects  # The counterparts of the call's.
        self.values = list(map(_Tracked, builder.variables, builder.kinds))

        self.hidden: dict[int, tuple[_Tracked, _Tracked, Origin]] = {}
        """Variables outside the call's trees, and what the run uses in their place."""
        self.hidden_writes: list[tuple[Variable, Origin]] = []
        self._stack = contextlib.ExitStack()

    def guard(self, snapshot: Snapshot) -> None:
        """Makes the hidden variables that a snapshot has found keep their values."""
        for var, origin in snapshot.hidden:
            if id(var) not in self.hidden:
                kind = variables.kind_of(var)
                original = used = _Tracked(var, kind)
                if variables.is_standard(var):
                    copy = variables.split_variable(var).join([original.first()])
                    used = _Tracked(copy, kind)
                    self._stack.enter_context(redirects.redirect([(var, copy)]))
                self.hidden[id(var)] = original, used, origin

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Code may reach any variable by a global or closure, so all act as copies."""
        call, copies = self._call, {}
        if call.runs_user_code() or any(x.names_variables for x in call.snapshots()):
            copies = dict(zip(map(id, call.variables()), self.values, strict=True))
        pairs = [(x, copies[id(x)].var) for x in call.variables() if id(x) in copies]
        try:
            with self._stack:
                standard = [pair for pair in pairs if variables.is_standard(pair[0])]
                self._stack.enter_context(redirects.redirect(standard))
                yield
        finally:
            for key, (original, used, origin) in self.hidden.items():
                is_written = used.was_written()
                if is_written or (key in copies and copies[key].was_written()):
                    self.hidden_writes.append((original.var, origin))
                if is_written and used is original:
                    original.kind.write(original.var, original.first())

    def run(self) -> object:
        """Runs the copy eagerly."""
        with self.guarded():
            for snapshot in self._call.snapshots():
                self.guard(snapshot)
            return self.body(*self.args, **self.kwargs)

    def edited(self) -> list[int]:
        """The places of the copies that the run has changed."""
        found = []
        if isinstance(self._builder, _SandboxBuilder):
            for entry in self._builder.ledger.changes():
                node = self.objects[place := cast(int, entry.origin)]
                if not _has_only_cached(node, entry):
                    found.append(place)
        return found

    def aftermath(self, edited: list[int], returned: Sequence[object]) -> Aftermath:
        kept = set(map(id, returned))
        lost = [i for i in edited if id(self.objects[i]) not in kept]
        # Reading a `defaultdict` adds to it, and nobody will miss that.
        lost = [
            i
            for i in lost
            if not _has_only_defaults(self.objects[i], self._call.objects()[i])
        ]
        is_stale = any(old.was_written() for old, _, _ in self.hidden.values())
        return Aftermath(getattr(self._builder, "copies", {}), edited, lost, is_stale)


def _has_only_cached(node: object, entry: Reading) -> bool:
    """Whether its attributes have only gained cached properties, or been set again."""
    if entry.owner is node:
        return False
    count, new = len(entry.old) // 2, vars(node)
    old: dict[Any, object] = dict(
        zip(entry.old[:count], entry.old[count:], strict=True)
    )
    added = (getattr(type(node), name, None) for name in new.keys() - old.keys())
    return all(isinstance(x, functools.cached_property) for x in added) and all(
        name in new and _are_equal(value, new[name]) for name, value in old.items()
    )


def _has_only_defaults(copy: object, original: Any) -> bool:
    if type(copy) is not collections.defaultdict or copy.default_factory is None:
        return False
    added = [value for key, value in copy.items() if key not in original]
    return bool(added) and not holds_tracer(added)


def _are_equal(a: object, b: object) -> bool:
    """NNX's transformations set every attribute again, some to equal copies."""
    if a is b or type(a) is not type(b) or is_array(a) or is_variable(a):
        return a is b
    if (first := nodes.split(a)) and (second := nodes.split(b)):
        olds, news = ([*x.statics, *x.children] for x in (first, second))
        return len(olds) == len(news) and all(map(_are_equal, olds, news))
    return isinstance(a, Hashable) and a == b

"""Follows the code that runs during a trace: what it can read, and what it changes.

It only looks. Whatever the code does to the user's objects stays done, as it does under
`jax.jit`, and what was changed decides whether the trace may be used again.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import jax
import numpy as np

from .._base import internals
from .._graph.graph import Graph
from .._graph.rules import functions_in
from .._signature import code, environment, foreign_state, frameworks
from .._signature.bytecode import names_in
from .._signature.call import Call
from .._signature.changes import ChangeLog, Mutation
from .._signature.libraries import Memo
from .._signature.search import home_of
from .._signature.snapshot import Snapshot, holds_tracer, reachable_code
from .._signature.stamps import Identity, Origin, Secret
from .._signature.traced_code import NO_CODE, Home, TracedCode
from .._tree import nodes
from .._tree.flatten import Mode
from . import hooks, isolation
from .callbacks import HostCode
from .derivative_rules import RuleInputs
from .listeners import Listener, listeners

T = TypeVar("T")

Update = tuple[int, ...]
"""The positions of the inputs in a statement like `x += y`, the target's first."""


class Observer(Listener):
    """Watches one run of a call's body, which is at `path`.

    Its snapshot grows as functions start, so each object is read before the code that
    names it can change it. A call in which only stock code runs needs none.
    """

    def __init__(self, call: Call, path: str) -> None:
        super().__init__()
        self._call = call
        self._path = path
        self._log = ChangeLog()
        self.snapshot: Snapshot | None = None
        self.inputs: Sequence[object] = ()  # The tracers for the call's arrays.
        self.updates: set[Update] = set()
        self.rules: RuleInputs | None = None  # What the finished graph's rules read.
        # What each rule read at the time when its function was called.
        self.called_rules: list[RuleInputs] = []
        # The code that has run, and the code that may have run without being heard.
        self._heard: dict[tuple[types.CodeType, Home], None] = {}
        self._guessed: dict[tuple[types.CodeType, Home], None] = {}
        self._packages = frozenset[str]()
        self._has_missed = False
        self._took_entropy = False
        # The stamp of each environment variable as it was first read.
        self._environment: dict[str | None, Secret] = {}
        self._outside_read: str | None = None  # Words for the first clock or file read.
        self._named_generators: set[int] = set()  # By id.
        self._settle: Callable[[Snapshot], object] | None = None
        # A wrapper's body is isolated from these, but a region may be part of them.
        is_region = call.flat.mode is Mode.REGION
        self._models_around = isolation.running_models() if is_region else []
        snapshots = call.snapshots()
        if call.runs_user_code() or any(x.hidden or x.effects for x in snapshots):
            # This call must not get the blame for what an earlier call's callback
            # writes, nor raise that callback's error.
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                jax.effects_barrier()
            statics = call.body.statics + call.flat.statics
            classes = call.classes()
            self._packages = _packages_of(statics, classes)
            indices = call.body.variable_indices | call.flat.indices
            traced = TracedCode({}, self._packages)
            closed = call.body_snapshot.closed
            self.snapshot = Snapshot(
                statics, classes, indices, traced, log=self._log, closed=closed
            )
            # Any method of a tensor may draw from these, so no name would show it.
            for generator in foreign_state.torch_generators():
                self._watch_generator(generator, "torch's global generator")

    def _watch_generator(self, generator: object, origin: str) -> None:
        if id(generator) not in self._named_generators:
            self._named_generators.add(id(generator))
            self._log.origin = origin
            self._log.generator(generator)

    def run(self, function: Callable[[], T], settle: Callable[[Snapshot], object]) -> T:
        """Calls `function`, and `settle` whenever the snapshot may have grown."""
        if self.snapshot is None:
            return function()
        self._settle = settle
        try:
            return hooks.record(self, function)
        finally:
            self._settle = None

    def hear(self, body: types.CodeType, namespace: code.Namespace) -> None:
        assert self.snapshot
        home = self.snapshot.search.include(body, namespace)
        self._heard[body, home] = None
        self.snapshot.catch_up()
        # The snapshot does not follow a library's code to the generators that it uses.
        names = names_in(body)
        for name in names.globals:
            generator = foreign_state.generator_of(
                namespace.get(name), reads_random=(".random",) in names.uses[name]
            )
            if generator:
                self._watch_generator(generator, f"the generator of global {name}")

    def miss(self) -> None:
        assert self.snapshot
        self._has_missed = True
        self._guessed |= self.snapshot.include_reachable(unnamed_methods=True)

    def settle(self) -> None:
        if self._settle and self.snapshot:
            self._settle(self.snapshot)

    def note_rule(self, rule: object) -> None:
        if inputs := self._inputs_of([rule]):
            self.called_rules.append(inputs)

    def _inputs_of(self, rules: Sequence[object]) -> RuleInputs | None:
        """What some derivative rules read, or None if they have no code to follow."""
        if self.snapshot is None:
            return None
        functions = functions_in(rules, self.snapshot.traced.follows_function)
        return RuleInputs(functions, self._packages) if functions else None

    def note_update(self, target: object, operands: list[object]) -> None:
        arrays = [x for x in operands if not isinstance(x, (int, float, complex))]
        traced = [x for x in arrays if not isinstance(x, (np.ndarray, np.generic))]
        positions = {id(x): i for i, x in enumerate(self.inputs) if x is not None}
        if positions.keys() >= {id(target), *map(id, traced)}:
            self.updates.add(tuple(positions[id(x)] for x in [target, *traced]))

    def note_entropy(self) -> None:
        self._took_entropy = True

    def follows(self, namespace: code.Namespace) -> bool:
        assert self.snapshot
        return self.snapshot.traced.follows(home_of(namespace))

    def note_environment(self, name: str | None) -> None:
        if name not in self._environment:
            self._environment[name] = environment.stamp_of(name)

    def note_outside_read(self, what: str) -> None:
        # With an `extra_key`, the user has said what stands for such state.
        if self._call.extra_key is None:
            self._outside_read = self._outside_read or what

    def inherit(self, traced: TracedCode, rules: RuleInputs | None) -> None:
        """Takes on the dependencies of a trace that this one uses."""
        self._heard.update(traced.functions)
        self._packages |= traced.packages
        self._has_missed |= traced.is_guessed
        for name in traced.environment:
            self.note_environment(name)
        if rules:
            self.called_rules.append(rules)

    def moved_rule(self) -> str | None:
        """What a derivative rule reads, if that has changed since it was to run."""
        changes = (rule.change() for rule in dict.fromkeys(self.called_rules))
        return next(filter(None, changes), None)

    def describe(self, origin: Origin) -> str:
        return self._call.describe(origin, self._path)

    @functools.cached_property
    def mutations(self) -> list[Mutation]:
        """What has changed during the run, by its code or by another thread."""
        return self._log.changes()

    def leaks(self) -> list[tuple[Mutation, Hashable]]:
        """Each mutation with each of its keys that has gained a tracer."""
        return [
            (mutation, key)
            for mutation in self.mutations
            for key in mutation.keys()  # noqa: SIM118
            if holds_tracer([mutation.new.get(key)])
        ]

    def memos_with(
        self, is_wanted: Callable[[object], bool]
    ) -> list[tuple[Memo, Origin]]:
        """The `lru_cache` functions in reach that have kept such a result."""
        memos = self.snapshot.memos if self.snapshot else []
        return [
            (memo, origin)
            for memo, origin in memos
            if any(map(is_wanted, internals.memo_results(memo)))
        ]

    def conclude(self, graph: Graph | None) -> None:
        """Gives the call the snapshot that its trace is to be keyed by."""
        host = HostCode(graph.traits.callbacks if graph else ())
        functions = self._heard
        if self.snapshot:
            if self._has_missed:
                self.miss()
            # A cache hit hid these functions. They run again after `cache_clear()`.
            cached = [memo.__wrapped__ for memo, _ in self.snapshot.memos]
            guessed = self._guessed | {**reachable_code(cached, self._packages)}
            self.rules = self._inputs_of(graph.rules if graph else ())
            if self.rules:
                guessed |= self.rules.traced.functions
            for body, home in guessed:
                if body not in host.code:
                    functions[body, home] = None
        sinks = host.sinks(frozenset(TracedCode(functions).uses))
        traced = TracedCode(
            dict(functions),
            packages=self._packages,
            sinks=sinks,
            is_guessed=self._has_missed,
            counts_writes=self._call.flat.mode is Mode.REGION,
            environment=frozenset(self._environment),
        )
        self._call.snapshot(traced.interned())

    def side_effects(self) -> list[Mutation]:
        """The mutations, less those that a callback or another thread accounts for."""
        sinks = self._call.body_snapshot.traced.sinks or ()
        return [
            mutation
            for mutation in self.mutations
            if Identity(mutation.owner) not in sinks
            if not _is_generator(mutation) or self._can_reach(mutation.owner)
        ]

    def _can_reach(self, generator: object) -> bool:
        """Whether the code can reach a generator.

        If it cannot, then a data loader or the like has drawn from it.
        """
        is_named = id(generator) in self._named_generators
        return is_named or bool(self._call.last_snapshot.locate(generator))

    def why_not_repeatable(self) -> str | None:
        """Why running the body again might trace another program, if it might."""
        if self._took_entropy:
            return "makes a random generator without a seed"
        if self._outside_read:
            return f"reads {self._outside_read}"
        for framework in self._models_around:
            if framework in self._call.body_snapshot.traced.frameworks:
                return f"may use the {framework.title} model that is running around it"
        for name, stamp in self._environment.items():
            if environment.stamp_of(name) != stamp:
                return f"changes and reads {environment.origin_of(name)}"
        snapshots = self._call.snapshots()
        for snapshot in snapshots:
            for origin in snapshot.iterators:
                where = self.describe(self._call.origin_in(snapshot, origin))
                return f"may advance {where}, whose position is hidden"
        mutations = self.side_effects()
        if not mutations:
            return None
        places = set().union(*(snapshot.guard.places() for snapshot in snapshots))
        for mutation in mutations:
            if _is_generator(mutation):
                return f"advances {self.describe(mutation.origin)}"
            if mutation.is_among(places) and not _is_equal_copy(mutation, mutations):
                return f"changes and reads {self.describe(mutation.origin)}"
        return None


def _is_generator(mutation: Mutation) -> bool:
    return foreign_state.is_generator_type(type(mutation.owner))


def _is_equal_copy(mutation: Mutation, mutations: Sequence[Mutation]) -> bool:
    """Whether it only put new objects in the place of equal ones that are unchanged."""
    old = Snapshot([list(mutation.old.items())], (), {}, NO_CODE)
    new = Snapshot([list(mutation.new.items())], (), {}, NO_CODE)
    places = old.guard.places()
    return old.key is new.key and not any(x.is_among(places) for x in mutations)


def observers() -> Sequence[Observer]:
    """The observers of the traces that this thread is making, the innermost last."""
    return listeners()  # type: ignore[return-value]


def _packages_of(statics: Iterable[object], classes: Iterable[type]) -> frozenset[str]:
    """The installed packages, other than stock ones, that a model comes from."""
    layers = filter(nodes.is_module_type, classes)
    modules = {cls.__module__ for cls in layers if not code.is_user_class(cls)}
    for item in statics:
        if type(item) is types.FunctionType:
            if not code.is_user_namespace(item.__globals__):
                modules.add(item.__globals__.get("__name__", ""))
    packages = (code.package_of(x) for x in modules if not code.is_stock(x))
    # The globals of these libraries, and of NNX, are their own bookkeeping.
    return frozenset(
        x for x in packages if not (x == "flax" or frameworks.of_module(x))
    )

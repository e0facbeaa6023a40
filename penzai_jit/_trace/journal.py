"""Follows the code that runs during a trace: what it can read, and what it changes."""

import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax

from .._graph.graph import Graph
from .._graph.rules import closures_in, functions_in
from .._signature import code
from .._signature.call import Call
from .._signature.focus import NO_CODE, Focus, Home, focus_on
from .._signature.ledger import Ledger, Reading
from .._signature.search import home_of
from .._signature.snapshot import Snapshot
from .._signature.stamps import Identity, Origin
from .._tree import nodes
from . import recording
from .callbacks import HostCode

T = TypeVar("T")


class Journal(recording.Listener):
    """Serves one attempt at a trace.

    Its snapshot grows as functions start, so each object is read before code that names
    it can change it. A call in which only known libraries run needs none.
    """

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.ledger, self._call = Ledger(), call
        self.snapshot: Snapshot | None = None
        self._homes: dict[tuple[types.CodeType, Home], None] = {}
        self._packages = frozenset[str]()
        self._has_missed = False
        self.rebound: list[str] = []
        """The variables that a rule closes over, and that are assigned again."""
        self._settle: Callable[[Snapshot], object] | None = None
        if call.runs_user_code() or any(
            x.hidden or x.effects for x in call.snapshots()
        ):
            jax.effects_barrier()  # Or else an earlier call's callback gets the blame.
            body, flat = call.body, call.flat
            statics = body.statics + flat.statics
            classes = body.classes + [kind.cls for kind in flat.kinds]
            self._packages = _packages_of(statics, classes)
            indices = body.variable_indices | flat.indices
            focus = Focus({}, self._packages)
            self.snapshot = Snapshot(
                statics, classes, indices, focus, None, self.ledger
            )

    def run(self, function: Callable[[], T], settle: Callable[[Snapshot], object]) -> T:
        """Calls `function`, and `settle` whenever the snapshot may have grown."""
        if self.snapshot is None:
            return function()
        self._settle = settle
        try:
            return recording.record(self, function)
        finally:
            self._settle = None

    def hear(self, body: types.CodeType, namespace: dict[str, Any]) -> None:
        assert self.snapshot
        self._homes[body, home_of(namespace)] = None
        self.snapshot.search.wake(body, namespace)
        self.snapshot.catch_up()

    def miss(self) -> None:
        """Assumes that all the code that it can find will run."""
        assert self.snapshot
        self._has_missed, search = True, self.snapshot.search
        while found := [*search.asleep.values(), *search.unnamed.values()]:
            for function, *_ in found:
                for part in code.nested_in(function.__code__):
                    search.wake(part, function.__globals__)
            self.snapshot.catch_up()

    def settle(self) -> None:
        if self._settle and self.snapshot:
            self._settle(self.snapshot)

    def inherit(self, focus: Focus) -> None:
        """Takes on the code of a trace that this one uses."""
        self._homes.update(focus.homes)
        self._packages |= focus.packages

    def changes(self) -> list[Reading]:
        """What tracing has changed, apart from what its callbacks write to."""
        sinks = self._call.body_snapshot.focus.sinks or ()
        return [x for x in self.ledger.changes() if Identity(x.owner) not in sinks]

    def describe(self, origin: Origin, path: str) -> str:
        call, count = self._call, len(self._call.body.statics)
        if isinstance(origin, int) and origin >= count:
            return call.describe_static(origin - count, None)
        return origin if isinstance(origin, str) else call.describe_static(origin, path)

    def conclude(self, graph: Graph) -> None:
        """Gives the call the snapshot that its trace is to be keyed by."""
        call, homes, host = self._call, self._homes, HostCode(graph.traits.callbacks)
        if self.snapshot is None:
            sinks = host.sinks(frozenset())
            call.snapshot(
                NO_CODE if sinks is None else focus_on({}, frozenset(), sinks)
            )
            return
        # Derivative rules run after the trace, so all that they might call is woken.
        late = functions_in(graph.rules, self.snapshot.search.follows_function)
        self.rebound = self._rebound_in(closures_in(late))
        is_thorough = self._has_missed or bool(late)
        while True:
            self._wake(late, is_thorough, host)
            named = focus_on(homes, self._packages, None).attributes
            call.snapshot(focus_on(homes, self._packages, host.sinks(named)))
            late, awake = [], call.body_snapshot.focus.awake
            for snapshot in call.snapshots():
                # A function that an `lru_cache` has spared will run once it is cleared.
                cached = (
                    getattr(x.__wrapped__, "__code__", None) for x in snapshot.memos
                )
                is_thorough |= any(x in snapshot.search.asleep for x in cached)
            for search in [snapshot.search for snapshot in call.snapshots()]:
                found = search.asleep | (search.unnamed if self._has_missed else {})
                late += [x[0] for body, x in found.items() if body not in host.code]
            late = [x for x in late if x.__code__ not in awake]
            if not (is_thorough and late):
                return

    def _rebound_in(self, rules: Sequence[types.FunctionType]) -> list[str]:
        found: dict[str, None] = {}
        for rule in rules:
            for outer, _ in self._homes:
                if rule.__code__ in outer.co_consts:
                    names = code.rebound_cells(outer) & {*rule.__code__.co_freevars}
                    found |= dict.fromkeys(f"{x} of {outer.co_qualname}" for x in names)
        return sorted(found)

    def _wake(
        self, functions: Iterable[types.FunctionType], with_nested: bool, host: HostCode
    ) -> None:
        homes = self._homes
        homes.update({(x.__code__, home_of(x.__globals__)): None for x in functions})
        for body, home in list(homes) if with_nested else ():
            parts = (x for x in code.nested_in(body) if x not in host.code)
            homes.update({(part, home): None for part in parts})


def pass_on(focus: Focus) -> None:
    """Tells the trace that is being made, if any, that it uses one with this focus."""
    for journal in recording.listeners()[-1:]:
        assert isinstance(journal, Journal)
        journal.inherit(focus)


def _packages_of(statics: Iterable[object], classes: Iterable[type]) -> frozenset[str]:
    """The installed packages, other than known libraries, that a model comes from."""
    layers = filter(nodes.is_module_type, classes)
    modules = {cls.__module__ for cls in layers if not code.is_user_class(cls)}
    for item in statics:
        if type(item) is types.FunctionType:
            if not code.is_user_namespace(item.__globals__):
                modules.add(item.__globals__.get("__name__", ""))
    return frozenset(code.package_of(x) for x in modules if not code.is_stock(x))

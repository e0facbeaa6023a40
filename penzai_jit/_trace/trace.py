"""Runs a body once on tracers and keeps what it did."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from .._base.aliases import Arrays
from .._graph import passes
from .._graph.graph import HOST_CALL, Graph, avals_of
from .._graph.plan import Plan
from .._graph.region_calls import as_region_call
from .._signature.call import Call
from .._signature.search import Callbacks
from .._signature.snapshot import Snapshot
from .._signature.stamps import Location, Origin
from .._tree import paths
from . import blame, scope
from .callbacks import HostCode
from .regions import Site
from .results import Results
from .sandbox import Sandbox
from .scope import Handler, Scope

T = TypeVar("T")


class Trace:
    """A body as a graph, valid for every call that has one signature.

    It holds none of the call's arrays. Making one takes a new snapshot of `call`.

    Args:
        call: The call to trace.
        path: The body's path from the outermost wrapper.
        sites: The regions.
        handler: Called in place of a region.
        name_inputs: Whether JAX's errors should name inputs by path, which takes time.

    Attributes:
        side_effects: The statics, globals and cells that tracing changed.
        leak: What the body did, if anything, that a region's caller would miss.
        is_reusable: False if the graph is good for this call alone.
        is_cut: Whether its regions get programs of their own.
        keepsakes: Others' objects that should live as long as this trace.
    """

    def __init__(
        self,
        call: Call,
        path: str,
        sites: Sequence[Site],
        handler: Handler,
        name_inputs: bool,
    ) -> None:
        blame.check_hidden_effects(call, path)
        self.results = Results()
        self.leak: str | None = None
        self.is_reusable = True
        self.is_cut = call.body.regions is not None
        self.keepsakes: list[object] = []
        self._products: dict[Hashable, Any] = {}

        def apply(inputs: Any) -> Arrays:
            arrays = list(inputs.values()) if name_inputs else inputs
            return self._apply(call, arrays, path, sites, handler)

        inputs: Any = list(call.arrays)
        if name_inputs:
            roots = [(path, call.body.spec), *call.arguments.roots()]
            names = _distinct(paths.array_paths(roots))
            inputs = collections.OrderedDict(zip(names, inputs, strict=True))
        closed = jax.make_jaxpr(apply)(inputs)
        graph = passes.run(passes.AFTER_TRACE, Graph.of(closed))

        self.side_effects = self._take_snapshot(call, graph)
        self.callbacks: Callbacks | None = call.body_snapshot.callbacks
        self.results.detach(call, path)
        self.graph = self._hoist_constants(graph, closed.consts, call.last_snapshot)

    def _apply(
        self,
        call: Call,
        arrays: Arrays,
        path: str,
        sites: Sequence[Site],
        handler: Handler,
    ) -> Arrays:
        sandbox = Sandbox(call, arrays, sites)
        try:
            with scope.active.holding(Scope(sandbox.body, path, sites, handler)):
                result = sandbox.run()
        except Exception as error:
            given = sandbox.body, sandbox.args, sandbox.kwargs
            blame.annotate(error, paths.places_in_call(path, *given))
            raise
        for var, source in sandbox.hidden_writes:
            raise blame.hidden_write(var, call.describe(*source, path), path)
        if sandbox.read_stale_variable():
            self.is_reusable = False
        if not sandbox.containers.is_intact():
            self.leak = "edits a list or dict that its caller can see"
        return self.results.flatten(call, sandbox, arrays, result)

    def _take_snapshot(self, call: Call, graph: Graph) -> frozenset[Origin]:
        """Keys the trace by how it left things, so its side effects cause no other."""
        body_before, before = call.body_snapshot, call.last_snapshot
        tracers_before = sum(len(s.tracer_origins) for s in call.snapshots())
        edits_arguments = before is not body_before and not before.tripwire.is_intact()
        call.snapshot(None)
        if sum(len(s.tracer_origins) for s in call.snapshots()) > tracers_before:
            self.leak = "stores a traced array outside its result"
        elif edits_arguments:
            self.leak = "changes an object that it was given"
        old, new = body_before.entries, call.body_snapshot.entries
        changed = frozenset(
            () if old is new else (s for s in old | new if old.get(s) != new.get(s))
        )

        if graph.traits.callbacks:
            host = HostCode(graph.traits.callbacks)
            call.snapshot(host.callbacks())
            traced = set().union(*(s.search.attributes for s in call.snapshots()))
            call.snapshot(host.callbacks(traced))
        return changed

    def _hoist_constants(
        self, graph: Graph, consts: Sequence[object], snapshot: Snapshot
    ) -> Graph:
        """Makes constants inputs: the call's arrays, then ours, then the borrowed.

        An array that the snapshot knows is borrowed from each call's own snapshot, so
        that the cache does not keep a closure's weights alive.
        """
        self._constants: list[Any] = []
        self.borrowed: list[Location] = []
        own, borrowed = [], []
        for var, value in zip(graph.invars, consts, strict=False):
            if isinstance(value, jax.core.Tracer):
                self.is_reusable = False
            elif not isinstance(value, (jax.Array, jax.Ref)):
                with jax.core.eval_context():
                    value = jax.device_put(np.array(value, avals_of([var])[0].dtype))
            elif location := snapshot.locate(value):
                borrowed.append(var)
                self.borrowed.append(location)
                continue
            own.append(var)
            self._constants.append(value)
        invars = [*graph.invars[len(consts) :], *own, *borrowed]
        return Graph(invars, graph.eqns, graph.outvars)

    def inputs(self, call: Call) -> Arrays:
        if not self._constants and not self.borrowed:
            return call.arrays
        borrowed = map(call.last_snapshot.fetch, self.borrowed)
        return (*call.arrays, *self._constants, *borrowed)

    def product(self, key: Hashable, make: Callable[[], T]) -> T:
        """What an executor needs to run this trace, made once for each `key`."""
        return self._products.get(key) or self._products.setdefault(key, make())

    def stage(self, call: Call) -> Arrays:
        """The outputs under a JAX transformation, to which this adds a region call."""
        return self._region_call.run(self.inputs(call))

    @functools.cached_property
    def _region_call(self) -> Plan:
        return as_region_call(self.graph, self.is_cut)

    @functools.cached_property
    def is_harmless(self) -> bool:
        """Whether running it by mistake would only waste some time.

        A `while` loop might not end, and a foreign call might do anything.
        """
        traits = self.graph.traits
        is_risky = not traits.primitives.isdisjoint(("while", "ffi_call", HOST_CALL))
        return not (is_risky or traits.has_effects or self.callbacks or self.borrowed)


def _distinct(names: Sequence[str]) -> list[str]:
    counts = collections.Counter(names)
    return [
        name if counts[name] == 1 else f"{name} #{i}" for i, name in enumerate(names)
    ]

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
from .._signature.stamps import Location, Origin
from .._tree import paths
from . import blame
from .callbacks import HostCode
from .results import Results
from .sandbox import Sandbox
from .scope import Scope

T = TypeVar("T")


class Trace:
    """A body as a graph, valid for every call that has one signature.

    It holds none of the call's arrays. Making one takes a new snapshot of `call`.
    With `name_inputs`, JAX's errors name inputs by path, which takes time.
    """

    def __init__(self, call: Call, scope: Scope, name_inputs: bool) -> None:
        path = scope.path
        blame.check_hidden_effects(call, path)
        self.results = Results()
        self.leak: str | None = None  # What it did that a region's caller would miss.
        self.is_reusable = True  # Or else the graph is good for this call alone.
        self.is_cut = call.body.regions is not None  # Into programs, at its regions.
        self.keepsakes: list[object] = []  # Others' objects that must live as long.
        self.products: dict[Hashable, Any] = {}

        def apply(inputs: Any) -> Arrays:
            arrays = list(inputs.values()) if name_inputs else inputs
            return self._apply(call, arrays, scope)

        inputs: Any = list(call.arrays)
        if name_inputs:
            roots = [(path, call.body.spec), *call.arguments.roots()]
            names = _distinct(paths.array_paths(roots))
            inputs = collections.OrderedDict(zip(names, inputs, strict=True))
        closed = jax.make_jaxpr(apply)(inputs)
        graph = passes.run(passes.AFTER_TRACE, Graph.of(closed))

        # The statics, globals and cells that tracing changed.
        self.side_effects = self._take_snapshot(call, graph)
        self.callbacks: Callbacks | None = call.body_snapshot.callbacks
        self.results.detach(call, path)
        self.graph = self._hoist_constants(graph, closed.consts, call)

    def _apply(self, call: Call, arrays: Arrays, scope: Scope) -> Arrays:
        sandbox, path = Sandbox(call, arrays, scope.sites), scope.path
        try:
            with scope.around(sandbox.body):
                result = sandbox.run()
        except Exception as error:
            given = sandbox.body, sandbox.args, sandbox.kwargs
            blame.annotate(error, paths.places_in_call(path, *given))
            raise
        for var, found in sandbox.hidden_writes:
            raise blame.hidden_write(var, call.describe(*found, path), path)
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

    def _hoist_constants(self, graph: Graph, consts: Arrays, call: Call) -> Graph:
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
            elif location := call.last_snapshot.locate(value):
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
        return self.products.get(key) or self.products.setdefault(key, make())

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
    return [x if counts[x] == 1 else f"{x} #{i}" for i, x in enumerate(names)]

"""Runs a body once on tracers and keeps what it did."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._graph.graph import HOST_CALL, Graph
from .._graph.plan import Plan
from .._signature.call import ROOT, Call
from .._signature.search import Callbacks
from .._signature.snapshot import Snapshot
from .._signature.stamps import Location, Origin
from .._tree import paths
from .._xla import donation, link
from .._xla.compile import compile_all, jobs_of
from . import blame, scope
from .callbacks import HostCode
from .regions import Site
from .results import Results
from .sandbox import Sandbox
from .scope import Handler, Scope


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
        last_used: The cache's clock at the last hit.
        keepsakes: Others' objects that should live as long as this trace.
        on_backends: What other backends have made of the graph.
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
        self.last_used = 0
        self.keepsakes: list[Any] = []
        self.on_backends: dict[Any, Any] = {}
        self._cut = call.body.regions is not None
        self._linked: dict[bool, tuple[Plan, list[int]]] = {}

        def apply(inputs: Any) -> list[Any]:
            arrays = list(inputs.values()) if name_inputs else inputs
            return self._apply(call, arrays, path, sites, handler)

        inputs: Any = list(call.arrays)
        if name_inputs:
            roots = [(path, call.body.spec), *call.arguments.roots()]
            names = _distinct(paths.array_paths(roots))
            inputs = collections.OrderedDict(zip(names, inputs, strict=True))
        closed = jax.make_jaxpr(apply)(inputs)
        graph = Graph.of(closed).without_dead_code()

        self.side_effects = self._take_snapshot(call, graph)
        self.callbacks: Callbacks | None = call.body_snapshot.callbacks
        self.results.detach(call, path)
        self.graph = self._hoist_constants(graph, closed.consts, call.last_snapshot)

    def _apply(
        self,
        call: Call,
        arrays: list[Any],
        path: str,
        sites: Sequence[Site],
        handler: Handler,
    ) -> list[Any]:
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

        host = HostCode(graph)
        if host.found:
            call.snapshot(host.callbacks())
            traced = set().union(*(s.search.attributes for s in call.snapshots()))
            call.snapshot(host.callbacks(traced))
        return changed

    def _hoist_constants(
        self, graph: Graph, consts: Sequence[Any], snapshot: Snapshot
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
                    value = jax.device_put(np.array(value, var.aval.dtype))
            elif location := snapshot.locate(value):
                borrowed.append(var)
                self.borrowed.append(location)
                continue
            own.append(var)
            self._constants.append(value)
        return graph._replace(invars=[*graph.invars[len(consts) :], *own, *borrowed])

    def inputs(self, call: Call) -> Sequence[Any]:
        if not self._constants and not self.borrowed:
            return call.arrays
        borrowed = map(call.last_snapshot.fetch, self.borrowed)
        return (*call.arrays, *self._constants, *borrowed)

    @functools.cached_property
    def staged(self) -> Plan:
        """The plan to run under a JAX transformation."""
        return link.stage(self.graph, self._cut)

    @functools.cached_property
    def is_harmless(self) -> bool:
        """Whether running it by mistake would only waste some time.

        A `while` loop might not end, and a foreign call might do anything.
        """
        return not (self.callbacks or self.borrowed) and not any(
            eqn.effects or eqn.primitive.name in ("while", "ffi_call", HOST_CALL)
            for eqn in self.graph.all_eqns()
        )

    @functools.cached_property
    def has_host_calls(self) -> bool:
        return self.graph.has_host_calls()

    def run(self, call: Call, donor: donation.Donor | None = None) -> Sequence[Any]:
        """Runs on real arrays, and returns as soon as the work is queued."""
        plan, donated = self.linked(donor is not None)
        inputs = self.inputs(call)
        if not plan.is_compiled:
            compile_all(jobs_of(plan, inputs, ROOT))
            plan.is_compiled = True
        if donor is not None and donated:
            return donor.run(plan, inputs, donated)
        return plan.run(inputs)

    def linked(self, donate: bool) -> tuple[Plan, list[int]]:
        """The plan to run on real arrays, and the inputs that it donates."""
        found = self._linked.get(donate)
        if found is None:
            donations = self.results.donations if donate else {}
            state = self.results.state_outputs if donate else []
            with jax.core.eval_context():
                found = link.link(self.graph, self._cut, donations, state)
            self._linked[donate] = found
        return found


def _distinct(names: Sequence[str]) -> list[str]:
    counts = collections.Counter(names)
    return [
        name if counts[name] == 1 else f"{name} #{i}" for i, name in enumerate(names)
    ]

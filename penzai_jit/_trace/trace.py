"""What is kept of a body's run on tracers."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from .._base.aliases import Arrays
from .._graph.graph import HOST_CALL, Graph
from .._graph.plan import Plan
from .._graph.region_calls import as_glue, as_region_call
from .._graph.rule_checks import notifying
from .._signature.call import ROOT, Call
from .._signature.stamps import Location
from . import scope
from .attempt import Attempt
from .history import Record
from .observer import observers
from .regions import GLUE

T = TypeVar("T")

_NOT_AN_ARRAY = """\
The body uses a {}, one of JAX's experimental types, which a wrapper cannot trace.
Convert an NNX model with `nnx.with_vars(model, hijax=False)`, or use `jax.jit`."""


class Trace:
    """A body as a graph, valid for every call that has one signature.

    It holds none of the call's arrays.
    """

    def __init__(self, attempt: Attempt) -> None:
        call, observer = attempt.call, attempt.observer
        self.results, self.traced = attempt.results, call.body_snapshot.traced
        self.rules = observer.rules  # What the user's derivative rules in it read.
        self.updates = observer.updates  # Its `x += y`, which NumPy would do in place.
        self.pinned = attempt.pinned  # The objects that were traced without a copy.
        self.error = attempt.error  # What a region raises after its writes.
        self.why_not_kept = attempt.why_not_kept()
        """What the body does that each call must do again, in a trace of its own."""
        self.has_outer_tracers = False  # Whether its constants die with an outer trace.
        self.roots = [(ROOT, call.body.spec), *call.arguments.roots()]
        self.is_cut = call.body.regions is not None  # Into programs, at its regions.
        self.is_glue = call.body.regions is GLUE
        self.record: Record | None = None
        self.keep_alive: list[object] = []  # The weak references that can evict it.
        self.products: dict[Hashable, Any] = {}  # What executors have made from it.
        self.results.detach(call, attempt.path)
        self.graph = self._hoist_constants(attempt.graph, attempt.consts, call)

    @property
    def is_reusable(self) -> bool:
        return not (self.why_not_kept or self.has_outer_tracers or self.error)

    def report_use(self, call: Call) -> None:
        """Tells the traces that are being made that they depend on this one's code."""
        for observer in observers():
            observer.inherit(self.traced, self.rules)
            for target, *others in self.updates:
                observer.note_update(
                    call.arrays[target], [call.arrays[i] for i in others]
                )

    def watching_rules(self, outputs: Arrays) -> Arrays:
        """Lets the rules check their inputs when the outputs are differentiated."""
        if self.rules is None or scope.active.value:
            return outputs
        return notifying(outputs, self.rules.before_rules_run)

    def _hoist_constants(self, graph: Graph, consts: Arrays, call: Call) -> Graph:
        """Makes the constants inputs, after the call's own arrays.

        An array from a closure or a global comes last, and is fetched from each call's
        snapshot. If the trace held it, the cache would keep those weights alive.
        """
        self._constants: list[Any] = []
        self.closure_arrays: list[Location] = []
        own, fetched = [], []
        for var, value in zip(graph.invars, consts, strict=False):
            if isinstance(value, jax.core.Tracer):
                self.has_outer_tracers = True
            elif not isinstance(value, (jax.Array, jax.Ref)):
                if not isinstance(var.aval, jax.core.ShapedArray):
                    raise TypeError(_NOT_AN_ARRAY.format(type(value).__name__))
                with jax.core.eval_context():
                    value = jax.device_put(np.array(value, var.aval.dtype))
            elif location := call.last_snapshot.locate(value):
                fetched.append(var)
                self.closure_arrays.append(location)
                continue
            own.append(var)
            self._constants.append(value)
        invars = [*graph.invars[len(consts) :], *own, *fetched]
        return Graph(invars, graph.eqns, graph.outvars)

    def inputs(self, call: Call) -> Arrays:
        if not self._constants and not self.closure_arrays:
            return call.arrays
        fetched = [call.last_snapshot.fetch(x) for x in self.closure_arrays]
        return (*call.arrays, *self._constants, *fetched)

    def with_same_inputs(self, graph: Graph) -> "Trace":
        """A copy with another graph, for an executor to run."""
        new = copy.copy(self)
        new.graph, new.products = graph, {}
        return new

    def with_graph(self, graph: Graph) -> "Trace":
        """As `with_same_inputs`, for a graph that takes only the call's arrays."""
        new = self.with_same_inputs(graph)
        new._constants, new.closure_arrays = [], []
        return new

    def with_constants(self, constants: Arrays) -> "Trace":
        """A copy that shares its programs, and has these inputs after the call's."""
        new = copy.copy(self)
        new._constants = list(constants)
        new.closure_arrays = []
        return new

    def product(self, key: Hashable, make: Callable[[], T]) -> T:
        """What an executor needs to run this trace, made once for each `key`."""
        return self.products.get(key) or self.products.setdefault(key, make())

    def stage(self, call: Call) -> Arrays:
        """The outputs under a JAX transformation, to which this adds a region call."""
        return self.product(Plan, self._region_call).run(self.inputs(call))

    def _region_call(self) -> Plan:
        if self.is_glue:
            return as_glue(self.graph)
        return as_region_call(self.graph, self.is_cut)

    @functools.cached_property
    def is_harmless(self) -> bool:
        """Whether running it by mistake would only waste some time.

        A `while` loop might not end, and a foreign call might do anything.
        """
        traits = self.graph.traits
        is_risky = not traits.primitives.isdisjoint(("while", "ffi_call", HOST_CALL))
        has_effects = traits.has_effects or traits.callbacks or self.updates
        return not (is_risky or has_effects or self.closure_arrays)

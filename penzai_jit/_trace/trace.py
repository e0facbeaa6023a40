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

    Attributes:
        graph: Takes what `inputs` returns, and gives the outputs that `results` reads.
        results: The layout of the outputs.
        roots: The path and spec of the body and of each argument.
        traced: The code that ran, which decides what a snapshot must hold.
        rules: What the user's derivative rules in the graph read.
        updates: The inputs of each `x += y`, which NumPy would do in place.
        constants: The inputs that follow the call's own arrays.
        pinned: The positions of the objects that were traced without a copy.
        closure_arrays: Where a call's snapshot has the arrays of closures and globals.
        error: What a region raises after its writes.
        why_not_kept: What the body does that each call must do again, in its own trace.
        has_outer_tracers: Whether its constants die with an outer trace.
        is_cut: Whether it is cut into programs at its regions.
        is_glue: Whether its equations join its parent's, with no program of their own.
        has_varying_glue: Whether its graph was padded from a true length, which is then
            among the scalars.
        record: Its entry in the history, which lives as long as this does or longer.
        keep_alive: The weak references that can evict it.
        products: What executors have made from it.
    """

    def __init__(self, attempt: Attempt) -> None:
        call = attempt.call
        observer = attempt.observer
        self.results = attempt.results
        self.roots = [(ROOT, call.body.spec), *call.arguments.roots()]
        self.traced = call.body_snapshot.traced
        self.rules = observer.rules
        self.updates = observer.updates
        self.pinned = attempt.pinned
        self.error = attempt.error
        self.why_not_kept = attempt.why_not_kept()
        self.has_outer_tracers = False
        self.is_cut = call.body.regions is not None
        self.is_glue = call.body.regions is GLUE
        self.has_varying_glue = False
        self.record: Record | None = None
        self.keep_alive: list[object] = []
        self.products: dict[Hashable, Any] = {}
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
                operands = [call.arrays[position] for position in others]
                observer.note_update(call.arrays[target], operands)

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
        self.constants: list[jax.Array] = []
        self.closure_arrays: list[Location] = []
        constant_vars = []
        closure_vars = []
        for var, value in zip(graph.invars, consts, strict=False):
            if isinstance(value, jax.core.Tracer):
                self.has_outer_tracers = True
            elif not isinstance(value, (jax.Array, jax.Ref)):
                if not isinstance(var.aval, jax.core.ShapedArray):
                    raise TypeError(_NOT_AN_ARRAY.format(type(value).__name__))
                with jax.core.eval_context():
                    value = jax.device_put(np.array(value, var.aval.dtype))
            elif location := call.last_snapshot.locate(value):
                closure_vars.append(var)
                self.closure_arrays.append(location)
                continue
            constant_vars.append(var)
            self.constants.append(value)
        invars = [*graph.invars[len(consts) :], *constant_vars, *closure_vars]
        return Graph(invars, graph.eqns, graph.outvars)

    def inputs(self, call: Call) -> Arrays:
        """The graph's inputs: the call's arrays, the constants and closures' arrays."""
        if not self.constants and not self.closure_arrays:
            return call.arrays
        fetched = [call.last_snapshot.fetch(x) for x in self.closure_arrays]
        return (*call.arrays, *self.constants, *fetched)

    def with_same_inputs(self, graph: Graph) -> "Trace":
        """A copy with another graph, for an executor to run."""
        new = copy.copy(self)
        new.graph = graph
        new.products = {}
        return new

    def with_graph(self, graph: Graph) -> "Trace":
        """As `with_same_inputs`, for a graph that takes only the call's arrays."""
        new = self.with_same_inputs(graph)
        new.constants = []
        new.closure_arrays = []
        return new

    def with_constants(self, constants: Arrays) -> "Trace":
        """A copy that shares its programs, and has these inputs after the call's."""
        new = copy.copy(self)
        new.constants = list(constants)
        new.closure_arrays = []
        return new

    def product(self, key: Hashable, make: Callable[[], T]) -> T:
        """What an executor needs to run this trace, made once for each `key`."""
        return self.products.get(key) or self.products.setdefault(key, make())

    def stage(self, call: Call) -> Arrays:
        """The outputs under a JAX transformation, to which this adds a region call."""
        return self.region_plan().run(self.inputs(call))

    def region_plan(self) -> Plan:
        return self.product(Plan, self._region_call)

    def _region_call(self) -> Plan:
        if self.is_glue:
            return as_glue(self.graph)
        return as_region_call(self.graph, self.is_cut)

    @functools.cached_property
    def is_harmless(self) -> bool:
        """Whether running the trace by mistake would only waste some time.

        A `while` loop might not end, and a foreign call might do anything.
        """
        traits = self.graph.traits
        is_risky = not traits.primitives.isdisjoint(("while", "ffi_call", HOST_CALL))
        has_effects = traits.has_effects or traits.callbacks or self.updates
        return not (is_risky or has_effects or self.closure_arrays)

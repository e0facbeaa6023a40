"""Runs a trace as a padded program, on the executor of the wrapper that made it."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import numpy as np

from .._base.aliases import Arrays, Axes
from .._base.tracebacks import warn_once
from .._graph.dimensions.joining import dimensions_of
from .._graph.graph import Graph
from .._signature.call import ROOT, Call
from .._trace.executor import Executor
from .._trace.trace import Trace
from .._tree import paths
from .._tree.specs import ArraySpec
from .arrays import resized
from .graphs.rewrite import PaddedGraph, Widening, padded

_UNPADDED = """\
Bucketed cannot pad {axis!r} in the layer at {path}, at {what}. That part runs at the \
true length, so the answers are right, but each new length costs a compile.
For speed, take that step outside Bucketed, or pad the input yourself."""


class PaddedTrace(NamedTuple):
    """A trace whose inputs are the amount of padding, the constants and the call's."""

    trace: Trace
    form: PaddedGraph

    @staticmethod
    def of(trace: Trace, call: Call, axis: str, how: Widening) -> "PaddedTrace":
        def make() -> PaddedTrace:
            count, graph = len(call.arrays), trace.graph
            given = graph.invars[count - len(call.flat.arrays) : count]
            places = paths.array_places(call.arguments.roots())
            axes = [_axes_named(axis, place.node) for place in places]
            form = padded(graph, dimensions_of(graph).of_axes(given, axes), how)
            # Executors expect the arguments' arrays to come last.
            padding, *inputs = form.graph.invars
            invars = [padding, *inputs[count:], *inputs[:count]]
            reordered = Graph(invars, form.graph.eqns, form.graph.outvars)
            return PaddedTrace(trace.with_graph(reordered), form)

        return trace.product((PaddedTrace, axis, how), make)

    def call_with(self, call: Call, padding: int, inputs: Arrays) -> Call:
        """A copy of the call for this trace, given the old trace's inputs, padded."""
        count, new = len(call.arrays), copy.copy(call)
        with jax.core.eval_context():
            amount = jax.device_put(np.int32(padding))
        new.arrays = (amount, *inputs[count:], *inputs[:count])
        return new


def _axes_named(name: str, spec: ArraySpec) -> Axes:
    """Where a named axis is in an array's data, if it has that axis."""
    axes = dict(spec.axes or ())
    if name not in axes:
        return ()
    position = (
        axes[name] if spec.view else spec.aval.ndim - len(axes) + [*axes].index(name)
    )
    return (position,)


class PaddingExecutor(Executor):
    """Takes traces of the true length, and runs them with `excess` more entries."""

    shares_lengths = True

    def __init__(self, inner: Executor, axis: str, excess: int) -> None:
        self._inner, self._axis, self._excess = inner, axis, excess

    def run(self, trace: Trace, call: Call) -> Arrays:
        return self._padded(trace, call, self._inner.run, keeps_rules=False)

    def stage(self, trace: Trace, call: Call, path: str) -> Arrays:
        stage = functools.partial(self._inner.stage, path=path)
        return self._padded(trace, call, stage, keeps_rules=True)

    def has_programs(self, trace: Trace) -> bool:
        return True  # As a rule. Padding the trace to find out would cost as much.

    def _padded(
        self,
        trace: Trace,
        call: Call,
        run: Callable[[Trace, Call], Arrays],
        keeps_rules: bool,
    ) -> Arrays:
        excess = self._excess
        wide = PaddedTrace.of(trace, call, self._axis, Widening(excess, keeps_rules))
        for path, what in () if keeps_rules else wide.form.obstacles[:1]:
            message = _UNPADDED.format(axis=self._axis, path=ROOT + path, what=what)
            warn_once(message)
        pairs = zip(trace.inputs(call), wide.form.input_axes, strict=True)
        inputs = [resized(x, axes, excess) for x, axes in pairs]
        outputs = run(wide.trace, wide.call_with(call, excess, inputs))
        pairs = zip(outputs, wide.form.output_axes, strict=True)
        return cast(Arrays, [resized(x, axes, -excess) for x, axes in pairs])

"""Runs a trace as a padded program, on the executor of the wrapper that made it."""

import copy
from typing import NamedTuple

import jax
import numpy as np

from .._base.aliases import Arrays, Axes
from .._base.tracebacks import warn_once
from .._graph.dimensions.joining import dimensions_of
from .._graph.graph import Graph
from .._signature.call import ROOT, Call
from .._trace.executor import BackendCall, Executor
from .._trace.trace import Trace
from .._tree import paths
from .._tree.specs import ArraySpec
from .arrays import resized
from .graphs.rewrite import PaddedGraph, Widening, padded

_UNPADDED = """\
Bucketed cannot pad {axis!r} in the layer at {path}, at {what}. That part runs at the \
true length, so the answers are right, but each new length costs a compile.
For speed, take that step outside Bucketed, or pad the input yourself."""


class Padding(NamedTuple):
    """How one axis of a call is padded.

    Attributes:
        axis: The name of the axis.
        length: Its true length.
        added: The number of entries that are added at its end.
    """

    axis: str
    length: int
    added: int


class PaddedTrace(NamedTuple):
    """A trace whose inputs are the amount of padding, the constants and the call's."""

    trace: Trace
    form: PaddedGraph


def _padded_trace(
    trace: Trace, call: Call, axis: str, widening: Widening
) -> PaddedTrace:
    graph = trace.graph
    array_count = len(call.arrays)
    arguments = graph.invars[array_count - len(call.flat.arrays) : array_count]
    places = paths.array_places(call.arguments.roots())
    axes = [_axes_named(axis, place.node) for place in places]
    form = padded(graph, dimensions_of(graph).of_axes(arguments, axes), widening)
    # Executors expect the arguments' arrays to come last.
    amount, *inputs = form.graph.invars
    invars = [amount, *inputs[array_count:], *inputs[:array_count]]
    reordered = Graph(invars, form.graph.eqns, form.graph.outvars)
    wide_trace = trace.with_graph(reordered)
    wide_trace.has_varying_glue |= not widening.masks_only
    return PaddedTrace(wide_trace, form)


def _axes_named(name: str, spec: ArraySpec) -> Axes:
    """Where a named axis is in an array's data, if it has that axis."""
    axes = dict(spec.axes or ())
    if name not in axes:
        return ()
    if spec.view:
        return (axes[name],)
    return (spec.aval.ndim - len(axes) + [*axes].index(name),)


class PaddingExecutor(Executor):
    """Masks the padding in a trace's graph, and has another executor run the result.

    Args:
        inner: The executor that runs the padded graph.
        padding: How the call is padded.
        is_traced_padded: Whether the traces are of arguments that have their padding
            already. If not, this pads the inputs and the graph, and crops the outputs.
    """

    shares_lengths = True

    def __init__(
        self, inner: Executor, padding: Padding, *, is_traced_padded: bool = False
    ) -> None:
        self._inner = inner
        self._padding = padding
        self._is_traced_padded = is_traced_padded
        self._excess = 0 if is_traced_padded else padding.added
        self.uses_xla = inner.uses_xla
        self.reuses = inner.reuses

    def run(self, trace: Trace, call: Call) -> Arrays:
        wide = self._widened(trace, call, keeps_rules=False)
        return wide.own_outputs(wide.executor.run(wide.trace, wide.call))

    def stage(self, trace: Trace, call: Call, path: str) -> Arrays:
        wide = self._widened(trace, call, keeps_rules=True)
        return wide.own_outputs(wide.executor.stage(wide.trace, wide.call, path))

    def backend_call(self, trace: Trace, call: Call) -> BackendCall:
        wide = self._widened(trace, call, keeps_rules=False)
        return wide.then(self._inner.backend_call(wide.trace, wide.call))

    def has_programs(self, trace: Trace) -> bool:
        return True  # As a rule. Padding the trace to find out would cost as much.

    def padded_trace(
        self, trace: Trace, call: Call, *, keeps_rules: bool
    ) -> PaddedTrace:
        axis = self._padding.axis
        widening = Widening(
            self._excess, keeps_rules=keeps_rules, masks_only=self._is_traced_padded
        )
        return trace.product(
            (PaddedTrace, axis, widening),
            lambda: _padded_trace(trace, call, axis, widening),
        )

    def _widened(self, trace: Trace, call: Call, *, keeps_rules: bool) -> BackendCall:
        """The call as the inner executor gets it."""
        wide_trace, form = self.padded_trace(trace, call, keeps_rules=keeps_rules)
        if form.obstacles and not keeps_rules:
            path, what = form.obstacles[0]
            axis = self._padding.axis
            warn_once(_UNPADDED.format(axis=axis, path=ROOT + path, what=what))
        excess = self._excess
        inputs = [
            resized(array, axes, excess) if axes else array
            for array, axes in zip(trace.inputs(call), form.input_axes, strict=True)
        ]
        with jax.core.eval_context():
            amount = jax.device_put(np.int32(self._padding.added))
        array_count = len(call.arrays)
        leading = [amount, *inputs[array_count:]]
        wide_call = copy.copy(call)
        wide_call.arrays = (*leading, *inputs[:array_count])

        def pad_column(position: int, arrays: Arrays) -> tuple[int, Arrays]:
            axes = form.input_axes[position]
            return len(leading) + position, [resized(x, axes, excess) for x in arrays]

        def crop(outputs: Arrays) -> Arrays:
            return [
                resized(array, axes, -excess)
                for array, axes in zip(outputs, form.output_axes, strict=True)
            ]

        return BackendCall(
            self._inner,
            wide_trace,
            wide_call,
            backend_column=pad_column,
            own_outputs=crop,
        )

"""Applies a tool's `measure`: compiled with the model if it can be, or else eagerly."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from .._base import events
from .._base.aliases import Arrays
from .._base.context import is_transformed
from .._call.steps import TracedCall
from .._graph.ends import followed_by
from .._graph.graph import avals_of
from .._signature.call import ROOT, Call, capture
from .._signature.snapshot import Snapshot
from .._signature.traced_code import NO_CODE
from .._trace.lookup import trace_for
from .._trace.results import Write
from .._trace.trace import Trace
from .._tree import nodes
from .._tree.flatten import Mode
from .._tree.places import Place
from .purity import why_not_traceable

Measure = Callable[[Any], Any]

# What pure code raises if it needs an array's value. A real mistake raises it again
# when the measure runs eagerly.
_NEEDS_VALUES = TypeError, ValueError, LookupError, AttributeError, NotImplementedError

_READS_NNX_STATE = """\
measure can reach an NNX {}, but the model's run writes to a copy of that variable, so \
measure would read an old value.
Return what measure needs from the model, or select that layer and use its recording."""


def placeholders(trace: Trace) -> list[Any]:
    """An object of its own for each output, by which to find that in a built result."""
    return [
        jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
        for x in avals_of(trace.graph.outvars)
    ]


class CompiledMeasure(NamedTuple):
    """A measure's own trace, for the result of one of the model's traces."""

    trace: Trace
    call: Call
    sources: tuple[int | None, ...]  # For each of its inputs, which output that is.

    def after(self, traced: TracedCall, kept: Sequence[int]) -> TracedCall:
        """The model's run, with the `kept` outputs and then the measure's."""
        model = traced.trace
        measure = self.trace.graph
        kept = tuple(kept)

        def join() -> Trace:
            return model.with_graph(
                followed_by(model.graph, measure, sources=self.sources, kept=kept)
            )

        joined = model.product((measure, self.sources, kept), join)
        model_constants = model.inputs(traced.call)[len(traced.call.arrays) :]
        inputs = zip(self.trace.inputs(self.call), self.sources, strict=True)
        own_inputs = [array for array, source in inputs if source is None]
        return traced.with_trace(joined.with_constants([*model_constants, *own_inputs]))

    def build(self, outputs: Arrays) -> Any:
        return self.trace.results.build(self.call, outputs)[0]


class MeasureCompiler:
    """Serves one call of a tool, and logs once why its measure stays eager."""

    def __init__(self, measure: Measure) -> None:
        self._measure = measure
        self._is_eager = False

    def compiled(self, model: TracedCall) -> CompiledMeasure | None:
        outcome = None if self._is_eager else self._traced(model.trace, model.call)
        if isinstance(outcome, str):
            self._is_eager = True
            advice = "If it is pure, wrap it in `pj.Jitted`."
            events.record("eager", ROOT, f"measure {outcome}. {advice}", 0)
            return None
        return outcome

    def _traced(self, trace: Trace, call: Call) -> CompiledMeasure | str:
        if trace.results.fills_containers or trace.results.edited:
            return "may read what the model changes in place"
        outputs = placeholders(trace)
        result, writes = trace.results.build(call, outputs)
        if reason := why_not_traceable(self._measure, result):
            return reason
        try:
            measure_call = capture(
                self._measure, None, (result,), {}, path="measure", mode=Mode.ABSTRACT
            )
            measure_trace = trace_for(measure_call, "measure", is_tool=True)
        except _NEEDS_VALUES:
            return "needs the values of its arrays"
        hidden = [var for x in measure_call.snapshots() for var, _ in x.hidden]
        if {id(x.var) for x in writes} & set(
            map(id, [*hidden, *measure_call.variables()])
        ):
            return "reads a variable that the model writes"
        is_pure = measure_trace.is_reusable and measure_trace.graph.traits.is_pure
        if (
            not is_pure
            or measure_trace.results.writes
            or measure_trace.results.fills_containers
        ):
            return "has side effects"
        positions = {id(x): index for index, x in enumerate(outputs)}
        sources = tuple(
            positions.get(id(x)) for x in measure_trace.inputs(measure_call)
        )
        return CompiledMeasure(measure_trace, measure_call, sources)


def check_nnx_state(measure: Measure, writes: Sequence[Write]) -> None:
    """Selecting has copied the NNX variables, so a measure holds the originals."""
    if not (writes and nodes.is_nnx_loaded()):
        return
    leaves = (x.node for w in writes for x in Place([w.var, w.value]).leaves())
    classes = {type(x) for x in leaves if nodes.is_nnx_variable_type(type(x))}
    # These change in most calls, and a measure may well hold the model for a weight.
    classes -= {x for x in classes if x.__name__ in ("RngCount", "BatchStat")}
    if classes:
        snapshot = Snapshot([measure], (), {}, NO_CODE)
        snapshot.include_reachable(unnamed_methods=False)
        current = {id(x.var) for x in writes if not _is_locked(x.var)}
        for var, _ in snapshot.hidden:
            if type(var) in classes and id(var) not in current:
                raise ValueError(_READS_NNX_STATE.format(type(var).__name__))


def _is_locked(var: object) -> bool:
    """NNX refuses a write under `jax.grad` to a variable that was made outside it."""
    return nodes.is_nnx_variable_type(type(var)) and is_transformed()


@contextlib.contextmanager
def written(writes: Sequence[Write]) -> Iterator[None]:
    """Lets an eager measure read what a run wrote.

    A V1 effect's update cannot be taken back, so those are left out.
    """
    with contextlib.ExitStack() as stack:
        for kind, var, value in writes:
            if not (kind.is_effect or _is_locked(var)):
                stack.callback(kind.write, var, kind.read(var))
                kind.write(var, value)
        yield

"""Runs a model that has taps, and writes nothing back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ..._base import settings
from ..._base.aliases import Args, Arrays, Aval, Sparse
from ..._base.context import is_transformed
from ..._base.internals import RAW_VALUE
from ..._graph.ends import cut_short
from ..._graph.graph import avals_of, is_inexact
from ..._signature.call import ROOT, Call
from ..._signature.traced_code import NO_CODE, TracedCode
from ..._trace.executor import Executor
from ..._trace.lookup import trace_for
from ..._trace.results import Write
from ..._trace.sandbox import Sandbox
from ..._trace.trace import Trace
from ..._tree.flatten import is_array
from ..._tree.named import data_of, root_of, with_data
from ..._tree.places import Place
from ..._tree.templates import filled, take_leaves
from ..._tree.variables import split_with_values
from ..._xla.executor import Xla
from ..measures import Measure, MeasureCompiler, check_nnx_state, placeholders, written
from ..request import Keywords, capture_request
from .exact_types import code_in_reach, type_reader_in, with_exact_types
from .taps import Tap, is_value

ByPath = dict[str, Any]

_NOT_FOLLOWED = """\
pj.record did not see {path} run. Its parent skips it, or calls a copy of it, as \
`eqx.filter_vmap` and `LayerStack` do. A copy cannot be recorded here, because \
{reader} reads an object's exact type, and so could tell a recorded layer from a plain \
one.
Test with `isinstance` there, or select the layer around the site."""


class TappedRun(NamedTuple):
    result: Any
    values: ByPath
    measured: Any = None


class TappedModel:
    """One call of a wrapper whose body has taps."""

    def __init__(
        self,
        wrapper: Any,
        executor: Executor,
        taps: dict[str, Tap],
        args: Args,
        kwargs: Keywords,
        wants_result: bool,
    ) -> None:
        self._wrapper = wrapper
        self._executor = executor
        self._taps = taps
        self._args = args
        self._kwargs = kwargs
        self._wants_result = wants_result
        self._type_reader: str | None = None  # The user's function that calls `type`.
        self._hidden_taps: list[Tap] = []  # Those that were hidden from it.

    def _capture(self) -> Call:
        return capture_request("record", self._wrapper, self._args, self._kwargs)

    def _hide_taps_from(self, traced: TracedCode) -> bool:
        """Hides the taps if this code could see them, and says whether it has."""
        if self._type_reader or not (reader := type_reader_in(traced)):
            return False
        self._type_reader = reader
        self._wrapper, self._hidden_taps = with_exact_types(self._wrapper)
        return bool(self._hidden_taps)

    def _values(self, written: dict[int, Any]) -> ByPath:
        values = {}
        for path, tap in self._taps.items():
            runs = written.get(id(tap.runs), ())
            if not runs and any(x.runs is tap.runs for x in self._hidden_taps):
                raise ValueError(
                    _NOT_FOLLOWED.format(path=path, reader=self._type_reader)
                )
            if len(runs) != 1:
                raise ValueError(
                    f"pj.record needs each site to run exactly once, but {path} ran "
                    f"{len(runs)} times.\nLeave it out of the selection."
                )
            values[path] = runs[0]
        return values

    def _built(
        self, call: Call, trace: Trace, outputs: Sequence[object]
    ) -> tuple[Any, ByPath]:
        result, writes = trace.results.build(call, outputs)
        return result, self._values({id(x.var): x.value for x in writes})

    def _traced(self) -> tuple[Call, Trace]:
        call = self._capture()
        trace = trace_for(call, ROOT, is_tool=True)
        if self._hide_taps_from(trace.traced):
            return self._traced()
        if not trace.has_outer_tracers or is_transformed():
            return call, trace
        pairs = zip(trace.graph.invars, trace.inputs(call), strict=True)
        leaked = {id(var) for var, x in pairs if isinstance(x, jax.core.Tracer)}
        for path, value in self._built(call, trace, trace.graph.outvars)[1].items():
            if any(id(x.node) in leaked for x in Place(value).leaves()):
                raise ValueError(
                    f"pj.record cannot take the value of {path} out of the "
                    "`jax.checkpoint` or `jax.jit` that it runs in.\n"
                    "Select the layer around that."
                )
        return call, trace

    def run(self, measure: Measure | None = None) -> TappedRun:
        if settings.runs_eagerly():
            call = self._capture()
            if self._hide_taps_from(code_in_reach(call)):
                call = self._capture()
            call.snapshot(NO_CODE)
            sandbox = Sandbox(call, call.arrays)
            result = sandbox.run()
            pairs = zip(call.variables(), sandbox.values, strict=True)
            writes = [Write(y.kind, x, z.value) for x, y in pairs for z in y.updates()]
            return self._outcome(result, writes, measure)
        call, trace = self._traced()
        is_xla = isinstance(self._executor, Xla)  # Neither padded nor on an adapter.
        compiled = measure and is_xla and MeasureCompiler(measure).compiled(trace, call)
        is_all_needed = self._wants_result or trace.results.fills_containers
        if not compiled and (measure or is_all_needed):
            outputs = self._outputs(trace, call)
            return self._outcome(*trace.results.build(call, outputs), measure)

        outputs = placeholders(trace)
        kept = self._wanted(trace, call, outputs)
        if compiled:
            found = self._outputs(*compiled.after(trace, call, kept))
        else:
            found = self._outputs(_stopping_early(trace, kept), call)
        for position, array in zip(kept, found, strict=False):
            outputs[position] = array
        measured = compiled.build(found[len(kept) :]) if compiled else None
        return TappedRun(*self._built(call, trace, outputs), measured)

    def _outputs(self, trace: Trace, call: Call) -> Arrays:
        if is_transformed():
            return trace.watching_rules(self._executor.stage(trace, call, ROOT))
        return self._executor.run(trace, call)

    def _wanted(self, trace: Trace, call: Call, outputs: Arrays) -> tuple[int, ...]:
        """The positions of the outputs that the recording holds."""
        result, values = self._built(call, trace, outputs)
        held = Place((values, self._wants_result and result), split=split_with_values)
        ids = {id(place.node) for place in held.leaves()}
        return tuple(i for i, x in enumerate(outputs) if id(x) in ids)

    def _outcome(
        self, result: object, writes: list[Write], measure: Measure | None
    ) -> TappedRun:
        values = self._values({id(x.var): x.value for x in writes})
        if measure is None:
            return TappedRun(result, values)
        check_nnx_state(measure, writes)
        with written(writes):
            return TappedRun(result, values, measure(result))

    def _zeros(self) -> ByPath:
        """For each site, zeros for each inexact array, and None for any other."""
        if settings.runs_eagerly():
            values = self.run().values
        else:
            call, trace = self._traced()
            _, values = self._built(call, trace, avals_of(trace.graph.outvars))
        make = functools.cache(jnp.zeros)

        def zeros(x: Any) -> object:
            if not is_inexact(data := data_of(x)):
                return None
            made = make(data.shape, data.dtype)
            return made if data is x else with_data(x, made)

        found = {}
        for path, value in values.items():
            leaves = (x.node for x in root_of(value).leaves())
            arrays = [x for x in leaves if is_value(x) or type(data_of(x)) is Aval]
            found[path] = list(map(zeros, arrays))
        return found

    def with_gradients(self, measure: Measure) -> tuple[TappedRun, ByPath]:
        templates: list[Any] = []

        def forward(shifts: ByPath) -> tuple[jax.Array, Arrays]:
            for path, tap in self._taps.items():
                setattr(tap.shifts, RAW_VALUE, shifts[path])
            result, values, measured = self.run(measure)
            held = result if self._wants_result else None, values
            template, places = take_leaves(Place(held), is_array)
            templates.append(template)
            return _as_number(measured), [x.node for x in places]

        found, arrays = jax.grad(forward, has_aux=True)(self._zeros())
        result, values = filled(templates[0], arrays)
        return TappedRun(result, values), {
            x: _like(values[x], found[x]) for x in values
        }


def _stopping_early(trace: Trace, kept: tuple[int, ...]) -> Trace:
    def make() -> Trace:
        graph = trace.graph
        return trace.with_same_inputs(
            cut_short(graph, [graph.outvars[i] for i in kept])
        )

    return trace.product((cut_short, kept), make)


def _like(value: object, arrays: Sparse) -> object:
    """A value with other arrays. A named one is None as a whole if its data is."""
    remaining = iter(arrays)

    def replace(_: Place, node: object) -> object:
        return next(remaining) if is_value(node) else node

    return root_of(value).rebuild(replace, fresh=True)


def _as_number(measured: object) -> jax.Array:
    found = data_of(measured)
    is_real = is_array(found) and jnp.issubdtype(found.dtype, jnp.floating)
    if not (isinstance(found, float) or (is_real and not found.shape)):
        shown = jax.typeof(found) if is_array(found) else type(found).__name__
        raise TypeError(
            f"measure must return one real number, not {shown}.\n"
            "Sum or average over every axis."
        )
    return found

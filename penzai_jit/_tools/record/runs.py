"""Runs a model that has taps, and writes nothing back."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._base import settings
from ..._base.aliases import Arrays, Aval, Axes, Sparse
from ..._base.context import is_transformed
from ..._base.internals import RAW_VALUE
from ..._call.steps import Outcome, PreparedCall, TracedCall
from ..._graph.ends import cut_short
from ..._graph.graph import avals_of, is_inexact
from ..._signature.traced_code import TracedCode
from ..._trace.trace import Trace
from ..._tree.flatten import is_array
from ..._tree.named import data_of, root_of, with_data
from ..._tree.places import Place
from ..._tree.templates import filled, take_leaves
from ..._tree.variables import split_with_values
from ..measures import Measure, MeasureCompiler, check_nnx_state, placeholders, written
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
    """A run's result, each site's value, and what the measure gave if there is one."""

    result: object
    values: ByPath
    measured: object = None


class TappedModel:
    """One call of a wrapper whose body has taps."""

    def __init__(
        self, prepared: PreparedCall, taps: dict[str, Tap], *, wants_result: bool
    ) -> None:
        self._prepared = prepared
        self._taps = taps
        self._wants_result = wants_result
        self._type_reader: str | None = None  # The user's function that calls `type`.
        self._hidden_taps: list[Tap] = []  # Those that were hidden from it.

    def _hide_taps_from(self, traced: TracedCode) -> bool:
        """Hides the taps if this code could see them, and says whether it has."""
        if self._type_reader:
            return False
        self._type_reader = type_reader_in(traced)
        if not self._type_reader:
            return False
        wrapper, self._hidden_taps = with_exact_types(self._prepared.wrapper)
        self._prepared = dataclasses.replace(self._prepared, wrapper=wrapper)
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
        self, traced: TracedCall, outputs: Sequence[object]
    ) -> tuple[object, ByPath]:
        result, writes = traced.outcome(outputs)
        return result, self._values({id(x.var): x.value for x in writes})

    def _traced(self) -> TracedCall:
        traced = self._prepared.capture().trace(is_tool=True)
        if self._hide_taps_from(traced.trace.traced):
            return self._traced()
        if traced.trace.has_outer_tracers and not is_transformed():
            self._refuse_leaked_values(traced)
        return traced

    def _refuse_leaked_values(self, traced: TracedCall) -> None:
        graph = traced.trace.graph
        inputs = zip(graph.invars, traced.trace.inputs(traced.call), strict=True)
        leaked = {id(var) for var, x in inputs if isinstance(x, jax.core.Tracer)}
        _, values = self._built(traced, graph.outvars)
        for path, value in values.items():
            if any(id(x.node) in leaked for x in Place(value).leaves()):
                raise ValueError(
                    f"pj.record cannot take the value of {path} out of the "
                    "`jax.checkpoint` or `jax.jit` that it runs in.\n"
                    "Select the layer around that."
                )

    def run(self, measure: Measure | None = None) -> TappedRun:
        if settings.runs_eagerly():
            captured = self._prepared.capture()
            if self._hide_taps_from(code_in_reach(captured.call)):
                captured = self._prepared.capture()
            return self._measured(captured.run_eagerly(), measure)
        traced = self._traced()
        compiled = None
        if measure and traced.executor.uses_xla:
            compiled = MeasureCompiler(measure).compiled(traced)
        is_all_needed = self._wants_result or traced.trace.results.fills_containers
        if not compiled and (measure or is_all_needed):
            return self._measured(traced.outcome(traced.run()), measure)

        outputs = placeholders(traced.trace)
        kept = self._wanted(traced, outputs)
        if compiled:
            arrays = compiled.after(traced, kept).run()
        else:
            arrays = traced.with_trace(_stopping_early(traced.trace, kept)).run()
        for position, array in zip(kept, arrays, strict=False):
            outputs[position] = array
        measured = compiled.build(arrays[len(kept) :]) if compiled else None
        return TappedRun(*self._built(traced, outputs), measured)

    def _wanted(self, traced: TracedCall, outputs: Arrays) -> tuple[int, ...]:
        """The positions of the outputs that the recording holds."""
        # Cropping the outcome of a padded trace would lose the outputs' identities.
        result, writes = traced.trace.results.build(traced.call, outputs)
        values = self._values({id(x.var): x.value for x in writes})
        held = Place((values, self._wants_result and result), split=split_with_values)
        ids = {id(place.node) for place in held.leaves()}
        return tuple(i for i, x in enumerate(outputs) if id(x) in ids)

    def _measured(self, outcome: Outcome, measure: Measure | None) -> TappedRun:
        result, writes = outcome
        values = self._values({id(x.var): x.value for x in writes})
        if measure is None:
            return TappedRun(result, values)
        check_nnx_state(measure, writes)
        with written(writes):
            return TappedRun(result, values, measure(result))

    def _zero_shifts(self) -> ByPath:
        """For each site, zeros for each inexact array, and None for any other."""
        if settings.runs_eagerly():
            values = self.run().values
        else:
            traced = self._traced()
            _, values = self._built(traced, avals_of(traced.trace.graph.outvars))
        make = functools.cache(_zeros)

        def zeros(x: Any) -> object:
            data = data_of(x)
            if not is_inexact(data):
                return None
            zero_data = make(data.shape, data.dtype)
            return zero_data if data is x else with_data(x, zero_data)

        shifts = {}
        for path, value in values.items():
            leaves = (x.node for x in root_of(value).leaves())
            arrays = [x for x in leaves if is_value(x) or type(data_of(x)) is Aval]
            shifts[path] = list(map(zeros, arrays))
        return shifts

    def with_gradients(self, measure: Measure) -> tuple[TappedRun, ByPath]:
        templates: list[object] = []

        def forward(shifts: ByPath) -> tuple[jax.Array, Arrays]:
            for path, tap in self._taps.items():
                setattr(tap.shifts, RAW_VALUE, shifts[path])
            result, values, measured = self.run(measure)
            held = result if self._wants_result else None, values
            template, places = take_leaves(Place(held), is_array)
            templates.append(template)
            return _as_number(measured), [x.node for x in places]

        slopes, arrays = jax.grad(forward, has_aux=True)(self._zero_shifts())
        result, values = filled(templates[0], arrays)
        gradients = {path: _like(values[path], slopes[path]) for path in values}
        return TappedRun(result, values), gradients


def _zeros(shape: Axes, dtype: np.dtype) -> jax.Array:
    """`jnp.zeros` would compile for each new shape."""
    if is_transformed() or not jax.sharding.get_abstract_mesh().empty:
        return jnp.zeros(shape, dtype)
    return jax.device_put(np.zeros(shape, dtype))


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
    data = data_of(measured)
    is_real = is_array(data) and jnp.issubdtype(data.dtype, jnp.floating)
    if not (isinstance(data, float) or (is_real and not data.shape)):
        shown = jax.typeof(data) if is_array(data) else type(data).__name__
        raise TypeError(
            f"measure must return one real number, not {shown}.\n"
            "Sum or average over every axis."
        )
    return data

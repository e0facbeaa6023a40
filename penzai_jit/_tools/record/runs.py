"""Runs a model that has taps, and writes nothing back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ..._base import settings
from ..._base.aliases import Args, Arrays, Aval, Sparse
from ..._base.context import is_transformed
from ..._base.internals import RAW_VALUE
from ..._graph.graph import avals_of, is_inexact
from ..._signature.call import ROOT, Call
from ..._signature.traced_code import NO_CODE
from ..._trace.executor import Executor
from ..._trace.lookup import trace_for
from ..._trace.sandbox import Sandbox
from ..._trace.trace import Trace
from ..._tree.flatten import is_array
from ..._tree.named import data_of, root_of, with_data
from ..._tree.places import Place
from ..._tree.templates import filled, take_leaves
from ..request import Keywords, capture_request
from .taps import Tap, is_value

Measure = Callable[[Any], Any]
ByPath = dict[str, Any]


def _is_differentiable(leaf: Any) -> bool:
    return is_array(leaf) and is_inexact(jax.typeof(leaf))


class TappedModel:
    def __init__(self, wrapper: Any, executor: Executor, taps: dict[str, Tap]) -> None:
        self._wrapper, self._executor, self._taps = wrapper, executor, taps

    def _capture(self, args: Args, kwargs: Keywords) -> Call:
        return capture_request("record", self._wrapper, args, kwargs)

    def _values(self, written: dict[int, Any]) -> ByPath:
        values = {}
        for path, tap in self._taps.items():
            if len(runs := written.get(id(tap.runs), ())) != 1:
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

    def _trace(self, call: Call) -> Trace:
        trace = trace_for(call, ROOT, is_tool=True)
        if not trace.has_outer_tracers or is_transformed():
            return trace
        pairs = zip(trace.graph.invars, trace.inputs(call), strict=True)
        leaked = {id(var) for var, x in pairs if isinstance(x, jax.core.Tracer)}
        for path, value in self._built(call, trace, trace.graph.outvars)[1].items():
            if any(id(x.node) in leaked for x in Place(value).leaves()):
                raise ValueError(
                    f"pj.record cannot take the value of {path} out of the "
                    "`jax.checkpoint` or `jax.jit` that it runs in.\n"
                    "Select the layer around that."
                )
        return trace

    def run(self, args: Args, kwargs: Keywords) -> tuple[Any, ByPath]:
        call, executor = self._capture(args, kwargs), self._executor
        if settings.runs_eagerly():
            call.snapshot(NO_CODE)
            sandbox = Sandbox(call, call.arrays)
            result, pairs = (
                sandbox.run(),
                zip(call.variables(), sandbox.values, strict=True),
            )
            return result, self._values({id(x): y.kind.read(y.var) for x, y in pairs})
        trace = self._trace(call)
        if is_transformed():
            outputs = trace.watching_rules(executor.stage(trace, call, ROOT))
            return self._built(call, trace, outputs)
        return self._built(call, trace, executor.run(trace, call))

    def _zeros(self, args: Args, kwargs: Keywords) -> ByPath:
        """For each site, zeros for each inexact array, and None for any other."""
        if settings.runs_eagerly():
            _, values = self.run(args, kwargs)
        else:
            call = self._capture(args, kwargs)
            trace = self._trace(call)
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

    def with_gradients(
        self, args: Args, kwargs: Keywords, measure: Measure
    ) -> tuple[Any, ByPath, ByPath]:
        templates: list[Any] = []

        def forward(shifts: ByPath) -> tuple[Arrays, Arrays]:
            for path, tap in self._taps.items():
                setattr(tap.shifts, RAW_VALUE, shifts[path])
            result, values = self.run(args, kwargs)
            template, places = take_leaves(Place((result, values)), is_array)
            templates.append(template)
            own = take_leaves(Place(result), _is_differentiable)[1]
            return [x.node for x in own], [x.node for x in places]

        _, backward, arrays = jax.vjp(forward, self._zeros(args, kwargs), has_aux=True)
        result, values = filled(templates[0], arrays)
        (found,) = backward(list(_slopes(measure, result)))
        return result, values, {x: _like(values[x], found[x]) for x in values}


def _like(value: object, arrays: Sparse) -> object:
    """A value with other arrays. A named one is None as a whole if its data is."""
    remaining = iter(arrays)

    def replace(_: Place, node: object) -> object:
        return next(remaining) if is_value(node) else node

    return root_of(value).rebuild(replace, fresh=True)


def _slopes(measure: Measure, result: object) -> Arrays:
    """The measure's derivative by each inexact array of the result."""
    template, places = take_leaves(Place(result), _is_differentiable)

    def scalar(arrays: Arrays) -> jax.Array:
        found = data_of(measure(filled(template, arrays)))
        is_real = is_array(found) and jnp.issubdtype(found.dtype, jnp.floating)
        if not (isinstance(found, float) or (is_real and not found.shape)):
            shown = jax.typeof(found) if is_array(found) else type(found).__name__
            raise TypeError(
                f"measure must return one real number, not {shown}.\n"
                "Sum or average over every axis."
            )
        return found

    return jax.grad(scalar)([place.node for place in places])

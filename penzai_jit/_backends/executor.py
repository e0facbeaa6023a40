"""Runs a wrapper's traces on another library, in place of linking and running them."""

import weakref
from collections.abc import Sequence
from typing import Any

from .._base.sequences import are_identical
from .._graph.plan import on_device
from .._interop.host import Arrays, device_of
from .._interop.libraries.base import Array, Library
from .._signature.call import ROOT, Call
from .._trace.executor import Executor
from .._trace.trace import Trace
from .computation import Computation, Target


def computation_of(trace: Trace, target: Target, path: str = ROOT) -> Computation:
    return trace.product(target, lambda: Computation(trace.graph, (), target, path))


class _Converted:
    """A JAX array and its stored form. Holding the first keeps its id its own."""

    __slots__ = ("__weakref__", "array", "stored")

    def __init__(self, array: Any, stored: Array) -> None:
        self.array, self.stored = array, stored


# An entry lives while some wrapper's last call used it, so an edited model finds the
# weights that it shares with the original.
_converted: "weakref.WeakValueDictionary[tuple[int, Library], _Converted]" = (
    weakref.WeakValueDictionary()
)


def _convert(array: Any, lib: Library) -> _Converted:
    found = _converted.get((id(array), lib))
    if found is None:
        found = _converted[id(array), lib] = _Converted(array, lib.from_jax(array))
    return found


class ConvertedWeights:
    """The converted arrays of one wrapper's last call."""

    def __init__(self) -> None:
        self._last: tuple[Any, Arrays, list[_Converted], list[Array]] = None, (), [], []

    def convert(self, arrays: Sequence[Any], lib: Library) -> list[Array]:
        last_lib, last, _, stored = self._last
        if lib is last_lib and are_identical(arrays, last):
            return stored
        with lib.lasting():
            entries = [_convert(array, lib) for array in arrays]
        stored = [entry.stored for entry in entries]
        self._last = lib, arrays, entries, stored
        return stored


class AdapterExecutor(Executor):
    """Runs traces on another library, from JAX arrays to JAX arrays."""

    def __init__(self, target: Target, weights: ConvertedWeights) -> None:
        self.target, self._weights = target, weights

    def stage(self, trace: Trace, call: Call, path: str) -> Arrays:
        return computation_of(trace, self.target, path).stage(*trace.inputs(call))

    def stored_inputs(
        self, trace: Trace, call: Call, given: dict[int, Array]
    ) -> Arrays:
        """The trace's inputs. `given` has those of some arguments already, by id."""
        lib, inputs, end = self.target.library, trace.inputs(call), len(call.arrays)
        start = end - len(call.flat.arrays)
        kept = self._weights.convert((*inputs[:start], *inputs[end:]), lib)
        arguments = [
            given[id(x)] if id(x) in given else lib.from_jax(x)
            for x in inputs[start:end]
        ]
        return [*kept[:start], *arguments, *kept[start:]]

    def run(self, trace: Trace, call: Call) -> Arrays:
        lib, computation = self.target.library, computation_of(trace, self.target)
        function = computation.function(lib)
        with lib.running():
            results = function(*self.stored_inputs(trace, call, {}))
        inputs = trace.inputs(call)
        device = device_of((*call.flat.arrays, *inputs[:1]))
        pairs = zip(results, computation.out_avals, strict=True)
        outputs = computation.outputs(inputs, [lib.to_jax(*p, device) for p in pairs])
        return list(map(on_device, outputs))

"""Runs a wrapper's traces on another library, in place of linking and running them."""

import weakref
from collections.abc import Sequence
from typing import Any

import jax

from .._base.sequences import are_identical
from .._interop.host import Arrays, device_of
from .._interop.libraries.base import Array, Library
from .._signature.call import ROOT, Call
from .._trace.trace import Trace
from .computation import Computation, Target


def computation_of(trace: Trace, target: Target, path: str = ROOT) -> Computation:
    found = trace.on_backends.get(target)
    if found is None:
        made = Computation(trace.graph, (), target, path)
        found = trace.on_backends.setdefault(target, made)
    return found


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


class Weights:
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


class Executor:
    """What `_engine` calls for an adapter."""

    def __init__(self, target: Target, weights: Weights) -> None:
        self.target, self._weights = target, weights

    def stage(self, trace: Trace, call: Call, path: str) -> Sequence[Any]:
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

    def run(self, trace: Trace, call: Call) -> Sequence[Any]:
        lib, computation = self.target.library, computation_of(trace, self.target)
        function = computation.function(lib)
        with lib.running():
            results = function(*self.stored_inputs(trace, call, {}))
        inputs = trace.inputs(call)
        device = device_of((*call.flat.arrays, *inputs[:1]))
        pairs = zip(results, computation.out_avals, strict=True)
        outputs = computation.outputs(inputs, [lib.to_jax(*p, device) for p in pairs])
        return [x if isinstance(x, jax.Array) else _on_device(x) for x in outputs]


def _on_device(x: Any) -> Any:
    return x if x.dtype == jax.dtypes.float0 else jax.device_put(x)

"""Runs a wrapper's traces on another library, in place of linking and running them."""

import dataclasses
import weakref
from collections.abc import Iterator, Sequence

import jax

from .._base.aliases import Arrays
from .._base.sequences import are_identical
from .._graph.plan import on_device
from .._interop.host import device_of
from .._interop.libraries.base import Library, Stored, StoredArrays
from .._signature.call import ROOT, Call
from .._trace.executor import Executor
from .._trace.trace import Trace
from .computation import Computation, Target


def computation_of(trace: Trace, target: Target, path: str = ROOT) -> Computation:
    return trace.product(target, lambda: Computation(trace.graph, (), target, path))


@dataclasses.dataclass(eq=False)
class _Converted:
    """A JAX array and its stored form. Holding the first keeps its id its own."""

    array: jax.Array
    stored: Stored


# An entry lives while some wrapper's last call used it, so an edited model finds the
# weights that it shares with the original.
_converted = weakref.WeakValueDictionary[tuple[int, Library], _Converted]()


def _convert(array: jax.Array, lib: Library) -> _Converted:
    entry = _converted.get((id(array), lib))
    if entry is None:
        entry = _Converted(array, lib.from_jax(array))
        _converted[id(array), lib] = entry
    return entry


class ConvertedWeights:
    """The converted arrays of one wrapper's last call, apart from borrowed ones."""

    # The library, the arrays, their entries in `_converted` and their stored forms. It
    # is one tuple so that another thread never sees half of an update.
    _last: tuple[Library | None, Arrays, Sequence[_Converted], StoredArrays]
    _last = None, (), (), ()

    def convert(self, arrays: Arrays, lib: Library) -> StoredArrays:
        last_lib, last, _, stored = self._last
        if lib is last_lib and are_identical(arrays, last):
            return stored
        entries = lib.lasting(lambda: [_convert(array, lib) for array in arrays])
        stored = [entry.stored for entry in entries]
        kept = [entry for entry in entries if not lib.borrows(entry.array)]
        if len(kept) == len(entries):
            self._last = lib, arrays, kept, stored
        else:
            self._last = None, (), kept, ()
        return stored


class AdapterExecutor(Executor):
    """Runs traces on another library, from JAX arrays to JAX arrays."""

    def __init__(self, target: Target, weights: ConvertedWeights) -> None:
        self.target = target
        self._weights = weights

    def stage(self, trace: Trace, call: Call, path: str) -> Arrays:
        return computation_of(trace, self.target, path).stage(*trace.inputs(call))

    def _stored(self, argument: jax.Array) -> Stored:
        return self.target.library.from_jax(argument)

    def stored_inputs(self, trace: Trace, call: Call) -> Iterator[Stored]:
        """The trace's inputs as stored arrays. All but the arguments are kept."""
        lib = self.target.library
        inputs = trace.inputs(call)
        end = len(call.arrays)
        start = end - len(call.flat.arrays)  # The arguments lie between these two.
        kept = self._weights.convert((*inputs[:start], *inputs[end:]), lib)
        arguments = map(self._stored, inputs[start:end])
        yield from (*kept[:start], *arguments, *kept[start:])

    def run(self, trace: Trace, call: Call) -> Arrays:
        computation = computation_of(trace, self.target)
        inputs = trace.inputs(call)
        device = device_of((*call.flat.arrays, *inputs[:1]))
        stored = self.stored_inputs(trace, call)
        results = self.target.library.lasting(
            lambda: computation.run_now(stored, device)
        )
        return list(map(on_device, computation.outputs(inputs, results)))

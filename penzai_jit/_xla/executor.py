"""Runs traces on XLA, with or without donation and reuse."""

import collections

import jax

from .._base import kept
from .._base.aliases import Arrays
from .._base.sequences import picker
from .._graph import nans
from .._signature.call import Call
from .._trace.executor import Executor
from .._trace.trace import Trace
from .._tree.flatten import is_key
from .compile import prepare
from .donation import Offer
from .link import Linked, link
from .meshes import copy_of
from .reuse import Schedule


class Xla(Executor):
    """Links and compiles a trace on its first run. A run returns once it is queued."""

    uses_xla = True

    def __init__(self, reuses: bool = False) -> None:
        self.reuses = reuses

    def offer(self, trace: Trace) -> Offer | None:
        """What it may donate."""
        return None

    def linked(self, trace: Trace) -> Linked:
        key = self.offer(trace), self.reuses
        found = trace.products.get(key)
        return found or trace.products.setdefault(key, link(trace, *key))

    def run(self, trace: Trace, call: Call) -> Arrays:
        linked, inputs = self.linked(trace), trace.inputs(call)
        if not linked.is_compiled:
            prepare(linked, inputs)
        try:
            return self._start(linked, inputs)
        except FloatingPointError as error:
            nans.explain(error, trace.graph, inputs)
            raise

    def stage(self, trace: Trace, call: Call, path: str) -> Arrays:
        from . import staged  # With its transformations, it would slow the import.

        if not staged.is_wanted(trace):
            return trace.stage(call)
        made = trace.product(staged.Staged, lambda: staged.Staged.of(trace))
        return made(*trace.inputs(call))

    def _start(self, linked: Linked, inputs: Arrays) -> Arrays:
        if self.reuses:
            return Schedule(linked, inputs, kept.shared).run()
        return linked.plan.run(inputs)

    def has_programs(self, trace: Trace) -> bool:
        return all(launch.executable.compiled for launch in self.linked(trace).launches)

    def can_speculate(self, trace: Trace) -> bool:
        return self.offer(trace) is None and not self.reuses


XLA, REUSING_XLA = Xla(), Xla(reuses=True)


class DonatingXla(Xla):
    """Updates one wrapper's arrays in place, first copying a buffer that is shared."""

    def __init__(self, offer: Offer, reuses: bool) -> None:
        super().__init__(reuses)
        self._offer, self._last_outputs = offer, set[int]()

    def offer(self, trace: Trace) -> Offer | None:
        is_useful = trace.results.writes or self._offer.arrays != "none"
        # A host call may raise, and then the old state must still be there.
        return self._offer if is_useful and not trace.graph.traits.calls_host else None

    def _start(self, linked: Linked, inputs: Arrays) -> Arrays:
        if not linked.donated:
            return super()._start(linked, inputs)
        given = picker(linked.donated)(inputs)
        if self._last_outputs.issuperset(map(id, given)):
            # Each of those had a new buffer, so in a loop comparing ids is enough.
            # Comparing addresses would wait for the device.
            buffers = list(map(id, inputs))
        else:
            shapes = {array.shape for array in given}
            buffers = [_buffer_of(x) if x.shape in shapes else id(x) for x in inputs]
        if len(set(buffers)) < len(buffers):
            counts, inputs = collections.Counter(buffers), list(inputs)
            for position in linked.donated:
                if counts[buffers[position]] > 1:
                    inputs[position] = copy_of(inputs[position])
        outputs = super()._start(linked, inputs)
        self._last_outputs = set(map(id, outputs))
        return outputs


def _buffer_of(array: jax.Array) -> int:
    if not isinstance(array, jax.Array) or not array.size or array.is_deleted():
        return id(array)
    if is_key(array.dtype):
        array = jax.random.key_data(array)
    return array.addressable_data(0).unsafe_buffer_pointer()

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
from .donation import DonationPolicy
from .link import Linked, link
from .meshes import copy_of
from .reuse import Schedule


class Xla(Executor):
    """Links and compiles a trace on its first run. A run returns once it is queued."""

    uses_xla = True

    def __init__(self, *, reuses: bool = False) -> None:
        self.reuses = reuses

    def donation_policy(self, trace: Trace) -> DonationPolicy | None:
        """What a run of this trace may donate, or None for nothing."""
        return None

    def linked(self, trace: Trace) -> Linked:
        """The trace as a plan of executables, which is kept with the trace."""
        policy = self.donation_policy(trace)
        reuses = self.reuses
        key = (policy, reuses)
        linked = trace.products.get(key)
        if linked is None:
            linked = trace.products.setdefault(key, link(trace, policy, reuses=reuses))
        return linked

    def run(self, trace: Trace, call: Call) -> Arrays:
        linked = self.linked(trace)
        inputs = trace.inputs(call)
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
        staged_call = trace.product(staged.Staged, lambda: staged.Staged.of(trace))
        return staged_call(*trace.inputs(call))

    def _start(self, linked: Linked, inputs: Arrays) -> Arrays:
        if self.reuses:
            return Schedule(linked, inputs, kept.shared).run()
        return linked.plan.run(inputs)

    def has_programs(self, trace: Trace) -> bool:
        return all(launch.executable.compiled for launch in self.linked(trace).launches)

    def can_speculate(self, trace: Trace) -> bool:
        return self.donation_policy(trace) is None and not self.reuses


XLA = Xla()
REUSING_XLA = Xla(reuses=True)


class DonatingXla(Xla):
    """Runs one wrapper's traces with donation, so that its arrays change in place."""

    def __init__(self, policy: DonationPolicy, *, reuses: bool) -> None:
        super().__init__(reuses=reuses)
        self._policy = policy
        self._last_output_ids: set[int] = set()

    def donation_policy(self, trace: Trace) -> DonationPolicy | None:
        is_useful = trace.results.writes or self._policy.arrays != "none"
        # A host call may raise, and then the old state must still be there.
        if is_useful and not trace.graph.traits.calls_host:
            return self._policy
        return None

    def _start(self, linked: Linked, inputs: Arrays) -> Arrays:
        """First copies each donated input that shares its buffer with another input."""
        if not linked.donated:
            return super()._start(linked, inputs)
        donated_inputs = picker(linked.donated)(inputs)
        if self._last_output_ids.issuperset(map(id, donated_inputs)):
            # Each of those had a new buffer, so in a loop comparing ids is enough.
            # Comparing addresses would wait for the device.
            buffers = list(map(id, inputs))
        else:
            shapes = {array.shape for array in donated_inputs}
            buffers = [_buffer_of(x) if x.shape in shapes else id(x) for x in inputs]
        if len(set(buffers)) < len(buffers):
            counts = collections.Counter(buffers)
            inputs = list(inputs)
            for position in linked.donated:
                if counts[buffers[position]] > 1:
                    inputs[position] = copy_of(inputs[position])
        outputs = super()._start(linked, inputs)
        self._last_output_ids = set(map(id, outputs))
        return outputs


def _buffer_of(array: jax.Array) -> int:
    """The address of an array's memory, or its id if it has none on a device."""
    if not isinstance(array, jax.Array) or not array.size or array.is_deleted():
        return id(array)
    if is_key(array.dtype):
        array = jax.random.key_data(array)
    return array.addressable_data(0).unsafe_buffer_pointer()

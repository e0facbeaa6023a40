"""The interface of a backend: it takes a trace and a call, and gives the outputs."""

import abc
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from .._base.aliases import Arrays
from .._signature.call import Call
from .trace import Trace

NO_CONTEXT = contextlib.nullcontext()


def _same_column(position: int, arrays: Arrays) -> tuple[int, Arrays]:
    return position, arrays


def _same_outputs(outputs: Arrays) -> Arrays:
    return outputs


class BackendCall(NamedTuple):
    """A traced call as XLA or an adapter gets it, with the way there and back.

    Attributes:
        executor: The executor that gets it.
        trace: Its trace, whose graph may have been padded.
        call: The call with that trace's inputs.
        backend_column: Takes the position of one of the original call's arrays and
            some other values for it, and gives them as this call needs them.
        own_outputs: Makes the original trace's outputs from this trace's.
    """

    executor: "Executor"
    trace: Trace
    call: Call
    backend_column: Callable[[int, Arrays], tuple[int, Arrays]] = _same_column
    own_outputs: Callable[[Arrays], Arrays] = _same_outputs

    @property
    def inputs(self) -> Arrays:
        return self.trace.inputs(self.call)

    def then(self, inner: "BackendCall") -> "BackendCall":
        """Joins this to the call that its own executor passes on."""

        def backend_column(position: int, arrays: Arrays) -> tuple[int, Arrays]:
            return inner.backend_column(*self.backend_column(position, arrays))

        def own_outputs(outputs: Arrays) -> Arrays:
            return self.own_outputs(inner.own_outputs(outputs))

        return inner._replace(backend_column=backend_column, own_outputs=own_outputs)


class Executor(abc.ABC):
    """Runs traces. XLA, each adapter and `Bucketed` have one."""

    uses_xla = False  # Whether its programs are compiled by XLA in the end.
    reuses = False  # Whether it skips the pieces whose outputs have been kept.
    shares_lengths = False  # Whether the traces of several lengths run one program.

    @abc.abstractmethod
    def run(self, trace: Trace, call: Call) -> Arrays:
        """The trace's outputs for the call's real arrays."""

    def stage(self, trace: Trace, call: Call, path: str) -> Arrays:
        """The outputs under a JAX transformation, for a body at `path`."""
        return trace.stage(call)

    def backend_call(self, trace: Trace, call: Call) -> BackendCall:
        """The call as the last executor gets it, if this one passes it on."""
        return BackendCall(self, trace, call)

    def settings(self) -> contextlib.AbstractContextManager[object]:
        """The JAX settings under which an abstract call is traced and run."""
        return NO_CONTEXT

    def has_programs(self, trace: Trace) -> bool:
        """Whether a new trace can run without a compile."""
        return False

    def can_speculate(self, trace: Trace) -> bool:
        """Whether it may run a trace before the call is known to need that one."""
        return False

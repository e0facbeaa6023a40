"""The interface of a backend: it takes a trace and a call, and gives the outputs."""

import abc
import contextlib
from typing import NamedTuple

from .._base.aliases import Arrays
from .._signature.call import Call
from .._tree.flatten import Mode
from .trace import Trace

NO_CONTEXT = contextlib.nullcontext()


class Run(NamedTuple):
    """A call whose outputs have been computed, and not yet written back."""

    call: Call
    trace: Trace
    outputs: Arrays


class Executor(abc.ABC):
    """Runs traces. XLA, each adapter and `Bucketed` have one."""

    mode = Mode.CALL  # What counts as an array in the calls that it runs.
    shares_lengths = False  # Whether the traces of several lengths run one program.

    @abc.abstractmethod
    def run(self, trace: Trace, call: Call) -> Arrays:
        """The trace's outputs for the call's real arrays."""

    def stage(self, trace: Trace, call: Call, path: str) -> Arrays:
        """The outputs under a JAX transformation, for a body at `path`."""
        return trace.stage(call)

    def settings(self) -> contextlib.AbstractContextManager[object]:
        """The JAX settings under which an abstract call is traced and run."""
        return NO_CONTEXT

    def has_programs(self, trace: Trace) -> bool:
        """Whether a new trace can run without a compile."""
        return False

    def can_speculate(self, trace: Trace) -> bool:
        """Whether it may run a trace before the call is known to need that one."""
        return False

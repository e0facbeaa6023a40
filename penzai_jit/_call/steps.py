"""A call of a wrapper, with one class for each stage that it passes through.

    prepared = prepare(wrapper, args, kwargs, purpose)
    captured = prepared.capture()
    traced = captured.trace()
    outputs = traced.run()
    result = traced.write_back(outputs)

The driver takes all these steps for a real call. A tool takes those that it needs, and
may change the body or the graph between two of them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._base import events
from .._base.aliases import Args, Arrays, Kwargs
from .._base.context import is_transformed
from .._signature.call import ROOT, Call, capture
from .._signature.traced_code import NO_CODE
from .._trace import blame, cache, history
from .._trace.executor import BackendCall, Executor
from .._trace.lookup import trace_for
from .._trace.regions import Boundary
from .._trace.results import Write
from .._trace.sandbox import Sandbox
from .._trace.trace import Trace
from .._tree.flatten import Mode
from .capturing import Capturer


class Purpose(NamedTuple):
    """What a call is prepared for.

    Attributes:
        is_real: Whether it is the user's own call, which the wrapper remembers.
        may_donate: Whether the wrapper's options for donation apply.
        may_share_trace: Whether the trace may be one of padded arguments.
        mode: What counts as an array.
        may_trace_integers: Whether a V1 wrapper may replace integers with arrays. Only
            the driver turns those in the result back.
    """

    is_real: bool
    may_donate: bool
    may_share_trace: bool
    mode: Mode = Mode.CALL
    may_trace_integers: bool = False


CALLING = Purpose(
    is_real=True,
    may_donate=True,
    may_share_trace=True,
    may_trace_integers=True,
)

INSPECTING = Purpose(
    is_real=False,
    may_donate=True,
    may_share_trace=True,
    mode=Mode.ABSTRACT,
    may_trace_integers=True,
)
"""To look at the programs of a real call, which may be given shapes for arrays."""

CHECKING = Purpose(is_real=False, may_donate=False, may_share_trace=True)
"""To run the programs of a real call, and leave its inputs usable."""

REWRITING = Purpose(is_real=False, may_donate=False, may_share_trace=False)
"""To edit the graph before it runs, which needs the arrays' true shapes."""


class Outcome(NamedTuple):
    """What a run returned, and the writes that are due and have not been made."""

    result: Any
    writes: list[Write]


@dataclasses.dataclass(slots=True)
class PreparedCall:
    """A call whose executor has been chosen.

    Attributes:
        wrapper: The `Jitted` or adapter whose body is traced.
        executor: What will run the trace.
        args: The call's positional arguments.
        kwargs: Its keyword arguments.
        mode: What counts as an array.
        capturer: The wrapper's own, for a real call. A tool has none.
        restore: If `args` are not the caller's own, what makes the caller's result.
    """

    wrapper: Boundary
    executor: Executor
    args: Args
    kwargs: Kwargs
    mode: Mode
    capturer: Capturer | None
    restore: Callable[[Any], object] | None = dataclasses.field(
        default=None, kw_only=True
    )

    def capture(self, path: str = ROOT) -> "CapturedCall":
        """Takes the body and the arguments apart, for a body that runs at `path`."""
        wrapper = self.wrapper
        if self.capturer:
            call = self.capturer.capture(
                wrapper, self.args, self.kwargs, path=path, mode=self.mode
            )
        else:
            call = capture(
                wrapper.body,
                wrapper.regions,
                self.args,
                self.kwargs,
                path=path,
                mode=self.mode,
                effect_mode=wrapper.effects,
            )
        return CapturedCall(call, self.executor, path)


@dataclasses.dataclass(slots=True)
class CapturedCall:
    """A call as flat arrays, with the signature that keys its trace."""

    call: Call
    executor: Executor
    path: str = ROOT

    def trace(self, *, is_tool: bool = False) -> "TracedCall":
        """Finds the call's trace, or makes it.

        Args:
            is_tool: Whether a tool has edited the body. Its trace is then no retrace.
        """
        call = self.call
        executor = self.executor
        if executor.shares_lengths:
            with history.bucketing.holding(True):
                trace = trace_for(call, self.path, executor, is_tool=is_tool)
        else:
            trace = trace_for(call, self.path, executor, is_tool=is_tool)
        return TracedCall(call, trace, executor, self.path)

    def cached_trace(self) -> "TracedCall | history.Cause":
        """Finds the call's trace, or else the reason why it needs a new one."""
        if trace := cache.search(self.call):
            return TracedCall(self.call, trace, self.executor, self.path)
        return history.cause_of(self.call, self.path)

    def run_eagerly(self, arrays: Arrays | None = None) -> Outcome:
        """Runs a copy of the body without a trace, on these arrays or its own."""
        call = self.call
        call.snapshot(NO_CODE)
        sandbox = Sandbox(call, call.arrays if arrays is None else arrays)
        result = sandbox.run()
        variables = call.variables()
        writes = [
            Write(copy.kind, variables[number], update.value)
            for number, copy in sandbox.values.items()
            for update in copy.updates()
        ]
        return Outcome(result, writes)


@dataclasses.dataclass(slots=True)
class TracedCall:
    """A call with its trace, which is ready to run."""

    call: Call
    trace: Trace
    executor: Executor
    path: str = ROOT

    def run(self) -> Arrays:
        """Links the trace if it is new, and computes its outputs.

        Under a JAX transformation it adds them to the outer trace.
        """
        try:
            if not events.logs:
                return self._outputs()
            with events.namer.holding(history.namer_of(self.call, self.path)):
                return self._outputs()
        except BaseException as error:
            blame.note_lost_state(error, self.call.variables())
            if isinstance(error, FloatingPointError):
                blame.name_layer(error, self.call, self.path)
            raise

    def _outputs(self) -> Arrays:
        trace = self.trace
        if is_transformed():
            outputs = self.executor.stage(trace, self.call, self.path)
            return trace.watching_rules(outputs)
        return self.executor.run(trace, self.call)

    def outcome(self, outputs: Sequence[object]) -> Outcome:
        """Builds the result from the outputs, and writes nothing."""
        return Outcome(*self.trace.results.build(self.call, outputs))

    def write_back(self, outputs: Arrays) -> object:
        """Writes the variables, and returns the result."""
        try:
            return self.trace.results.deliver(self.call, outputs)
        except BaseException as error:
            blame.note_lost_state(error, self.call.variables())
            raise

    def with_trace(self, trace: Trace) -> "TracedCall":
        """The same call, for a trace whose graph a tool has edited."""
        return dataclasses.replace(self, trace=trace)

    def on_backend(self) -> BackendCall:
        """The call as XLA or an adapter gets it, which is after any padding."""
        return self.executor.backend_call(self.trace, self.call)

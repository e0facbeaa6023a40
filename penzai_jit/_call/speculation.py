"""Starts a loop's program before its model has been checked for edits."""

import weakref
from collections.abc import Hashable

from .._base.aliases import Args, Kwargs
from .._signature.body import Body
from .._signature.call import Call, Patterns
from .._trace import blame, cache
from .._trace.executor import Executor, Run
from .._trace.trace import Trace
from .._tree.flatten import BadLeafError
from .._tree.nodes import new

WRONG_INPUT_ERRORS = RuntimeError, ValueError, FloatingPointError
"""What JAX raises for a deleted array, one on another device, or a NaN.

A wrong guess may have passed it such an array, which the model no longer holds. After a
right guess the error is real, or is a signal handler's, and must reach the caller.
"""

_FIRST_PATIENCE = 2


class Speculation:
    """Expects a wrapper's next call to need the same trace as its last few did.

    Checking a body for edits touches every object in it, which takes a quarter as long
    as running a small model. JAX runs programs asynchronously. So after a few equal
    calls the program is started first, and the body is checked while it runs. If the
    check fails, the result is thrown away, and four times as many equal calls are
    needed before the next try.
    """

    def __init__(self) -> None:
        self._trace: weakref.ref[Trace] | None = None
        self._shape: Hashable = None  # The parts of a signature that are quick to get.
        self._repeats, self._patience = 0, _FIRST_PATIENCE

    def observe(self, call: Call, trace: Trace) -> None:
        """Counts a call that was checked first."""
        if self._trace and self._trace() is trace:
            self._repeats += trace.is_harmless
        else:
            self._repeats = 0
            self._trace = weakref.ref(trace)
            self._shape = call.body.key, call.arguments, call.context

    def run(
        self,
        body: Body,
        executor: Executor,
        args: Args,
        kwargs: Kwargs,
        likely: Patterns,
    ) -> Run | None:
        """Starts the expected trace, and returns its run if that was the right one."""
        if self._repeats < self._patience:
            return None
        arrays, trace = body.arrays(), self._trace and self._trace()
        if arrays is None or not (trace and trace.is_harmless):
            return None
        try:
            call = Call(body, arrays, args, kwargs, executor.mode, likely)
        except (BadLeafError, RecursionError):  # `capture` explains these.
            return None
        if (body.key, call.arguments, call.context) != self._shape:
            return None
        is_right = lambda: body.is_current() and cache.find(call) is trace  # noqa: E731
        try:
            outputs = executor.run(trace, call)
        except WRONG_INPUT_ERRORS as error:
            if is_right():
                blame.note_lost_state(error, call.variables())
                raise
        else:
            if is_right():
                cache.counts["hits"] += 1
                return new(Run, (call, trace, outputs))
        self._repeats = 0
        self._patience *= 4
        return None

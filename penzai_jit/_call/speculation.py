"""Starts a loop's program before its model has been checked for edits."""

import weakref
from collections.abc import Hashable

from .._base.aliases import Arrays
from .._base.context import is_debugging
from .._signature.call import Call
from .._trace import blame, cache, keras_masks
from .._trace.regions import FINDING_NANS
from .._trace.trace import Trace
from .._tree.flatten import BadLeafError
from .capturing import Capturer
from .steps import PreparedCall, TracedCall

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
        self._outline: Hashable = None
        self._repeats = 0
        self._patience = _FIRST_PATIENCE

    def observe(self, traced: TracedCall) -> None:
        """Counts a call that was checked first."""
        call = traced.call
        trace = traced.trace
        is_finding_nans = call.body.regions is FINDING_NANS
        if is_finding_nans or not traced.executor.can_speculate(trace):
            return
        if keras_masks.runs_keras(call):  # Each call's arguments have to be looked at.
            return
        if self._trace and self._trace() is trace:
            self._repeats += trace.is_harmless
        else:
            self._repeats = 0
            self._trace = weakref.ref(trace)
            self._outline = _outline_of(call)

    def run(
        self, prepared: PreparedCall, capturer: Capturer
    ) -> tuple[TracedCall, Arrays] | None:
        """Starts the expected trace, and returns its run if that was the right one."""
        if self._repeats < self._patience or is_debugging():
            return None
        traced = self._expected(prepared, capturer)
        if traced is None:
            return None
        try:
            outputs = traced.executor.run(traced.trace, traced.call)
        except WRONG_INPUT_ERRORS as error:
            if _is_right(traced):
                blame.note_lost_state(error, traced.call.variables())
                raise
        else:
            if _is_right(traced):
                cache.counts["hits"] += 1
                return traced, outputs
        self._repeats = 0
        self._patience *= 4
        return None

    def _expected(
        self, prepared: PreparedCall, capturer: Capturer
    ) -> TracedCall | None:
        """The call with the last trace, if that fits as far as can be seen quickly."""
        body = capturer.kept_body(prepared.wrapper)
        trace = self._trace and self._trace()
        executor = prepared.executor
        if not (body and trace and trace.is_harmless and executor.can_speculate(trace)):
            return None
        arrays = body.checker.arrays()
        if arrays is None:
            return None
        try:
            call = Call(
                body,
                arrays,
                prepared.args,
                prepared.kwargs,
                mode=prepared.mode,
                argument_patterns=capturer.argument_patterns,
            )
        except (BadLeafError, RecursionError):  # `capture` explains these.
            return None
        if _outline_of(call) != self._outline:
            return None
        return TracedCall(call, trace, executor)


def _outline_of(call: Call) -> Hashable:
    """The parts of a call's signature that are quick to get."""
    return call.body.key, call.arguments, call.context


def _is_right(traced: TracedCall) -> bool:
    return (
        traced.call.body.checker.is_current()
        and cache.find(traced.call) is traced.trace
    )

"""The way of a call: capture, trace, link, run, write back."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from .._base import events, settings
from .._base.aliases import Args, Kwargs
from .._base.context import is_jit_disabled, is_transformed
from .._signature.body import Body
from .._signature.call import ROOT, Call, capture, check_callable
from .._trace import cache, scope
from .._trace.lookup import trace_for
from .._trace.trace import Trace
from .._tree.flatten import Mode
from .._xla import link
from .._xla.donation import Donor

_FIRST_PATIENCE = 2
_NOTHING = contextlib.nullcontext()


class Executor(Protocol):
    """Gives a trace's outputs by other means than XLA."""

    def run(self, trace: Trace, call: Call) -> Sequence[Any]: ...

    def stage(self, trace: Trace, call: Call, path: str) -> Sequence[Any]: ...


class Guess:
    """Expects a wrapper's next call to need the same trace as its last few did.

    Checking a body for edits touches every object in it, which takes a quarter as long
    as running a small model. Once the guess is firm, the program is started first and
    the body is checked while it runs. If the check fails, the result is thrown away,
    and the next guess takes four times as many equal calls.
    """

    __slots__ = ("_patience", "_repeats", "_shape", "_trace")

    def __init__(self) -> None:
        self._trace: weakref.ref[Trace] | None = None
        self._shape: Hashable = None
        self._repeats = 0
        self._patience = _FIRST_PATIENCE

    @property
    def is_firm(self) -> bool:
        return self._repeats >= self._patience

    def observe(self, call: Call, trace: Trace) -> None:
        if self._trace and self._trace() is trace:
            self._repeats += trace.is_harmless
        else:
            self._repeats = 0
            self._trace = weakref.ref(trace)
            self._shape = (call.body.key, call.arguments, call.context)

    def trace_for(self, call: Call) -> Trace | None:
        fits = (call.body.key, call.arguments, call.context) == self._shape
        trace = self._trace() if fits and self._trace else None
        return trace if trace and trace.is_harmless else None

    def was_wrong(self) -> None:
        self._repeats = 0
        self._patience *= 4


def never() -> None:
    """Stands for a weak reference that has not been made yet."""


class Memory:
    """What one wrapper keeps between calls. It lives outside the pytree."""

    __slots__ = (
        "body",
        "donor",
        "guess",
        "last_trace",
        "lock",
        "weights",
        "writes_variables",
    )

    def __init__(self) -> None:
        self.body: Body | None = None
        self.guess = Guess()
        self.last_trace: Callable[[], Trace | None] = never
        """What it last ran or compiled ahead, for display."""
        self.donor = Donor()
        self.lock = threading.RLock()
        self.weights: Any = None
        """An adapter's converted arrays."""
        self.writes_variables = False

    def capture(
        self,
        layer: Any,
        args: Args,
        kwargs: Kwargs,
        extra_key: Hashable,
        path: str = ROOT,
        mode: Mode = Mode.CALL,
    ) -> Call:
        known = self.body if self.body and self.body.tree is layer.body else None
        call = capture(
            layer.body,
            layer.regions,
            args,
            kwargs,
            extra_key,
            path,
            known=known,
            mode=mode,
            effect_mode=layer.effects,
        )
        if call.body is not known:
            self.body = None if call.body.is_transient else call.body
        return call


def apply(layer: Any, memory: Memory, args: Args, kwargs: Kwargs) -> Any:
    """Calls a wrapper."""
    options = settings.current()
    if events.logs and scope.active.value is None:
        events.count_call()
    transformed = is_transformed()
    if not options["enabled"] or is_jit_disabled():
        check_callable(layer.body, ROOT)
        result = layer.body(*args, **kwargs)
    elif transformed:
        result = _stage(layer, memory, args, kwargs, options["extra_key"])
    else:
        result = _run(layer, memory, args, kwargs, options["extra_key"])
    if options["post_hook"] is not None and not transformed:
        options["post_hook"](layer, result)
    return result


def _stage(
    layer: Any, memory: Memory, args: Args, kwargs: Kwargs, extra_key: Hashable
) -> Any:
    """Adds the call to an outer trace, which may be another wrapper's."""
    outer = scope.active.value
    step = "" if outer is None else outer.path_of(layer) + ROOT
    path = ROOT if outer is None else outer.path + step
    call = memory.capture(layer, args, kwargs, extra_key, path)
    trace = trace_for(call, path)
    if executor := layer._executor():
        return trace.results.deliver(call, executor.stage(trace, call, path))
    with _NOTHING if outer is None else link.region_scope(step):
        return trace.results.deliver(call, trace.staged.run(trace.inputs(call)))


def _run(
    layer: Any, memory: Memory, args: Args, kwargs: Kwargs, extra_key: Hashable
) -> Any:
    # Calls that write take turns, so that none reads state that another is replacing.
    is_locked = memory.writes_variables
    with memory.lock if is_locked else _NOTHING:
        if memory.guess.is_firm and (
            early := _run_early(layer, memory, args, kwargs, extra_key)
        ):
            call, trace, outputs = early
            return trace.results.deliver(call, outputs)
        call = memory.capture(layer, args, kwargs, extra_key)
        trace = trace_for(call)
        if trace.results.writes and not is_locked:
            memory.writes_variables = True
            # The variables were read without the lock, so start again with it.
            return _run(layer, memory, args, kwargs, extra_key)
        if executor := layer._executor():
            outputs = executor.run(trace, call)
        # A host call may raise, and then the old state must still be there.
        elif layer.donate_state and trace.results.writes and not trace.has_host_calls:
            outputs = trace.run(call, memory.donor)
        else:
            outputs = trace.run(call)
            memory.guess.observe(call, trace)
        memory.last_trace = weakref.ref(trace)
        return trace.results.deliver(call, outputs)


def _run_early(
    layer: Any, memory: Memory, args: Args, kwargs: Kwargs, extra_key: Hashable
) -> tuple[Call, Trace, Sequence[Any]] | None:
    """Runs the guessed trace, then checks that it was the right one."""
    body, guess = memory.body, memory.guess
    try:
        arrays = body.arrays() if body and body.tree is layer.body else None
        if body is None or arrays is None:
            return None
        call = Call(body, arrays, args, kwargs, extra_key)
        trace = guess.trace_for(call)
        if trace is None:
            return None
        outputs = trace.run(call)
        if body.is_current() and cache.find(call) is trace:
            cache.note_hit(trace)
            return call, trace, outputs
    except Exception:  # If the error is real, the ordinary way will meet it too.
        pass
    guess.was_wrong()
    return None

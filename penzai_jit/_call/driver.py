"""Takes a wrapper's call through its steps: capture, trace, run and write back."""

import functools
import threading
import weakref
from typing import Any

from .._base import events, settings
from .._base.aliases import Args, DonateMode, Kwargs
from .._base.context import is_debugging, is_jit_disabled, is_transformed
from .._graph.region_calls import region_scope
from .._signature.body import Body
from .._signature.call import ROOT, Call, capture, check_callable
from .._trace import blame, guesses, hooks, scope
from .._trace.executor import NO_CONTEXT, Executor
from .._trace.lookup import trace_for
from .._trace.regions import LABELLED, Boundary
from .._trace.trace import Trace
from .._tree.flatten import Mode
from .._tree.patterns import Pattern
from .._xla.donation import Offer
from .._xla.executor import XLA, DonatingXla
from .fast_path import FastPath
from .speculation import Speculation

_FEW_OBJECTS = 16
_driver_lock = threading.Lock()


class Driver:
    """Drives the calls of one wrapper, and keeps what makes the next one quick.

    It lives outside the pytree, so an edited or unpickled wrapper has a new one.
    """

    def __init__(self) -> None:
        self.body: Body | None = None  # The wrapper's body, once it is worth keeping.
        self.last_trace: weakref.ref[Trace] | None = None  # For treescope.
        self.methods: dict[str, Any] = {}  # A wrapper for each of the body's.
        self.compiled: Any = None  # What `lower(...).compile()` has compiled.
        # Keeping the body takes longer than flattening it, and an edited model is
        # often called only once. So it is kept from the second call on.
        self._was_called = False
        self._arguments: list[Pattern] | None = None  # What a loop keeps passing.
        self._fast_path: FastPath | None = None
        self._donor: DonatingXla | None = None
        self._speculation, self._lock = Speculation(), threading.RLock()
        self._writes = False  # Whether some call has written a variable or a node.

    def donor(self, state: bool, mode: DonateMode, reuses: bool) -> Executor:
        """The executor of a wrapper that donates, which remembers its last outputs."""
        self._donor = self._donor or DonatingXla(Offer(state, mode), reuses)
        return self._donor

    def call(
        self, layer: Boundary, executor: Executor, args: Args, kwargs: Kwargs
    ) -> Any:
        """What `layer(*args, **kwargs)` returns."""
        options, transformed = settings.current(), is_transformed()
        if events.logs and scope.active.value is None:
            events.count_call()
        if executor.mode is Mode.ABSTRACT:  # It has tensors, so it cannot run eagerly.
            with executor.settings():
                result = guesses.correcting(
                    functools.partial(self._run, layer, executor, args, kwargs)
                )
        elif not options["enabled"] or is_jit_disabled():
            check_callable(layer.body, ROOT)
            result = layer.body(*args, **kwargs)
        elif transformed:
            stage = functools.partial(self._stage, layer, executor, args, kwargs)
            result = guesses.correcting(stage, (layer.body, args, kwargs))
        else:
            result, fast_path = None, self._fast_path
            is_ready = fast_path and not kwargs and not is_debugging()
            if fast_path and is_ready and fast_path.body.tree is layer.body:
                result = fast_path.run(args, options["extra_key"])
            if result is None:
                self._fast_path = None
                run = functools.partial(self._run, layer, executor, args, kwargs)
                result = guesses.correcting(run, (layer.body, args, kwargs))
        if (hook := options["post_hook"]) is not None and not transformed:
            hook(layer, result)
        return result

    def _capture(
        self, layer: Boundary, mode: Mode, args: Args, kwargs: Kwargs, path: str = ROOT
    ) -> Call:
        if is_debugging():
            return capture(
                layer.body, LABELLED, args, kwargs, path, mode, layer.effects
            )
        known = self.body if self.body and self.body.tree is layer.body else None
        given = layer.body, layer.regions, args, kwargs
        call = capture(
            *given, path, mode, layer.effects, known, self._was_called, self._arguments
        )
        self._was_called = True
        if call.body is not known:
            self.body = None if call.body.is_transient else call.body
        return call

    def capture(self, layer: Boundary, args: Args, kwargs: Kwargs) -> Call:
        """Takes a call apart, and runs nothing."""
        return self._capture(layer, Mode.CALL, args, kwargs)

    def _stage(
        self, layer: Boundary, executor: Executor, args: Args, kwargs: Kwargs
    ) -> object:
        """Adds the call to an outer trace, which may be another wrapper's."""
        outer = scope.active.value
        step = "" if outer is None else outer.path_of(layer) + ROOT
        path = ROOT if outer is None else outer.path + step
        with hooks.paused(), NO_CONTEXT if outer is None else region_scope(step):
            call = self._capture(layer, executor.mode, args, kwargs, path)
            trace = trace_for(call, path)
            guesses.before_running(trace)
            outputs = trace.watching_rules(executor.stage(trace, call, path))
            return trace.results.deliver(call, outputs)

    def _run(
        self,
        layer: Boundary,
        executor: Executor,
        args: Args,
        kwargs: Kwargs,
        is_locked: bool = False,
    ) -> object:
        """Runs the call on real arrays."""
        # Without the lock, two threads would read the same state and lose an update.
        if self._writes and not is_locked:
            with self._lock:
                return self._run(layer, executor, args, kwargs, is_locked=True)
        body = self.body
        if body and body.tree is layer.body and not is_debugging():
            if early := self._speculation.run(
                body, executor, args, kwargs, self._arguments
            ):
                call, trace, outputs = early
                if executor is XLA and FastPath.fits(call, trace):
                    self._fast_path = FastPath(call, trace)
                return trace.results.deliver(call, outputs)
        call = self._capture(layer, executor.mode, args, kwargs)
        trace = trace_for(call, ROOT, executor)
        if trace.results.writes and not is_locked:
            self._writes = True
            # The variables were read without the lock, so read them again with it.
            if trace.is_reusable:
                return self._run(layer, executor, args, kwargs)
            with self._lock:  # A second trace would repeat this one's side effects.
                fresh = self._capture(layer, executor.mode, args, kwargs)
                if (fresh.body.key, fresh.arguments) == (call.body.key, call.arguments):
                    call.arrays = fresh.arrays
                return self._finish(call, trace, executor)
        return self._finish(call, trace, executor)

    def _finish(self, call: Call, trace: Trace, executor: Executor) -> object:
        guesses.before_running(trace)
        try:
            outputs = executor.run(trace, call)
            if executor.can_speculate(trace) and call.body.regions is not LABELLED:
                self._speculation.observe(call, trace)
            self._remember(call, trace)
            return trace.results.deliver(call, outputs)
        except BaseException as error:
            blame.note_lost_state(error, call.variables())
            raise

    def _remember(self, call: Call, trace: Trace) -> None:
        """If a trace repeats, the next call's arguments are matched to a pattern."""
        if not (self.last_trace and self.last_trace() is trace):
            self.last_trace, self._arguments = weakref.ref(trace), None
        elif not self._arguments and len(call.flat.objects) > _FEW_OBJECTS:
            self._arguments = list(map(Pattern, call.arguments.specs))


def driver_of(wrapper: Any) -> Driver:
    """Returns the wrapper's driver, which is created on first use.

    `__init__` could not create it, since unflattening and unpickling skip `__init__`.
    """
    try:
        return wrapper._driver
    except AttributeError:
        with _driver_lock:
            if not hasattr(wrapper, "_driver"):
                object.__setattr__(wrapper, "_driver", Driver())
        return wrapper._driver

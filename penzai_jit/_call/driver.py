"""Takes a call through its steps: capture, trace, link, run and write back."""

import contextlib
import functools

from .._base import events, settings
from .._base.aliases import Args
from .._base.context import is_debugging, is_jit_disabled, is_transformed
from .._graph.region_calls import region_scope
from .._signature.call import ROOT, check_callable
from .._trace import guesses, hooks, keras_masks, scope
from .._trace.executor import NO_CONTEXT
from .._trace.regions import Boundary
from .._tree.flatten import Mode
from .._xla.executor import XLA
from .capturing import Capturer
from .fast_path import FastPath
from .speculation import Speculation
from .state_lock import Protect, StateLock
from .steps import PreparedCall, TracedCall


def take_steps(
    prepared: PreparedCall, protect: Protect, path: str = ROOT
) -> tuple[TracedCall, object]:
    """The five steps of a call. Returns the call as it was traced, and its result."""
    captured = prepared.capture(path)  # 1. Capture.
    traced = captured.trace()  # 2. Trace.
    keras_masks.refuse_masked_arguments(traced.call, path)
    with protect(traced) as traced:
        guesses.before_running(traced.trace)
        outputs = traced.run()  # 3. Link, and 4. run.
        return traced, traced.write_back(outputs)  # 5. Write back.


class Driver:
    """Drives the calls of one wrapper, and keeps what makes the next one quick.

    It lives outside the pytree, so an edited or unpickled wrapper has a new one.
    """

    def __init__(self) -> None:
        self.capturer = Capturer()
        self._state_lock = StateLock()
        self._speculation = Speculation()
        self._fast_path: FastPath | None = None

    def call(self, prepared: PreparedCall) -> object:
        """Returns what the wrapper's call does, and reports it to the log and hook."""
        if events.logs and scope.active.value is None:
            events.count_call()
        transformed = is_transformed()
        result = self._result(prepared, transformed=transformed)
        if prepared.restore:
            result = prepared.restore(result)
        hook = settings.current()["post_hook"]
        if hook is not None and not transformed:
            hook(prepared.wrapper, result)
        return result

    def repeat(self, wrapper: Boundary, args: Args) -> object:
        """Returns the result of a call that the fast path can take, or else None."""
        fast_path = self._fast_path
        if fast_path is None or fast_path.body.tree is not wrapper.body:
            return None
        options = settings.current()
        if not options["enabled"] or options["post_hook"] is not None:
            return None
        if is_transformed() or is_jit_disabled() or is_debugging():
            return None
        result = fast_path.run(args, options["extra_key"])
        if events.logs and result is not None:
            events.count_call()
        return result

    def _result(self, prepared: PreparedCall, *, transformed: bool) -> object:
        body = prepared.wrapper.body
        take = self._stage if transformed else self._run
        run = functools.partial(take, prepared)
        if prepared.mode is Mode.ABSTRACT:  # It has tensors, so it cannot run eagerly.
            with prepared.executor.settings():
                return guesses.correcting(run)
        if settings.runs_eagerly():
            check_callable(body, ROOT)
            return body(*prepared.args, **prepared.kwargs)
        # This starts again if a foreign layer has guessed its result's types wrongly.
        return guesses.correcting(run, (body, prepared.args, prepared.kwargs))

    def _stage(self, prepared: PreparedCall) -> object:
        """Adds the call to an outer trace, which may be another wrapper's."""
        path = ROOT
        region: contextlib.AbstractContextManager[object] = NO_CONTEXT
        if outer := scope.active.value:
            step = outer.path_of(prepared.wrapper) + ROOT
            path = outer.path + step
            region = region_scope(step)
        with hooks.paused(), region:
            _, result = take_steps(prepared, contextlib.nullcontext, path)
        return result

    def _run(self, prepared: PreparedCall) -> object:
        """Runs the call on real arrays."""
        self._fast_path = None
        return self._state_lock.around(self._run_in_turn, prepared)

    def _run_in_turn(self, prepared: PreparedCall, protect: Protect) -> object:
        if started := self._speculation.run(prepared, self.capturer):
            traced, outputs = started
            if traced.executor is XLA and FastPath.fits(traced.call, traced.trace):
                self._fast_path = FastPath(traced.call, traced.trace)
            return traced.write_back(outputs)
        traced, result = take_steps(prepared, protect)
        self._speculation.observe(traced)
        self.capturer.observe(traced.call, traced.trace)
        return result

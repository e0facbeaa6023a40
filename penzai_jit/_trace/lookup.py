"""Finds a call's trace, or makes it and says why."""

import time
from collections.abc import Hashable, Sequence

from .._base import events, settings
from .._base.aliases import Args, Kwargs
from .._base.context import is_transformed
from .._base.tracebacks import warn
from .._graph.region_calls import region_scope
from .._signature.call import Call, capture
from .._signature.focus import NO_CODE
from .._tree import paths
from .._tree.flatten import BadLeafError, Mode
from . import axis_order, blame, cache, history, journal, recording, regions, scope
from .attempt import Attempt, NotARegion
from .executor import NO_CONTEXT, Executor
from .regions import GLUE, NESTED, Site
from .scope import Scope
from .trace import Trace

_WARN_AFTER_CHANGES = 5
# A block that fills a cache is refused once, and the next can be a region again.
_MAX_REFUSALS = 2
_WORTH_A_RETRY = TypeError, ValueError, *blame.TRACER_ERRORS


def trace_for(
    call: Call, path: str, executor: Executor | None = None, is_expected: bool = False
) -> Trace:
    """A call's cached trace, or a new one, which is no retrace if it `is_expected`."""
    trace = cache.find(call)
    if trace is None:
        with cache.gate(call):
            trace = cache.search(call)
            if trace is None:
                trace = _new_trace(call, path, executor, is_expected)
                journal.pass_on(trace.focus)
                return trace
    cache.counts["hits"] += 1
    if trace.focus is not NO_CODE:
        journal.pass_on(trace.focus)
    return trace


def _new_trace(
    call: Call, path: str, executor: Executor | None, is_expected: bool
) -> Trace:
    is_guarded = scope.active.value is None and not is_expected
    if events.logs or (is_guarded and settings.current()["on_retrace"] != "allow"):
        cause = history.cause_of(call, path)
    elif is_guarded:  # Nobody will read it, unless a static keeps changing.
        cause = history.cause_of(call, path, candidates=1)
    else:
        cause = history.Cause()
    if is_guarded and not cause.is_first:
        _guard_retrace(cause)

    start, siblings = time.perf_counter(), cache.with_side_effects(call)
    call.snapshot(NO_CODE)
    try:
        trace = _trace_with_regions(call, path)
    except BadLeafError as bad:
        raise bad.explain(f"the result of {path}") from None
    cache.add(call, trace, siblings)
    if not is_expected:  # A sweep would push out what `explain` compares with.
        trace.keepsakes.append(history.remember(call, cause.streak))
    events.record("trace", path, str(cause), time.perf_counter() - start)
    if cause.streak.length == _WARN_AFTER_CHANGES and is_guarded:
        _warn_of_changing_static(cause, trace, executor)
    return trace


def _trace_with_regions(call: Call, path: str) -> Trace:
    if call.flat.mode is Mode.REGION:
        return _trace_region(call, path)
    sites = regions.choose(call.body.tree, call.body.regions, glue=True)
    if not sites:
        return _trace_wrapper(call, path, ())
    start = time.perf_counter()
    try:
        return _trace_wrapper(call, path, sites)
    except _WORTH_A_RETRY as error:
        # A region can be the cause, if it has left a tracer where we could not see it.
        # If the error is real, the second attempt raises it, and names the inputs.
        reason = str(error).partition("\n")[0]
    seconds = time.perf_counter() - start
    call.snapshot(NO_CODE)
    trace = _trace_wrapper(call, path, ())
    events.record("fuse", path, reason, seconds)
    return trace


def _trace_wrapper(call: Call, path: str, sites: Sequence[Site]) -> Trace:
    pinned, has_targets = set[int](), False
    while True:
        attempt = Attempt(call, Scope(path, sites, _call_region), pinned)
        try:
            effects = attempt.run(name_inputs=not sites)
        except BaseException as error:
            if sites and isinstance(error, _WORTH_A_RETRY):
                attempt.journal.ledger.undo()
            attempt.journal.ledger.empty_leaky_memos()
            raise
        if pinned >= (wanted := effects.pins()):
            break
        attempt.journal.ledger.undo()
        effects.warn_of_targets()
        pinned, has_targets = pinned | wanted, has_targets or bool(effects.targets)
    trace = Trace(attempt, effects, path)
    trace.is_reusable &= not has_targets
    effects.warn()
    return trace


def _trace_region(call: Call, path: str) -> Trace:
    """If it raises, the user's objects are as before, so the layer can run again."""
    sites = () if call.body.regions is GLUE else regions.glue_in(call.body.tree)
    attempt = Attempt(call, Scope(path, sites, _call_region), ())
    try:
        effects = attempt.run(name_inputs=False)
        if obstacle := effects.obstacle():
            raise NotARegion(obstacle)
        trace = Trace(attempt, effects, path)
    except BaseException as error:
        if isinstance(error, (Exception, NotARegion)):
            attempt.journal.ledger.undo()
        attempt.journal.ledger.empty_leaky_memos()
        raise
    if effects.changes:  # They have happened once, as they should. So must the next's.
        trace.is_reusable, trace.refusal = False, effects.first_change()
    return trace


def _call_region(layer: object, args: Args, kwargs: Kwargs) -> object:
    outer = scope.active.value
    assert outer is not None
    step = outer.path_of(layer)
    path, start, spec, reason = outer.path + step, time.perf_counter(), None, None
    with recording.paused():
        try:
            if is_transformed() and not settings.runs_eagerly():
                option = GLUE if step in outer.glue else NESTED
                given = layer, option, args, kwargs, path, Mode.REGION
                call = capture(*given, likely_body=outer.pattern)
                spec = call.body.key
                outer.note(call.body)
                if outer.refusals[spec] < _MAX_REFUSALS:
                    call, trace = _region_trace(call, path)
                    if trace.refusal is None:
                        with NO_CONTEXT if trace.is_glue else region_scope(step):
                            return trace.results.deliver(call, trace.stage(call))
                    _note_refusal(outer, spec, path, trace.refusal, start)
                    outputs = trace.graph.evaluate(*trace.inputs(call))
                    return trace.results.deliver(call, outputs)
        except NotARegion as refusal:
            reason = str(refusal)
        except Exception as error:  # If it is real, the plain call raises it.
            reason = "raised: " + str(error).partition("\n")[0]
    try:
        result = scope.plain(layer)(*args, **kwargs)
    except Exception as error:
        blame.annotate(error, paths.places_in_call(path, layer, args, kwargs))
        raise
    if reason:
        _note_refusal(outer, spec, path, reason, start)
    return result


def _region_trace(call: Call, path: str) -> tuple[Call, Trace]:
    if call.body.regions is GLUE:
        return call, _glue_trace(call, path)
    if call.flat.statics:
        call.snapshot(cache.likely_focus(call))
        if call.last_snapshot.has_opaque_state:
            raise NotARegion("is given an object whose state is hidden")
    trace = trace_for(call, path)
    if (reordered := axis_order.in_result_order(call, trace)) is not None:
        given = (reordered,), call.kwargs, path, Mode.REGION
        usual = capture(call.body.tree, NESTED, *given)
        if (other := trace_for(usual, path)).results.has_layout_of(trace.results):
            return usual, other
    return call, trace


def _glue_trace(call: Call, path: str) -> Trace:
    """The log and the cache's figures count it as part of its parent's trace."""
    call.snapshot(NO_CODE)
    if call.runs_user_code() or call.last_snapshot.has_opaque_state:
        raise NotARegion("is not worth the care that the user's code needs")
    if (trace := cache.find_glue(call)) is None:
        cache.add_glue(call, trace := _trace_region(call, path))
    return trace


def _note_refusal(
    outer: Scope, spec: Hashable, path: str, why: str, start: float
) -> None:
    if not (outer.refusals[spec] or path.removeprefix(outer.path) in outer.glue):
        events.record("fuse", path, f"it {why}", time.perf_counter() - start)
    outer.refusals[spec] += 1


def _guard_retrace(cause: history.Cause) -> None:
    action = settings.current()["on_retrace"]
    message = (
        f"This call must be traced again, and on_retrace is {action!r}: {cause}\n"
        "Keep that the same from call to call, or make such a call once before the "
        "guarded block."
    )
    if action == "raise":
        raise RuntimeError(message)
    if action == "warn":
        warn(message)


def _warn_of_changing_static(
    cause: history.Cause, trace: Trace, executor: Executor | None
) -> None:
    if cause.changes[0].about == "length":
        axis = cause.streak.path.rpartition(" axis ")[2]
        warn(
            f"{cause.streak.path} has been new for {_WARN_AFTER_CHANGES} traces in a "
            "row, and each length is a compile. If no position depends on a later one, "
            f"pad it to a few lengths: `pj.Bucketed(model, {axis!r})`."
        )
        return
    # Sweeping a float is supported, as long as it causes no more compiles.
    if all(change.about == "float" for change in cause.changes):
        if is_transformed() or (executor and executor.has_programs(trace)):
            return
    warn(
        f"{cause.streak.path} has changed for {_WARN_AFTER_CHANGES} traces in a row "
        f"({cause.changes[0]}). It is static, so each new value costs a trace and "
        "perhaps a compile. If it is data, make it an array (`jnp.asarray(value)`) in "
        "a pytree field, a variable or an argument. If it is a function, define it "
        "once, outside the loop."
    )

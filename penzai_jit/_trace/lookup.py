"""Finds a call's trace, or makes it and says why."""

import time

from .._base import events, settings
from .._base.aliases import Args, Kwargs
from .._base.context import is_transformed
from .._base.tracebacks import warn
from .._graph.region_calls import region_scope
from .._signature.call import Call, capture
from .._tree.effects import EffectBoundaryError
from .._tree.flatten import BadLeafError, Mode
from . import axis_order, blame, cache, history, regions, scope
from .executor import Executor
from .regions import NESTED
from .results import EscapedTracerError
from .scope import Scope
from .trace import Trace

_WARN_AFTER_CHANGES = 5

# The user's mistake at a wrapper, but not at a region, whose boundary we chose.
_BOUNDARY_ERRORS = blame.HiddenWriteError, EffectBoundaryError, EscapedTracerError


class _NotARegionError(Exception):
    """A region cannot be traced apart from its caller with the same outcome."""


def trace_for(
    call: Call, path: str, executor: Executor | None = None, is_expected: bool = False
) -> Trace:
    """A call's cached trace, or a new one, which is no retrace if it `is_expected`."""
    trace = cache.find(call)
    if trace is None:
        with cache.gate(call):
            trace = cache.search(call)
            if trace is None:
                return _new_trace(call, path, executor, is_expected)
    cache.counts["hits"] += 1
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

    start, statics_before = time.perf_counter(), call.body_snapshot.key
    try:
        trace = _trace_with_regions(call, path)
    except BadLeafError as bad:
        raise bad.explain(f"the result of {path}") from None
    cache.add(call, trace, statics_before)
    if not is_expected:  # A sweep would push out what `explain` compares with.
        trace.keepsakes.append(history.remember(call, cause.streak))
    events.record("trace", path, str(cause), time.perf_counter() - start)
    if cause.streak.length == _WARN_AFTER_CHANGES and is_guarded:
        _warn_of_changing_static(cause, trace, executor)
    return trace


def _trace_with_regions(call: Call, path: str) -> Trace:
    body = call.body
    # To `type(layer)` a region is a subclass, so code that asks gets no regions.
    asks_type = any(snapshot.search.reads_exact_types for snapshot in call.snapshots())
    sites = regions.choose(body.tree, body.regions, spare_user=asks_type)
    if asks_type and events.logs and sites != regions.choose(body.tree, body.regions):
        reason = "its code calls `type`, which would tell a region from its layer"
        events.record("fuse", path, reason, 0.0)
    if not sites:
        return Trace(call, Scope(path, (), _call_region), body.regions is not NESTED)

    start = time.perf_counter()
    try:
        return Trace(call, Scope(path, sites, _call_region), name_inputs=False)
    except (_NotARegionError, TypeError, ValueError, *blame.TRACER_ERRORS) as error:
        # A region can be the cause: its block may need the value of a constant that the
        # boundary has traced, or its parent may compare its tree with a copy's.
        # If the error is real, the second attempt raises it.
        reason = str(error).partition("\n")[0]
    seconds = time.perf_counter() - start
    call.snapshot(None)
    trace = Trace(call, Scope(path, (), _call_region), name_inputs=True)
    events.record("fuse", path, reason, seconds)
    return trace


def _call_region(layer: object, args: Args, kwargs: Kwargs) -> object:
    outer = scope.active.value
    assert outer is not None
    step = outer.path_of(layer)
    path = outer.path + step
    if settings.runs_eagerly() or not is_transformed():
        return scope.plain(layer)(*args, **kwargs)

    def traced(*arguments: object) -> tuple[Call, Trace]:
        call = capture(layer, NESTED, arguments, kwargs, path, Mode.REGION)
        call.snapshot(None)
        last = call.last_snapshot
        if last is not call.body_snapshot and last.has_opaque_state:
            raise _NotARegionError(f"{path} is given an object whose state is hidden")
        return call, trace_for(call, path)

    try:
        call, trace = traced(*args)
        if (reordered := axis_order.in_result_order(call, trace)) is not None:
            usual = traced(reordered)
            if usual[1].results.has_layout_of(trace.results):
                call, trace = usual
    except (*_BOUNDARY_ERRORS, OverflowError) as error:
        raise _NotARegionError(str(error)) from None
    if trace.leak:
        raise _NotARegionError(f"{path} {trace.leak}")
    with region_scope(step):
        return trace.results.deliver(call, trace.stage(call))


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

"""The way of a call: capture, trace, link, run, write back."""

import sys
import threading
import time
import warnings
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from . import _config, _events
from ._capture import paths
from ._capture.body import Body
from ._capture.call import Call
from ._capture.context import is_transformed
from ._capture.flatten import BadLeafError
from ._program import blame, cache, donation, history, link, regions, scope
from ._program.compile import compile_all, jobs_of
from ._program.results import EscapedTracerError
from ._program.trace import Trace

ROOT = ".body"

_WARN_AFTER_CHANGES = 5


class Memory:
    """What one wrapper keeps between calls. It lives outside the pytree."""

    __slots__ = ("body", "lock", "output_ids", "writes_variables")

    def __init__(self) -> None:
        self.body: Body | None = None
        self.lock = threading.RLock()
        self.writes_variables = False
        self.output_ids: set[int] = set()


class _NotARegionError(Exception):
    """A region cannot be traced apart from its caller with the same outcome."""


def check_callable(body: Any, path: str) -> None:
    if not callable(body):
        raise TypeError(
            f"{path} must be callable, but it is a {type(body).__name__}.\nWrap the layer "
            "or function itself and call the wrapper: `pj.Jitted(layer)(x)`."
        )


def capture(
    memory: Memory,
    tree: Any,
    option: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extra_key: Hashable,
    path: str = ROOT,
    abstract: bool = False,
) -> Call:
    try:
        body = memory.body
        arrays = body.arrays() if body and body.tree is tree else None
        if body is None or arrays is None:
            check_callable(tree, path)
            if option is not regions.NESTED:
                regions.check(option)
            body, arrays = Body.capture(tree, option, abstract)
            memory.body = None if body.holds_tracers else body
        return Call(body, arrays, args, kwargs, extra_key, abstract)
    except BadLeafError as bad:
        place = paths.path_to(bad.leaf, paths.call_roots(path, tree, args, kwargs))
        raise bad.explain(place) from None


def trace_for(call: Call, path: str = ROOT) -> Trace:
    """The cached trace of a call, or a new one."""
    trace = cache.find(call)
    if trace is None:
        with cache.gate(call):
            trace = cache.search(call)
            if trace is None:
                return _new_trace(call, path)
    cache.note_hit(trace)
    return trace


def _new_trace(call: Call, path: str) -> Trace:
    is_outermost = scope.active.scope is None
    cause = (
        history.cause_of(call, path)
        if is_outermost or _events.logs
        else history.Cause()
    )
    if is_outermost and not cause.is_first:
        _guard_retrace(cause)

    start = time.perf_counter()
    statics_before = call.body_snapshot.key
    try:
        trace = _trace_with_regions(call, path)
    except BadLeafError as bad:
        raise bad.explain(f"the result of {path}") from None
    cache.add(call, trace, statics_before)
    history.remember(call, cause.streak)
    _events.record(
        _events.Event("trace", path, str(cause), time.perf_counter() - start)
    )
    if cause.streak.length == _WARN_AFTER_CHANGES and is_outermost:
        _warn_of_changing_static(cause, trace)
    return trace


def _trace_with_regions(call: Call, path: str) -> Trace:
    body = call.body
    # To `type(layer)` a region is a subclass, so code that asks gets no regions.
    asks_type = any(snapshot.search.reads_exact_types for snapshot in call.snapshots())
    sites = regions.choose(body.tree, body.regions, only_under_libraries=asks_type)
    if asks_type and _events.logs and sites != regions.choose(body.tree, body.regions):
        reason = "its code calls `type`, which would tell a region from its layer"
        _events.record(_events.Event("fuse", path, reason, 0.0))
    if not sites:
        return Trace(call, path, (), _call_region, body.regions is not regions.NESTED)

    start = time.perf_counter()
    try:
        return Trace(call, path, sites, _call_region, name_inputs=False)
    except (_NotARegionError, *blame.TRACER_ERRORS) as error:
        # A block may need a NumPy value that its caller has, and the boundary traced.
        reason = str(error).partition("\n")[0]
    seconds = time.perf_counter() - start
    call.snapshot(None)
    trace = Trace(call, path, (), _call_region, name_inputs=True)
    _events.record(_events.Event("fuse", path, reason, seconds))
    return trace


def _call_region(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    outer = scope.active.scope
    assert outer is not None
    step = outer.path_of(layer)
    path = outer.path + step
    settings = _config.current()
    if not settings.enabled or not is_transformed():
        return scope.plain(layer)(*args, **kwargs)
    try:
        call = capture(
            Memory(), layer, regions.NESTED, args, kwargs, settings.extra_key, path
        )
        call.snapshot(None)
        last = call.last_snapshot
        if last is not call.body_snapshot and last.has_opaque_state:
            raise _NotARegionError(f"{path} is given an object whose state is hidden")
        trace = trace_for(call, path)
    except (blame.HiddenWriteError, EscapedTracerError, OverflowError) as error:
        raise _NotARegionError(str(error)) from None
    if trace.leak:
        raise _NotARegionError(f"{path} {trace.leak}")
    with link.region_scope(step):
        return _finish(call, trace, trace.staged.run(trace.inputs(call)))


def _warn(message: str) -> None:
    """Warns in the name of the nearest caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        "penzai_jit."
    ):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _guard_retrace(cause: history.Cause) -> None:
    action = _config.current().on_retrace
    message = (
        f"This call must be traced again, and on_retrace is {action!r}: {cause}\nKeep that "
        "the same from call to call, or make such a call once before the guarded block."
    )
    if action == "raise":
        raise RuntimeError(message)
    if action == "warn":
        _warn(message)


def _warn_of_changing_static(cause: history.Cause, trace: Trace) -> None:
    if all(change.about == "float" for change in cause.changes):
        # Sweeping a float is supported, as long as it leaves the programs' shape alone.
        plan, _ = trace.linked(donate=False)
        if is_transformed() or all(
            s.executable and s.executable.compiled for s in plan.steps
        ):
            return
    _warn(
        f"{cause.streak.path} has changed for {_WARN_AFTER_CHANGES} traces in a row "
        f"({cause.changes[0]}). It is static, so each new value costs a trace and perhaps "
        "a compile. If it is data, make it an array (`jnp.asarray(value)`) in a pytree "
        "field, a variable or an argument."
    )


def execute(call: Call, trace: Trace, memory: Memory, donate: bool) -> Sequence[Any]:
    """Runs a trace on real arrays. It returns as soon as the work is queued."""
    plan, donated = trace.linked(donate)
    inputs = trace.inputs(call)
    if not plan.is_compiled:
        compile_all(jobs_of(plan, inputs, ROOT))
        plan.is_compiled = True
    if not donated:
        return plan.run(inputs)
    outputs = plan.run(donation.unshare(inputs, donated, memory.output_ids))
    memory.output_ids = set(map(id, outputs))
    return outputs


def _finish(call: Call, trace: Trace, outputs: Sequence[Any]) -> Any:
    result, writes = trace.results.build(call, outputs)
    for write, var, value in writes:
        write(var, value)
    return result


def _call(
    layer: Any,
    memory: Memory,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    extra_key: Hashable,
    is_locked: bool,
) -> Any:
    outer = scope.active.scope
    step = "" if outer is None else outer.path_of(layer) + ROOT
    path = ROOT if outer is None else outer.path + step
    call = capture(memory, layer.body, layer.regions, args, kwargs, extra_key, path)
    trace = trace_for(call, path)
    if outer is not None and is_transformed():
        with link.region_scope(step):
            return _finish(call, trace, trace.staged.run(trace.inputs(call)))
    if is_transformed():
        return _finish(call, trace, trace.staged.run(trace.inputs(call)))
    if trace.results.writes and not is_locked:
        # The variables were read without the lock, so read them again with it.
        memory.writes_variables = True
        with memory.lock:
            call = capture(
                memory, layer.body, layer.regions, args, kwargs, extra_key, path
            )
            trace = cache.find(call) or trace_for(call, path)
            return _finish(
                call, trace, execute(call, trace, memory, layer.donate_state)
            )
    return _finish(call, trace, execute(call, trace, memory, layer.donate_state))


def apply(
    layer: Any, memory: Memory, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls a wrapper."""
    settings = _config.current()
    if _events.logs and scope.active.scope is None:
        _events.count_call()
    if not settings.enabled or jax.config.jax_disable_jit:
        check_callable(layer.body, ROOT)
        result = layer.body(*args, **kwargs)
    elif memory.writes_variables and not is_transformed():
        # Calls that write take turns, so none reads state that another is replacing.
        with memory.lock:
            result = _call(layer, memory, args, kwargs, settings.extra_key, True)
    else:
        result = _call(layer, memory, args, kwargs, settings.extra_key, False)
    if settings.post_hook is not None and not is_transformed():
        settings.post_hook(layer, result)
    return result

"""What happens when a body that is being traced calls one of its regions.

A region that is traced alone, on copies, has a trace that equal regions can share. That
is right only if it has no side effects, and we never take a side effect back. So:

1. A block of stock code has none, and is traced alone at once.
2. Any other block with a new signature runs as plain code in its parent's trace, where
   whatever it does is right. `passes/inlined.py` cuts its equations out afterwards.
3. If it changed nothing, the next block with that signature is traced alone.
"""

import functools
import itertools
import time
from collections.abc import Callable

import jax

from .._base import events, internals, settings
from .._base.aliases import Args, Kwargs
from .._base.context import is_transformed
from .._base.features import FeatureRole, has_role, is_feature
from .._graph.passes import InlinedBlock
from .._graph.region_calls import region_scope
from .._signature.call import Call, capture
from .._signature.snapshot import holds_tracer
from .._signature.traced_code import NO_CODE
from .._tree import patches, paths, patterns
from .._tree.effects import EffectBoundaryError
from .._tree.flatten import Mode, RegionFlattener
from .._tree.places import NotATreeError
from . import axis_order, blame, cache, history, hooks, regions, scope
from .attempt import Attempt
from .executor import NO_CONTEXT
from .observer import Observer, observers
from .regions import GLUE, NESTED
from .scope import Scope
from .trace import Trace

_serials = itertools.count()

OnTrace = Callable[[Call, Trace], None] | None
"""Is shown a region's call and its own trace, if it has one."""


def call_region(
    layer: object,
    args: Args,
    kwargs: Kwargs,
    *,
    step: str | None = None,
    on_trace: OnTrace = None,
) -> object:
    """Runs a region of the body being traced, in place of `layer(*args, **kwargs)`.

    `step` is its path from the body, for a layer that was built after the body was.
    """
    outer = scope.active.value
    assert outer is not None
    if step is None:
        step = outer.path_of(layer)
    else:
        outer.note_place(layer, step)
    if is_transformed() and not settings.runs_eagerly():
        with hooks.paused():
            if call := _capture(outer, step, layer, args, kwargs):
                return _call_block(outer, step, call, on_trace)
    return scope.plain(layer)(*args, **kwargs)


def _capture(
    outer: Scope, step: str, layer: object, args: Args, kwargs: Kwargs
) -> Call | None:
    """A region's call, or None if it is to run as an ordinary part of its parent."""
    if is_feature(layer) and layer._joins_parent(args):
        return None
    option = GLUE if step in outer.glue else NESTED
    path = outer.path + step
    try:
        pattern = patterns.recent.get((Mode.REGION, type(layer)))
        call = capture(
            layer,
            option,
            args,
            kwargs,
            path=path,
            mode=Mode.REGION,
            body_pattern=pattern,
        )
    except (EffectBoundaryError, NotATreeError) as error:
        first_line, _, _ = str(error).partition("\n")
        _log_side_effect(outer, step, kind=type(layer), reason=first_line, seconds=0)
        return None
    outer.note(call.body)
    if option is GLUE:
        if _needs_batch(call):
            return None
        call.snapshot(NO_CODE)
        if call.runs_user_code() or call.last_snapshot.has_opaque_state:
            return None
    return call


def _needs_batch(call: Call) -> bool:
    """Whether a block must see the `vmap` around it, which a trace of its own hides."""
    is_marked = any(has_role(cls, FeatureRole.SEES_BATCH) for cls in call.body.classes)
    return is_marked and "BatchTrace" in scope.transformations_inside()


def _call_block(outer: Scope, step: str, call: Call, on_trace: OnTrace) -> object:
    """Adds a region to its parent's trace, by a trace of its own if it can have one."""
    trace = None if _needs_batch(call) else _find_or_trace(outer, step, call)
    if trace is None:
        return _run_inline(outer, step, call)
    if not trace.is_glue:
        call, trace = _with_usual_axis_order(outer, step, call, trace)
    trace.report_use(call)
    if on_trace:
        on_trace(call, trace)
    with NO_CONTEXT if trace.is_glue else region_scope(step):
        result = trace.results.deliver(call, trace.stage(call))
    if trace.error:
        raise trace.error
    return result


def _with_usual_axis_order(
    outer: Scope, step: str, call: Call, trace: Trace
) -> tuple[Call, Trace]:
    """An equal call and its trace, with the axes in the order that blocks return."""
    args = axis_order.in_result_order(call, trace)
    if not args:
        return call, trace
    body_arrays = call.arrays[: len(call.arrays) - len(call.flat.arrays)]
    usual_call = Call(call.body, body_arrays, args, call.kwargs, mode=Mode.REGION)
    usual_trace = _find_or_trace(outer, step, usual_call)
    if usual_trace and usual_trace.results.has_layout_of(trace.results):
        return usual_call, usual_trace
    return call, trace


def _find_or_trace(outer: Scope, step: str, call: Call) -> Trace | None:
    """The region's own trace, or None if tracing it alone is not known to be safe."""
    path = outer.path + step
    start = time.perf_counter()
    if call.body.regions is GLUE:  # The log counts it as part of its parent's trace.
        trace = cache.find_glue(call)
        if trace is None:
            inner = outer.inner(step, call.body.tree, places=())
            trace = Trace(Attempt(call, inner))
            cache.add_glue(call, trace)
        return trace
    if trace := cache.find(call) or cache.search(call):
        cache.counts["hits"] += 1
        return trace
    is_known_pure = cache.is_known_pure(call)
    call.snapshot(NO_CODE)
    if call.runs_user_code() and not is_known_pure:
        return None
    cause = None
    if events.logs and not is_known_pure:
        cause = history.cause_of(call, path)
    call.snapshot(NO_CODE)
    layer = call.body.tree
    attempt = Attempt(call, outer.inner(step, layer, regions.places_in(layer)))
    if attempt.callback_targets():  # It has no side effects, so it can run again.
        return None
    trace = Trace(attempt)
    attempt.warn_of_leaks()
    cache.add(call, trace)
    if not (is_known_pure or trace.error):  # Or else its first run has been logged.
        trace.record = history.log_trace(
            call, path, cause, start=start, is_tool=outer.is_tool
        )
    return trace


def _run_inline(outer: Scope, step: str, call: Call) -> object:
    """Runs a block in its parent's trace, and notes whether it had side effects."""
    layer = call.body.tree
    path = outer.path + step
    start = time.perf_counter()
    cause = history.cause_of(call, path) if events.logs else None
    call.snapshot(NO_CODE)
    observer = Observer(call, path)
    watch = patches.Watch(call.objects())
    parent = observers()[-1] if observers() else None

    def settle(_: object) -> None:
        # Its parent protects the hidden variables, as they outlive this block.
        if parent is not None:
            parent.settle()

    run = functools.partial(scope.plain(layer), *call.args, **call.kwargs)
    observed = functools.partial(observer.run, run, settle)
    inner = outer.inner(step, layer, regions.places_in(layer), is_inline=True)
    name = f"block{next(_serials)}"
    outer.inlined[name] = InlinedBlock(step, (), inner.inlined)
    try:
        with jax.named_scope(name):
            result = inner.run(layer, observed)
    except Exception as error:
        if not inner.is_path_uncertain:
            places = paths.places_in_call(path, layer, call.args, call.kwargs)
            blame.annotate(error, places, inputs=())
        raise
    observer.conclude(None)
    outputs = RegionFlattener()
    outputs.tree((result, call.variables()))
    results = [*map(internals.var_of, outputs.arrays)]
    outer.inlined[name] = InlinedBlock(step, results, inner.inlined)
    if edited := [call.objects()[position] for position in watch.changes()]:
        reason: str | None = f"edits {call.describe_object(edited[0], path)}"
    else:
        reason = _side_effect(call, observer, outputs)
    if reason:
        _log_side_effect(
            outer,
            step,
            kind=call.body.key,
            reason=f"it {reason}",
            seconds=time.perf_counter() - start,
        )
    else:
        record = history.log_trace(
            call, path, cause, start=start, is_tool=outer.is_tool
        )
        cache.add_pure(call, record)
    return result


def _side_effect(
    call: Call, observer: Observer, outputs: RegionFlattener
) -> str | None:
    """Why the caller of an equal block would notice if that were traced alone."""
    origins = [mutation.origin for mutation, _ in observer.leaks()]
    leaky_memos = observer.memos_with(lambda result: holds_tracer([result]))
    origins += [origin for _, origin in leaky_memos]
    if origins:
        return f"stores a traced array in {observer.describe(origins[0])}"
    if mutations := observer.side_effects():
        return f"changes {observer.describe(mutations[0].origin)}"
    if change := observer.moved_rule():
        return f"changes what a derivative rule reads ({change})"
    if holds_tracer(outputs.statics) or jax.Ref in map(type, outputs.arrays):
        return "returns an array in something that is not a pytree"
    if call.flat.statics and call.last_snapshot.has_opaque_state:
        return "is given an object whose state is hidden"
    sharing = call.sharing()
    if sharing and sharing.with_statics:
        return "is given an object that it can also reach by a global or closure"
    return observer.why_not_repeatable()


def _log_side_effect(
    outer: Scope, step: str, *, kind: object, reason: str, seconds: float
) -> None:
    """Logs why a block is traced with its parent, once for each `kind` of block."""
    if kind not in outer.logged and step not in outer.glue:
        outer.logged.add(kind)
        events.record("fuse", outer.path + step, reason, seconds)

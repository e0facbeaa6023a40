"""Finds the trace of a wrapper's call, or makes one."""

import time

import numpy as np

from .._base import events, settings
from .._signature.call import Call
from .._signature.traced_code import NO_CODE
from .._tree import paths
from .._tree.flatten import BadLeafError
from . import blame, cache, history, regions, scope, slowness
from .attempt import Attempt
from .closed_calls import call_region_or_stand_in
from .executor import Executor
from .scope import Scope
from .stand_ins import unbuilt_blocks
from .trace import Trace

_TWO_WAYS = """\
The layer at {path} is traced on a copy of {what}, but {why}, so the two would \
differ.
Let the code reach that object in one way only: as an argument, a field or a global."""
_UPDATES_NUMPY = """\
The layer at {path} updates the NumPy array at {where} in place, with `+=` or the \
like. Jitted gives it a JAX array, so yours would not change.
Write `x = x + y` and return the result, or pass `jnp.asarray(x)` if it need not \
change."""


def trace_for(
    call: Call, path: str, executor: Executor | None = None, is_tool: bool = False
) -> Trace:
    """A call's cached trace, or a new one.

    A tool traces a model that it has edited itself. That does not count as a retrace,
    and the user's next call is not compared with it.
    """
    if trace := cache.find(call):
        cache.counts["hits"] += 1
    else:
        with cache.gate(call):  # Another thread may have made it while we waited.
            if trace := cache.search(call):
                cache.counts["hits"] += 1
            else:
                with events.namer.holding(history.namer_of(call, path)):
                    trace = _new_trace(call, path, executor, is_tool=is_tool)
    if trace.traced is not NO_CODE:
        trace.report_use(call)
        for update in trace.updates:
            _check_update(call, path, update)
    return trace


def _check_update(call: Call, path: str, positions: tuple[int, ...]) -> None:
    """Refuses an `x += y` that would have changed the caller's NumPy array.

    With a JAX array among the operands, NumPy itself would not update in place.
    """
    arrays = [call.arrays[i] for i in positions]
    if all(isinstance(x, np.ndarray) for x in arrays) and arrays[0].ndim:
        where = paths.array_places(call.roots(path))[positions[0]].path
        raise TypeError(_UPDATES_NUMPY.format(path=path, where=where))


def _new_trace(
    call: Call, path: str, executor: Executor | None, *, is_tool: bool
) -> Trace:
    """Traces a call, keeps and logs the trace, and warns if calls will stay slow."""
    outer = scope.active.value
    is_tool = is_tool or bool(outer and outer.is_tool)
    is_users_call = outer is None and not is_tool
    cause = None
    if events.logs or (is_users_call and settings.current()["on_retrace"] != "allow"):
        cause = history.cause_of(call, path)
    elif is_users_call:
        cause = history.brief_cause_of(call, path)
    if cause and is_users_call:
        slowness.check_retrace(cause, executor)

    start = time.perf_counter()
    try:
        trace = _trace_body(call, path, is_tool=is_tool)
    except BadLeafError as bad:
        raise bad.explain(f"the result of {path}") from None
    except Exception as error:
        blame.name_layer(error, call, path)
        # A block's trace may hold the guess that caused this. If the next call found
        # that trace, it would not know that there is a guess to correct.
        cache.forget_guesses()
        raise
    cache.add(call, trace)
    trace.record = history.log_trace(
        call, path, cause, start=start, is_tool=is_tool, why_not_kept=trace.why_not_kept
    )
    if cause and is_users_call:
        slowness.warn_if_slow(call, path, cause, trace, executor)
    return trace


def _trace_body(call: Call, path: str, *, is_tool: bool) -> Trace:
    """Runs the body on copies, and again if it turns out to need some originals."""
    places = regions.choose(call.body.tree, call.body.regions, glue=True)
    # Both hold positions among the call's objects.
    pinned: set[int] = set()  # Those that are not copied.
    targets: set[int] = set()  # Those that a callback writes to.
    while True:
        call.snapshot(NO_CODE)
        unbuilt = [] if pinned else unbuilt_blocks(call, places)
        if call.body.regions is regions.FINDING_NANS:
            from .layer_paths import LayerPathScope

            body_scope: Scope = LayerPathScope(path, call, is_tool=is_tool)
        else:
            left_out = {block.path for block in unbuilt}
            built = [place for place in places if place.path not in left_out]
            body_scope = Scope(path, built, call_region_or_stand_in, is_tool=is_tool)
        attempt = Attempt(call, body_scope, pinned, unbuilt)
        _check_originals(attempt)
        targets |= attempt.callback_targets()
        wanted = targets | attempt.compared_with_originals()
        if pinned >= wanted:
            break
        # Which objects must not be copied is known only now. Running the body again is
        # right only if the first run has changed nothing that the second would read.
        if why := attempt.observer.why_not_repeatable():
            what = call.describe_object(call.objects()[min(wanted - pinned)], path)
            why = f"it needs the original, and cannot be traced again as it {why}"
            raise TypeError(_TWO_WAYS.format(path=path, what=what, why=why))
        pinned = pinned | wanted
    trace = Trace(attempt)
    attempt.warn_of_leaks()
    if targets:
        what = call.describe_object(call.objects()[min(targets)], path)
        trace.why_not_kept = f"has a callback that writes to {what}"
    return trace


def _check_originals(attempt: Attempt) -> None:
    """Refuses a body that changed a node through a global, which its copy missed."""
    call = attempt.call
    path = attempt.path
    changed = {id(mutation.owner) for mutation in attempt.observer.side_effects()}
    if not changed:
        return
    for position, node in enumerate(call.objects()):
        is_container = isinstance(node, (list, dict))
        state = node if is_container else getattr(node, "__dict__", None)
        if id(state) in changed and position not in attempt.pinned:
            what = call.describe_object(node, path)
            why = "also changes the original"
            raise TypeError(_TWO_WAYS.format(path=path, what=what, why=why))

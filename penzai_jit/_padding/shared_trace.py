"""Lets all the lengths in a bucket share one trace, if the body ignores the length.

Tracing a language model takes longer than running it on a short prompt. So where the
code is known to do the same at any length, the body is traced once, on padded
arguments. Its graph gets the same masks as any other.
"""

import dataclasses
from typing import Any

from penzai import pz
from penzai.toolshed.model_rewiring import KnockOutAttentionHeads
from penzai.toolshed.save_intermediates import SaveIntermediate

from .._base import events, settings
from .._base.aliases import Args, Kwargs
from .._base.caches import per_object
from .._base.context import is_transformed
from .._base.features import FeatureRole, has_role
from .._call.driver import driver_of
from .._edits.positions import POSITION_AXES
from .._signature.body import Body
from .._signature.call import ROOT
from .._trace.lookup import trace_for
from .._trace.results import write_all
from .._tree.named import root_of
from .._tree.places import Place
from .._tree.variables import Variable, is_standard
from .._wrappers.wrapper import Wrapper
from .arrays import resized_by_name
from .executor import PaddedTrace
from .graphs.rewrite import Widening
from .known_layers import arrays_along, ignores_length, innermost_layers


@per_object
def _verdicts(_: Body) -> dict[tuple[tuple[str, ...], bool], bool]:
    return {}


def _can_share(tree: object, axes: tuple[str, ...], has_keywords: bool) -> bool:
    if not ignores_length(tree, axes):
        return False
    layers = [place.node for place in innermost_layers(tree)]
    # An edit refuses a single entry for a longer text, which padding would make of it.
    edits = [x for x in layers if has_role(type(x), FeatureRole.PER_POSITION)]
    for array in arrays_along(edits, POSITION_AXES):
        if any(array.named_shape.get(axis) == 1 for axis in POSITION_AXES):
            return False
    # A keyword may give other positions, or padding on the left. How these edits then
    # find their entries depends on the length.
    return not has_keywords or not any(
        type(x) is KnockOutAttentionHeads
        or (
            has_role(type(x), FeatureRole.PER_POSITION)
            and arrays_along(x, POSITION_AXES)
        )
        for x in layers
    )


def _with_empty_savers(tree: object) -> tuple[Any, dict[int, Variable]]:
    """A copy whose `SaveIntermediate`s have new variables, and the old by their ids.

    The old ones hold activations of the last call's length. Their shapes are part of
    the signature, so each length would cost a trace.
    """
    originals: dict[int, Variable] = {}
    leaves = [x for x in Place(tree).leaves() if isinstance(x.node, pz.StateVariable)]
    is_read = lambda x: not (x.parent and type(x.parent.node) is SaveIntermediate)  # noqa: E731
    saved = {id(x.node) for x in leaves} - {id(x.node) for x in leaves if is_read(x)}

    def replace(_: Place, node: Any) -> object:
        if id(node) not in saved or not is_standard(node):
            return node
        new = pz.StateVariable(None, label=node.label)
        originals[id(new)] = node
        return new

    return Place(tree).rebuild(replace), originals


def call_on_shared_trace(
    wrapper: Wrapper, args: Args, kwargs: Kwargs, axis: str, padding: int
) -> tuple[object] | None:
    """The call's result in a tuple, or None if it needs a trace of its own length."""
    axes = POSITION_AXES if axis == POSITION_AXES[0] else (axis,)
    arguments = [x.node for x in root_of((args, kwargs)).leaves()]
    if not all(map(pz.nx.is_namedarray, arguments)) or arrays_along(
        arguments, axes[1:]
    ):
        return None
    args, kwargs = resized_by_name((args, kwargs), axes, padding)
    call = driver_of(wrapper).capture(wrapper, args, kwargs)
    verdicts, key = _verdicts(call.body), (axes, bool(kwargs))
    if key not in verdicts:
        verdicts[key] = _can_share(wrapper.body, *key)
    if not verdicts[key]:
        return None
    originals: dict[int, Variable] = {}
    if any(isinstance(x, pz.StateVariable) for x in call.body.variables):
        body, originals = _with_empty_savers(wrapper.body)
        twin = dataclasses.replace(wrapper, body=body)  # type: ignore[type-var]
        call = driver_of(twin).capture(twin, args, kwargs)

    executor, transformed = wrapper._executor(), is_transformed()
    trace = trace_for(call, ROOT)
    wide = PaddedTrace.of(trace, call, axis, Widening(0, transformed))
    if wide.form.obstacles:
        return None
    events.count_call()
    given = wide.trace, wide.call_with(call, padding, trace.inputs(call))
    outputs = executor.stage(*given, ROOT) if transformed else executor.run(*given)
    result, writes = trace.results.build(call, outputs, True)
    result, *values = resized_by_name(
        [result, *(x.value for x in writes)], axes, -padding
    )
    write_all(
        [
            write._replace(var=originals.get(id(write.var), write.var), value=value)
            for write, value in zip(writes, values, strict=True)
        ]
    )
    if (hook := settings.current()["post_hook"]) is not None and not transformed:
        hook(wrapper, result)
    return (result,)

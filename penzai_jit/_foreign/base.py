"""The steps of a call that `FromNumpy` and `FromTorch` share."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from penzai import pz

from .._base.aliases import Kwargs, Mask
from .._base.tracebacks import warn
from .._signature import code
from .._tree.places import Place
from .._tree.variables import is_variable
from .axes import Arguments
from .calls import ForeignCall, Loop, Task
from .options import ForeignLayer

_PENZAIS_OWN = frozenset(
    {"cache_end_index", "kv_token_positions", "random_stream", "token_positions"}
)


def meant_for(
    function: Callable[..., object],
    side_inputs: Kwargs,
    title: str,
    takes_any: bool = False,
) -> Kwargs:
    """The side inputs that foreign code gets. Every layer of a model is offered all.

    `**options` takes those that a function does not name, if it is the user's or if
    `takes_any`. An installed function would take the other layers' for mistakes.
    """
    try:
        parameters = (
            inspect.signature(function).parameters.values() if side_inputs else ()
        )
    except (TypeError, ValueError):
        return {}
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    names = {p.name for p in parameters if p.kind in kinds}
    if any(p.kind is p.VAR_KEYWORD for p in parameters) and (
        takes_any or _is_users(function)
    ):
        for name in side_inputs.keys() - names - _PENZAIS_OWN:
            if not _is_penzais(side_inputs[name]):
                names.add(name)
                continue
            warn(
                f"{title} is not given the side input {name!r}, which holds a named "
                "array or a variable and so may be another layer's.\nTo pass it, make "
                "it a parameter of that function."
            )
    return {name: x for name, x in side_inputs.items() if name in names}


def _is_users(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    namespace = getattr(inspect.unwrap(function), "__globals__", None)
    return (
        code.is_user_namespace(namespace)
        if namespace
        else code.is_user_class(type(function))
    )


def _is_penzais(value: object) -> bool:
    found = (place.node for place in Place(value).walk())
    return any(pz.nx.is_namedarray(x) or is_variable(x) for x in found)


def foreign_call(
    layer: ForeignLayer, task: Task, arguments: Arguments, looped: Mask, **details: Any
) -> ForeignCall:
    """A task's call on the arguments' arrays, then on others that may be `looped`."""
    has_axis = any(arguments.has_axis)
    if arguments.is_looped:
        task = Loop(task, (*arguments.has_axis, *looped), arguments.size)
    batchable = []
    # State and seeds are per element of a `vmap`, so one call cannot serve them all.
    if layer.batched and not (details.get("state_count") or any(looped)):
        batchable = [flag or not has_axis for flag in arguments.has_axis]
        batchable += [False] * len(looped)
    details |= {"batchable": batchable, "has_batch_axis": has_axis}
    return ForeignCall(task, layer._title, **details)

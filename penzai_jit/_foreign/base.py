"""The steps of a call that `FromNumpy` and `FromTorch` share."""

import functools
import inspect
from collections.abc import Callable

from .._base.aliases import Kwargs, Mask
from .._signature import code
from .._tree.places import Place
from .._tree.variables import is_variable
from .axes import Arguments
from .calls import Loop, Task

LINK = "torch_link"
"""The keyword by which a translated layer tells its child what no argument holds."""

LINEN_LINK = "linen_link"
"""The same for a layer of `from_linen`."""

PENZAIS_OWN = frozenset(
    {"cache_end_index", "kv_token_positions", "random_stream", "token_positions"}
)


def meant_for(
    function: Callable[..., object],
    side_inputs: Kwargs,
    title: str,
    *,
    takes_any: bool = False,
) -> Kwargs:
    """The side inputs that foreign code gets. Every layer of a model is passed all.

    `**options` takes those that a function does not name, if it is the user's or if
    `takes_any`. An installed function would take the other layers' for mistakes.
    """
    if not side_inputs:
        return {}
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return {}
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    names = {p.name for p in parameters if p.kind in kinds}
    has_options = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if has_options and (takes_any or _is_users(function)):
        names |= side_inputs.keys() - PENZAIS_OWN - {LINK, LINEN_LINK}
    for name in names & side_inputs.keys():
        if any(is_variable(place.node) for place in Place(side_inputs[name]).walk()):
            raise TypeError(
                f"{title} takes the side input {name!r}, which holds a variable.\nPass "
                "its value. If it is another layer's, list the parameters that the "
                "code does take, in place of `**options`."
            )
    return {name: value for name, value in side_inputs.items() if name in names}


def _is_users(function: Callable[..., object]) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    namespace = getattr(inspect.unwrap(function), "__globals__", None)
    if namespace:
        return code.is_user_namespace(namespace)
    return code.is_user_class(type(function))


def over_batch(task: Task, arguments: Arguments, *, looped: Mask = ()) -> Task:
    """The task for the whole batch. `looped` is for the arrays after the arguments."""
    if not arguments.is_looped:
        return task
    return Loop(task, (*arguments.has_axis, *looped), arguments.size)
